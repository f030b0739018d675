"""Gauges of keys and operations by state.

The states are in the workflows' memos, which Temporal can list but cannot count. So the watcher lists them
at a pace of its own, and a scrape only reads the latest result.
"""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import structlog
from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from temporalio.client import Client
from temporalio.service import RPCError

from longwatch.client.operations import operation_from_memo
from longwatch.client.stuck import is_reported_stuck
from longwatch.client.suspensions import read_suspensions, state_under
from longwatch.client.visibility import listing_of, open_executions, open_operation_executions
from longwatch.core.declaration import Controller
from longwatch.core.keys import split_id
from longwatch.core.text import explain
from longwatch.core.wire.keys import KEY_STATES
from longwatch.core.wire.operations import ENDED, OPERATION_STATES
from longwatch.watching.outage import Outage

SHORTEST_INTERVAL = 30.0
# More workflows are counted less often, so that the load on Temporal does not grow with the cluster.
WORKFLOWS_PER_SECOND = 50
# A count is withdrawn after this many intervals. One failed request then restarts no alert's timer.
_LIFETIME = 3
# A workflow in one of these states is about to close.
_CLOSING = ("gone", *ENDED)

log = structlog.get_logger()

# The values of a series' labels, with the state last.
_Labels = tuple[str, ...]


@dataclass(frozen=True)
class _Count:
    keys: Counter[_Labels]
    operations: Counter[_Labels]
    expires_at: float


class StateGauges:
    """One instance's gauges. `sees_stuck` says whether Temporal reports stuck workflows."""

    def __init__(
        self, client: Client, instance: str, controllers: Sequence[Controller], sees_stuck: Callable[[], bool]
    ) -> None:
        self._client, self.instance, self._sees_stuck = client, instance, sees_stuck
        self._controllers = [controller.name for controller in controllers]
        self._operations = [(c.name, operation.__name__) for c in controllers for operation in c.operations]
        self._latest: _Count | None = None
        # A program that loads the plugin may serve its metrics from another thread.
        self._scraped = threading.Event()

    async def run(self) -> None:
        """Export the gauges until cancelled. Counting begins at the first scrape."""
        _COLLECTOR.sources.append(self)
        try:
            while not self._scraped.is_set():  # noqa: ASYNC110
                await asyncio.sleep(SHORTEST_INTERVAL / 30)
            await self._keep_counting()
        finally:
            _COLLECTOR.sources.remove(self)

    def add_samples(
        self, keys: GaugeMetricFamily, operations: GaugeMetricFamily, known: GaugeMetricFamily
    ) -> None:
        """What is not known is left out, because a zero would look healthy."""
        self._scraped.set()
        count = self._latest
        if not count or time.monotonic() > count.expires_at:
            known.add_metric([self.instance], 0)
            return
        known.add_metric([self.instance], 1)
        for family, numbers in ((keys, count.keys), (operations, count.operations)):
            for labels, number in numbers.items():
                if number or labels[-1] != "stuck" or self._sees_stuck():
                    family.add_metric([self.instance, *labels], number)

    async def _keep_counting(self) -> None:
        outage, interval = Outage(), SHORTEST_INTERVAL
        while True:
            began = time.monotonic()
            try:
                keys, operations = await self._key_states(), await self._operation_states()
            except RPCError as error:
                if outage.note(explain(error)):
                    log.warning("could not count keys and operations, retrying", error=outage.error)
            else:
                outage.end()
                interval = max(SHORTEST_INTERVAL, (len(keys) + len(operations)) / WORKFLOWS_PER_SECOND)
                self._latest = _Count(
                    _tally(keys, [(name,) for name in self._controllers], KEY_STATES),
                    _tally(operations, self._operations, OPERATION_STATES),
                    began + _LIFETIME * interval,
                )
            await asyncio.sleep(interval)

    async def _key_states(self) -> dict[str, _Labels]:
        """By workflow id, because one that continues as new between two pages is listed twice."""
        found: dict[str, _Labels] = {}
        suspensions = await read_suspensions(self._client, self.instance)
        async for run in open_executions(self._client, self.instance):
            controller, state = split_id(run.id)[1], (await listing_of(run)).state
            found[run.id] = (controller, state_under(suspensions, controller, state))
        return found

    async def _operation_states(self) -> dict[str, _Labels]:
        found: dict[str, _Labels] = {}
        if not self._operations:
            return found
        owners = {operation: controller for controller, operation in self._operations}
        async for run in open_operation_executions(self._client, self.instance):
            listing = (await operation_from_memo(run)).listing
            # A memo that cannot be read names no controller.
            controller = listing.controller or owners.get(listing.operation, "")
            state = "stuck" if is_reported_stuck(run) else listing.state
            found[run.id] = (controller, listing.operation, state)
        return found


def _tally(found: dict[str, _Labels], owners: Sequence[_Labels], states: Sequence[str]) -> Counter[_Labels]:
    """Count only what is declared, since anyone can start a workflow with an id and a memo of their own."""
    numbers = Counter({(*owner, state): 0 for owner in owners for state in states if state not in _CLOSING})
    for *owner, state in found.values():
        if tuple(owner) in owners and state not in _CLOSING:
            numbers[(*owner, state if state in states else "unknown")] += 1
    return numbers


class _Collector(Collector):
    """A registry takes each name once, while one process may run several watchers."""

    def __init__(self) -> None:
        self.sources: list[StateGauges] = []

    def collect(self) -> list[GaugeMetricFamily]:
        families = [
            GaugeMetricFamily(name, text, labels=["task_queue", *labels])
            for name, text, labels in (
                ("longwatch_keys", "Keys by state", ["controller", "state"]),
                ("longwatch_open_operations", "Operations by state", ["controller", "operation", "state"]),
                ("longwatch_states_known", "1 while the counts of keys and operations are current", []),
            )
        ]
        for source in {source.instance: source for source in self.sources}.values():
            source.add_samples(*families)
        return families


_COLLECTOR = _Collector()
REGISTRY.register(_COLLECTOR)
