"""Which pods must leave a node before an interrupt, and what keeps them there."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from longwatch.controllers.eviction import is_tolerated
from longwatch.controllers.rollout.rules.forms import NodeKeys, name_of
from longwatch.controllers.rollout.rules.runs import is_stage_pod
from longwatch.controllers.rollout.rules.spec import DrainConfig
from longwatch.controllers.rollout.rules.taints import CORDON
from longwatch.kube import (
    InvalidSelector,
    Json,
    Selector,
    annotations_of,
    is_condition_true,
    key_of,
    labels_of,
)

# Reasons for which a node is held up. Each becomes the reason of a condition.
PROTECTED = "NonInterruptPodsRunning"
BUDGET, UNMANAGED, EMPTY_DIR = DRAIN_REASONS = ("PodDisruptionBudget", "UnmanagedPod", "EmptyDirData")
PULL_FAILED = "ImagePullFailed"


def protected_pods(pods: Iterable[Json], selector: Json) -> list[Json]:
    """The pods that must end by themselves. An empty selector protects none."""
    if not any(selector.values()):
        return []
    parsed = Selector.parse(selector)
    return [pod for pod in pods if _is_active(pod) and parsed.matches(labels_of(pod))]


def leaving_pods(pods: Iterable[Json], config: DrainConfig, namespace: str) -> list[Json]:
    """The pods that must be gone, including those that are already terminating."""
    return [
        pod
        for pod in pods
        if _is_active(pod)
        and "kubernetes.io/config.mirror" not in annotations_of(pod)
        and not is_tolerated(CORDON, pod["spec"].get("tolerations") or ())
        and not is_stage_pod(pod, namespace)
        and not (config.ignore_daemon_sets and _controller_kind(pod) == "DaemonSet")
    ]


def obstacle(pod: Json, config: DrainConfig, budgets: Sequence[Json]) -> tuple[str, str] | None:
    """Why the pod cannot be evicted now, as a reason and a message. `budgets` are its namespace's."""
    if not config.force and not _controller_kind(pod):
        return UNMANAGED, f"pod {key_of(pod)} has no controller, and force is false"
    if not config.delete_empty_dir_data and any("emptyDir" in v for v in pod["spec"].get("volumes") or ()):
        return EMPTY_DIR, f"pod {key_of(pod)} has an emptyDir, and deleteEmptyDirData is false"
    # For a pod that is not ready the API server has more rules, so it is asked.
    if not config.disable_eviction and is_condition_true(pod, "Ready"):
        for budget in budgets:
            if (budget.get("status") or {}).get("disruptionsAllowed") == 0 and _covers(budget, pod):
                return BUDGET, f"pod {key_of(pod)} is held by PodDisruptionBudget {name_of(budget)}"
    return None


def time_left(node: Json, keys: NodeKeys, config: DrainConfig, now: datetime) -> timedelta | None:
    """How long the drain may still take, or None without a limit. Zero or less means that it timed out."""
    if not config.timeout:
        return None
    return config.timeout - (now - (drain_start(annotations_of(node), keys) or now))


def drain_start(annotations: Mapping[str, str], keys: NodeKeys) -> datetime | None:
    with suppress(ValueError):
        began = datetime.fromisoformat(annotations.get(keys.drain_start, ""))
        return began if began.tzinfo else None
    return None


def _is_active(pod: Json) -> bool:
    return (pod.get("status") or {}).get("phase", "Pending") in ("Running", "Pending")


def _controller_kind(pod: Json) -> str | None:
    owners = pod["metadata"].get("ownerReferences") or ()
    return next((owner["kind"] for owner in owners if owner.get("controller")), None)


def _covers(budget: Json, pod: Json) -> bool:
    try:
        return Selector.parse(budget["spec"].get("selector")).matches(labels_of(pod))
    except InvalidSelector:
        return False
