"""Which pods must leave a node before an interrupt, and what keeps them there."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from longwatch.controllers.rollout.rules.node import holdups
from longwatch.controllers.rollout.rules.node.decision import NodeView
from longwatch.controllers.rollout.rules.node.placement import covers, tolerates_cordon
from longwatch.controllers.rollout.rules.node.records import OutOfService
from longwatch.controllers.rollout.rules.node.runs import has_ended, is_stage_pod
from longwatch.controllers.rollout.rules.spec.kinds import NodeKeys, name_of
from longwatch.controllers.rollout.rules.spec.packages import DrainConfig
from longwatch.kube import Json, Selector, annotations_of, is_condition_true, key_of, labels_of

# How long after its grace period a pod that is still there is reported.
_TIME_TO_END = timedelta(seconds=15)


def protected_pods(pods: Iterable[Json], selector: Json) -> list[Json]:
    """The pods that must end by themselves. An empty selector protects none."""
    if not any(selector.values()):
        return []
    parsed = Selector.parse(selector)
    return [pod for pod in pods if not has_ended(pod) and parsed.matches(labels_of(pod))]


def evictable_pods(pods: Iterable[Json], config: DrainConfig, namespace: str | None) -> list[Json]:
    """The pods that `kubectl drain` would evict, apart from those of the stages in `namespace`."""
    return [
        pod
        for pod in pods
        if not has_ended(pod)
        and "kubernetes.io/config.mirror" not in annotations_of(pod)
        and not is_stage_pod(pod, namespace)
        and not (config.ignore_daemon_sets and _controller_kind(pod) == "DaemonSet")
    ]


def leaving_pods(view: NodeView, keys: NodeKeys, config: DrainConfig, namespace: str) -> list[Json]:
    """The pods that must be gone, including those that are already terminating.

    A pod that tolerates the cordon and came after it would come back again, so it stays if its budget allows.
    """
    out, placement = OutOfService.read(annotations_of(view.node), keys.out), view.placement

    def stays(pod: Json) -> bool:
        if not out or not tolerates_cordon(pod):
            return False
        is_needed = key_of(pod) in placement.move or key_of(pod) in placement.wait
        is_new = datetime.fromisoformat(pod["metadata"]["creationTimestamp"]) > out.since
        return is_new and (config.disable_eviction or not is_needed)

    pods = evictable_pods(view.pods, config, namespace)
    return [pod for pod in pods if key_of(pod) not in placement.stay and not stays(pod)]


def obstacle(pod: Json, config: DrainConfig, budgets: Sequence[Json]) -> tuple[str, str] | None:
    """Why the pod cannot be evicted now, as a reason and a message. `budgets` are its namespace's."""
    if not config.force and not _controller_kind(pod):
        return holdups.UNMANAGED, f"pod {key_of(pod)} has no controller, and force is false"
    if not config.delete_empty_dir_data and any("emptyDir" in v for v in pod["spec"].get("volumes") or ()):
        return holdups.EMPTY_DIR, f"pod {key_of(pod)} has an emptyDir, and deleteEmptyDirData is false"
    # For a pod that is not ready the API server has more rules, so only its answer can tell.
    if not config.disable_eviction and is_condition_true(pod, "Ready"):
        for budget in budgets:
            if (budget.get("status") or {}).get("disruptionsAllowed") == 0 and covers(budget, pod):
                return holdups.BUDGET, f"pod {key_of(pod)} is held by PodDisruptionBudget {name_of(budget)}"
    return None


def why_not_ended(pod: Json, now: datetime) -> str | None:
    """For a pod that is still there well after its grace period, a message that says so."""
    ends_at, finalizers = pod["metadata"].get("deletionTimestamp"), pod["metadata"].get("finalizers")
    if not ends_at or now - datetime.fromisoformat(ends_at) < _TIME_TO_END:
        return None
    more = f", and has the finalizer {finalizers[0]}" if finalizers else ""
    return f"pod {key_of(pod)} has not ended, although its grace period ran out at {ends_at}{more}"


def why_it_is_back(pod: Json, now: datetime) -> str | None:
    """For a pod that must move although it is new. Evicting each replacement at once would spin."""
    if now - datetime.fromisoformat(pod["metadata"]["creationTimestamp"]) >= _TIME_TO_END:
        return None
    return f"pod {key_of(pod)} tolerates the cordon, and its budget has too few pods on other nodes"


def claims_of(pod: Json) -> list[str]:
    """The names of the pod's PersistentVolumeClaims."""
    return [
        volume["persistentVolumeClaim"]["claimName"] if is_named else f"{name_of(pod)}-{volume['name']}"
        for volume in pod["spec"].get("volumes") or ()
        if (is_named := "persistentVolumeClaim" in volume) or "ephemeral" in volume
    ]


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


def _controller_kind(pod: Json) -> str | None:
    owners = pod["metadata"].get("ownerReferences") or ()
    return next((owner["kind"] for owner in owners if owner.get("controller")), None)
