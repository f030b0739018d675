"""Taints, and the tolerations of a stage's pod."""

from longwatch.controllers.eviction import is_tolerated
from longwatch.controllers.rollout.rules.spec.kinds import SKYHOOK, Form
from longwatch.controllers.rollout.rules.spec.objects import Rollout
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import Json

CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
# Kubernetes puts these on a node while it reboots.
LIFECYCLE_KEYS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_ANY_CORDON = {"key": CORDON["key"], "operator": "Exists"}


def taints_of(node: Json) -> list[Json]:
    return (node.get("spec") or {}).get("taints") or []


def keeps_pods_off(taint: Json) -> bool:
    return taint.get("effect") != "PreferNoSchedule"


def runtime_required_taints(form: Form, settings: RolloutSettings) -> list[Json]:
    """The configured taint, and then the same under the Skyhook form's key if that is another."""
    text = settings.rollout_runtime_required_taint or f"{form.group}=runtime-required:NoSchedule"
    pair, _, effect = text.rpartition(":")
    key, _, value = pair.partition("=")
    rest = {"value": value, "effect": effect} if value else {"effect": effect}
    return [{"key": each, **rest} for each in dict.fromkeys([key, SKYHOOK.group])]


def pod_tolerations(rollout: Rollout, settings: RolloutSettings) -> list[Json]:
    own = rollout.spec.additional_tolerations
    tolerations = [_ANY_CORDON, *_runtime_tolerations(rollout.form, settings), *own]
    if rollout.form.uses_jobs:
        # Without these, Kubernetes evicts the pod five minutes into a reboot.
        lifecycle = ({"key": key, "operator": "Exists", "effect": "NoExecute"} for key in LIFECYCLE_KEYS)
        tolerations += [each for each in lifecycle if not is_tolerated(each, own)]
    return tolerations


def node_tolerations(rollout: Rollout, settings: RolloutSettings) -> list[Json]:
    """The tolerations that decide whether a node may be picked."""
    tolerations = [_ANY_CORDON, *rollout.spec.additional_tolerations]
    if rollout.form.uses_jobs or rollout.spec.runtime_required:
        tolerations += _runtime_tolerations(rollout.form, settings)
    return tolerations


def _runtime_tolerations(form: Form, settings: RolloutSettings) -> list[Json]:
    return [taint | {"operator": "Equal"} for taint in runtime_required_taints(form, settings)]
