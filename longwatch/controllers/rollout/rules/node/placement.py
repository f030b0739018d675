"""The two kinds of pod that a drain cannot simply evict.

Longwatch's own pod may have nowhere to go, and then nothing would be left to uncordon the node. A pod that
tolerates the cordon can be replaced on a node that is about to reboot, where its budget counts it as safe.
"""

import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from longwatch.controllers.eviction import is_cordoned, is_live, is_tolerated
from longwatch.controllers.rollout.rules.node.records import holder_of, is_rebooting
from longwatch.controllers.rollout.rules.node.taints import CORDON, keeps_pods_off, taints_of
from longwatch.controllers.rollout.rules.spec.kinds import FORMS, OWN_POD, name_of
from longwatch.kube import (
    InvalidSelector,
    Json,
    Selector,
    annotations_of,
    is_condition_true,
    key_of,
    labels_of,
    parse_quantity,
)

_STATUS_PREFIXES = tuple(form.key("status_") for form in FORMS.values())
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


@dataclass(frozen=True)
class Placement:
    """Exceptions to a drain, by the pod's key.

    Attributes:
        stay: Longwatch's own pods, which stay through the reboot.
        move: Pods that came back to the node, and must go again because their budget cannot spare them.
        wait: Pods that may neither go nor stay yet, with the reason.
    """

    stay: frozenset[str] = frozenset()
    move: frozenset[str] = frozenset()
    wait: Mapping[str, str] = field(default_factory=dict)


def is_own(pod: Json) -> bool:
    """A pod's host name is its name, which shows this worker's pod also without the chart's label."""
    return labels_of(pod).get(OWN_POD) == "true" or name_of(pod) == socket.gethostname()


def tolerates_cordon(pod: Json) -> bool:
    return is_tolerated(CORDON, pod["spec"].get("tolerations") or ())


def is_in_service(node: Json) -> bool:
    """False also for a node that a rollout has only just admitted."""
    statuses = (value for key, value in annotations_of(node).items() if key.startswith(_STATUS_PREFIXES))
    return is_condition_true(node, "Ready") and not is_cordoned(node) and "in_progress" not in statuses


def may_run_on(pod: Json, node: Json) -> bool:
    """Whether the pod's selector, node affinity and tolerations allow the node once it is uncordoned."""
    spec = pod["spec"]
    taints = (each for each in taints_of(node) if keeps_pods_off(each) and each["key"] != CORDON["key"])
    return (
        (spec.get("nodeSelector") or {}).items() <= labels_of(node).items()
        and _is_selected(node, ((spec.get("affinity") or {}).get("nodeAffinity") or {}).get(_REQUIRED))
        and all(is_tolerated(taint, spec.get("tolerations") or ()) for taint in taints)
    )


def other_places(pod: Json, nodes: Iterable[Json], volumes: Sequence[Json]) -> list[Json]:
    """The nodes in service that would take the pod if they had room. In doubt there is none."""
    spec, affinity = pod["spec"], pod["spec"].get("affinity") or {}
    has_other_rules = (
        any((affinity.get(kind) or {}).get(_REQUIRED) for kind in ("podAffinity", "podAntiAffinity"))
        or any(c["whenUnsatisfiable"] == "DoNotSchedule" for c in spec.get("topologySpreadConstraints") or ())
        or any(port.get("hostPort") for each in spec["containers"] for port in each.get("ports") or ())
        or any("hostPath" in volume["spec"] for volume in volumes)
    )
    if has_other_rules or not pod["metadata"].get("ownerReferences"):
        return []
    return [
        node
        for node in nodes
        if name_of(node) != spec["nodeName"] and is_in_service(node) and may_run_on(pod, node)
        if all(_is_selected(node, (v["spec"].get("nodeAffinity") or {}).get("required")) for v in volumes)
    ]


def has_room(node: Json, pods: Sequence[Json]) -> bool:
    """Whether the requests of all these pods fit on the node."""
    allocatable = (node.get("status") or {}).get("allocatable") or {}
    requested = {"pods": Decimal(len(pods))}
    for pod in pods:
        for container in (*pod["spec"]["containers"], *(pod["spec"].get("initContainers") or ())):
            for name, amount in ((container.get("resources") or {}).get("requests") or {}).items():
                requested[name] = requested.get(name, Decimal()) + parse_quantity(amount)
    return all(total <= parse_quantity(allocatable.get(name, 0)) for name, total in requested.items())


def covers(budget: Json, pod: Json) -> bool:
    try:
        return Selector.parse(budget["spec"].get("selector")).matches(labels_of(pod))
    except InvalidSelector:
        return False


def other_hosts(pod: Json, budget: Json, peers: Iterable[Json]) -> list[str]:
    """The node of each ready pod that the budget covers on another node."""
    ready = (each for each in peers if is_live(each) and is_condition_true(each, "Ready"))
    hosts = (each["spec"]["nodeName"] for each in ready if covers(budget, each))
    return [host for host in hosts if host != pod["spec"]["nodeName"]]


def can_spare(pod: Json, budget: Json, hosts: Sequence[Json]) -> bool:
    """Whether enough of the budget's pods outlast this one. `hosts` has the node of each of the others.

    Nodes that are out of service together go in the order of their names, so no two count on each other.
    """
    lasting = [host for host in hosts if is_condition_true(host, "Ready") and not _goes_first(host, pod)]
    return len(lasting) >= int((budget.get("status") or {}).get("desiredHealthy", 1))


def why_it_waits(pod: Json, budget: Json, hosts: Sequence[Json]) -> str | None:
    """For a pod that its budget cannot spare: the node that counts on it, if one does."""
    if not (first := [name_of(host) for host in hosts if _goes_first(host, pod)]):
        return None
    return f"pod {key_of(pod)} is needed by PodDisruptionBudget {name_of(budget)} until {min(first)} is back"


def _goes_first(host: Json, pod: Json) -> bool:
    return is_rebooting(host) or (holder_of(host) is not None and name_of(host) < pod["spec"]["nodeName"])


def _is_selected(node: Json, selector: Json | None) -> bool:
    """A term that is not one of a label selector's counts as no match."""

    def matches(term: Json) -> bool:
        try:
            return term.keys() == {"matchExpressions"} and Selector.parse(term).matches(labels_of(node))
        except InvalidSelector:
            return False

    return not selector or any(map(matches, selector["nodeSelectorTerms"]))
