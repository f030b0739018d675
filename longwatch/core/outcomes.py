"""How a pass can end. Each message is shown in `status`, the Web UI and the log."""

from dataclasses import dataclass
from datetime import timedelta
from typing import TypeAlias

from longwatch.core.calendars import Calendar
from longwatch.kube import Finalizer


@dataclass(frozen=True)
class Done:
    """The key is up to date. The next pass comes with the next change. Returning None means the same."""

    message: str = ""


@dataclass(frozen=True)
class Again:
    """Run another pass after a delay, on a durable timer. A change before then runs one sooner."""

    after: timedelta | Calendar
    message: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.after, timedelta | Calendar):
            raise TypeError("Again takes a timedelta, such as Again(timedelta(seconds=30))")

    @classmethod
    def at(cls, cron: str, zone: str = "UTC", message: str = "") -> "Again":
        """Run another pass at the next tick of a cron expression, such as `0 3 * * Mon-Fri` or `@daily`.

        A change before then runs one sooner. A tick that came during this pass runs one at once.
        Raises ValueError for a bad expression, one that never comes, or an unknown zone.

        Args:
            cron: Five fields or a macro, as in a CronJob. With six fields, the first is the second.
            zone: The name of the time zone whose clocks it follows, such as `Europe/Berlin`.
        """
        return cls(Calendar(cron, zone), message)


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
    """Nothing is left for this key, so its workflow completes. The next event starts a new one.

    The key's operations are cancelled first. Once they have cleaned up, `finalizer` is removed from the key's
    object, if that is being deleted.
    """

    message: str = ""
    finalizer: Finalizer | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.finalizer, Finalizer | None):
            raise TypeError('Gone takes a Finalizer, such as Finalizer(WEBSITE, "example.com/clean-up")')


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
