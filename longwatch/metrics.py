"""The engine's metrics, in prometheus_client's default registry. No label holds an object's name."""

from typing import get_args

from prometheus_client import Counter, Gauge, Histogram

from longwatch.wire import OutcomeName

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
# Not "namespace": Prometheus gives that label to the pod that it scrapes.
_WATCH = ["resource", "scope", "selector"]

EVENTS = Counter("longwatch_events", "Watch events seen", ["controller"])
FILTERED = Counter("longwatch_events_filtered", "Events that woke no key", ["controller"])
MERGED = Counter("longwatch_wakeups_merged", "Wake-ups that joined one already waiting", ["controller"])
SIGNALS = Counter("longwatch_signals", "Signals sent to Temporal", ["controller", "result"])
WAITING = Gauge("longwatch_wakeups_waiting", "Keys whose signal has not been sent yet", ["controller"])
WATCH_AGE = Gauge("longwatch_watch_age_seconds", "Time since a watch last heard from the server", _WATCH)
PASSES = Counter("longwatch_passes", "Finished passes", ["controller", "outcome"])
PASS_SECONDS = Histogram("longwatch_pass_seconds", "Duration of a pass", ["controller"], buckets=_SECONDS)
PASS_DELAY = Histogram(
    "longwatch_pass_delay_seconds", "Time from an event to its pass", ["controller"], buckets=_SECONDS
)


def export_watcher_zeros(controller: str) -> None:
    """A series that is absent until its first increase hides that increase from `rate()`."""
    for metric in (EVENTS, FILTERED, MERGED, WAITING):
        metric.labels(controller)
    for result in ("sent", "failed"):
        SIGNALS.labels(controller, result)


def export_worker_zeros(controller: str) -> None:
    for outcome in get_args(OutcomeName):
        PASSES.labels(controller, outcome)
    for metric in (PASS_SECONDS, PASS_DELAY):
        metric.labels(controller)
