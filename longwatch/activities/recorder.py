"""The activities with which keys and operations keep their records."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from longwatch.activities.events import Announcer
from longwatch.activities.heartbeats import Confirmation, beating
from longwatch.activities.operation_step import behind_error
from longwatch.activities.runner import StepRunner, WrongCluster
from longwatch.activities.survey import Surveyor, report_of
from longwatch.client.gate import Gate
from longwatch.client.old_operations import record_by_id
from longwatch.client.operations import RESTORED, look_at
from longwatch.client.signals import at_once
from longwatch.core.text import one_line
from longwatch.core.wire import decode, encode
from longwatch.core.wire.operations import (
    ABORT,
    CLAIM,
    ENDED,
    FORGET,
    PROGRESS,
    RECORD,
    SURVEY,
    Attempt,
    ClaimRequest,
    Claims,
    ForgetRequest,
    Milestones,
    OperationListing,
    Recorded,
    RecordRequest,
    StartRequest,
    SurveyRequest,
    operation_id,
)
from longwatch.kube import Forbidden, KubeError, Unreadable
from longwatch.records import operations as rules
from longwatch.records import results
from longwatch.records.operations import Behind, Record
from longwatch.records.store import Store


class Recorder:
    """`wake` asks for a pass over a controller's key, and says whether the instance has that controller."""

    def __init__(
        self,
        client: Client,
        instance: str,
        store: Store,
        gate: Gate,
        runner: StepRunner,
        announcer: Announcer,
        wake: Callable[[str, str], bool],
    ) -> None:
        self._client, self._instance, self._store, self._gate = client, instance, store, gate
        self._runner, self._announcer, self._wake = runner, announcer, wake

    @activity.defn(name=SURVEY)
    async def survey(self, argument: dict[str, Any]) -> Any:
        request = decode(SurveyRequest, argument)
        async with self._allowed(request.cluster):
            result = await Surveyor(self._client, self._instance, self._store, request).run()
            ended = {(one.operation, one.item) for one in request.known if one.news != "running"}
            for each in result.reports:
                if each.news == "terminated" and not each.lost and (each.operation, each.item) not in ended:
                    listing = OperationListing(request.controller, request.key, each.operation, each.item)
                    await self._announcer.announce(replace(listing, state="failed", error=each.error))
            return encode(result)

    @activity.defn(name=PROGRESS)
    async def progress(self, workflow_ids: list[str]) -> list[str]:
        async def describe(workflow_id: str) -> str:
            seen = await look_at(self._client, workflow_id)
            if not seen or not seen.is_open:
                return "ended"
            state = "" if seen.listing.state == "running" else seen.listing.state
            waiting_for = seen.waiting_for and f"waiting for {seen.waiting_for}"
            return one_line(
                ", ".join(filter(None, (state, seen.listing.step, waiting_for))) or "running", 200
            )

        with beating():
            return await at_once(describe, workflow_ids)

    @activity.defn(name=CLAIM)
    async def claim(self, argument: dict[str, Any]) -> Any:
        request = decode(ClaimRequest, argument)
        attempts, claims = [start.attempt for start in request.starts], Claims()
        async with self._allowed(request.cluster):
            own = await self._store.of_key(attempts[0].controller, attempts[0].key, "running", "failed")
            counted = {*request.known.items(), *((self._id(one), one.token) for one in attempts)}
            if any((self._id(one.attempt), one.attempt.token) not in counted for one in own):
                return encode(Claims(is_behind=True))
            held = {one.attempt.item for one in own if one.attempt.operation == attempts[0].operation}
            for other in await self._store.of_items(attempts, "running", "failed"):
                if other.attempt.item not in held and await self._is_served(other.attempt):
                    claims.taken.append(other.attempt.item)

            async def claim(start: StartRequest) -> None:
                if start.was_taken and self._id(start.attempt) not in request.known:
                    await self._end_orphan(start.attempt)
                elif self._id(start.attempt) in request.known and not start.retry:
                    await self._note_termination(start.attempt)
                record = await self._store.change(
                    start.attempt, partial(rules.claimed, start=start, now=request.at)
                )
                if (record.attempt.token, record.state) != (start.attempt.token, "running"):
                    claims.refused.append(await report_of(self._client, record))

            await at_once(
                claim, [start for start in request.starts if start.attempt.item not in claims.taken]
            )
            return encode(claims)

    @activity.defn(name=FORGET)
    async def forget(self, argument: dict[str, Any]) -> None:
        request = decode(ForgetRequest, argument)

        async def let_go(attempt: Attempt) -> None:
            await self._store.change(
                attempt, lambda one: rules.ended(one, attempt, Milestones(), "cancelled", "")
            )

        def is_needless(record: Record) -> bool:
            is_a_past_failure = record.state == "cancelled" and not record.needs_retry
            return record.state == "done" or (request.done is None and is_a_past_failure)

        async def forget(attempt: Attempt) -> None:
            await self._store.change(attempt, lambda one: None if one and is_needless(one) else one)

        async with self._allowed(request.cluster):
            await at_once(let_go, request.closed)
            key = (request.controller, request.key)
            if request.done is None:
                ended = await self._store.of_key(*key, "done", "cancelled")
                await at_once(forget, [record.attempt for record in ended if is_needless(record)])
            else:
                await at_once(
                    forget,
                    [Attempt(*key, name, item) for name, items in request.done.items() for item in items],
                )

    @activity.defn(name=RECORD)
    async def record(self, argument: dict[str, Any]) -> Any:
        request = decode(RecordRequest, argument)
        listing = request.listing
        async with self._allowed(request.cluster, patient=True):
            if not listing.recorded:
                await record_by_id(self._client, self._store, self._id(listing.attempt))
            converter = self._client.data_converter
            rule = partial(_updated, request=request, result=await results.pack(converter, listing.result))
            if request.holds and not await self._store.get(listing.attempt):
                await self._store.release(listing.attempt, request.holds)
            record = await self._store.change(listing.attempt, rule)
            recorded = Recorded(listing.state, listing.error, result=listing.result)
            if record and record.attempt.token == listing.token:
                result = await results.unpack(converter, record.result)
                recorded = Recorded(record.state, record.error, record.needs_retry, record.once_steps, result)
            if request.announce:
                with suppress(KubeError):
                    await self._announcer.announce(
                        replace(listing, state="done", error="") if recorded.state == "done" else listing
                    )
            return encode(recorded)

    @asynccontextmanager
    async def _allowed(self, cluster: str, *, patient: bool = False) -> AsyncIterator[None]:
        """Unless it is `patient`, the activity fails for good on what only a person can mend."""
        with beating():
            try:
                await self._runner.own_cluster(cluster)
                if refusal := await self._gate.why_not(None, None, records=True):
                    raise Forbidden(refusal.reason)
                await Confirmation().confirm()
                yield
            except Behind as error:
                raise behind_error(error) from None
            except KubeError as error:
                is_final = not patient and isinstance(error, Forbidden | Unreadable | WrongCluster)
                benign = ApplicationErrorCategory.BENIGN
                raise ApplicationError(str(error), non_retryable=is_final, category=benign) from None

    async def _note_termination(self, attempt: Attempt) -> None:
        """No timer checks on a failed operation, so its key may not know that someone has terminated it."""
        seen = await look_at(self._client, self._id(attempt))
        if seen and not seen.is_open and not seen.was_lost and seen.listing.state == "failed":
            rule = partial(
                rules.ended,
                attempt=seen.listing.attempt,
                reached=Milestones([ABORT]),
                state="failed",
                error=seen.listing.error,
            )
            await self._store.change(attempt, lambda record: record and rule(record))

    async def _end_orphan(self, attempt: Attempt) -> None:
        """A restore can bring back a run of this key that neither the key nor a record knows."""
        seen = await look_at(self._client, self._id(attempt))
        is_own = seen and (seen.listing.controller, seen.listing.key) == (attempt.controller, attempt.key)
        if seen and is_own and seen.is_open and seen.listing.recorded and seen.listing.state not in ENDED:
            await seen.terminate(self._client, RESTORED)

    async def _is_served(self, attempt: Attempt) -> bool:
        """Whether another key still looks after this attempt. After a loss, that key is told to do so."""
        seen = await look_at(self._client, self._id(attempt))
        return bool(seen and seen.is_open) or self._wake(attempt.controller, attempt.key)

    def _id(self, attempt: Attempt) -> str:
        return operation_id(self._instance, attempt.operation, attempt.item)


def _updated(record: Record | None, request: RecordRequest, result: str) -> Record | None:
    listing = request.listing
    if listing.state in ("failed", "done", "cancelled"):
        return rules.ended(record, listing.attempt, request.reached, listing.state, listing.error, result)  # type: ignore[arg-type]
    return rules.advanced(record, listing.attempt, request.reached)
