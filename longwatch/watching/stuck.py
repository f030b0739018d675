"""Counts and logs the workflows whose tasks keep failing. They run no code, so they cannot report it."""

import structlog
from temporalio.client import Client
from temporalio.service import RPCError

from longwatch.client.stuck import KEEPS_FAILING, why_stuck
from longwatch.client.visibility import executions_with_prefix
from longwatch.process import metrics
from longwatch.watching.outage import repeat

CHECK_INTERVAL = 60.0
_STUCK = "ExecutionStatus = 'Running' AND TemporalReportedProblems IS NOT NULL"
# One incompatible change can stop thousands of workflows, all for the same reason.
_NAMED_PER_CHECK = 5

log = structlog.get_logger()


class StuckCheck:
    """One query covers the workflows of keys and of operations."""

    def __init__(self, client: Client, instance: str) -> None:
        self._client, self._instance = client, instance
        self._logged: set[str] = set()
        self._count: int | None = None

    def works(self) -> bool:
        """False until the first answer, and while Temporal is away or cannot report stuck workflows."""
        return self._count is not None

    async def run(self) -> None:
        gauge = metrics.STUCK.labels(self._instance)
        gauge.set_function(lambda: float("nan") if self._count is None else self._count)
        try:
            await repeat(self._check, CHECK_INTERVAL, "stuck workflows", at_once=True)
        finally:
            self._count = None

    async def _check(self) -> None:
        client, instance = self._client, self._instance
        try:
            stuck = {run.id async for run in executions_with_prefix(client, instance, instance, _STUCK)}
        except RPCError:
            self._count = None
            raise
        self._count = len(stuck)
        for workflow_id in sorted(stuck - self._logged)[:_NAMED_PER_CHECK]:
            log.error(
                "workflow is stuck",
                workflow_id=workflow_id,
                cause=await why_stuck(client, workflow_id) or KEEPS_FAILING,
                remedy="roll the worker back, or for a key run `longwatch reconcile --restart`",
                stuck_in_all=len(stuck),
            )
        self._logged = stuck
