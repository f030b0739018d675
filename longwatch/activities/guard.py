"""Decides whether a step may still start a write, and records the writes that it made."""

import time

from longwatch.activities.freeze import FreezeDetector
from longwatch.records import WRITES_NAMED
from longwatch.text import one_line
from longwatch.wire import Effects, StepRequest

PLAN_LIFETIME = 30.0
STOOD_STILL = "the worker stood still for seconds: it was paused, or a step made a blocking call"


class StalePlan(Exception):
    pass


class WriteGuard:
    def __init__(self, request: StepRequest, effects: Effects, freezes: FreezeDetector) -> None:
        self._request, self._effects, self._freezes = request, effects, freezes
        # A freeze that ended just before this step is not this step's concern.
        freezes.froze_since(0)
        self._began = self._read_at = request.planned_at or time.time()
        self.began_writing = False
        # Remembered, since the step may swallow the exception.
        self.stale = ""

    def note_read(self) -> None:
        if self._request.planned_at is None:
            self._read_at = time.time()

    def admit(self, write: str) -> None:
        if not self._request.may_write:
            raise RuntimeError(f"a read step tried to {write}; run it with self.write()")
        if self.froze():
            self.expire(STOOD_STILL)
        elif time.time() - self._read_at > PLAN_LIFETIME:
            self.expire(f"it was over {PLAN_LIFETIME:.0f} s old")
        if self.stale:
            raise StalePlan(self.stale)
        self.began_writing = True

    def record(self, write: str) -> None:
        self._effects.write_count += 1
        if len(self._effects.writes) < WRITES_NAMED:
            self._effects.writes.append(one_line(write, 400))

    def froze(self) -> bool:
        return self._freezes.froze_since(self._began)

    def expire(self, why: str) -> None:
        self.stale = self.stale or f"the plan went stale: {why}"
