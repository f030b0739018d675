"""Everything that one pass has read, and the questions that the other rules ask about it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from longwatch.controllers.eviction import is_displaced, is_live
from longwatch.controllers.surge.rules import objects
from longwatch.controllers.surge.rules.marks import Workload
from longwatch.controllers.surge.rules.scalers import aimed_at, floor, made_by_keda
from longwatch.controllers.surge.rules.settings import SurgeSettings
from longwatch.kube import Json, Selector, is_condition_true, labels_of


@dataclass(frozen=True)
class World:
    """One key's objects. Those that cannot affect the pass are not read, and are missing here."""

    name: str
    settings: SurgeSettings
    namespace: Json | None
    budget: Json | None
    autoscaler: Json | None
    # The target, those that this key has raised, and those that it may come to target.
    deployments: Mapping[str, Json] = field(default_factory=dict)
    scalers: Sequence[Json] = ()
    # The pods that the budget selects, their nodes by name, and the Deployments that own some of them.
    pods: Sequence[Json] = ()
    nodes: Mapping[str, Json] = field(default_factory=dict)
    owners: frozenset[str] = frozenset()
    # All the budgets of the namespace, or None if they were not read.
    budgets: Sequence[Json] | None = None

    @cached_property
    def workloads(self) -> dict[str, Workload]:
        target = objects.target_of(self.autoscaler)
        baseline = ((self.autoscaler or {}).get("status") or {}).get("minReplicas", 0)
        aimed: dict[str, list[Json]] = {name: [] for name in self.deployments}
        for scaler in self.scalers:
            # An autoscaler that was pointed at another kind during a surge still has a floor to lower.
            name = aimed_at(scaler) or f"{scaler['kind']}/{scaler['metadata']['name']}"
            aimed.setdefault(name, []).append(scaler)
        return {
            name: Workload(
                self.deployments.get(name),
                tuple(scaler for scaler in scalers if not made_by_keda(scaler)),
                baseline if name == target else 0,
                tuple(filter(made_by_keda, scalers)),
            )
            for name, scalers in aimed.items()
        }

    @cached_property
    def live(self) -> list[Json]:
        return sorted(filter(is_live, self.pods), key=lambda pod: pod["metadata"]["name"])

    @cached_property
    def displaced(self) -> list[Json]:
        """The budget's pods that a drain wants to evict."""
        return list(filter(self.is_displaced, self.live))

    @cached_property
    def blocked(self) -> list[Json]:
        """The displaced pods whose eviction the budget would refuse now."""
        return [pod for pod in self.displaced if self.budget and objects.refuses(self.budget, pod)]

    @property
    def other_budgets(self) -> list[Json]:
        return [each for each in self.budgets or () if each["metadata"]["name"] != self.name]

    def is_displaced(self, pod: Json) -> bool:
        return is_displaced(pod, self.nodes.get(pod["spec"].get("nodeName")), self.settings)

    def ready(self) -> int:
        return sum(is_condition_true(pod, "Ready") for pod in self.live)

    def mid_drain(self) -> bool:
        announced = self.autoscaler and objects.unfinished_eviction(self.autoscaler)
        return bool(announced) or any(workload.marked for workload in self.workloads.values())

    def other_pods(self, deployment: Json) -> int:
        """How many pods count towards the budget whatever the Deployment's replicas."""
        replicas = filter(objects.replica_set_of, pods_of(deployment, self.live))
        return len(self.live) - len(list(replicas))

    def other_workloads(self, deployment: Json) -> dict[str, list[Json]]:
        """The budget's pods that are not the Deployment's, under a name such as "StatefulSet db"."""
        own = {id(pod) for pod in pods_of(deployment, self.live)}
        workloads = defaultdict(list)
        for pod in self.live:
            if id(pod) not in own:
                workloads[workload_of(pod) or f"pod {pod['metadata']['name']}"].append(pod)
        return workloads

    def candidates(self) -> set[str]:
        """The Deployments that the budget covers."""
        covered = {name for name, obj in self.deployments.items() if objects.covers(self.budget, obj)}
        return covered | self.owners

    def best_target(self) -> str | None:
        """The best candidate to surge. Among equals it is the present target, or else the first by name."""
        target = objects.target_of(self.autoscaler)
        return min(self.candidates(), key=lambda name: (self._rank(name), name != target, name), default=None)

    def knows_target(self) -> bool:
        """True if reading the namespace's other Deployments and the pods' owners could change nothing."""
        target = objects.target_of(self.autoscaler)
        if self.autoscaler and not objects.is_generated(self.autoscaler):
            return target not in self.deployments or target in self.candidates()
        if target is None or target not in self.candidates():
            return False
        at_zero, not_surged, _, _ = self._rank(target)
        only_its_own = len(pods_of(self.deployments[target], self.displaced)) == len(self.displaced)
        return not at_zero and (not not_surged or only_its_own)

    def _rank(self, name: str) -> tuple[bool, bool, bool, int]:
        """Lower is better, and earlier items weigh more.

        A surge keeps its target, since moving would undo it during the drain. Among the owners of displaced
        pods the smallest comes first, because it is the one that an eviction could leave with no pod.
        """
        deployment = self.deployments[name]
        surged = Workload(deployment).held_by(self.name)
        displaced = bool(pods_of(deployment, self.displaced))
        return not floor(deployment), not surged, not displaced, floor(deployment) if displaced else 0


def workload_of(pod: Json) -> str | None:
    """The kind and name of what runs the pod. A ReplicaSet's name is its Deployment's and then a hash."""
    if replica_set := objects.replica_set_of(pod):
        return f"Deployment {replica_set.removesuffix('-' + labels_of(pod).get('pod-template-hash', ''))}"
    owners = pod["metadata"].get("ownerReferences") or ()
    return next((f"{owner['kind']} {owner['name']}" for owner in owners), None)


def pods_of(deployment: Json, pods: Sequence[Json]) -> list[Json]:
    """The Deployment's pods. Its selector alone would also take in those of a canary with one more label."""
    selector, name = Selector.parse(deployment["spec"]["selector"]), deployment["metadata"]["name"]

    def is_its_name(workload: str) -> bool:
        # Kubernetes shortens a very long name to make room for the hash.
        return workload == f"Deployment {name}" or (len(workload) > 240 and name.startswith(workload[11:]))

    return [
        pod
        for pod in pods
        if selector.matches(labels_of(pod)) and is_its_name(workload_of(pod) or f"Deployment {name}")
    ]
