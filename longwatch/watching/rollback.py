"""Repairs a key after Temporal was restored from an older copy while its worker kept running.

The worker's cache then holds the run as it was before the restore, ahead of its history. The SDK takes new
events for ones that it has already applied, so it ignores wake-ups and sends old commands again, which leaves
a history that cannot be replayed. The cache is by run id, so the remedy is a new run with the worker's state.
"""

from datetime import timedelta

import structlog
from temporalio.client import WorkflowQueryFailedError, WorkflowQueryRejectedError
from temporalio.common import QueryRejectCondition
from temporalio.service import RPCError

from longwatch.client.remote import RemoteKey
from longwatch.client.restart import prepare_restart, restart
from longwatch.client.visibility import memo_of
from longwatch.core.text import explain
from longwatch.core.wire import STATUS, Cause

ROLLED_BACK = Cause("resync", "Temporal's data was deleted or restored")
_QUERY_TIMEOUT = timedelta(seconds=3)

log = structlog.get_logger()


async def restart_if_worker_is_ahead(remote: RemoteKey) -> None:
    """Never raises, because the key must be woken in any case."""
    about = {"controller": remote.controller, "key": remote.key}
    try:
        cached = await _passes_known_to_the_worker(remote)
        # Read second, so that a pass that ends in between cannot make the worker seem ahead.
        execution = await remote.execution() if cached else None
        if execution and (stored := await memo_of(execution)).state != "unknown" and stored.passes < cached:
            handover = await prepare_restart(remote, execution)
            await restart(remote, execution, execution.workflow_type, handover, ROLLED_BACK.reason)
            log.info("restarted a workflow whose worker was ahead of its restored history", **about)
    except Exception as error:
        log.warning(
            "could not repair a restored workflow",
            **about,
            error=explain(error),
            advice="restart the workers, and resume the key if it was left suspended",
        )


async def _passes_known_to_the_worker(remote: RemoteKey) -> int:
    """0 if there is no open workflow, or no worker answers for it."""
    try:
        status = await remote.handle.query(
            STATUS, reject_condition=QueryRejectCondition.NOT_OPEN, rpc_timeout=_QUERY_TIMEOUT
        )
    except (RPCError, WorkflowQueryFailedError, WorkflowQueryRejectedError):
        return 0
    return int(status["passes"])
