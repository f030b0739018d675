"""The gauges of NVIDIA's operator, in prometheus_client's default registry."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache

from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from longwatch.controllers.rollout.rules.node.package_state import STAGES, STATES
from longwatch.controllers.rollout.rules.status.stored import StatusUpdate

# Any worker may run the next pass, so one that has run none for this long stops reporting old figures.
_LIFETIME = 90.0
_STATUSES = ("complete", "in_progress", "erroring", "blocked", "waiting", "paused", "disabled", "unknown")
_HELP = {
    "status": "1 for the object's current status",
    "node_status_count": "Nodes by status",
    "node_target_count": "Nodes that the object selects",
    "package_state_count": "Nodes by the state of a package",
    "package_stage_count": "Nodes by the stage of a package",
    "package_restarts_count": "Restarts of a package's current stage, over all nodes",
    "rollout_matched_nodes": "Nodes in a compartment",
    "rollout_ceiling": "A compartment's budget, in nodes",
    "rollout_in_progress": "A compartment's nodes in progress",
    "rollout_completed": "A compartment's complete nodes",
    "rollout_progress_percent": "The share of a compartment's nodes that is complete",
    "rollout_current_batch": "The number of a compartment's current batch",
    "rollout_consecutive_failures": "A compartment's failed batches in a row",
    "rollout_should_stop": "1 if a compartment has stopped after too many failures",
}
_Sample = tuple[str, dict[str, str], int]


class _Gauges(Collector):
    def __init__(self) -> None:
        self.families: list[GaugeMetricFamily] = []
        self.published_at = 0.0

    def collect(self) -> list[GaugeMetricFamily]:
        return self.families if time.monotonic() - self.published_at < _LIFETIME else []


@cache
def _gauges() -> _Gauges:
    """Registered on first use, so that importing the built-ins leaves the registry alone."""
    gauges = _Gauges()
    REGISTRY.register(gauges)
    return gauges


def publish(reports: Sequence[StatusUpdate]) -> None:
    """Replace all the figures, which also removes those of deleted objects."""
    families: dict[str, GaugeMetricFamily] = {}
    for report in reports:
        prefix = report.plan.rollout.form.name.lower()
        for gauge, labels, value in (
            *_object_samples(report),
            *_package_samples(report),
            *_batch_samples(report),
        ):
            name, labels = f"{prefix}_{gauge}", {f"{prefix}_name": report.plan.rollout.name, **labels}
            family = families.setdefault(name, GaugeMetricFamily(name, _HELP[gauge], labels=list(labels)))
            family.add_metric(list(labels.values()), value)
    _gauges().families, _gauges().published_at = list(families.values()), time.monotonic()


def _object_samples(report: StatusUpdate) -> Iterator[_Sample]:
    counts = Counter(map(report.plan.node_status, report.plan.nodes))
    for status in _STATUSES:
        yield "status", {"status": status}, int(status == report.status["status"])
        yield "node_status_count", {"status": status}, counts[status]
    yield "node_target_count", {}, len(report.plan.nodes)


def _package_samples(report: StatusUpdate) -> Iterator[_Sample]:
    for package in () if report.plan.is_invalid else report.plan.rollout.spec.packages.values():
        labels, key = {"package_name": package.name, "package_version": package.version}, package.key
        held = [each.state[key] for each in report.plan.nodes.values() if each.state and key in each.state]
        for field, values in (("state", STATES), ("stage", STAGES)):
            counts = Counter(entry[field] for entry in held)
            yield from (
                (f"package_{field}_count", labels | {field: value}, counts[value]) for value in values
            )
        yield "package_restarts_count", labels, sum(entry.get("restarts", 0) for entry in held)


def _batch_samples(report: StatusUpdate) -> Iterator[_Sample]:
    policy = report.plan.rollout.spec.deployment_policy or "legacy"
    for compartment, batch in report.plan.batches:
        labels = {"policy_name": policy, "compartment_name": compartment.name}
        labels["strategy"] = compartment.kind or "unknown"
        status = report.status["compartmentStatuses"][compartment.name]
        values = {
            "matched_nodes": status["matched"],
            "ceiling": status["ceiling"],
            "in_progress": status["inProgress"],
            "completed": status["completed"],
            "progress_percent": status["progressPercent"],
            "current_batch": batch.state.current_batch,
            "consecutive_failures": batch.state.consecutive_failures,
            "should_stop": int(batch.state.should_stop),
        }
        yield from ((f"rollout_{gauge}", labels, value) for gauge, value in values.items())
