"""A key's own suspension, which it copies to the instance's record and learns again from there."""

from collections.abc import Callable
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from longwatch.core.wire import activity_name
from longwatch.core.wire.keys import RECORD_SUSPENSION, KeyState, StepResult


class KeySuspension:
    def __init__(self, state: KeyState) -> None:
        self._state = state
        # How many `suspend` and `resume` signals this run has had.
        self.signals = 0

    def overrides_record(self) -> bool:
        return self._state.suspended or bool(self._state.unrecorded)

    def hear(self, result: StepResult, signals_before: int) -> None:
        """Take in why a step was turned away, unless a signal has come since it was sent."""
        self._state.held_because = result.held_because
        if result.key_suspended and self.signals == signals_before:
            self._state.suspended = True

    async def keep_recording(self, controller: str, key: str) -> None:
        """Runs for as long as the workflow."""
        while True:
            await workflow.wait_condition(lambda: bool(self._state.unrecorded))
            await self._record(controller, key)

    async def until_recorded(self, unless: Callable[[], bool]) -> None:
        await workflow.wait_condition(lambda: not self._state.unrecorded or unless())

    async def _record(self, controller: str, key: str) -> None:
        signals = self.signals
        activity = workflow.start_activity(
            activity_name(controller, RECORD_SUSPENSION),
            args=[key, self._state.suspended],
            start_to_close_timeout=timedelta(seconds=15),
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=30)),
            # Otherwise this write could land after the next one.
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            summary="Record the suspension" if self._state.suspended else "Record the suspension's end",
        )
        await workflow.wait_condition(lambda: activity.done() or self.signals != signals)
        activity.cancel()
        await workflow.wait_condition(activity.done)
        has_failed = activity.cancelled() or activity.exception() is not None
        self._state.unrecorded = has_failed or self.signals != signals
