"""How long something that is being retried has been failing, and why."""

import time

# A server's restart is over sooner, and should not make the process unready.
_TOLERATED = 10.0


class Outage:
    def __init__(self) -> None:
        self.error = ""
        self._since: float | None = None

    def note(self, error: str) -> bool:
        """True if the error is a new one, and so worth a line in the log."""
        is_new, self.error = error != self.error, error
        if self._since is None:
            self._since = time.monotonic()
        return is_new

    def end(self) -> bool:
        """True if there was an outage to end."""
        ended, self._since, self.error = self._since is not None, None, ""
        return ended

    def is_lasting(self) -> bool:
        return self._since is not None and time.monotonic() - self._since > _TOLERATED
