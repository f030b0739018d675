"""Gives a record to each operation that 0.2.0 started, from what its history shows."""

from dataclasses import replace

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from longwatch.client.operations import Seen, look_at, operation_from_memo, stops_in
from longwatch.client.signals import RPC_TIMEOUT
from longwatch.client.stuck import converter_for
from longwatch.client.visibility import open_operation_executions
from longwatch.core.step_types import default_summary
from longwatch.core.wire import decode
from longwatch.core.wire.operations import ABORT, ALL_SUSPENDED, ENDED, OperationStep, once_name
from longwatch.records import results
from longwatch.records.operations import Once, Record
from longwatch.records.store import Store


async def record_all(client: Client, instance: str, store: Store) -> None:
    """This covers the operations that no key asks about, as under a suspension."""
    async for execution in open_operation_executions(client, instance):
        if not (await operation_from_memo(execution)).listing.recorded:
            await record_by_id(client, store, execution.id)


async def record_by_id(client: Client, store: Store, workflow_id: str) -> Record | None:
    seen = await look_at(client, workflow_id)
    if not seen or seen.listing.state in ("unknown", "done", "cancelled"):
        return None
    return await with_record(client, store, seen, await store.get(seen.listing.attempt))


async def with_record(client: Client, store: Store, seen: Seen, known: Record | None) -> Record | None:
    """The item's record, which is made or completed first if a worker of 0.2.0 has left it behind."""
    listing = seen.listing

    def is_left_behind(record: Record | None) -> bool:
        if record is None or record.attempt.token != listing.token:
            return record is None or record.since < seen.started_at
        return record.state == "running" and listing.state in ("failed", "retrying")

    if listing.recorded or listing.state in ENDED or not is_left_behind(known):
        return known
    found = await _from_history(client, seen)

    def complete(record: Record | None) -> Record | None:
        same = record.once if record and record.attempt.token == listing.token else {}
        return replace(found, once=found.once | same) if is_left_behind(record) else record

    return await store.change(listing.attempt, complete)


async def unrecorded_once_steps(client: Client, seen: Seen) -> dict[str, str]:
    """The summary of each `once` step that a worker of 0.2.0 scheduled in the item's last run."""
    found = await _once_steps(client, seen, await _events(client, seen.workflow_id, None))
    return {name: once.summary for name, once in found.items()}


async def _from_history(client: Client, seen: Seen) -> Record:
    listing = seen.listing
    has_failed = listing.state in ("failed", "retrying")
    events = await _events(client, seen.workflow_id, None)
    earlier = (
        events[0].workflow_execution_started_event_attributes.continued_execution_run_id if events else ""
    )
    # A failed operation waits in a run of its own, and its steps are in the one before.
    steps = await _events(client, seen.workflow_id, earlier) if has_failed and seen.is_open else events
    has_abort, is_suspended = stops_in(events)
    was_aborted = listing.error.startswith("aborted") or not seen.is_open or has_abort
    return Record(
        listing.attempt,
        seen.started_at,
        "failed" if has_failed else "running",
        listing.error if has_failed else "",
        [ABORT] if was_aborted else [],
        suspended=is_suspended,
        once=await _once_steps(client, seen, steps) if steps else {"": Once("(its history has expired)")},
    )


async def _once_steps(client: Client, seen: Seen, events: list[HistoryEvent]) -> dict[str, Once]:
    converter = converter_for(client, seen.workflow_id)
    turned_away = {
        failed.scheduled_event_id
        for failed in (event.activity_task_failed_event_attributes for event in events)
        if failed.failure.application_failure_info.type == ALL_SUSPENDED
    }
    completed = {
        done.scheduled_event_id: done.result.payloads
        for done in (event.activity_task_completed_event_attributes for event in events)
    }
    found: dict[str, Once] = {}
    for event in events:
        scheduled = event.activity_task_scheduled_event_attributes
        if not scheduled.input.payloads or event.event_id in turned_away:
            continue
        request = (await converter.decode(scheduled.input.payloads))[0]
        # A step that a later release scheduled records itself.
        if (
            isinstance(request, dict)
            and request.get("mode") == "once"
            and not decode(OperationStep, request).once
        ):
            step = scheduled.activity_type.name.rpartition(".")[2]
            value = (*await converter.decode(completed.get(event.event_id, [])), None)[0]
            result = await results.pack(client.data_converter, value)
            found[once_name(step, found)] = Once(default_summary(step), result=result)
    return found


async def _events(client: Client, workflow_id: str, run_id: str | None) -> list[HistoryEvent]:
    """Empty if the run is past Temporal's retention."""
    try:
        handle = client.get_workflow_handle(workflow_id, run_id=run_id)
        return [event async for event in handle.fetch_history_events(rpc_timeout=RPC_TIMEOUT)]
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        return []
