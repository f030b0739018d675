import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longwatch.controllers import cordon
from longwatch.core.pass_summary import combine_verdicts, merge_causes
from longwatch.core.wire.keys import Cause, KeyState, PassRecord, Verdict
from longwatch.testing import eventually
from longwatch.watching.wakeups import Wakeups
from longwatch.workflows.key import schedule

EVENT = [Cause("event")]
seeded = settings(derandomize=True, max_examples=200, deadline=None)


def run_pass(state, now, verdict, window=1):
    causes = schedule.begin_pass(state, schedule.next_deadline(state, window, False), now).causes
    schedule.end_pass(state, PassRecord(state.passes + 1, now, 0, causes, verdict.outcome), verdict, now, 0)
    return causes


@seeded
@given(st.lists(st.floats(0, 3), min_size=1, max_size=40), st.booleans())
@pytest.mark.promise(name="no-needless-work")
def test_every_wake_up_is_served_within_a_window_and_passes_are_a_window_apart(gaps, wait_first):
    state, now, starts, wakes = KeyState(), 0, [], []
    for gap in [*gaps, None]:
        now += 10 if gap is None else gap
        if (due := schedule.next_deadline(state, 1, wait_first)) and due.at <= now:
            starts.append(due.at)
            run_pass(state, due.at, Verdict("done"))
        if gap is not None:
            wakes.append(now)
            schedule.wake(state, EVENT, now)
    assert all(any(wake <= start <= wake + 1 for start in starts) for wake in wakes)
    assert all(starts[i] >= starts[i - 1] + 1 for i in range(1, len(starts)))


@seeded
@given(st.integers(1, 10**6), st.floats(0, 1))
def test_backoff_is_jittered_and_never_passes_five_minutes(failures, jitter):
    assert 0.75 <= schedule.backoff(failures, jitter) <= schedule.backoff(failures + 1, jitter) <= 300
    assert schedule.backoff(failures, 1) < schedule.backoff(failures, 0)


def test_a_failed_pass_that_also_asked_for_a_timer_gets_the_earlier_of_the_two():
    state = KeyState(failures=20, recent=[PassRecord(1, 0, 0, EVENT, "failed")])
    schedule.wake(state, EVENT, 0)
    run_pass(state, 0, Verdict("failed", after=60))
    assert schedule.next_deadline(state, 1, False).at == 60


def test_the_causes_of_a_failed_pass_stay_until_one_succeeds():
    state = KeyState()
    schedule.wake(state, [Cause("manual")], 0)
    verdicts = [Verdict("failed"), Verdict("failed"), Verdict("again", after=5), Verdict("done")]
    assert [[cause.kind for cause in run_pass(state, 0, verdict)] for verdict in verdicts] == [
        ["manual"],
        ["manual", "retry"],
        ["manual", "retry"],
        ["timer"],
    ]


@seeded
@given(st.lists(st.builds(Cause, st.sampled_from(["event", "manual", "resync"]), st.text(max_size=2))))
def test_merged_causes_are_few_and_lose_no_kind_and_no_count(causes):
    merged = merge_causes([], causes)
    assert len(merged) <= 5 + 2 * 3
    assert {cause.kind for cause in merged} == {cause.kind for cause in causes}
    assert sum(cause.count for cause in merged) == len(causes)


@pytest.mark.parametrize(
    ("earlier", "later", "combined"),
    [
        (Verdict("failed", "boom"), Verdict("gone"), Verdict("failed", "boom")),
        (Verdict("again", "old", 5), Verdict("again", "new", 60), Verdict("again", "new", 5)),
        (Verdict("again", "", 5), Verdict("done"), Verdict("again", "", 5)),
        (Verdict("stalled", "why"), Verdict("again", "", 5), Verdict("stalled", "why", 5)),
        (Verdict("again", "", 5), Verdict("gone"), Verdict("gone")),
        (Verdict("gone"), Verdict("done"), Verdict("done")),
    ],
)
def test_a_pass_of_several_rounds_keeps_the_gravest_outcome_and_the_soonest_timer(earlier, later, combined):
    assert combine_verdicts(earlier, later) == combined


@pytest.mark.promise(name="every-change")
async def test_wake_ups_that_cannot_be_sent_take_room_per_key_and_all_arrive_in_the_end():
    sent, down = {}, True

    async def send(controller, key, wake):
        if down:
            raise ConnectionError
        sent[key] = wake

    async def no_backlog():
        return 0

    wakeups = Wakeups(send, SimpleNamespace(age=no_backlog))
    running = asyncio.create_task(wakeups.run())
    for number in range(10_000):
        wakeups.wake(cordon, f"node-{number % 10}", Cause("event", f"change {number}"))
        await asyncio.sleep(0)
    down = False
    await eventually(lambda: len(sent) == 10)
    running.cancel()
    assert all(len(wake.causes) <= 6 and sum(c.count for c in wake.causes) == 1000 for wake in sent.values())
