"""A worker process that kills itself once after each step of an operation, for `Harness`.

    python -m longwatch.local.crashing_worker MODULE:NAME KUBECONFIG ADDRESS INSTANCE LOG [lose-results]

Each kill adds a line to the file LOG, which tells the next process where not to die again.
"""

import asyncio
import os
import signal
import sys
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import (
    ActivityInboundInterceptor,
    ExecuteActivityInput,
    Interceptor,
    StartActivityInput,
    StartChildWorkflowInput,
    Worker,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
    WorkflowOutboundInterceptor,
)

from longwatch.worker import WORKER_OPTIONS, LongwatchPlugin

# Temporal notices a dead worker by these timeouts. Their usual lengths would make each kill cost 10 to 20 s.
_SOON = timedelta(seconds=3)


def _mode(arguments: Any) -> str | None:
    """The mode of an operation's step, or None for any other activity."""
    return arguments[0].get("mode") if arguments and isinstance(arguments[0], dict) else None


class _Crashes(Interceptor):
    def __init__(self, log: Path, lose_results: bool) -> None:
        self._log, self._lose_results = log, lose_results

    def _die_once(self, workflow_id: str | None, activity_id: str, activity_type: str) -> None:
        line = f"{activity_type.rpartition('.')[2]} {activity_id} {workflow_id}"
        if line not in self._log.read_text().splitlines():
            with self._log.open("a") as file:
                print(line, file=file)
            os.kill(os.getpid(), signal.SIGKILL)

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        crashes = self

        class BeforeTemporalKnows(ActivityInboundInterceptor):
            async def execute_activity(self, input: ExecuteActivityInput) -> Any:
                result = await super().execute_activity(input)
                if crashes._lose_results and _mode(input.args):
                    info = activity.info()
                    crashes._die_once(info.workflow_id, info.activity_id, info.activity_type)
                return result

        return BeforeTemporalKnows(next)

    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        crashes = self

        class Outbound(WorkflowOutboundInterceptor):
            steps = 0

            def start_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
                handle = super().start_activity(replace(input, heartbeat_timeout=_SOON))
                if _mode(input.args) and not crashes._lose_results:
                    self.steps += 1
                    step = (
                        workflow.info().workflow_id,
                        f"{workflow.info().run_id}/{self.steps}",
                        input.activity,
                    )
                    handle.add_done_callback(lambda _: self._after_temporal_knows(*step))
                return handle

            def _after_temporal_knows(self, *step: str) -> None:
                if not workflow.unsafe.is_replaying():
                    with workflow.unsafe.sandbox_unrestricted():
                        crashes._die_once(*step)

            async def start_child_workflow(self, input: StartChildWorkflowInput) -> Any:
                return await super().start_child_workflow(replace(input, task_timeout=_SOON))

        class Inbound(WorkflowInboundInterceptor):
            def init(self, outbound: WorkflowOutboundInterceptor) -> None:
                super().init(Outbound(outbound))

        return Inbound


async def _serve(name: str, kubeconfig: str, address: str, instance: str, log: str, *lose: str) -> None:
    plugin = LongwatchPlugin([resolve_name(name)], watcher=False, kubeconfig=kubeconfig)
    crashes = _Crashes(Path(log), bool(lose))
    client = await Client.connect(address)
    await Worker(
        client, task_queue=instance, plugins=[plugin], interceptors=[crashes], **WORKER_OPTIONS
    ).run()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
