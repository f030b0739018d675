"""surge: adds replicas while a PodDisruptionBudget blocks a drain, and takes them back afterwards."""

from longwatch import Controller, Right, Watch
from longwatch.controllers.eviction import DRAIN_FIELDS, ENABLE, EVICTION_AUTOSCALER
from longwatch.controllers.surge import wakeups
from longwatch.controllers.surge.activities import apply_surge, plan_surge, scale_back
from longwatch.controllers.surge.rules.budgets import CREATE
from longwatch.controllers.surge.rules.marks import HELD_BY, MARKER, ORIGINAL
from longwatch.controllers.surge.rules.pins import PIN, SNAPSHOT
from longwatch.controllers.surge.rules.scalers import PAUSED, PAUSED_REPLICAS, PAUSED_SCALE_OUT, SCALED_OBJECT
from longwatch.controllers.surge.rules.settings import SurgeSettings
from longwatch.controllers.surge.uninstalling import leftovers
from longwatch.controllers.surge.workflow import SurgeWorkflow
from longwatch.kube import (
    DEPLOYMENT,
    EVENT,
    HORIZONTAL_POD_AUTOSCALER,
    NAMESPACE,
    NODE,
    POD,
    POD_DISRUPTION_BUDGET,
    REPLICA_SET,
)


def _annotations(*names: str) -> list[str]:
    return [f"metadata.annotations[{name}]" for name in names]


_SCALER = ["spec.scaleTargetRef", "metadata.labels", *_annotations(MARKER, ORIGINAL, HELD_BY)]

# Key functions see the fields of the first watch on each kind, so the order matters within a kind.
_WATCHES = [
    Watch(EVICTION_AUTOSCALER, fields=["spec", "metadata.finalizers"]),
    Watch(
        POD_DISRUPTION_BUDGET,
        fields=["spec", "metadata.ownerReferences", *_annotations("ownedBy", PIN, SNAPSHOT)],
    ),
    Watch(POD_DISRUPTION_BUDGET, fields=["spec.selector"], keys=wakeups.for_budget_selector),
    Watch(
        POD_DISRUPTION_BUDGET,
        fields=[
            "status.observedGeneration",
            "status.disruptionsAllowed",
            "status.currentHealthy",
            # This tells of another workload's new pod before it is ready, and so before a surge can harm it.
            "status.expectedPods",
            "status.conditions[type=DisruptionAllowed].reason",
        ],
        keys=wakeups.for_budget_status,
    ),
    # These are apart so that the taint which Kubernetes adds to every cordoned node wakes nothing.
    Watch(NODE, fields=DRAIN_FIELDS, keys=wakeups.for_tainted_node),
    Watch(NODE, fields=["spec.unschedulable"], keys=wakeups.for_cordoned_node),
    # This tells which budgets have pods on a node. The pods' health shows in their budget's status.
    Watch(
        POD,
        fields=["spec.nodeName", "metadata.labels", "status.conditions[type=PodScheduled].reason"],
        keys=wakeups.for_pod,
    ),
    Watch(NAMESPACE, fields=_annotations(ENABLE), keys=wakeups.for_namespace),
    Watch(
        DEPLOYMENT,
        fields=[
            "metadata.generation",
            "metadata.labels",
            "spec.strategy",
            "spec.template.metadata.labels",
            *_annotations(CREATE),
        ],
        keys=wakeups.for_deployment,
    ),
    Watch(DEPLOYMENT, fields=["spec.template.metadata.labels"], keys=wakeups.for_template),
    Watch(
        DEPLOYMENT,
        fields=[
            "metadata.labels",
            "status.replicas",
            "status.updatedReplicas",
            "status.conditions[type=Progressing].status",
            "status.conditions[type=ReplicaFailure].status",
        ],
        keys=wakeups.for_rollout,
    ),
    Watch(
        HORIZONTAL_POD_AUTOSCALER,
        fields=[*_SCALER, "spec.minReplicas", "spec.maxReplicas", "spec.behavior.scaleUp.selectPolicy"],
        keys=wakeups.for_scaler,
    ),
    Watch(
        SCALED_OBJECT,
        fields=[
            *_SCALER,
            *_annotations(PAUSED, PAUSED_REPLICAS, PAUSED_SCALE_OUT),
            "spec.minReplicaCount",
            "spec.maxReplicaCount",
            "spec.advanced.horizontalPodAutoscalerConfig.behavior.scaleUp.selectPolicy",
        ],
        keys=wakeups.for_scaler,
        optional=True,
    ),
]

surge = Controller(
    "surge",
    watches=_WATCHES,
    workflow=SurgeWorkflow,
    steps=[plan_surge, apply_surge, scale_back],
    rights=[
        Right(NAMESPACE, "get"),
        Right(NODE, "get list"),
        Right(POD, "list"),
        Right(REPLICA_SET, "list"),
        Right(POD_DISRUPTION_BUDGET, "get list create patch delete"),
        # The OwnerReferencesPermissionEnforcement admission plugin asks for these to set blockOwnerDeletion.
        Right(POD_DISRUPTION_BUDGET, "update", subresource="finalizers"),
        Right(DEPLOYMENT, "update", subresource="finalizers"),
        Right(EVICTION_AUTOSCALER, "get create patch delete"),
        Right(EVICTION_AUTOSCALER, "patch", subresource="status"),
        Right(DEPLOYMENT, "get list patch"),
        Right(HORIZONTAL_POD_AUTOSCALER, "get list patch"),
        Right(SCALED_OBJECT, "get list patch"),
        Right(EVENT, "create patch"),
    ],
    settings=SurgeSettings(),
    leftovers=leftovers,
)
