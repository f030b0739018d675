import copy
from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longwatch.kube import find_condition, set_condition, timestamp

NOW = datetime(2030, 1, 2, 3, 4, 5, 678, UTC)
steps = st.tuples(
    st.sampled_from("AB"),
    st.sampled_from([True, False, "Unknown"]),
    st.sampled_from(["Why", "Other"]),
    st.sampled_from(["", "note"]),
)


def test_a_timestamp_is_whole_seconds_in_utc():
    assert timestamp(NOW.astimezone(timezone(timedelta(hours=2)))) == "2030-01-02T03:04:05Z"
    with pytest.raises(ValueError, match="no zone"):
        timestamp(datetime(2030, 1, 1))


def test_a_new_condition_is_complete():
    assert find_condition(None, "Ready") is None
    assert set_condition(None, "Ready", True, "Done", now=NOW, observed_generation=3) == [
        {
            "type": "Ready",
            "status": "True",
            "reason": "Done",
            "message": "",
            "lastTransitionTime": "2030-01-02T03:04:05Z",
            "observedGeneration": 3,
        }
    ]
    with pytest.raises(ValueError, match="not 'true'"):
        set_condition(None, "Ready", "true", "Done", now=NOW)


def test_what_the_server_drops_or_adds_is_no_change():
    stored = [
        {"type": "A", "status": "True", "reason": "Why", "lastTransitionTime": "then", "lastProbeTime": None}
    ]
    assert set_condition(stored, "A", True, "Why", now=NOW) == stored


def test_a_long_message_is_cut_between_characters():
    assert set_condition([], "A", True, "Why", "€" * 20_000, now=NOW)[0]["message"] == "€" * 10_922


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(steps, max_size=8))
def test_the_transition_time_is_that_of_the_last_change_of_status(history):
    conditions, changed = [], {}
    for minute, (type, status, reason, message) in enumerate(history):
        now, given_list, snapshot = NOW + timedelta(minutes=minute), conditions, copy.deepcopy(conditions)
        conditions = set_condition(conditions, type, status, reason, message, now=now)
        if changed.get(type, [None])[0] != str(status):
            changed[type] = (str(status), timestamp(now))
        assert given_list == snapshot
        assert [(c["type"], (c["status"], c["lastTransitionTime"])) for c in conditions] == list(
            changed.items()
        )
        assert [find_condition(conditions, type)[key] for key in ("reason", "message")] == [reason, message]
        assert (
            set_condition(conditions, type, status, reason, message, now=now + timedelta(days=1))
            == conditions
        )
