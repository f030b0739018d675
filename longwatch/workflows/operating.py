"""A key's side of its operations: starting them as child workflows, steering them and hearing of their ends.

A start is a command of the key's workflow, so Temporal records it together with the ledger entry that
counts it. No crash can leave an operation running that the key does not know of.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, FailureError, TerminatedError, WorkflowAlreadyStartedError

from longwatch.core.keys import split_id
from longwatch.core.operations import (
    DISMISS,
    HOLD,
    RESTART,
    SURVEY,
    Entry,
    Ledger,
    OperationStart,
    OperationStates,
    Report,
    Survey,
    SurveyRequest,
    operation_id,
    operations_queue,
)
from longwatch.core.outcomes import StepFailed
from longwatch.core.records import add_effects
from longwatch.core.text import code_span, first_and_count, one_line
from longwatch.core.wire import MEMO, Cause, Effects, KeyState, Start, Verdict, decode, encode
from longwatch.workflows import ledger as rules
from longwatch.workflows import search_attributes
from longwatch.workflows.operation import Operation
from longwatch.workflows.operation_report import listing_of
from longwatch.workflows.schedule import backoff

# Replay depends on these limits: change one only behind `workflow.patched`.
# More commands than this wait for the next pass, which keeps each pass's history and messages small.
_COMMANDS_PER_PASS = 100
_INPUT_BYTES_PER_PASS = 1024 * 1024
_HOLDS_AT_ONCE = 50
# A terminated or stuck operation tells nobody, so a key with running ones checks on them this often.
_SURVEY_INTERVAL = 60.0
_LONGEST_WAIT_FOR_A_TAKEN_ITEM = 15.0


class Operator:
    def __init__(self, start: Start, state: KeyState, wake: Callable[[list[Cause]], None]) -> None:
        self._start, self._state, self._wake = start, state, wake
        self._record = state.operations
        self._instance, self._controller, _ = split_id(workflow.info().workflow_id)
        self._commands = self._input_bytes = 0
        self._pass_began = 0.0
        self._handed_over: list[str] = []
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
        self._take(reports)
        self._pass_began = workflow.time()
        self._commands = self._input_bytes = 0

    async def operate(
        self,
        operation: type[Operation[Any]],
        wanted: Mapping[str, rules.Wanted],
        effects: Effects,
        *,
        limit: int,
        cancel_unwanted: bool,
        count_failed: bool,
    ) -> OperationStates:
        name = operation.__name__
        if self._record.surveyed_at is None:
            await self._survey()
        ledger = self._record.ledgers.setdefault(name, Ledger())
        rules.forget_unwanted(ledger, wanted)
        decision = rules.decide(
            ledger,
            wanted,
            workflow.time(),
            limit=limit,
            cancel_unwanted=cancel_unwanted,
            count_failed=count_failed,
        )
        if self._state.suspended:
            decision = rules.Decision()
        commands = [self._dismiss(name, item) for item in self._within_budget(decision.dismiss, {})]
        for item in self._within_budget(decision.start, wanted):
            # Counted before anything is awaited, in case the pass calls operate() twice at once.
            failed = ledger.open.get(item)
            digest = wanted[item].digest if item in wanted else ""
            ledger.open[item] = Entry(digest, workflow.uuid4().hex[:8])
            ledger.done.pop(item, None)
            commands.append(self._launch(operation, item, wanted.get(item), failed, effects))
        await _all_of(commands)
        return rules.states(ledger, wanted)

    async def conclude(self, verdict: Verdict, effects: Effects, causes: Iterable[Cause]) -> Verdict:
        """The outcome of a pass, given the state of the key's operations."""
        record = self._record
        is_gone = verdict.outcome == "gone"
        if not record.ledgers and not self._start.operations:
            return verdict
        if self._survey_is_due({cause.kind for cause in causes}):
            try:
                await self._survey()
            except StepFailed as error:
                return Verdict("failed", str(error))
        if is_gone:
            unaware = [(name, item) for name, item, entry in self._entries() if not entry.dismissed]
            await _all_of([self._dismiss(*each) for each in unaware[:_COMMANDS_PER_PASS]])
            if len(unaware) > _COMMANDS_PER_PASS:
                self._wake([Cause("operation", "more operations to cancel")])
            if not (remaining := len(self._entries())):
                return verdict
            verdict = Verdict("again", f"waiting for operations to clean up: {remaining}")
        faults = rules.faults_of(self._entries())
        add_effects(effects, faults)
        if faults.faults and verdict.outcome == "done":
            first = faults.faults[0]
            message = first_and_count([f"{first.object}: {first.message}"], len(faults.faults))
            verdict = Verdict("stalled", message)
        delays = [delay for delay in (verdict.after, self._next_check()) if delay is not None]
        return replace(verdict, after=min(delays, default=None))

    async def forward_suspension(self) -> None:
        """Runs for as long as the workflow, so that a suspension reaches operations even in mid-pass."""

        def unaware() -> list[tuple[str, str, Entry]]:
            entries = self._entries()
            return [e for e in entries if e[2].state == "running" and e[2].held != self._state.suspended]

        async def tell(name: str, item: str, entry: Entry, held: bool) -> None:
            # If the run continues as new before the answer comes, the next run must send the signal again.
            entry.held = None
            await self._signal(name, item, HOLD, held)
            entry.held = held

        while True:
            await workflow.wait_condition(lambda: bool(unaware()))
            await asyncio.gather(*(tell(*each, self._state.suspended) for each in unaware()[:_HOLDS_AT_ONCE]))

    def _entries(self) -> list[tuple[str, str, Entry]]:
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

    async def _launch(
        self,
        operation: type[Operation[Any]],
        item: str,
        wanted: rules.Wanted | None,
        failed: Entry | None,
        effects: Effects,
    ) -> None:
        name = operation.__name__
        ledger = self._record.ledgers[name]
        entry = ledger.open[item]
        start = OperationStart(
            self._controller,
            self._start.key,
            name,
            item,
            wanted and wanted.input,
            entry.digest,
            entry.token,
            self._start.cluster,
        )
        # A failed operation's workflow is still open, and holds the item against other keys.
        restarted = (
            failed and not failed.terminated and await self._signal(name, item, RESTART, encode(start))
        )
        if restarted or (wanted and await self._start_child(operation, start)):
            entry.state = "running"
            ledger.taken.pop(item, None)
            add_effects(effects, Effects(writes=[one_line(f"start {name} {item}", 400)], write_count=1))
            return
        del ledger.open[item]
        if wanted:
            refusals = ledger.taken.get(item, (0, 0))[0] + 1
            delay = min(backoff(refusals, workflow.random().random()), _LONGEST_WAIT_FOR_A_TAKEN_ITEM)
            ledger.taken[item] = (refusals, workflow.time() + delay)
        self._wake([Cause("operation", "a place is free")])

    async def _start_child(self, operation: type[Operation[Any]], start: OperationStart) -> bool:
        """False if the item has an open operation of this kind already."""
        attributes = search_attributes.initial(self._controller, "running")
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
        ledger = self._record.ledgers[name]
        entry = ledger.open[item]
        if not entry.terminated and await self._signal(name, item, DISMISS, None):
            entry.dismissed = True
        else:
            ledger.open.pop(item, None)
            self._wake([Cause("operation", "a place is free")])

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
        is_stale = age >= _SURVEY_INTERVAL - 1 or (age > 0 and bool(causes & {"manual", "start", "resync"}))
        return is_stale and bool(self._entries())

    async def _survey(self) -> None:
        adopt = self._record.surveyed_at is None
        known = [
            Report(name, item, "failed" if entry.state == "failed" else "running", entry.digest, entry.token)
            for name, item, entry in self._entries()
            if not entry.terminated
        ]
        try:
            result = await workflow.execute_activity(
                SURVEY,
                encode(SurveyRequest(self._controller, self._start.key, known, adopt, self._handed_over)),
                task_queue=operations_queue(self._instance),
                schedule_to_close_timeout=timedelta(minutes=2),
                heartbeat_timeout=timedelta(seconds=10),
                retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=10)),
                summary="Check on the key's operations",
            )
        except ActivityError as error:
            raise StepFailed(one_line(f"could not check on the key's operations: {error.cause}")) from None
        survey = decode(Survey, result)
        self._record.surveyed_at, self._handed_over = workflow.time(), []
        for name, done in survey.done.items():
            ledger = self._record.ledgers.setdefault(name, Ledger())
            # Temporal's record is newer than one that `reconcile --restart` handed over.
            ledger.done |= done
        for _, _, entry in self._entries():
            if entry.state == "running":
                # The survey reports again those that are still stuck.
                entry.error = ""
        # An end frees a place, which only a pass that reads after it may use.
        self._take(report for report in survey.reports if adopt or report.news in ("running", "stuck"))
        for report in survey.reports:
            if not adopt and report.news not in ("running", "stuck"):
                self._wake(rules.receive(self._state, report))

    def _next_check(self) -> float | None:
        times = [at for ledger in self._record.ledgers.values() for _, at in ledger.taken.values()]
        # An item whose time had come, and that did not start, waits for a place and not for a timer.
        times = [at for at in times if at > self._pass_began]
        if any(entry.state != "failed" or entry.dismissed for _, _, entry in self._entries()):
            times.append((self._record.surveyed_at or 0) + _SURVEY_INTERVAL)
        return max(min(times) - workflow.time(), 0) if times else None


async def _all_of(commands: list[Coroutine[Any, Any, None]]) -> None:
    """A cancelled pass still waits for each answer, which a run that continued as new would never get."""
    if not commands:
        return
    answers = asyncio.gather(*commands)
    try:
        await asyncio.shield(answers)
    except asyncio.CancelledError:
        await asyncio.shield(answers)
        raise
