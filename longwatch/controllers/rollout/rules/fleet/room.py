"""Which nodes the cluster can spare: budgets across objects, the control plane, and Longwatch's own pods."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from longwatch.controllers.eviction import is_cordoned, is_live
from longwatch.controllers.rollout.rules.node import gates, package_state, placement
from longwatch.controllers.rollout.rules.node.decision import is_at_work, is_ignored
from longwatch.controllers.rollout.rules.node.gates import CONTROL_PLANE, Reason
from longwatch.controllers.rollout.rules.node.records import holder_of
from longwatch.controllers.rollout.rules.spec.kinds import FORMS, Form, name_of, some_of
from longwatch.controllers.rollout.rules.spec.objects import Rollout
from longwatch.kube import Json, is_condition_true, key_of

BUDGET, DEFAULT_BUDGET, NODES_DOWN, OWN_POD = "Budget", "DefaultBudget", "UpdatedNodesDown", "LongwatchPod"
# With no budget, this share of an object's nodes may have their pods evicted at once.
DEFAULT_PERCENT = 10


@dataclass(frozen=True)
class Room:
    """The cluster as all objects share it. `out` and `at_work` grow as nodes are admitted.

    Attributes:
        out: The nodes that are out of service or about to be, each with an object that has it.
        at_work: Likewise the control-plane nodes on which any stage may run.
        control_plane: Those nodes, apart from the ignored ones.
        pods: The pods that were read, by node.
        places: For each of Longwatch's own pods, the nodes on which it could run.
    """

    control_plane: Mapping[str, Json]
    pods: Mapping[str, list[Json]]
    places: Mapping[str, list[str]]
    out: dict[str, str] = field(default_factory=dict)
    at_work: dict[str, str] = field(default_factory=dict)

    def copy(self) -> "Room":
        return replace(self, out=dict(self.out), at_work=dict(self.at_work))

    def emptied(self) -> "Room":
        """The room once every node that is under way has finished."""
        return replace(self, out={}, at_work={})


def find_room(rollouts: Sequence[Rollout], nodes: Sequence[Json], pods: Iterable[Json]) -> Room:
    heeded = {name_of(n): n for n in nodes if not any(is_ignored(form, n) for form in FORMS.values())}
    out = {name: holder for name, node in heeded.items() if (holder := holder_of(node))}
    control_plane = {name: node for name, node in heeded.items() if gates.is_control_plane(node)}
    at_work = {name: holder for name, holder in out.items() if name in control_plane}
    for rollout in rollouts:
        for name in rollout.members:
            if name in heeded and is_at_work(rollout.keys, heeded[name]):
                state = package_state.read_state(heeded[name], rollout.keys)
                if package_state.will_drain(rollout, state or {}):
                    out.setdefault(name, rollout.name)
                if name in control_plane:
                    at_work.setdefault(name, rollout.name)
    by_node, places = defaultdict(list), {}
    for pod in pods:
        by_node[pod["spec"].get("nodeName")].append(pod)
        if placement.is_own(pod) and is_live(pod):
            places[key_of(pod)] = [
                name
                for name, node in heeded.items()
                if name in out or (is_condition_true(node, "Ready") and not is_cordoned(node))
                if placement.may_run_on(pod, node)
            ]
    return Room(control_plane, dict(by_node), places, out, at_work)


@dataclass(frozen=True)
class Allowance:
    """What one compartment of an object may take.

    Attributes:
        budget: How many of its nodes may be taken at once. None stands for the default.
        down: Its nodes that are down after their update.
        drains: Whether the object will take this node out of service.
        evicts: Whether it will also evict a pod there.
    """

    form: Form
    rollout: str
    nodes: frozenset[str]
    budget: int | None
    down: frozenset[str]
    drains: Callable[[str], bool]
    evicts: Callable[[str], bool]


class Picker:
    """Admits one compartment's nodes to a room. `limit` says why it first refused one."""

    def __init__(self, room: Room, allowance: Allowance) -> None:
        self._room, self._allowance = room, allowance
        self._counted = (room.out.keys() & allowance.nodes) | allowance.down
        self._most = allowance.budget
        if self._most is None:
            self._most = max(1, len(allowance.nodes) * DEFAULT_PERCENT // 100)
        self.limit: Reason | None = None

    def keep(self, name: str) -> None:
        """Count a node that is at work already."""
        self._take(name, counts=self._allowance.budget is not None or self._allowance.drains(name))

    def pick(self, line: Mapping[str, object], most: int) -> list[str]:
        """Up to `most` of these nodes. Those that are out of service already cost nothing, and come first."""
        picked = sorted(name for name in self._counted if name in self._room.out and name in line)[:most]
        for name in line:
            if len(picked) >= most:
                break
            if name in self._room.out and name in self._counted:
                continue
            counts = self._allowance.budget is not None or self._allowance.evicts(name)
            reason = (counts and self._budget()) or self._control_plane(name) or self._own_pods(name)
            if not reason:
                self._take(name, counts=counts)
                picked.append(name)
                continue
            self.limit = self.limit or reason
            if self._allowance.budget is not None and len(self._counted) >= self._allowance.budget:
                break
        return picked

    def _take(self, name: str, *, counts: bool) -> None:
        if counts:
            self._counted.add(name)
        if self._allowance.drains(name):
            self._room.out.setdefault(name, self._allowance.rollout)
        if name in self._room.control_plane:
            self._room.at_work.setdefault(name, self._allowance.rollout)

    def _budget(self) -> Reason | None:
        allowance, most = self._allowance, self._most or 1
        if len(self._counted) < most:
            return None
        if self.limit:
            return self.limit
        budget = f"the budget of {most}"
        if allowance.budget is None:
            budget = f"the default budget of {DEFAULT_PERCENT}% for nodes with pods to evict, which is {most}"
        if allowance.down:
            names = some_of(sorted(allowance.down))
            return Reason(NODES_DOWN, f"room in {budget}: {names} went down after the update")
        others = [
            f"{holder} has {name} out of service"
            for name in sorted(self._counted)
            if (holder := self._room.out.get(name, allowance.rollout)) != allowance.rollout
        ]
        name = DEFAULT_BUDGET if allowance.budget is None else BUDGET
        return Reason(name, f"room in {budget}" + (f": {some_of(others, 3)}" if others else ""))

    def _control_plane(self, name: str) -> Reason | None:
        room = self._room
        if name not in room.control_plane:
            return None
        if others := sorted(room.at_work.keys() - {name}):
            return Reason(CONTROL_PLANE, f"{others[0]} to finish, as control-plane nodes go one at a time")
        return gates.control_plane_is_up(self._allowance.form, name, room.control_plane.values())

    def _own_pods(self, name: str) -> Reason | None:
        """A pod that has only one place stays there through the reboot, so it holds nothing back."""
        for pod, places in self._room.places.items() if self._allowance.drains(name) else ():
            is_last = all(place == name or place in self._room.out for place in places)
            if is_last and len(places) > 1 and name in places:
                return Reason(OWN_POD, f"a node other than {name} on which Longwatch's pod {pod} can run")
        return None
