"""One call of `reconcile`, and the rules that each of its steps, calls and sleeps must pass before it starts.

A round is stopped in the way that asyncio stops anything: its tasks are cancelled, and their `finally`
blocks run.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from typing import Any, NoReturn, TypeVar, cast

from longwatch.core.wire.keys import JournalEntry, KeyState, SavedRound, Verdict
from longwatch.workflows.key import schedule
from longwatch.workflows.key.branches import Branches, Task, cancel_self, current_task, note_cancelled
from longwatch.workflows.key.engine import Engine, Held
from longwatch.workflows.key.journal import Journal, entry_key

T = TypeVar("T")

USE_AN_OPERATION = "run long or one-time work as an operation (docs/write/operations.md)"
_TOO_LONG = (
    "the pass's steps outgrow a workflow run, and their results cannot be carried into the next one; "
    f"cap its plans with ctx.batch(), or {USE_AN_OPERATION}"
)
_DIVERGED = (
    "the pass moved to a new workflow run, where reconcile() asked for different steps, so it was stopped "
    f"before it could repeat any; {USE_AN_OPERATION}"
)


class Round:
    """Make it in the task that will call `run`.

    Attributes:
        saved: Set if the round was stopped so that the next workflow run can go on with it.
        error: Why the round was stopped for good, if it was.
    """

    def __init__(self, engine: Engine, branches: Branches, state: KeyState, saved: SavedRound | None) -> None:
        self._engine, self._state = engine, state
        self.journal = Journal(engine, state, saved)
        self.saved: SavedRound | None = None
        self.error = ""
        self._branches, self._main = branches, branches.main
        self._cancellation_waits = False

    async def run(self, reconcile: Callable[[], Awaitable[Verdict]]) -> Verdict | BaseException | None:
        """Call `reconcile` and end its branches. Returns its verdict, its error, or None if stopped."""
        if self.journal.is_replaying:
            try:
                await self._engine.until(lambda: True)
            except asyncio.CancelledError:
                # The cancellation arrived between two runs. `reconcile` must first get back inside its `try`.
                self._cancellation_waits = True
                self._main.uncancel()
        outcome: Verdict | BaseException | None = None
        try:
            try:
                outcome = await reconcile()
            except* (Exception, SystemExit) as errors:
                outcome = errors
        except asyncio.CancelledError as error:
            if not self._main.cancelling():
                # It awaited a task that it had cancelled, which is a mistake like any other.
                outcome = error
            elif not (self.saved or self.error) or self._engine.is_cancelled():
                await self._branches.end()
                raise
        await self._end_branches()
        self._branches.have_ended = True
        self.journal.clear()
        if self._ends_the_workflow():
            raise asyncio.CancelledError
        while self._main.uncancel():
            pass
        return outcome

    async def once(
        self, name: str, arguments: Any, action: Callable[[], Awaitable[T]], *, writes: bool = False
    ) -> T:
        """Run `action` if the round may go on, or return its result from an earlier run of the workflow."""
        key, task = self._key(name, arguments), current_task()
        with self._watching_for_cancellation():
            if entry := await self._look_up(key):
                return cast(T, entry.value)
            for attempt in count(1):
                await self._admit(task, writes)
                cancellations = task.cancelling()
                with suppress(Held):
                    value = await self._act(task, action)
                    break
                if self._was_cancelled(task, cancellations) or self._is_left_over(task):
                    await cancel_self()
                await self._wait_while_held(attempt)
            self.journal.add(key, value)
            if self._was_cancelled(task, cancellations) or self._is_left_over(task):
                await cancel_self()
            return value

    async def sleep(self, duration: timedelta, summary: str) -> None:
        async def begin() -> list[float]:
            return [self._engine.now().timestamp(), duration.total_seconds()]

        began_at, seconds = await self.once("sleep", None, begin)
        key = self._key("wake", None)
        with self._watching_for_cancellation():
            if await self._look_up(key):
                return
            remaining = timedelta(seconds=seconds - (self._engine.now().timestamp() - began_at))
            if not await self._wait_out(remaining, summary) or self._needs_a_new_run():
                await self._move_to_a_new_run()
            self.journal.add(key, None)

    async def stop(self, error: str) -> NoReturn:
        """Cancel `reconcile` and fail the pass. Its `finally` blocks may still run steps."""
        if not (self.saved or self.error or self._branches.are_ending):
            self.error = error
            self._main.cancel()
        with self._watching_for_cancellation():
            await cancel_self()

    def _key(self, name: str, arguments: Any) -> str:
        """The journal's key for a step of the calling task. Two branches may run the very same step."""
        return entry_key(name, [self._branches.number_of(current_task()), arguments])

    async def _look_up(self, key: str) -> JournalEntry | None:
        """The result from an earlier run of the workflow, if there is one."""
        entry = await self.journal.take(key)
        if not entry and self.journal.is_replaying:
            self.journal.stop_replaying()
            await self.stop(_DIVERGED)
        if not entry and self._cancellation_waits:
            self._cancellation_waits = False
            self._main.cancel()
            await cancel_self()
        return entry

    async def _admit(self, task: Task, writes: bool) -> None:
        """Return when the task may start its step."""
        engine = self._engine
        if task is not self._main:
            await self._let_errors_through()
        while True:
            if self._is_left_over(task):
                await cancel_self()
            if self._needs_a_new_run():
                await self._move_to_a_new_run()
            if not (writes and self._is_suspended()):
                return
            engine.show_running()
            await engine.until(lambda: not self._is_suspended() or self._needs_a_new_run())

    async def _let_errors_through(self) -> None:
        """If another branch has just failed, its error must reach `reconcile` before this one starts."""
        await self._engine.until(lambda: True)

    async def _wait_out(self, duration: timedelta, summary: str) -> bool:
        return await self._engine.sleep(duration, summary, self._needs_a_new_run)

    async def _end_branches(self) -> None:
        await self._branches.end()

    def _ends_the_workflow(self) -> bool:
        """`reconcile` may have swallowed the workflow's cancellation."""
        return self._engine.is_cancelled()

    async def _act(self, task: Task, action: Callable[[], Awaitable[T]]) -> T:
        self._branches.in_a_step.add(task)
        try:
            return await action()
        finally:
            self._branches.in_a_step.discard(task)

    async def _wait_while_held(self, attempt: int) -> None:
        """Wait for the wake-up from `resume --all`, or for a backoff, since that wake-up can miss a key."""
        state, delay = self._state, timedelta(seconds=schedule.backoff(attempt, jitter=0))
        state.held = True
        try:
            await self._engine.sleep(
                delay, "Wait for `resume --all`", lambda: not state.held or self._needs_a_new_run()
            )
        finally:
            state.held = False
        self._engine.show_running()

    def _is_suspended(self) -> bool:
        # The clean-up after `temporal workflow cancel` runs anyway, since the workflow cannot end without it.
        return self._state.suspended and not self._engine.is_cancelled()

    def _is_left_over(self, task: Task) -> bool:
        return bool(self.saved) or self._branches.is_left_over(task)

    def _was_cancelled(self, task: Task, cancellations_before: int) -> bool:
        """The SDK reports a cancelled activity as failed or as finished, and raises no CancelledError."""
        return task.cancelling() > cancellations_before

    def _needs_a_new_run(self) -> bool:
        ending = self._branches.are_ending or self.error or self._engine.is_cancelled()
        return not ending and self._engine.is_overgrown()

    async def _move_to_a_new_run(self) -> NoReturn:
        await self._engine.until(lambda: not self._branches.in_a_step)
        if not self.saved and self._needs_a_new_run():
            self.saved = self.journal.save()
            if not self.saved:
                await self.stop(_TOO_LONG)
            # No step starts once the round is saved, so its `finally` blocks do nothing until the next run.
            self._main.cancel()
        await cancel_self()

    @contextmanager
    def _watching_for_cancellation(self) -> Iterator[None]:
        task = current_task()
        try:
            yield
        except asyncio.CancelledError:
            note_cancelled(task)
            self.journal.note_gap()
            raise
