"""What the cloudmap controller carries from pass to pass, and when its next pass is due."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from longwatch.controllers.cloudmap.rules.instances import Attributes, Service, comparable, health_of
from longwatch.controllers.cloudmap.rules.objects import GATE, Claim, Pod, Registration
from longwatch.kube import Json

# With ids and names of the usual length, these keep a whole Memory within a workflow's details.
MOST_OPERATIONS, MOST_PROBES, MOST_REPORTS = 100, 250, 100
# How many seconds Cloud Map's reads may take to show a finished operation, and a health update.
LIST_LAG, HEALTH_LAG = 15.0, 60.0
# How many seconds the owners of unmarked instances get to mark them, before the rest count as left behind.
ADOPTION_WAIT = 600.0
_LONGEST_WAIT = 300.0
_LARGEST_DETAILS = 64 * 1024


@dataclass(frozen=True)
class Operation:
    """A registration or deregistration that Cloud Map has accepted and may not have carried out."""

    id: str
    service_id: str
    # Empty for an operation that ListOperations revealed, since that does not name the instance.
    address: str = ""
    expected: str = ""
    update: bool = False
    succeeded_at: float | None = None

    def shows_in(self, instances: Mapping[str, Attributes]) -> bool:
        return not self.address or digest(instances.get(self.address)) == self.expected


@dataclass(frozen=True)
class Health:
    healthy: bool
    since: float


@dataclass
class Memory:
    """What the workflow remembers. If it is lost, lookups are repeated and the waits start again."""

    services: dict[str, Service] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)
    # A write may have been accepted without its operation being noted here.
    in_doubt: bool = False
    probes: dict[str, Health] = field(default_factory=dict)
    reports: dict[str, Health] = field(default_factory=dict)
    verify_health_at: float | None = None
    troubled_since: float | None = None
    # The ids of services that could not be read. Their operations are not polled, and are listed later.
    unread: list[str] = field(default_factory=list)
    # When it began to wait for other owners to mark the instances that could be theirs.
    unclaimed_since: float | None = None

    def pending(self, service: Service) -> list[Operation]:
        return [operation for operation in self.operations if operation.service_id == service.id]


_MEMORY = TypeAdapter(Memory)


def details_of(memory: Memory) -> Json:
    """As much of the memory as fits in a workflow's details. What is cheapest to lose is dropped first."""
    details: Json = _MEMORY.dump_python(memory, mode="json", exclude_defaults=True)
    for part in ("reports", "operations", "probes", "services", "unread"):
        while (entries := details.get(part)) and len(json.dumps(details)) > _LARGEST_DETAILS:
            kept = len(entries) * 9 // 10
            details[part] = entries[:kept] if isinstance(entries, list) else dict([*entries.items()][:kept])
            if part == "operations":
                details["in_doubt"] = True
    return details


@dataclass(frozen=True)
class Gate:
    pod: str
    uid: str
    resource_version: str
    open: bool


@dataclass
class Plan:
    memory: Memory
    uid: str = ""
    current: Registration | None = None
    claim: Claim | None = None
    create: Json | None = None
    annotated_arn: str = ""
    gates: list[Gate] = field(default_factory=list)
    to_register: int = 0
    to_deregister: int = 0
    to_report: int = 0
    release: bool = False
    registered: int = 0
    # The pass waits for a change that no watch reports, in AWS or on a node, so it needs a timer.
    blocked: bool = False
    # Names other than the current ones are still on record.
    cleaning_up: bool = False
    failed: bool = False
    poll_interval: float = 0
    gate_delay: float = 0


@dataclass(frozen=True)
class Job:
    """The state of the pass so far, for a write step that reads the cluster and Cloud Map again itself."""

    uid: str
    current: Registration | None
    memory: Memory
    thorough: bool = False
    # `longwatch plan` skipped the creation of the service.
    imagine_service: bool = False


@dataclass(frozen=True)
class Progress:
    memory: Memory
    unfinished: bool = False
    failed: bool = False


def digest(stored: Attributes | None) -> str:
    if stored is None:
        return ""
    return hashlib.sha256(repr(sorted(comparable(stored).items())).encode()).hexdigest()[:12]


def health_to_report(
    pods: Mapping[str, Pod], statuses: Mapping[str, str] | None, reports: Mapping[str, Health]
) -> dict[str, bool]:
    """The instances whose custom health is wrong, each with the right value.

    Cloud Map is slow to show an update, so a recent one of ours counts for more than the status that was
    read. If the statuses could not be read, only updates that take traffic away from a pod are sent.
    """

    def is_right(address: str, pod: Pod) -> bool:
        if address in reports:
            return reports[address].healthy == pod.ready
        return pod.ready if statuses is None else statuses.get(address) == health_of(pod)

    return {address: pod.ready for address, pod in pods.items() if not is_right(address, pod)}


def probe_gates(
    pods: Mapping[str, Pod],
    healthy: Collection[str],
    before: Mapping[str, Health],
    now: float,
    delay: float,
    unread: Collection[str] = (),
) -> tuple[dict[str, Health], list[Gate]]:
    """Track how long each gated pod's instance has been healthy or not, and which gates to write.

    A gate is written once its result has held for `delay`. At an address whose health is `unread`, the
    last result is kept and nothing is written.
    """
    waiting = [
        pod
        for pod in pods.values()
        if pod.ready and {"conditionType": GATE} in pod.spec.readiness_gates and pod.condition(GATE) != "True"
    ]
    # Healthy pods go first, so that gates which never open cannot use up all of MOST_PROBES.
    waiting.sort(key=lambda pod: (pod.status.address not in healthy, pod.metadata.uid not in before))
    probes, gates = {}, []
    for pod in waiting[:MOST_PROBES]:
        metadata, result = pod.metadata, pod.status.address in healthy
        last = before.get(metadata.uid)
        if pod.status.address in unread:
            if last:
                probes[metadata.uid] = last
            continue
        probes[metadata.uid] = probe = last if last and last.healthy == result else Health(result, now)
        if now - probe.since >= delay and pod.condition(GATE) != str(result):
            gates.append(Gate(metadata.name, metadata.uid, metadata.resource_version, result))
    return probes, gates


def next_look(plan: Plan, progress: Progress, now: float) -> float | None:
    """Seconds until a pass is due without any event, or None. Sets `troubled_since` for the backoff."""
    memory, poll = progress.memory, plan.poll_interval

    def backed_off(since: float) -> float:
        return max(poll, min(now - since, _LONGEST_WAIT))

    delays = []
    failed = plan.failed or progress.failed
    # Two of Cloud Map's lists can disagree within one pass, so an unfinished clean-up always sets a timer.
    if failed or plan.blocked or plan.cleaning_up:
        memory.troubled_since = now if memory.troubled_since is None else memory.troubled_since
        delays.append(backed_off(memory.troubled_since))
    elif not memory.operations:
        memory.troubled_since = None
    pending = any(operation.service_id not in memory.unread for operation in memory.operations)
    if not failed and (pending or memory.in_doubt or progress.unfinished or plan.release):
        delays.append(poll)
    for probe in memory.probes.values():
        steady_at = probe.since + plan.gate_delay
        if now < steady_at:
            delays.append(min(poll, steady_at - now))
        else:
            delays.append(backed_off(steady_at))
    if memory.verify_health_at is not None:
        delays.append(max(memory.verify_health_at - now, poll))
    return min(delays, default=None)
