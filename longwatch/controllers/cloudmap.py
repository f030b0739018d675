"""cloudmap: keeps the pods of each VirtualNode registered in AWS Cloud Map."""

from longwatch import Cache, Controller, Right, Watch
from longwatch.activities.cloudmap import annotate_service, plan_endpoints, record_names, set_gates
from longwatch.activities.cloudmap_writes import create_service, release_services, sync_instances
from longwatch.kube import EVENT, NODE, POD, Json, annotations_of, key_of, labels_of
from longwatch.rules.cloudmap import (
    ENDED_PHASES,
    FINALIZER,
    MESH,
    RECORD,
    VIRTUAL_NODE,
    CloudMapSettings,
    SelectorTable,
    uses_cloud_map,
)
from longwatch.workflows.cloudmap import CloudMapWorkflow


def _own_key(node: Json, _: Cache) -> list[str]:
    to_clean_up = FINALIZER in node["metadata"].get("finalizers", ()) or RECORD in annotations_of(node)
    return [key_of(node)] if uses_cloud_map(node) or to_clean_up else []


def _selecting_nodes(pod: Json, cache: Cache) -> list[str]:
    return cache.index(VIRTUAL_NODE, SelectorTable, pod["metadata"]["namespace"]).keys(labels_of(pod))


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
            # A pod's end is a departure from this selection. Its other changes of phase wake nothing.
            field_selector=",".join(f"status.phase!={phase}" for phase in ENDED_PHASES),
            fields=["metadata.labels", "status.podIP", "status.conditions[type=ContainersReady].status"],
            keys=_selecting_nodes,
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
)
