from dataclasses import replace
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longwatch.controllers.intent.rules.records import (
    Delivery,
    Intent,
    Reading,
    Record,
    Refusal,
    next_record,
    next_sequence,
    record_of,
)
from longwatch.kube import parse
from tests.controllers.intent.objects import LATENCY, intent_body


def intent(**spec):
    return parse(Intent, intent_body("shop", **spec))


def test_fields_that_the_server_did_not_default_get_the_schemas_defaults():
    record = record_of(intent(ActivelyManaged=False))
    assert (record.priority, record.actively_managed, record.target_kind) == (0.01, True, "Deployment")
    assert record.tolerations == {"default/p95": 0}


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        *(
            ({"targetRef": {"name": name}}, "InvalidTarget")
            for name in ("", "/web", "shop/", "shop/a/b", "shop/../web", "web\n", "w" * 254)
        ),
        ({"targetRef": {"name": "bank/web"}}, "CrossNamespaceTarget"),
        ({"priority": -1}, "InvalidPriority"),
        ({"objectives": [LATENCY | {"measuredBy": "p" * 100_000}]}, "InvalidObjective"),
    ],
)
def test_an_intent_that_would_mislead_the_planner_is_refused(spec, reason):
    with pytest.raises(Refusal) as refusal:
        record_of(intent(**spec))
    assert refusal.value.reason == reason


def test_the_sequence_rises_when_the_clock_steps_back():
    first = next_sequence(None, datetime(2030, 1, 2, tzinfo=UTC))
    last = Delivery(Record("shop/web", sequence=first))
    assert next_sequence(last, datetime(2030, 1, 1, tzinfo=UTC)) == first + 1


def found(uid, priority):
    """No uid is a deleted Intent, and no priority a refused one."""
    record = Record("shop/web", uid, deleted=False, priority=priority) if uid and priority else None
    return Reading("planner", uid=uid, record=record)


readings = st.builds(found, st.sampled_from(["", "a", "b"]), st.sampled_from([None, 0.1, 0.9]))
attempts = st.lists(st.tuples(readings, st.sampled_from(["lost", "unacknowledged", "acknowledged"])))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(attempts, readings)
def test_whatever_became_of_earlier_attempts_two_more_leave_the_planner_right_and_owed_nothing(earlier, now):
    last = held = None
    for reading, fate in [*earlier, (now, "acknowledged"), (now, "acknowledged")]:
        if record := next_record("shop/web", reading, last, resend=False):
            last = Delivery(replace(record, sequence=1), "planner", fate == "acknowledged")
            if fate != "lost":
                held = None if record.deleted else record
    assert held == now.record
    assert next_record("shop/web", now, last, resend=False) is None
