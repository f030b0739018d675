import pytest
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent, MarkerRecordedEventAttributes

from benchmarks.histories import cost_of, most_in_a_second
from benchmarks.observing import counts_by
from benchmarks.results import Figure, Result, render
from benchmarks.seeding import fill


def events(*kinds):
    return [HistoryEvent(event_type=EventType.Value(f"EVENT_TYPE_{kind}")) for kind in kinds]


def marker(task, name="core_local_activity"):
    attributes = MarkerRecordedEventAttributes(marker_name=name, workflow_task_completed_event_id=task)
    return HistoryEvent(marker_recorded_event_attributes=attributes)


@pytest.mark.parametrize(
    ("figure", "met"),
    [
        (Figure("", "s", [4, 5, 90], 2.5, "kopf", [1, 2, 3]), True),
        (Figure("", "s", [4, 5.1, 6], 2.5, "kopf", [1, 2, 30]), False),
        (Figure("", "s", [1, 1, 3], 3), True),
        (Figure("", "s", [1, 1, 3.1], 3), False),
        (Figure("", "", [0], 0), True),
        (Figure("", "", [1], 0), False),
        (Figure("", "MiB", [900]), None),
    ],
)
def test_a_ratio_is_judged_by_medians_and_a_bound_by_the_worst_sample(figure, met):
    assert figure.met is met
    assert Result("any", [figure]).passed is (met is not False)


def test_the_tables_show_a_miss_a_failure_and_who_used_the_cpu():
    burst = Figure("Burst", "s", [9, 10, 12], 2.5, "kopf", [2])
    missed = Result("cordon", [burst], cpu={"kopf": [{"etcd": 1.0}, {"etcd": 2.0}]})
    failed = Result("pods", error="a | b\nmore")

    lines = render([missed, failed], {"Hardware": "2 cores"}).splitlines()

    assert "| cordon | Burst | 10 s (9 to 12) | kopf 2 s | 5.00 x | at most 2.5 x | **missed** |" in lines
    assert r"| pods | a \| b |  |  |  |  | **failed** |" in lines
    assert "| cordon: kopf | 1.5 |" in lines
    assert "- Hardware: 2 cores" in lines
    assert not failed.passed


@pytest.mark.parametrize(
    ("times", "most"), [([], 0), ([0, 0.5, 1, 1.5], 2), ([1.3, 0.6, 0.9, 5], 3), ([2, 2], 2)]
)
def test_the_busiest_second_may_start_anywhere(times, most):
    assert most_in_a_second(times) == most


def test_a_signal_with_start_is_one_action_and_so_are_the_local_activities_of_one_task():
    start = events("WORKFLOW_EXECUTION_STARTED", "WORKFLOW_EXECUTION_SIGNALED")
    cost = cost_of([*start, marker(4), marker(4), marker(9), marker(12, "core_patch")])
    assert (cost["starts"], cost["local activities"], cost["billed actions"], cost["events"]) == (1, 3, 3, 6)


def test_a_start_with_no_signal_is_one_action_and_that_of_a_child_is_two():
    start = events("WORKFLOW_EXECUTION_STARTED", "WORKFLOW_TASK_SCHEDULED")
    assert cost_of(start)["billed actions"] == 1
    start[0].workflow_execution_started_event_attributes.parent_workflow_execution.workflow_id = "key"
    assert cost_of(start)["billed actions"] == 2


def test_timers_activities_and_a_new_run_are_one_action_each():
    rollover = events("WORKFLOW_EXECUTION_CONTINUED_AS_NEW", "WORKFLOW_EXECUTION_STARTED")
    cost = cost_of([*events("TIMER_STARTED", "TIMER_FIRED", "ACTIVITY_TASK_SCHEDULED"), *rollover])
    assert (cost["starts"], cost["billed actions"]) == (0, 3)


def test_a_counter_is_summed_over_the_wanted_series_only():
    text = """# TYPE requests_total counter
requests_total{verb="PATCH",resource="pods",code="200"} 3
requests_total{verb="PATCH",resource="pods",code="409"} 1e+01
requests_total{verb="PATCH",resource="nodes",code="200"} 100
requests_total_seconds{verb="PATCH",resource="pods"} 100
"""
    assert counts_by(text, "requests_total", "verb", resource="pods") == {"PATCH": 13}


def test_a_blank_is_filled_only_with_text_of_its_own_length():
    assert fill(b"\x08pod-zzzz/yy/zzzz", {"zzzz": 42, "yy": "ab"}) == b"\x08pod-0042/ab/0042"
    with pytest.raises(ValueError, match="does not fit"):
        fill(b"zzzz", {"zzzz": 10_000})
