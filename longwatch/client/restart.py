"""Replacing a key's workflow with a new run, which has an empty history and keeps the key's state."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import Any

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import WorkflowExecutionDescription, WorkflowQueryFailedError
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError

from longwatch.client.keys import RemoteKey, Undecodable
from longwatch.client.operations import latest_runs, stops_in
from longwatch.client.signals import RPC_TIMEOUT, signal_if_open, start_and_signal
from longwatch.client.stuck import converter_for, why_stuck
from longwatch.client.visibility import memo_of
from longwatch.core.wire import RECONCILE, RESUME, SUSPEND, decode
from longwatch.core.wire.keys import CARRIED, KeyState, Listing, Start
from longwatch.core.wire.operations import HOLD
from longwatch.workflows.inputs import read_start


@dataclass
class Handover:
    """What the new run starts with."""

    start: Start
    state: KeyState
    # What could not be kept, in words.
    lost: list[str] = field(default_factory=list)


async def prepare_restart(remote: RemoteKey, execution: WorkflowExecutionDescription) -> Handover:
    """Collect the key's state from its workflow or, if that cannot answer, from its history and memo.

    This changes nothing. Raises Undecodable if a codec hides the state, which a restart would lose.
    """
    start, listing = await _first_input(remote, execution), await memo_of(execution)
    if current := await _ask_workflow(remote, execution):
        handover = Handover(current, current.state or KeyState())
    else:
        handover = _from_memo(start, listing)
    state = handover.state
    if state.running or listing.running_since:
        handover.lost.append("the pass that was under way; its last step may still finish")
    state.running, state.timer_at, state.held = None, None, False
    return handover


async def restart(
    remote: RemoteKey, execution: WorkflowExecutionDescription, workflow: Any, handover: Handover, reason: str
) -> bool:
    """End the old run and start the new one in a single request. Returns whether the key is suspended.

    The new run starts suspended, and is resumed if the old one turns out not to have been. That is known
    only after the old run has ended, because Temporal keeps a signal out of the history for as long as a
    workflow task is under way, which in a stuck workflow is nearly always.
    """
    state = replace(handover.state, suspended=True, unrecorded=False)
    await _replace_run(remote, workflow, replace(handover.start, state=state), reason)
    suspended = handover.state.suspended
    async for event in _events(remote, execution):
        signal = event.workflow_execution_signaled_event_attributes.signal_name
        if signal in (SUSPEND, RESUME):
            suspended = signal == SUSPEND
    if suspended:
        await remote.handle.signal(SUSPEND, reason, rpc_timeout=RPC_TIMEOUT)
        await _hold_operations(remote)
    else:
        await remote.handle.signal(RESUME, {"reason": reason, "restart": True}, rpc_timeout=RPC_TIMEOUT)
    return suspended


async def restart_at_once(
    remote: RemoteKey, execution: WorkflowExecutionDescription, handover: Handover, reason: str
) -> None:
    """Restart a key in one request, so that a failure cannot leave it suspended."""
    _, was_told = stops_in([event async for event in _events(remote, execution)])
    suspended = handover.state.suspended or was_told
    state = replace(handover.state, suspended=suspended, unrecorded=suspended)
    await _replace_run(remote, execution.workflow_type, replace(handover.start, state=state), reason)


async def _replace_run(remote: RemoteKey, workflow: Any, start: Start, reason: str) -> None:
    key = (remote.client, remote.instance, remote.controller)
    await start_and_signal(
        *key, workflow, start, RECONCILE, reason, WorkflowIDConflictPolicy.TERMINATE_EXISTING
    )


async def _hold_operations(remote: RemoteKey) -> None:
    """A stuck key cannot pass a suspension on, and the new run learns of its operations only in a pass."""
    async for seen in latest_runs(remote.client, remote.instance, key_id=remote.handle.id):
        if seen.is_open:
            await signal_if_open(remote.client, seen.workflow_id, HOLD, remote.key, True)


async def _ask_workflow(remote: RemoteKey, execution: WorkflowExecutionDescription) -> Start | None:
    if await why_stuck(remote.client, execution.id):
        return None
    try:
        return decode(Start, await remote.handle.query(CARRIED, rpc_timeout=RPC_TIMEOUT))
    except (WorkflowQueryFailedError, RPCError):
        return None


def _from_memo(start: Start, listing: Listing) -> Handover:
    """Bring the state that the run began with up to date, as far as the memo allows."""
    state = start.state or KeyState()
    handover, first = Handover(start, state), state.passes + 1
    if listing.details is not None:
        state.details = listing.details
    if listing.passes >= first:
        passes = f"pass {first}" if listing.passes == first else f"passes {first} to {listing.passes}"
        handover.lost.append(f"the record of {passes}, which is in the old run's history")
        if listing.details is None:
            handover.lost.append(f"whatever the controller remembered in {passes}")
        state.passes = listing.passes
    return handover


async def _first_input(remote: RemoteKey, execution: WorkflowExecutionDescription) -> Start:
    first = await anext(_events(remote, execution))
    converter = converter_for(remote.client, execution.id)
    try:
        arguments = await converter.decode(first.workflow_execution_started_event_attributes.input.payloads)
        await execution.memo()
    except Exception as error:
        raise Undecodable(f"the state of {remote}", error) from None
    try:
        return read_start(arguments, execution.id)
    except ValueError:
        # It was started by hand with an input that it refused, so it never had a state.
        return Start(remote.key)


def _events(remote: RemoteKey, execution: WorkflowExecutionDescription) -> AsyncIterator[HistoryEvent]:
    handle = remote.client.get_workflow_handle(execution.id, run_id=execution.run_id)
    return handle.fetch_history_events(rpc_timeout=RPC_TIMEOUT)
