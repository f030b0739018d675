"""cloudmap: keeps the pods of each VirtualNode registered in AWS Cloud Map."""

from longwatch import Cache, Controller, Right, Watch
from longwatch.controllers.cloudmap.activities import (
    annotate_service,
    plan_endpoints,
    record_names,
    set_gates,
)
from longwatch.controllers.cloudmap.rules.objects import (
    ENDED_PHASES,
    FINALIZER,
    MESH,
    RECORD,
    VIRTUAL_NODE,
    CloudMapSettings,
    SelectorTable,
    depends_on_node,
    uses_cloud_map,
)
from longwatch.controllers.cloudmap.uninstalling import leftovers
from longwatch.controllers.cloudmap.workflow import CloudMapWorkflow
from longwatch.controllers.cloudmap.writes import create_service, release_services, sync_instances
from longwatch.kube import EVENT, NODE, POD, Json, annotations_of, key_of, labels_of


def _own_key(node: Json, _: Cache) -> list[str]:
    to_clean_up = FINALIZER in node["metadata"].get("finalizers", ()) or RECORD in annotations_of(node)
    return [key_of(node)] if uses_cloud_map(node) or to_clean_up else []


def _selecting_nodes(pod: Json, cache: Cache) -> list[str]:
    return cache.index(VIRTUAL_NODE, SelectorTable, pod["metadata"]["namespace"]).keys(labels_of(pod))


def _selecting_nodes_if_node_matters(pod: Json, cache: Cache) -> list[str]:
    """Of the changes to a pod's `Ready`, only those that may mean a lost or recovered node need a pass."""
    conditions = pod.get("status", {}).get("conditions", [])
    return _selecting_nodes(pod, cache) if depends_on_node(conditions) else []


# A pod that ends leaves this selection, which counts as a deletion. Other changes of phase wake nothing.
_NOT_ENDED = ",".join(f"status.phase!={phase}" for phase in ENDED_PHASES)
_CONTAINERS_READY = "status.conditions[type=ContainersReady].status"

cloudmap = Controller(
    "cloudmap",
    watches=[
        Watch(
            VIRTUAL_NODE,
            fields=[
                "metadata.finalizers",
                f"metadata.annotations[{RECORD}]",
                "spec.awsName",
                "spec.meshRef",
                "spec.podSelector",
                "spec.listeners.portMapping.port",
                "spec.serviceDiscovery.awsCloudMap",
            ],
            keys=_own_key,
        ),
        Watch(
            POD,
            field_selector=_NOT_ENDED,
            fields=["metadata.labels", "status.podIP", _CONTAINERS_READY],
            keys=_selecting_nodes,
        ),
        Watch(
            POD,
            field_selector=_NOT_ENDED,
            fields=["metadata.labels", _CONTAINERS_READY, "status.conditions[type=Ready].status"],
            keys=_selecting_nodes_if_node_matters,
        ),
    ],
    workflow=CloudMapWorkflow,
    steps=[
        plan_endpoints,
        record_names,
        set_gates,
        create_service,
        annotate_service,
        sync_instances,
        release_services,
    ],
    rights=[
        Right(VIRTUAL_NODE, "get patch"),
        Right(MESH, "get"),
        Right(NODE, "list"),
        Right(POD, "list"),
        Right(POD, "patch", subresource="status"),
        Right(EVENT, "create patch"),
    ],
    settings=CloudMapSettings(),
    requires={"boto3": "pip install '.[aws]' in Longwatch's checkout, or pip install 'boto3>=1.40'"},
    leftovers=leftovers,
)
