"""The activity with which a key compares its record of operations with Temporal's.

Operations report their own ends. The survey finds what they cannot report: that they were terminated, that
they are stuck, or that an earlier workflow of the key started them.
"""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import structlog
from temporalio import activity
from temporalio.api.enums.v1 import EventType
from temporalio.client import Client

from longwatch.activities.announcements import Announcer
from longwatch.client.operations import STUCK_ABORTED, Seen, latest_runs, look_at_all
from longwatch.client.signals import RPC_TIMEOUT
from longwatch.client.visibility import executions_with_prefix, quoted
from longwatch.core.keys import split_id
from longwatch.core.operations import (
    ABORT,
    SURVEY,
    News,
    OperationListing,
    Report,
    Survey,
    SurveyRequest,
    operation_id,
)
from longwatch.core.wire import decode, encode

_OPEN_NEWS: dict[str, News] = {
    "stuck": "stuck",
    "failed": "failed",
    "retrying": "retry",
    "done": "done",
    "cancelled": "gone",
}
# A key wants no more items than this, and the result must fit in one payload.
_MOST_DONE = 10_000

log = structlog.get_logger()


def survey_activity(announcer: Announcer) -> Callable[..., Any]:
    @activity.defn(name=SURVEY)
    async def survey(argument: dict[str, Any]) -> Any:
        heart, request = asyncio.create_task(_beat()), decode(SurveyRequest, argument)
        try:
            result = await _survey(activity.client(), activity.info().workflow_id or "", request)
            for each in (report for report in result.reports if report.news == "terminated"):
                listing = OperationListing(request.controller, request.key, each.operation, each.item)
                await announcer.announce(replace(listing, state="failed", error=each.error))
            return encode(result)
        finally:
            heart.cancel()

    return survey


async def _survey(client: Client, key_id: str, request: SurveyRequest) -> Survey:
    instance, result = split_id(key_id)[0], Survey()
    known = {operation_id(instance, each.operation, each.item): each for each in request.known}
    others = list(request.handed_over)
    if request.adopt:
        since = await _last_gone(client, instance, key_id)
        earlier = [seen async for seen in latest_runs(client, instance, key_id=key_id)]
        for seen in sorted(earlier, key=lambda seen: (not seen.is_open, -seen.started_at))[:_MOST_DONE]:
            listing = seen.listing
            if seen.workflow_id in known or (not seen.is_open and seen.started_at < since):
                continue
            if listing.state == "done":
                result.done.setdefault(listing.operation, {})[listing.item] = listing.digest
            elif listing.state != "cancelled":
                others.append(seen.workflow_id)
    for workflow_id, found in (await look_at_all(client, list(dict.fromkeys([*known, *others])))).items():
        is_ours = found and (found.listing.controller, found.listing.key) == (request.controller, request.key)
        result.reports += await _reports(client, known.get(workflow_id), found if is_ours else None)
    return result


async def _reports(client: Client, known: Report | None, seen: Seen | None) -> list[Report]:
    """What the key should hear of one operation. Nothing if it is as the key believes."""
    if not seen or (known and not seen.is_open and seen.listing.token != known.token):
        return [replace(known, news="terminated", error="its workflow is missing")] if known else []
    listing = seen.listing
    news = _OPEN_NEWS.get(listing.state, "running")
    report = Report(listing.operation, listing.item, news, listing.digest, listing.token, listing.error)
    if news == "stuck" and await _was_aborted(client, seen.workflow_id):
        await client.get_workflow_handle(seen.workflow_id).terminate(reason=STUCK_ABORTED)
        return [replace(report, news=each, error=STUCK_ABORTED) for each in ("terminated", "released")]
    if news == "stuck":
        log.error("operation is stuck", workflow_id=seen.workflow_id, key=listing.key, error=listing.error)
    if news == "failed" and not seen.is_open:
        return [replace(report, news="terminated")]
    return [] if known and known.news == news else [report]


async def _was_aborted(client: Client, workflow_id: str) -> bool:
    """Whether a stuck operation holds an `abort` signal that it cannot handle."""
    aborted = False
    async for event in client.get_workflow_handle(workflow_id).fetch_history_events(rpc_timeout=RPC_TIMEOUT):
        if event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED:
            aborted = False
        aborted |= event.workflow_execution_signaled_event_attributes.signal_name == ABORT
    return aborted


async def _last_gone(client: Client, instance: str, key_id: str) -> float:
    """When the key last returned Gone. What its operations did before then no longer counts."""
    conditions = (f"WorkflowId = {quoted(key_id)}", "ExecutionStatus = 'Completed'")
    async for run in executions_with_prefix(client, instance, key_id, *conditions, page_size=1):
        return (run.close_time or run.start_time).timestamp()
    return 0.0


async def _beat() -> None:
    while True:
        await asyncio.sleep(1)
        activity.heartbeat()
