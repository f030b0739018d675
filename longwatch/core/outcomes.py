"""How a pass can end. Each message is shown in `status`, the Web UI and the log."""

from dataclasses import dataclass
from datetime import timedelta
from typing import TypeAlias


@dataclass(frozen=True)
class Done:
    """The key is up to date. The next pass comes with the next change. Returning None means the same."""

    message: str = ""


@dataclass(frozen=True)
class Again:
    """Run another pass after a delay, on a durable timer. A change before then runs one sooner."""

    after: timedelta
    message: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.after, timedelta):
            raise TypeError("Again takes a timedelta, such as Again(timedelta(seconds=30))")


@dataclass(frozen=True)
class Failed:
    """Retry with jittered backoff, from 1 s up to 5 min. Raising an exception means the same.

    `retry_within` caps this one wait, for a failure that already took its time.
    """

    message: str
    retry_within: timedelta | None = None


@dataclass(frozen=True)
class Stalled:
    """Something in the user's object is wrong and a retry cannot help. Wait for a change."""

    message: str


@dataclass(frozen=True)
class Gone:
    """Nothing is left for this key, so its workflow completes. The next event starts a new one."""

    message: str = ""


Outcome: TypeAlias = Done | Again | Failed | Stalled | Gone


class StepFailed(Exception):
    """A step or a called activity raised or timed out.

    Left uncaught, it fails the pass, which is retried, or the operation, which is not. A step of an
    operation can raise it to fail at once, without the usual retries.

    Attributes:
        timed_out: No answer came in time, so the work may or may not have been done.
    """

    def __init__(self, message: str, *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out
