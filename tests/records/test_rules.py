"""The rules by which an operation's record changes."""

from contextlib import suppress
from dataclasses import replace

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longwatch.core.wire import decode
from longwatch.core.wire.operations import ABORT, Attempt, Milestones, StartRequest
from longwatch.records import operations as rules
from longwatch.records.operations import Behind, Once, Record

REBOOT = "reboot#1"
START = st.tuples(st.just("start"), st.sampled_from("12"), st.sampled_from([None, "", "skip", "repeat"]))
# Any earlier run can act, since a restore brings it back as it was at any moment.
ACTION = st.tuples(
    st.sampled_from(["reboot", "abort", "fail", "cancel", "lose"]), st.integers(0, 3), st.none()
)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(START | ACTION, max_size=15))
@pytest.mark.promise(name="steps-keep-their-place")
def test_whatever_temporal_forgets_nothing_reboots_twice_or_after_an_abort_unasked(events):
    record, runs, may_reboot, is_aborted = None, [], True, False
    for number, (kind, subject, choice) in enumerate(events):
        if kind == "start":
            attempt = Attempt("fleet", "a", "Reboot", "host", subject, str(number))
            before = record
            record = rules.claimed(record, StartRequest(attempt, choice is not None, choice or ""), number)
            if record.attempt == attempt:
                runs.insert(0, attempt)
                # A new input asks for a new job, once the last one was cancelled in good order.
                is_new_job = (
                    before and before.state == "cancelled" and before.attempt.digest not in ("", subject)
                )
                may_reboot |= choice == "repeat" or bool(is_new_job)
                is_aborted &= choice is None
        elif subject < len(runs):
            run = runs[subject]
            with suppress(Behind):
                if kind == "reboot":
                    reached = rules.advanced(record, run, Milestones([REBOOT]))
                    record = rules.with_once(reached, REBOOT, Once("Reboot", str(number)))
                    if not record.once[REBOOT].skip:
                        assert (may_reboot, is_aborted) == (True, False)
                        may_reboot = False
                elif kind == "abort" and record:
                    record, is_aborted = (
                        rules.advanced(record, run, Milestones([*record.milestones, ABORT])),
                        True,
                    )
                elif kind == "lose":
                    record = record and rules.lost(record)
                elif kind != "abort":
                    record = rules.ended(
                        record, run, Milestones(), "failed" if kind == "fail" else "cancelled", "why"
                    )


def test_a_once_step_that_a_worker_of_0_2_0_ran_is_recorded_by_the_next_step():
    attempt = Attempt("fleet", "a", "Reboot", "host")
    record = rules.advanced(Record(attempt), attempt, Milestones([REBOOT], {REBOOT: "Reboot"}))
    assert (rules.lost(record).state, record.once_steps) == ("failed", ["Reboot"])


def test_an_abort_that_arrives_just_after_a_cancellation_stands():
    attempt = Attempt("fleet", "a", "Reboot", "host", "1", "token")
    for record in (None, Record(attempt, state="cancelled", once={REBOOT: Once("Reboot")})):
        for state in ("failed", "cancelled"):
            record = rules.ended(record, attempt, Milestones([ABORT]), state, "aborted")
        another = StartRequest(replace(attempt, digest="2", token="later"))
        assert rules.claimed(record, another, 1).state == "failed"


def test_results_past_the_room_of_a_lease_are_left_out():
    record = Record(
        Attempt("", "", "", ""), once={"a#1": Once("A", "x", "r" * 100_000), "a#2": Once("A", "y")}
    )
    assert rules.with_result(record, "a#2", "y", "r" * 50_000) == record
    assert rules.with_result(record, "a#2", "y", "r").once["a#2"] == replace(record.once["a#2"], result="r")


def test_a_record_is_a_stored_format():
    stored = """{
        "attempt": {"controller": "c", "key": "k", "operation": "O", "item": "i", "digest": "d",
                    "token": "t"},
        "since": 1.5, "state": "failed", "error": "e", "milestones": ["abort"], "suspended": true,
        "once": {"reboot#1": {"summary": "Reboot", "begun_by": "b", "result": "r", "skip": true}}, "later": 1
    }"""
    once = {REBOOT: Once("Reboot", "b", "r", True)}
    expected = Record(Attempt(*"ckOidt"), 1.5, "failed", "e", [ABORT], True, once)
    assert decode(Record, orjson.loads(stored)) == expected
