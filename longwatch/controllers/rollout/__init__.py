"""rollout: installs the packages of Skyhooks and NodeWrights on their nodes, one batch at a time."""

from datetime import timedelta

from longwatch import Controller, Right, Watch
from longwatch.controllers.rollout import old_runs
from longwatch.controllers.rollout.activities.drain import protected_pods_ended, uncordon
from longwatch.controllers.rollout.activities.gates import soak_moved_on
from longwatch.controllers.rollout.activities.glance import is_unchanged
from longwatch.controllers.rollout.activities.phases import await_gates, await_stages, drain_node
from longwatch.controllers.rollout.activities.picking import pick_nodes
from longwatch.controllers.rollout.activities.stages import complete, run_stages
from longwatch.controllers.rollout.activities.surroundings import CLAIM, VOLUME, VOLUME_ATTACHMENT
from longwatch.controllers.rollout.operation import UpdateNode
from longwatch.controllers.rollout.rules.fleet.rival import DEPLOYMENT_LABEL, LEASE_NAME
from longwatch.controllers.rollout.rules.spec.kinds import FORMS, OWN_PREFIX
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.controllers.rollout.uninstalling import leftovers
from longwatch.controllers.rollout.workflow import RolloutWorkflow
from longwatch.kube import CONFIG_MAP, DEPLOYMENT, EVENT, JOB, LEASE, NODE, POD, POD_DISRUPTION_BUDGET

_NODE_FIELDS = (
    "metadata.labels",
    *(f"metadata.annotations[{form.key('*')}]" for form in FORMS.values()),
    f"metadata.annotations[{OWN_PREFIX}*]",
    "spec.taints",
    "spec.unschedulable",
    "status.nodeInfo.bootID",
    "status.conditions[type=Ready].status",
)
_OWN_NAMESPACE = "rollout_namespace"

rollout = Controller(
    "rollout",
    sentinel="all",
    watches=[
        Watch(NODE, fields=_NODE_FIELDS),
        # NVIDIA's kubectl plugin gives commands by editing the status, so any change counts.
        *(Watch(form.kind, optional=True) for form in FORMS.values()),
        *(Watch(form.policy_kind, fields=["metadata.generation"], optional=True) for form in FORMS.values()),
        Watch(LEASE, field_selector=f"metadata.name={LEASE_NAME}", fields=["spec.holderIdentity"]),
        Watch(DEPLOYMENT, label_selector=DEPLOYMENT_LABEL, fields=["status.readyReplicas"]),
    ],
    workflow=RolloutWorkflow,
    operations=[UpdateNode],
    steps=[
        is_unchanged,
        pick_nodes,
        run_stages,
        await_gates,
        protected_pods_ended,
        drain_node,
        await_stages,
        uncordon,
        soak_moved_on,
        complete,
        *old_runs.STEPS,
    ],
    rights=[
        *(Right(form.kind, "get list patch") for form in FORMS.values()),
        *(Right(form.kind, "patch", subresource="status") for form in FORMS.values()),
        *(Right(form.kind, "update", subresource="finalizers") for form in FORMS.values()),
        *(Right(form.policy_kind, "list") for form in FORMS.values()),
        Right(NODE, "get list patch"),
        Right(NODE, "patch", subresource="status"),
        Right(POD, "get list delete"),
        Right(POD, "create", subresource="eviction"),
        Right(POD_DISRUPTION_BUDGET, "list"),
        Right(POD, "create", namespace_setting=_OWN_NAMESPACE),
        Right(JOB, "list create patch delete", namespace_setting=_OWN_NAMESPACE),
        Right(CONFIG_MAP, "get list create patch delete", namespace_setting=_OWN_NAMESPACE),
        Right(LEASE, "list", names=[LEASE_NAME]),
        Right(DEPLOYMENT, "list"),
        Right(EVENT, "create patch"),
        Right(EVENT, "list", namespace_setting=_OWN_NAMESPACE),
        Right(VOLUME_ATTACHMENT, "list"),
        Right(CLAIM, "get"),
        Right(VOLUME, "get"),
    ],
    resync=timedelta(minutes=1),
    settings=RolloutSettings(),
    leftovers=leftovers,
)
