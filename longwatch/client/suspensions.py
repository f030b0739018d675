"""Suspending every key of a controller or of an instance, including the keys that appear later.

Signalling each key would miss the ones that are started meanwhile. So the suspension is recorded once, in
Temporal, and workers check that record before they start a step.

The record is the history of one workflow on a task queue that no worker polls. Each change is a signal,
so changes need no worker, and two at once cannot overwrite each other. The signal's name holds the
controller, so a client that lacks the workers' codec can still read the record.
"""

from collections.abc import Mapping
from datetime import timedelta

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client

from longwatch.client.signals import RPC_TIMEOUT, at_once, describe_if_any, is_open, signal_if_open
from longwatch.client.stuck import converter_for
from longwatch.client.visibility import memo_of, open_executions, open_operation_executions
from longwatch.core.keys import split_id
from longwatch.core.wire import RECONCILE, RESUME, SUSPEND, encode
from longwatch.core.wire.keys import Cause, Wake
from longwatch.records.store import Suspension as Suspension
from longwatch.workflows.inputs import read_reason

# Stands in place of a controller's name.
WHOLE_INSTANCE = ""
# A worker starts steps for this many seconds after it has read the record. A suspension therefore holds
# everywhere this long after it was recorded. Commands and workers of different releases must agree on it.
LEASE = 5.0


def record_id(instance: str) -> str:
    """The id of the workflow that holds the record, which is also the name of its task queue."""
    return f"{instance}~suspensions"


def covering(suspensions: Mapping[str, Suspension], controller: str) -> Suspension | None:
    """The suspension that applies to a controller's keys, if one does."""
    return suspensions.get(WHOLE_INSTANCE) or suspensions.get(controller)


def state_under(suspensions: Mapping[str, Suspension], controller: str, state: str) -> str:
    """The state to show for a key that reports `state`. It hides nothing that a resume would not end."""
    is_held = state not in ("stuck", "unknown", "ended", "gone") and covering(suspensions, controller)
    return "suspended" if is_held else state


async def record_change(client: Client, instance: str, signal: str, controller: str, reason: str) -> None:
    """Add `suspend` or `resume` to the record, for one controller or for WHOLE_INSTANCE."""
    await client.start_workflow(
        "longwatch-suspensions",
        id=record_id(instance),
        task_queue=record_id(instance),
        start_signal=f"{signal} {controller}".strip(),
        start_signal_args=[reason],
        static_summary="The record of `longwatch suspend --all`. It needs no worker.",
        rpc_timeout=RPC_TIMEOUT,
    )


async def read_suspensions(client: Client, instance: str) -> Mapping[str, Suspension]:
    """The suspensions that are in force, by controller."""
    record = SuspensionRecord(client, instance)
    await record.read(RPC_TIMEOUT)
    return record.in_force


class SuspensionRecord:
    """Reads the record, and fetches its history again only when that has grown."""

    def __init__(self, client: Client, instance: str) -> None:
        self._client, self._id = client, record_id(instance)
        self._version: object = None
        self.in_force: dict[str, Suspension] = {}
        # The controller and the time of each `suspend`, also of those that have ended.
        self._ever: set[tuple[str, float]] = set()

    def knows(self, suspension: Suspension) -> bool:
        """Whether this suspension is in force here or was ended here, and so has not been lost."""
        return (
            suspension.controller in self.in_force or (suspension.controller, suspension.since) in self._ever
        )

    async def read(self, timeout: timedelta) -> None:
        execution = await describe_if_any(self._client.get_workflow_handle(self._id), timeout)
        if not execution or not is_open(execution):
            self.in_force, self._ever, self._version = {}, set(), None
        elif (version := (execution.run_id, execution.history_length)) != self._version:
            await self._read_history(execution.run_id, timeout)
            self._version = version

    async def _read_history(self, run_id: str, timeout: timedelta) -> None:
        events: dict[str, HistoryEvent] = {}
        ever = set()
        handle = self._client.get_workflow_handle(self._id, run_id=run_id)
        async for event in handle.fetch_history_events(rpc_timeout=timeout):
            name = event.workflow_execution_signaled_event_attributes.signal_name
            signal, _, controller = name.partition(" ")
            if signal == SUSPEND:
                events[controller] = event
                ever.add((controller, _time_of(event)))
            elif signal == RESUME:
                events.pop(controller, None)
        in_force = {
            controller: Suspension(controller, _time_of(event), await self._reason(event))
            for controller, event in events.items()
        }
        self.in_force, self._ever = in_force, ever

    async def _reason(self, event: HistoryEvent) -> str:
        payloads = event.workflow_execution_signaled_event_attributes.input.payloads
        try:
            return read_reason(await converter_for(self._client, self._id).decode(payloads))
        except Exception:
            # The suspension holds even if this client lacks the codec that encoded its reason.
            return ""


def _time_of(event: HistoryEvent) -> float:
    return event.event_time.ToMilliseconds() / 1000


async def wake_held(
    client: Client, instance: str, controller: str, remaining: Mapping[str, Suspension], reason: str
) -> list[str]:
    """Wake the held keys of a controller, or of the instance, unless a remaining suspension covers them.

    Returns the keys that have a suspension of their own, each as `controller key`. Those stay suspended,
    because the signal that is sent here is `reconcile` and not `resume`. This only saves time: a held key
    also tries its step again on a backoff, so one that a lagging list misses still carries on.
    """
    held, by_hand = set(), set()
    async for execution in open_executions(client, instance, controller or None):
        name, listing = split_id(execution.id)[1], await memo_of(execution)
        if listing.state == "suspended" and not listing.held:
            by_hand.add(f"{name} {listing.key}")
        # A held key is in mid-pass. Its memo stops saying `held` while it tries its step again.
        elif (listing.running_since or listing.state == "unknown") and not covering(remaining, name):
            held.add(execution.id)
    held |= {execution.id async for execution in open_operation_executions(client, instance)}
    wake = encode(Wake([Cause("resume", reason)]))
    await at_once(lambda workflow_id: signal_if_open(client, workflow_id, RECONCILE, wake), list(held))
    return sorted(by_hand)
