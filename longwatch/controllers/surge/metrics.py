"""The surge controller's metrics, in prometheus_client's default registry. No label holds an object's name.

Each one moves only after a conditional write has succeeded. A retried step finds that write made, or gets a
conflict, so nothing is counted twice.
"""

import time

from prometheus_client import Counter, Histogram

from longwatch.controllers.surge.rules.budgets import BUDGET_CREATED, BUDGET_DELETED, BUDGET_UPDATED
from longwatch.controllers.surge.rules.marks import SURGE_BEGAN, SURGE_ENDED
from longwatch.controllers.surge.rules.objects import DEGRADED_REASONS
from longwatch.controllers.surge.rules.pins import BUDGET_RESTORED
from longwatch.controllers.surge.rules.plan import Change, Clocks

BLOCKED_EVICTIONS = Counter(
    "longwatch_surge_blocked_evictions", "Pods on a draining node whose eviction their budget blocked"
)
_BEGUN = Counter("longwatch_surge_begun", "Surges that began")
_ENDED = Counter("longwatch_surge_ended", "Surges that ended")
_SECONDS = Histogram(
    "longwatch_surge_duration_seconds",
    "Time from the start of a surge to its end",
    buckets=(10, 30, 60, 120, 300, 600, 1800, 3600, 4 * 3600, 24 * 3600),
)
_DEGRADED = Counter(
    "longwatch_surge_degraded", "Times that an EvictionAutoScaler became Degraded", ["reason"]
)
_BUDGET_WRITES = Counter("longwatch_surge_budget_writes", "Writes to PodDisruptionBudgets", ["action"])

# Naming every series here exports it at zero, so that `rate()` sees its first increase.
_COUNTERS = {
    SURGE_BEGAN: _BEGUN,
    SURGE_ENDED: _ENDED,
    **{reason: _DEGRADED.labels(reason) for reason in DEGRADED_REASONS},
    **{
        action: _BUDGET_WRITES.labels(action)
        for action in (BUDGET_CREATED, BUDGET_UPDATED, BUDGET_DELETED, BUDGET_RESTORED)
    },
}


def count(change: Change, clocks: Clocks) -> None:
    """Count a write that has been made."""
    if counter := _COUNTERS.get(change.counted_as):
        counter.inc()
    if change.counted_as == SURGE_ENDED and clocks.surged_at:
        _SECONDS.observe(max(time.time() - clocks.surged_at, 0))
