"""The engine's metrics, in prometheus_client's default registry. No label holds an object's name."""

from typing import get_args

from prometheus_client import Counter, Gauge, Histogram

from longwatch.core.wire.keys import OutcomeName

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
# The label is "scope", because Prometheus sets "namespace" to that of the pod that it scrapes.
_WATCH = ["resource", "scope", "selector"]

EVENTS = Counter("longwatch_events", "Watch events seen", ["controller"])
FILTERED = Counter("longwatch_events_filtered", "Events that woke no key", ["controller"])
MERGED = Counter("longwatch_wakeups_merged", "Wake-ups that joined one already waiting", ["controller"])
SIGNALS = Counter("longwatch_signals", "Signals sent to Temporal", ["controller", "result"])
WAITING = Gauge("longwatch_wakeups_waiting", "Keys whose signal has not been sent yet", ["controller"])
WATCH_AGE = Gauge("longwatch_watch_age_seconds", "Time since a watch last heard from the server", _WATCH)
LOSSES = Counter("longwatch_workflow_losses", "Times that workflows were found lost", ["cause"])
CRDS_MISSING = Gauge("longwatch_crds_missing", "Required kinds that are not installed", ["controller"])
STUCK = Gauge("longwatch_workflows_stuck", "Workflows whose tasks keep failing", ["task_queue"])
BLOCKED = Gauge(
    "longwatch_worker_blocked", "1 while the instance's record stops work", ["task_queue", "cause"]
)
PASSES = Counter("longwatch_passes", "Finished passes", ["controller", "outcome"])
PASS_SECONDS = Histogram("longwatch_pass_seconds", "Duration of a pass", ["controller"], buckets=_SECONDS)
PASS_DELAY = Histogram(
    "longwatch_pass_delay_seconds", "Time from an event to its pass", ["controller"], buckets=_SECONDS
)
OPERATIONS = Counter(
    "longwatch_operations", "Operations that started or ended", ["controller", "operation", "state"]
)
OPERATION_STEP_SECONDS = Histogram(
    "longwatch_operation_step_seconds",
    "Duration of an operation's step or wait, with its retries",
    ["controller", "operation", "step", "outcome"],
    buckets=(0.1, 1, 10, 60, 300, 900, 3600, 21600, 86400),
)
OPERATION_RETRIES = Counter(
    "longwatch_operation_step_retries", "Failed attempts at a step", ["controller", "operation", "step"]
)


def export_watcher_zeros(controller: str) -> None:
    """Export each series at zero, because `rate()` misses the increase that creates a series."""
    for metric in (EVENTS, FILTERED, MERGED, WAITING, CRDS_MISSING):
        metric.labels(controller)
    for result in ("sent", "failed"):
        SIGNALS.labels(controller, result)
    for cause in ("terminated", "rolled_back"):
        LOSSES.labels(cause)


def export_worker_zeros(controller: str, operations: list[str]) -> None:
    for operation in operations:
        for state in ("started", "done", "failed", "cancelled"):
            OPERATIONS.labels(controller, operation, state)
    for outcome in get_args(OutcomeName):
        PASSES.labels(controller, outcome)
    for metric in (PASS_SECONDS, PASS_DELAY):
        metric.labels(controller)
