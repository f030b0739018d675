"""A reboot is done when the node is Ready under a new boot ID.

Its container proves nothing. That exits with 0 before a shutdown that something delays, and with 1 if the
shutdown ends it.
"""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta

from pydantic import AwareDatetime

from longwatch.controllers.rollout.rules.node.records import NodeRecord
from longwatch.controllers.rollout.rules.node.runs import Run, has_ended, is_reboot
from longwatch.controllers.rollout.rules.spec.kinds import NodeKeys
from longwatch.kube import Json, find_condition, is_condition_true, timestamp

# A node that has been away for this long is reported, well before its stage times out.
LATE_AFTER = timedelta(minutes=5)


class Reboot(NodeRecord):
    """A reboot that has been asked for, as stored on the node before its first try.

    Attributes:
        boot_id: The boot that must end. If it is empty, the container's success has to serve.
        agent_id: What the agent knows this reboot by.
        has_run: The container has exited, so the host may go down at any time.
    """

    boot_id: str = ""
    agent_id: str = ""
    since: AwareDatetime
    deadline: AwareDatetime | None = None
    has_run: bool = False

    def timed(self, since: datetime, timeout: timedelta | None) -> "Reboot":
        return self.model_copy(update={"since": since, "deadline": since + timeout if timeout else None})

    def has_happened(self, node: Json) -> bool:
        is_new = bool(self.boot_id) and boot_id(node) not in ("", self.boot_id)
        return is_new and is_condition_true(node, "Ready")

    def is_done(self, node: Json, run: Run | None, now: datetime) -> bool:
        """The agent is left to finish its try in the new boot, so that no stage starts beside it."""
        if not self.boot_id:
            return run is not None and run.outcome == "succeeded" and is_condition_true(node, "Ready")
        is_at_work = run is not None and run.is_running and not run.is_stuck
        return self.has_happened(node) and (not is_at_work or self.has_timed_out(now))

    def is_under_way(self, node: Json, pods: Iterable[Json], now: datetime) -> bool:
        """Whether the host may be down or about to go down. A dead node reads Ready for almost a minute."""
        if self.has_happened(node) or self.has_timed_out(now):
            return False
        has_pod = any(is_reboot(pod) and not has_ended(pod) for pod in pods)
        return self.has_run or has_pod or not is_condition_true(node, "Ready")

    def has_timed_out(self, now: datetime) -> bool:
        return self.deadline is not None and now >= self.deadline

    def is_late(self, now: datetime) -> bool:
        return now >= self._late_at

    def changes_in(self, now: datetime) -> timedelta | None:
        """How long until it is late, or else until it times out."""
        return min((at - now for at in (self._late_at, self.deadline) if at and at > now), default=None)

    def describe(self, node: Json) -> str:
        """What the node still has to do."""
        if not is_condition_true(node, "Ready"):
            return "the node to be Ready"
        return "a new boot ID" if self.boot_id == boot_id(node) else "the reboot's container to succeed"

    def describe_lateness(self, node: Json) -> str:
        limit = f", and fails at {timestamp(self.deadline)}" if self.deadline else ""
        return f"the reboot has waited since {timestamp(self.since)} for {self.describe(node)}{limit}"

    @property
    def _late_at(self) -> datetime:
        half = (self.deadline - self.since) / 2 if self.deadline else LATE_AFTER
        return self.since + min(half, LATE_AFTER)


def boot_id(node: Json) -> str:
    return str(((node.get("status") or {}).get("nodeInfo") or {}).get("bootID") or "")


def ready_changed_at(node: Json) -> datetime | None:
    ready = find_condition((node.get("status") or {}).get("conditions"), "Ready") or {}
    return datetime.fromisoformat(at) if (at := ready.get("lastTransitionTime")) else None


def is_overdue(node: Json, now: datetime) -> bool:
    """Whether the node has not been Ready for long."""
    return not is_condition_true(node, "Ready") and now - (ready_changed_at(node) or now) >= LATE_AFTER


def boot_id_before(node: Json, run: Run | None, picked_at: str | None) -> str:
    """For a reboot that 0.2.0 or NVIDIA's operator began: the boot ID, if the node cannot have rebooted yet.

    Every reboot shows as a change of the Ready condition, and restarts the container.
    """
    began, changed = run.obj["metadata"]["creationTimestamp"] if run else picked_at, ready_changed_at(node)
    if not began or not changed or not is_condition_true(node, "Ready") or (run and run.restarts):
        return ""
    return boot_id(node) if changed < datetime.fromisoformat(began) else ""


def earlier_reboots(annotations: Mapping[str, str], keys: NodeKeys) -> list[str]:
    """The agent reboots once for each of these ids, and later only succeeds, as after a reset of the node."""
    return annotations.get(keys.rebooted, "").split()
