"""When a step may still start a write."""

import pytest

from longwatch.activities import guard
from longwatch.activities.guard import StalePlan, WriteGuard
from longwatch.core.wire.keys import Effects, StepRequest


class Clock:
    now = 1000.0

    def time(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(guard, "time", clock := Clock())
    return clock


def guard_of(**request):
    return WriteGuard(StepRequest("key", may_write=True, **request), Effects())


@pytest.mark.promise(name="fresh-writes")
def test_a_short_pause_is_ignored_and_a_long_one_refuses_every_later_write(clock):
    step = guard_of()
    clock.now += 3
    step.admit("patch")
    clock.now += 7
    step.tick()
    step.note_read()
    with pytest.raises(StalePlan, match="paused"):
        step.admit("patch")


@pytest.mark.promise(name="fresh-writes")
def test_a_pause_between_two_local_steps_refuses_the_second_ones_writes(clock):
    with pytest.raises(StalePlan, match="paused"):
        guard_of(planned_at=clock.now - 7, follows=clock.now - 7).admit("patch")


@pytest.mark.parametrize(("request_", "refused"), [({}, False), ({"planned_at": 1000}, True)])
def test_only_a_step_that_does_its_own_reading_renews_its_plan_by_reading(clock, request_, refused):
    step = guard_of(**request_)
    for _ in range(31):
        clock.now += 1
        step.tick()
    step.note_read()
    if refused:
        with pytest.raises(StalePlan, match="30 s old"):
            step.admit("patch")
    else:
        step.admit("patch")
    assert step.began_writing is not refused
