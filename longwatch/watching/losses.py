"""Notices that Temporal has lost workflows, with a few calls that do not grow with the number of keys.

Workflows that someone terminated or cancelled are found by a visibility query. A wiped or restored database
leaves no such record, so a few runs serve as samples: if one of them disappears, or has made fewer state
transitions than before, Temporal's data has gone back in time.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import structlog
from temporalio.client import Client, WorkflowExecution
from temporalio.service import RPCError

from longwatch.client.signals import describe_if_any
from longwatch.client.visibility import executions_with_prefix, open_executions
from longwatch.core.keys import split_id, workflow_id
from longwatch.core.wire.keys import Cause
from longwatch.process import metrics
from longwatch.process.tasks import supervise
from longwatch.watching.outage import repeat
from longwatch.watching.sweeps import Sweeper

CHECK_INTERVAL = 15.0
_SAMPLE_INTERVAL = 1.0
# More than one, because a run that is signalled after a restore can catch up with its old count.
_SAMPLES_KEPT = 3
# Temporal deletes a closed run after the namespace's retention period, which is at least an hour.
_CLOSED_RUNS_LAST = timedelta(minutes=30)
# Allows for a visibility store that lags, and for a difference between Temporal's clock and ours.
_OVERLAP = timedelta(minutes=2)
_ROLLED_BACK = Cause("resync", "Temporal's data was deleted or restored")
_ENDED = Cause("resync", "its workflow was terminated or cancelled")

log = structlog.get_logger()


@dataclass(frozen=True)
class _Sample:
    workflow_id: str
    run_id: str
    transitions: int
    closed_at: datetime | None


class LossDetector:
    def __init__(self, client: Client, instance: str, sweepers: Sequence[Sweeper]) -> None:
        self._client, self._instance, self._sweepers = client, instance, sweepers
        self._samples: list[_Sample] = []
        self._last_signalled, self._rollbacks = "", 0
        self._signalled = asyncio.Event()
        self._checked_at = datetime.now(UTC)
        self._ended_runs: set[str] = set()

    def note_signal(self, controller: str, key: str) -> None:
        """Sample this key's run soon. A restore that loses any signal also loses the latest one."""
        self._last_signalled = workflow_id(self._instance, controller, key)
        self._signalled.set()

    async def run(self) -> None:
        await supervise(
            {
                "the check for lost data": repeat(self._check_samples, CHECK_INTERVAL, "lost data"),
                "the check for terminated workflows": repeat(
                    self._check_ended_runs, CHECK_INTERVAL, "terminated workflows"
                ),
                "the sampling of runs": self._sample_signalled_runs(),
            }
        )

    async def _sample_signalled_runs(self) -> None:
        while await self._signalled.wait():
            self._signalled.clear()
            # The periodic check may report a loss while this call waits for Temporal.
            rollbacks = self._rollbacks
            try:
                sample = await self._describe(self._last_signalled)
            except RPCError:
                # The periodic checks log the outage.
                if rollbacks == self._rollbacks:
                    self._signalled.set()
            else:
                if sample:
                    self._samples.append(sample)
                elif rollbacks == self._rollbacks:
                    self._report_rollback()
            await asyncio.sleep(_SAMPLE_INTERVAL)

    async def _check_samples(self) -> None:
        """Ask for a sweep of every controller if Temporal has lost data."""
        samples = list(self._samples)
        renewed: dict[str, _Sample] = {}
        for old in samples:
            if old.closed_at and old.closed_at < datetime.now(UTC) - _CLOSED_RUNS_LAST:
                continue
            new = await self._describe(old.workflow_id, old.run_id)
            if old not in self._samples:
                # The sampling task has reported a rollback in the meantime.
                return
            if not new or new.transitions < old.transitions:
                self._report_rollback()
                return
            renewed.pop(new.run_id, None)
            renewed[new.run_id] = new
        self._samples[: len(samples)] = list(renewed.values())[-_SAMPLES_KEPT:]
        if all(sample.closed_at for sample in self._samples):
            # Closed runs expire, so keep an open one among the samples.
            async for run in self._list_keys("ExecutionStatus = 'Running'", page_size=1):
                if sample := await self._describe(run.id):
                    self._samples.append(sample)
                break

    def _report_rollback(self) -> None:
        self._rollbacks += 1
        self._samples.clear()
        self._signalled.clear()
        metrics.LOSSES.labels("rolled_back").inc()
        log.warning("workflows were lost: Temporal's data was deleted or restored; waking every key")
        for sweeper in self._sweepers:
            sweeper.request(_ROLLED_BACK)

    async def _check_ended_runs(self) -> None:
        now, since = datetime.now(UTC), (self._checked_at - _OVERLAP).isoformat(timespec="seconds")
        condition = f"ExecutionStatus IN ('Terminated', 'Canceled') AND CloseTime > '{since}'"
        ended = {run.run_id: run.id async for run in self._list_keys(condition)}
        new = {ended[run_id] for run_id in ended.keys() - self._ended_runs}
        controllers = {split_id(each)[1] for each in new}
        for sweeper in self._sweepers:
            if sweeper.routes.live and sweeper.routes.controller.name in controllers:
                await self._restart(sweeper, new)
        self._checked_at, self._ended_runs = now, set(ended)

    async def _restart(self, sweeper: Sweeper, ended: set[str]) -> None:
        """Wake the keys that still exist and have no open run. A reset, for example, has started one."""
        routes, name = sweeper.routes, sweeper.routes.controller.name
        lost = ended - {run.id async for run in open_executions(self._client, self._instance, name)}
        keys = [key for key in await routes.every_key() if workflow_id(self._instance, name, key) in lost]
        if keys:
            metrics.LOSSES.labels("terminated").inc()
            log.warning(
                "workflows were lost: they were terminated or cancelled; starting them again",
                controller=name,
                keys=len(keys),
            )
        for key in keys:
            routes.wakeups.sweep(routes.controller, key, [_ENDED])

    def _list_keys(self, condition: str, page_size: int = 1000) -> AsyncIterator[WorkflowExecution]:
        # The prefix leaves out the workflows of operations, which their keys look after.
        prefix = f"{self._instance}/"
        return executions_with_prefix(self._client, self._instance, prefix, condition, page_size=page_size)

    async def _describe(self, workflow: str, run_id: str | None = None) -> _Sample | None:
        if not (run := await describe_if_any(self._client.get_workflow_handle(workflow, run_id=run_id))):
            return None
        return _Sample(workflow, run.run_id, run.raw_info.state_transition_count, run.close_time)
