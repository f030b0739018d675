"""The rules by which a key starts operations."""

import inspect
from dataclasses import dataclass
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from longwatch.core.wire.operations import Ledger, LedgerEntry, Report, operation_id, split_operation_id
from longwatch.workflows.key import ledger as rules
from longwatch.workflows.operation.old_runs import is_in_finally

ITEMS = st.sampled_from("abcdef")
PASS = st.tuples(st.just("pass"), st.dictionaries(ITEMS, st.integers(0, 1)), st.booleans())
NEWS = st.tuples(st.sampled_from(["done", "failed", "terminated", "retry", "gone"]), ITEMS, st.booleans())


def wanted_of(inputs, model=Any):
    return rules.read_wanted("Op", inputs, TypeAdapter(model))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(PASS | NEWS, max_size=30), st.integers(0, 4), st.booleans())
@pytest.mark.promise(name="limits-and-holds")
def test_the_limit_holds_and_no_place_stays_empty_whatever_happens(events, limit, count_failed):
    ledger, tokens = Ledger(), map(str, range(1000))

    def places():
        return sum(e.state != "failed" or e.dismissed or count_failed for e in ledger.open.values())

    for kind, subject, flag in events:
        if kind != "pass":
            entry = ledger.open.get(subject)
            if entry and (kind != "retry" or entry.state == "failed"):
                rules.take_report(
                    ledger, Report("Op", subject, kind, entry.digest, entry.token if flag else "old")
                )
            continue
        wanted = wanted_of(subject)
        rules.forget_unwanted(ledger, wanted)
        before = dict(ledger.open)
        decision = rules.decide(
            ledger, wanted, 0, limit=limit, cancel_unwanted=flag, count_failed=count_failed
        )
        for item in decision.start:
            digest = wanted[item].digest if item in wanted else ""
            assert ledger.done.get(item) != digest
            assert item not in before or before[item].retry or before[item].digest != digest
            assert item not in before or before[item].state == "failed"
            ledger.open[item] = LedgerEntry(digest, next(tokens), "running")
            ledger.done.pop(item, None)
        assert not decision.start or places() <= limit
        assert not rules.states(ledger, wanted).waiting or places() >= limit
        assert not set(decision.dismiss) & set(wanted)
        for item in decision.dismiss:
            ledger.open[item].dismissed = True


def test_a_late_report_that_a_workflow_is_missing_is_undone_by_that_workflow():
    ledger = Ledger()
    for report in (Report("Op", "a", "terminated", missing=True), Report("Op", "a", "failed")):
        rules.take_report(ledger, report)
    assert (ledger.open["a"].missing, ledger.open["a"].terminated) == (False, False)


def test_no_more_operations_are_open_than_a_key_can_carry():
    wanted = wanted_of({f"n{number}": 0 for number in range(1200)})
    decision = rules.decide(Ledger(), wanted, 0, limit=5000, cancel_unwanted=False, count_failed=True)
    assert decision.start == list(wanted)[: rules.MOST_OPEN]


@pytest.mark.parametrize(
    ("inputs", "says"),
    [
        (["a"], "takes a dict of inputs by item, not a list"),
        ({7: None}, "invalid item of Op '7': it is not a string"),
        ({"": None}, "cannot be the name of a Kubernetes object"),
        ({"a\nb": None}, "cannot be the name of a Kubernetes object"),
        (dict.fromkeys(map(str, range(10_001))), "10001 items are wanted for Op, over the limit of 10000"),
    ],
)
@pytest.mark.promise(name="bad-input")
def test_what_cannot_be_wanted_is_refused_with_its_cause(inputs, says):
    with pytest.raises((TypeError, ValueError), match=says):
        wanted_of(inputs)


@pytest.mark.promise(name="steps-keep-their-place")
def test_an_input_is_the_same_whatever_its_order_and_after_its_class_gains_a_default():
    @dataclass
    class Old:
        tags: set[int]
        labels: dict[str, str]

    @dataclass
    class New(Old):
        added: str = "default"

    def digest(value):
        return wanted_of({"a": value}, type(value))["a"].digest

    # 0 and 8 share a slot of the set, so they come out in the order in which they went in.
    first = digest(Old({0, 8}, {"x": "1", "y": "2"}))
    assert digest(New({8, 0}, {"y": "2", "x": "1"})) == first
    assert digest(New({0, 8}, {"x": "1", "y": "2"}, "other")) != first


def test_an_operations_id_is_a_stored_format():
    assert operation_id("longwatch", "Upgrade", "node-1") == "longwatch~Upgrade/node-1"
    assert split_operation_id("longwatch~Upgrade/shop/web") == ("Upgrade", "shop/web")
    long_ids = {operation_id("longwatch", "Upgrade", "n" * 250 + end) for end in "ab"}
    assert [len(each) for each in long_ids] == [255, 255]


class Sample:
    async def perform(self):
        try:
            print("out")
        except ValueError:
            print("out")
        finally:
            print("in")
            try:
                print("in")
            except ValueError:
                print("in")
        print("out")


def test_only_lines_inside_a_finally_block_count_as_clean_up():
    source, first = inspect.getsourcelines(Sample.perform)
    marked = {first + offset: '"in"' in line for offset, line in enumerate(source) if "print" in line}
    assert len(marked) == 6
    assert {line: is_in_finally(Sample.perform.__code__, line) for line in marked} == marked
