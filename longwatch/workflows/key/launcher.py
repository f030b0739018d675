"""A key's side of its operations: starting them as child workflows, steering them and hearing of their ends.

A start is a command of the key's workflow, so Temporal records it together with the ledger entry that
counts it. No crash can leave an operation running that the key does not know of. The ledger is lost or goes
back with Temporal's data, so before each start the key also claims the operation's record in the cluster.
"""

import asyncio
import math
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import asdict, replace
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, FailureError, TerminatedError, WorkflowAlreadyStartedError

from longwatch.core.keys import split_id
from longwatch.core.outcomes import StepFailed
from longwatch.core.pass_summary import add_effects
from longwatch.core.text import code_span, first_and_count, one_line
from longwatch.core.wire import MEMO, decode, encode
from longwatch.core.wire.keys import Cause, Effects, KeyState, Start, Verdict
from longwatch.core.wire.operations import (
    CANCEL,
    CLAIM,
    DISMISS,
    FORGET,
    HOLD,
    PROGRESS,
    RESTART,
    SURVEY,
    Attempt,
    Cancellation,
    ClaimRequest,
    Claims,
    ForgetRequest,
    Ledger,
    LedgerEntry,
    News,
    OperationStart,
    OperationStates,
    Report,
    StartRequest,
    Survey,
    SurveyRequest,
    operation_id,
    operations_queue,
)
from longwatch.workflows import search_attributes
from longwatch.workflows.key import ledger as rules
from longwatch.workflows.key.schedule import backoff
from longwatch.workflows.operation.status import listing_of
from longwatch.workflows.operation.workflow import Operation, input_model

# Replay depends on these limits: change one only behind `workflow.patched`.
# More commands than this wait for the next pass, which keeps each pass's history and messages small.
_COMMANDS_PER_PASS = 100
_INPUT_BYTES_PER_PASS = 1024 * 1024
_HOLDS_AT_ONCE = 50
# A terminated or stuck operation tells nobody, so a key with running ones checks on them this often.
_SURVEY_INTERVAL = 60.0
# A cancelled one that is still running after its grace period is checked on this often.
_OVERDUE_INTERVAL = 2.0
# A key reads the progress of this many operations in a second, at most.
_PROGRESS_RATE = 20
_LONGEST_WAIT_FOR_A_TAKEN_ITEM = 15.0
# The causes of a pass that checks on them in any case.
_THOROUGH = {"manual", "start", "resync"}


class Launcher:
    def __init__(self, start: Start, state: KeyState, wake: Callable[[list[Cause]], None]) -> None:
        self._start, self._state, self._wake = start, state, wake
        self._one_at_a_time = asyncio.Lock()
        self._record = state.operations
        self._instance, self._controller, _ = split_id(workflow.info().workflow_id)
        self._commands = self._input_bytes = 0
        self._pass_began = 0.0
        self._just_started: set[str] = set()
        self._handed_over: list[str] = []
        # By operation: until when it is reused, and the text for each token.
        self._progress: dict[str, tuple[float, dict[str, str]]] = {}
        if not workflow.info().continued_run_id:
            # A record that `reconcile --restart` handed over may be out of date, so Temporal's is used.
            self._record.surveyed_at = None
            self._handed_over = [
                operation_id(self._instance, name, item) for name, item, _ in self._entries()
            ]
            for ledger in self._record.ledgers.values():
                ledger.open.clear()

    def begin_pass(self) -> None:
        reports, self._record.reports = self._record.reports, []
        if self._cast_doubt_on_the_ledger(reports) and self._record.surveyed_at:
            self._record.surveyed_at = 0.0
        self._take(reports)
        self._pass_began, self._just_started = workflow.time(), set()
        self._commands = self._input_bytes = 0

    async def states(self, operation: type[Operation[Any]]) -> OperationStates:
        async with self._one_at_a_time:
            ledger = await self._ledger(operation)
            await self._stand_in(operation, (item for item, entry in ledger.open.items() if not entry.lost))
        lost = {item: rules.Wanted(None, "", 0) for item, entry in sorted(ledger.open.items()) if entry.lost}
        results = dict(sorted(ledger.results.items()))
        return replace(rules.states(ledger, lost), done=sorted(ledger.done), results=results)

    async def progress(self, operation: type[Operation[Any]]) -> dict[str, str]:
        name, entries = operation.__name__, self._record.ledgers[operation.__name__].open
        tokens = {item: entry.token for item, entry in sorted(entries.items()) if entry.state != "failed"}
        begun = [item for item in tokens if tokens[item] not in self._just_started]
        until, texts = self._progress.get(name, (0.0, {}))
        if begun and workflow.time() >= until:
            ids = [operation_id(self._instance, name, item) for item in begun]
            found = await self._ask(PROGRESS, ids, "Read the operations' progress")
            texts = {tokens[item]: text for item, text in zip(begun, found, strict=True)}
            self._progress[name] = (workflow.time() + len(begun) / _PROGRESS_RATE, texts)
        return {item: texts.get(token, "starting") for item, token in tokens.items()}

    async def is_idle(self) -> bool:
        """Whether the key has no operation that is running or has failed."""
        async with self._one_at_a_time:
            if self._has_operations() and not self._trusts_the_ledger():
                await self._survey(with_done=True)
            return not self._entries()

    async def cancel(self, operation: type[Operation[Any]], item: str, reason: str, grace: timedelta) -> None:
        async def tell(entry: LedgerEntry) -> None:
            await self._signal(operation.__name__, item, CANCEL, encode(Cancellation(reason, deadline)))
            # If its workflow has closed, the survey at the deadline finds out how.
            entry.deadline = deadline

        async with self._one_at_a_time:
            entry = (await self._ledger(operation)).open.get(item)
            deadline = workflow.time() + grace.total_seconds()
            is_due = entry and entry.state != "failed" and deadline < (entry.deadline or math.inf)
            if entry and is_due and not self._state.suspended:
                await _all_of([tell(entry)])

    async def operate(
        self,
        operation: type[Operation[Any]],
        wanted: Mapping[str, rules.Wanted],
        effects: Effects,
        **options: Any,
    ) -> OperationStates:
        # A claim takes time, and a second call meanwhile would give the same places away.
        async with self._one_at_a_time:
            await _all_of([self._operate(operation, wanted, effects, **options)])
            return rules.states(self._record.ledgers[operation.__name__], wanted)

    async def _operate(
        self,
        operation: type[Operation[Any]],
        wanted: Mapping[str, rules.Wanted],
        effects: Effects,
        **options: Any,
    ) -> OperationStates:
        name, ledger = operation.__name__, await self._ledger(operation)
        unwanted = [item for item in ledger.done if item not in wanted]
        if unwanted and ledger.keeps_records:
            await self._forget(done={name: unwanted})
        rules.forget_unwanted(ledger, wanted)
        decision = rules.decide(ledger, wanted, workflow.time(), **options)
        if self._state.suspended:
            decision = rules.Decision()
        dismissals = self._within_budget(decision.dismiss, {})
        starts = [self._attempt(name, item, wanted) for item in self._within_budget(decision.start, wanted)]
        if starts:
            starts = await self._claim(operation, starts)
        commands = [self._dismiss(name, item) for item in dismissals]
        for attempt in starts:
            failed, ledger.open[attempt.item] = (
                ledger.open.get(attempt.item),
                LedgerEntry(attempt.digest, attempt.token),
            )
            rules.forget_done(ledger, attempt.item)
            self._just_started.add(attempt.token)
            commands.append(self._launch(operation, attempt, wanted.get(attempt.item), failed, effects))
        await _all_of(commands)
        # A lost operation that is wanted is only waiting for its turn.
        await self._stand_in(operation, (i for i, e in ledger.open.items() if not e.lost or i not in wanted))
        return rules.states(ledger, wanted)

    async def conclude(self, verdict: Verdict, effects: Effects, causes: Iterable[Cause]) -> Verdict:
        """The outcome of a pass, given the state of the key's operations."""
        if not self._has_operations():
            return verdict
        try:
            if self._survey_is_due(kinds := {cause.kind for cause in causes}):
                await self._survey(with_done=bool(kinds & _THOROUGH))
            if verdict.outcome == "gone":
                verdict = await self._wind_up(verdict)
        except StepFailed as error:
            return Verdict("failed", str(error))
        if verdict.outcome == "gone":
            return verdict
        faults = rules.faults_of(self._entries())
        add_effects(effects, faults)
        if faults.faults and verdict.outcome == "done":
            first = faults.faults[0]
            message = first_and_count([f"{first.object}: {first.message}"], len(faults.faults))
            verdict = Verdict("stalled", message)
        delays = [delay for delay in (verdict.after, self._next_check()) if delay is not None]
        return replace(verdict, after=min(delays, default=None))

    async def _wind_up(self, gone: Verdict) -> Verdict:
        """Cancel the operations of a key that is gone. It completes only once they have cleaned up."""
        unaware = [(name, item) for name, item, entry in self._entries() if not entry.dismissed]
        await _all_of([self._dismiss(*each) for each in unaware[:_COMMANDS_PER_PASS]])
        if len(unaware) > _COMMANDS_PER_PASS:
            self._wake([Cause("operation", "more operations to cancel")])
        if remaining := len(self._entries()):
            return Verdict("again", f"waiting for operations to clean up: {remaining}")
        await self._forget_all_done()
        return gone

    async def _forget_all_done(self) -> None:
        await self._forget(done=None)
        for ledger in self._record.ledgers.values():
            ledger.done.clear()
            ledger.results.clear()

    async def forward_suspension(self) -> None:
        """Runs for as long as the workflow, so that a suspension reaches operations even in mid-pass."""

        def unaware() -> list[tuple[str, str, LedgerEntry]]:
            entries = self._entries()
            return [e for e in entries if e[2].state == "running" and e[2].held != self._state.suspended]

        async def tell(name: str, item: str, entry: LedgerEntry, held: bool) -> None:
            # If the run continues as new before the answer comes, the next run must send the signal again.
            entry.held = None
            await self._signal(name, item, HOLD, held)
            entry.held = held

        while True:
            await workflow.wait_condition(lambda: bool(unaware()))
            await asyncio.gather(*(tell(*each, self._state.suspended) for each in unaware()[:_HOLDS_AT_ONCE]))

    def _has_operations(self) -> bool:
        return bool(self._record.ledgers or self._start.operations)

    def _cast_doubt_on_the_ledger(self, reports: list[Report]) -> bool:
        return any(report.behind or report.news == "terminated" for report in reports)

    def _trusts_the_ledger(self) -> bool:
        return bool(self._record.surveyed_at)

    def _entries(self) -> list[tuple[str, str, LedgerEntry]]:
        ledgers = self._record.ledgers.items()
        return [(name, item, entry) for name, ledger in ledgers for item, entry in ledger.open.items()]

    def _take(self, reports: Iterable[Report]) -> None:
        for report in reports:
            rules.take_report(self._record.ledgers.setdefault(report.operation, Ledger()), report)

    def _within_budget(self, items: list[str], wanted: Mapping[str, rules.Wanted]) -> list[str]:
        for position, item in enumerate(items):
            if self._commands >= _COMMANDS_PER_PASS or self._input_bytes >= _INPUT_BYTES_PER_PASS:
                self._wake([Cause("operation", "more operations to start or cancel")])
                return items[:position]
            self._commands += 1
            self._input_bytes += wanted[item].size if item in wanted else 0
        return items

    async def _ledger(self, operation: type[Operation[Any]]) -> Ledger:
        if not self._trusts_the_ledger():
            await self._survey(with_done=True)
        return self._record.ledgers.setdefault(operation.__name__, Ledger())

    def _attempt(self, name: str, item: str, wanted: Mapping[str, rules.Wanted]) -> Attempt:
        digest = wanted[item].digest if item in wanted else ""
        return Attempt(self._controller, self._start.key, name, item, digest, workflow.uuid4().hex[:8])

    async def _claim(self, operation: type[Operation[Any]], attempts: list[Attempt]) -> list[Attempt]:
        """Give these attempts their records, and return the ones that the cluster lets start."""
        name, ledger = operation.__name__, self._record.ledgers[operation.__name__]
        entries = [ledger.open.get(attempt.item) or LedgerEntry("", "") for attempt in attempts]
        starts = [
            StartRequest(one, entry.retry, entry.once, one.item in ledger.taken)
            for one, entry in zip(attempts, entries, strict=True)
        ]
        known = {
            operation_id(self._instance, kind, item): entry.token for kind, item, entry in self._entries()
        }
        request = ClaimRequest(self._start.cluster, starts, known, workflow.time())
        claims = decode(Claims, await self._ask(CLAIM, request, "Record the operations that start"))
        if claims.is_behind:
            await self._survey(with_done=True)
            self._wake([Cause("operation", "the cluster's records were ahead of the key")])
            return []
        for item in claims.taken:
            self._note_taken(ledger, item)
        for report in claims.refused:
            earlier = ledger.open.pop(report.item, None)
            rules.take_report(ledger, report)
            if earlier and not earlier.terminated:
                await self._correct(name, report.item)
            self._wake([Cause("operation", f"{name} {report.item} did not start")])
        stopped = {*claims.taken, *(report.item for report in claims.refused)}
        return [attempt for attempt in attempts if attempt.item not in stopped]

    async def _correct(self, name: str, item: str) -> None:
        """Tell a failed operation's open workflow what its record says."""
        entry = self._record.ledgers[name].open.get(item)
        if not entry:
            await self._signal(name, item, DISMISS, None)
        elif await self._signal(name, item, RESTART, encode(self._failed_run(name, item))):
            entry.missing = entry.terminated = False

    def _note_taken(self, ledger: Ledger, item: str) -> None:
        refusals = ledger.taken.get(item, (0, 0))[0] + 1
        delay = min(backoff(refusals, workflow.random().random()), _LONGEST_WAIT_FOR_A_TAKEN_ITEM)
        ledger.taken[item] = (refusals, workflow.time() + delay)
        self._wake([Cause("operation", "a place is free")])

    async def _launch(
        self,
        operation: type[Operation[Any]],
        attempt: Attempt,
        wanted: rules.Wanted | None,
        failed: LedgerEntry | None,
        effects: Effects,
    ) -> None:
        name, item = attempt.operation, attempt.item
        ledger = self._record.ledgers[name]
        entry, start = ledger.open[item], self._run_of(attempt, input=wanted and wanted.input)
        # A failed operation's workflow is still open, and holds the item against other keys. A missing one
        # may have been given a workflow since that was reported.
        may_be_open = failed and (failed.missing or not failed.terminated)
        restarted = may_be_open and await self._signal(name, item, RESTART, encode(start))
        if restarted or (wanted and await self._start_child(operation, start)):
            entry.state = "running"
            ledger.taken.pop(item, None)
            add_effects(effects, Effects(writes=[one_line(f"start {name} {item}", 400)], write_count=1))
            return
        del ledger.open[item]
        if wanted:
            self._note_taken(ledger, item)
        else:
            self._wake([Cause("operation", "a place is free")])
        await self._forget(closed=[attempt])

    async def _stand_in(self, operation: type[Operation[Any]], items: Iterable[str]) -> None:
        """Start a workflow for each failed item that Temporal lacks, so that people can list and retry it."""
        name, entries = operation.__name__, self._record.ledgers[operation.__name__].open

        async def start(item: str) -> None:
            if await self._start_child(operation, self._failed_run(name, item)):
                entry = entries[item]
                entry.missing = entry.terminated = entry.lost = entry.retry = False

        missing = [item for item in items if entries[item].missing and not entries[item].retry]
        await _all_of([start(item) for item in self._within_budget(missing, {})])

    def _failed_run(self, name: str, item: str) -> OperationStart:
        entry = self._record.ledgers[name].open[item]
        attempt = Attempt(self._controller, self._start.key, name, item, "", entry.token)
        return self._run_of(attempt, error=entry.error, lacks_input=True)

    def _run_of(self, attempt: Attempt, **more: Any) -> OperationStart:
        return OperationStart(**asdict(attempt), cluster=self._start.cluster, recorded=True, **more)

    async def _start_child(self, operation: type[Operation[Any]], start: OperationStart) -> bool:
        """False if the item has an open operation of this kind already."""
        attributes = search_attributes.initial(self._controller, listing_of(start).state)
        try:
            child = await workflow.start_child_workflow(
                operation.run,  # type: ignore[attr-defined]
                encode(start),
                id=operation_id(self._instance, start.operation, start.item),
                # The operation outlives this run, which continues as new.
                parent_close_policy=workflow.ParentClosePolicy.ABANDON,
                cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON,
                memo={MEMO: encode(listing_of(start))},
                search_attributes=attributes if self._start.search_attributes else None,
                static_summary=f"{start.operation} {code_span(start.item[:120])}",
            )
        except WorkflowAlreadyStartedError:
            return False
        child.add_done_callback(self._notice_termination)
        return True

    def _notice_termination(self, child: "asyncio.Future[Any]") -> None:
        """Only the run that started a child hears of its end. Later runs rely on the survey."""
        error = None if child.cancelled() else child.exception()
        if isinstance(error, FailureError) and isinstance(error.cause, TerminatedError):
            self._record.surveyed_at = 0.0
            self._wake([Cause("operation", "an operation was terminated")])

    async def _dismiss(self, name: str, item: str) -> None:
        entry = self._record.ledgers[name].open[item]
        if not entry.terminated and await self._signal(name, item, DISMISS, None):
            entry.dismissed = True
        elif self._may_drop(entry):
            await self._forget(
                closed=[Attempt(self._controller, self._start.key, name, item, "", entry.token)]
            )
            self._record.ledgers[name].open.pop(item, None)
            self._wake([Cause("operation", "a place is free")])
        else:
            self._record.surveyed_at = 0.0
            self._wake([Cause("operation", f"{name} {item} has closed")])

    def _may_drop(self, closed: LedgerEntry) -> bool:
        """If someone has terminated its workflow, a survey must first put that in its record."""
        return closed.terminated

    async def _forget(self, **what: Any) -> None:
        request = ForgetRequest(self._controller, self._start.key, self._start.cluster, **what)
        await self._ask(FORGET, request, "Remove the records that are no longer needed")

    async def _signal(self, name: str, item: str, signal: str, argument: Any) -> bool:
        """False if the operation's workflow has closed."""
        handle = workflow.get_external_workflow_handle(operation_id(self._instance, name, item))
        try:
            await handle.signal(signal, args=[self._start.key, argument])
        except FailureError:
            return False
        return True

    def _survey_is_due(self, causes: set[str]) -> bool:
        if self._record.surveyed_at is None:
            # An earlier workflow's operations need their key even if its passes never call operate().
            return True
        age = workflow.time() - self._record.surveyed_at
        if age > 0 and causes & _THOROUGH:
            # After a restore, the cluster has records that the key knows nothing of.
            return True
        if any(at <= workflow.time() for at in self._checks_on_the_cancelled().values()):
            return True
        return age >= _SURVEY_INTERVAL - 1 and bool(self._entries())

    def _checks_on_the_cancelled(self) -> dict[str, float]:
        """When to check on each, by workflow id. One that is stuck cannot keep its own deadline."""
        soonest = (self._record.surveyed_at or 0) + _OVERDUE_INTERVAL
        return {
            operation_id(self._instance, name, item): max(entry.deadline, soonest)
            for name, item, entry in self._entries()
            if entry.deadline and entry.state != "failed"
        }

    async def _ask(self, activity: str, request: Any, summary: str) -> Any:
        try:
            return await workflow.execute_activity(
                activity,
                encode(request),
                task_queue=operations_queue(self._instance),
                schedule_to_close_timeout=timedelta(minutes=2),
                heartbeat_timeout=timedelta(seconds=10),
                retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=10)),
                summary=summary,
            )
        except ActivityError as error:
            cause = getattr(error.cause, "message", error.cause)
            raise StepFailed(one_line(f"could not {summary[0].lower()}{summary[1:]}: {cause}")) from None

    def _survey_request(self, with_done: bool) -> SurveyRequest:
        known = [
            Report(name, item, _believed(entry), entry.digest, entry.token, missing=entry.missing)
            for name, item, entry in self._entries()
        ]
        overdue = [
            operation_id(self._instance, name, item)
            for name, item, entry in self._entries()
            if entry.deadline and entry.deadline <= workflow.time()
        ]
        key, cluster = self._start.key, self._start.cluster
        return SurveyRequest(
            self._controller, key, known, with_done, self._handed_over, cluster, overdue=overdue
        )

    async def _survey(self, *, with_done: bool) -> Survey:
        record, adopt = self._record, self._record.surveyed_at is None
        request = self._survey_request(adopt or with_done)
        survey = decode(Survey, await self._ask(SURVEY, request, "Check on the key's operations"))
        record.surveyed_at, self._handed_over = workflow.time(), []
        for name, items in survey.done.items():
            ledger = record.ledgers.setdefault(name, Ledger())
            ledger.done |= items
            ledger.results |= survey.results.get(name, {})
            ledger.keeps_records = True
        for _, _, entry in self._entries():
            if entry.state == "running":
                # The survey reports again those that are still stuck.
                entry.error = ""
        # An end frees a place, which only a pass that reads after it may use.
        self._take(report for report in survey.reports if adopt or report.news in ("running", "stuck"))
        for report in survey.reports:
            if not adopt and report.news not in ("running", "stuck"):
                self._wake(rules.receive(self._state, report))
        return survey

    def _next_check(self) -> float | None:
        times = [at for ledger in self._record.ledgers.values() for _, at in ledger.taken.values()]
        # An item whose time had come, and that did not start, waits for a place and not for a timer.
        times = [at for at in times if at > self._pass_began]
        times += self._checks_on_the_cancelled().values()
        if any(entry.state != "failed" or entry.dismissed for _, _, entry in self._entries()):
            times.append((self._record.surveyed_at or 0) + _SURVEY_INTERVAL)
        return max(min(times) - workflow.time(), 0) if times else None


def _believed(entry: LedgerEntry) -> News:
    return "terminated" if entry.terminated else "failed" if entry.state == "failed" else "running"


async def _all_of(commands: list[Coroutine[Any, Any, Any]]) -> None:
    """A cancelled pass still waits for each answer, which a run that continued as new would never get."""
    if not commands:
        return
    answers = asyncio.gather(*commands)
    try:
        await asyncio.shield(answers)
    except asyncio.CancelledError:
        await asyncio.shield(answers)
        raise


def check_operation(start: Start, operation: type[Operation[Any]]) -> None:
    if not isinstance(operation, type) or not issubclass(operation, Operation):
        raise TypeError(f"operate() takes a subclass of Operation, not {operation!r}")
    if start.operations is not None and operation.__name__ not in start.operations:
        raise ValueError(f"{operation.__name__} is not among the controller's `operations`")


def check_grace(grace: timedelta) -> None:
    if not isinstance(grace, timedelta) or not timedelta() <= grace <= timedelta(days=30):
        raise ValueError(f"the grace period of cancel() must be a timedelta of 0 to 30 days, not {grace!r}")


def check_request(
    start: Start, state: KeyState, operation: type[Operation[Any]], inputs: Mapping[str, Any], limit: int
) -> dict[str, rules.Wanted]:
    """Refuse a mistaken call of `operate` before it changes anything."""
    check_operation(start, operation)
    name = operation.__name__
    if not isinstance(limit, int) or limit < 0:
        raise ValueError(f"the limit of {name} must be a whole number from 0 up, not {limit!r}")
    wanted = rules.read_wanted(name, inputs, input_model(operation))
    ledgers = state.operations.ledgers
    kept = {kind: ledger.done for kind, ledger in ledgers.items()} | {name: wanted}
    names = sum(map(rules.record_size, kept.values()))
    if names > rules.LARGEST_RECORD:
        raise ValueError(f"the names of the items of {name} take over 512 KiB; spread them over more keys")
    results = sum(rules.results_size(ledger, kept[kind]) for kind, ledger in ledgers.items())
    if results > rules.LARGEST_RESULTS:
        raise ValueError("the results of the key's operations take over 256 KiB; want fewer done items")
    return wanted
