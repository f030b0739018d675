"""What a pass needs from whatever carries it out: Temporal, or the dry run of `longwatch plan`."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Protocol

from longwatch.core.wire.keys import StepRequest, StepResult


class Held(Exception):
    """A step or a call did not start, because of `suspend --all`. The round waits and sends it again."""


@dataclass(frozen=True)
class Dispatch:
    """How to send one step."""

    step: str
    summary: str
    # A local activity costs half as much as an ordinary one, but holds a workflow task and has no priority.
    local: bool
    failing: bool


class Engine(Protocol):
    async def run_step(self, dispatch: Dispatch, request: StepRequest) -> StepResult:
        """Run a step. A failure is reported in the result."""

    async def call(self, activity: str, argument: Any, task_queue: str, timeout: timedelta) -> Any:
        """Run someone else's activity, and return its result or raise `StepFailed` or `Held`."""

    async def sleep(self, duration: timedelta, summary: str, interrupt: Callable[[], bool]) -> bool:
        """Wait, and return True. Return False early if `interrupt()` becomes true."""

    async def until(self, condition: Callable[[], bool]) -> None:
        """Let every other task run as far as it can, and return once the condition holds."""

    def show_running(self) -> None:
        """Make the pass visible in listings, because it is about to wait."""

    def now(self) -> datetime: ...

    def is_long(self) -> bool:
        """Whether the workflow should continue as new when that is next convenient."""

    def is_overgrown(self) -> bool:
        """Whether it must continue as new even in mid-pass."""

    def is_cancelled(self) -> bool:
        """Whether someone has cancelled the workflow."""
