"""The operations' tests once more, on a Temporal that is set up as a service is.

It allows ten lists a second, and workflows can be paused. A workflow shows in its lists only some seconds
after it has started or closed.
"""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from temporalio.api.workflowservice.v1 import PauseWorkflowExecutionRequest, UnpauseWorkflowExecutionRequest
from temporalio.client import Client, Interceptor, OutboundInterceptor

from longwatch.client.visibility import open_operation_executions
from longwatch.local import stack as stacks
from longwatch.testing import Harness, eventually
from tests.records.test_costs_and_rights import (  # noqa: F401
    test_an_object_that_is_made_again_runs_its_done_items_again_but_not_its_aborted_ones,
)
from tests.support.procedures import WHOLE
from tests.workflows.operations.test_operate import *  # noqa: F403
from tests.workflows.operations.test_people import *  # noqa: F403

pytestmark = pytest.mark.slow
LAG = timedelta(seconds=5)
SETTINGS = ("frontend.namespaceRPS.visibility=10", "frontend.WorkflowPauseEnabled=true")


class LaggingLists(Interceptor):
    def intercept_client(self, next):
        class Outbound(OutboundInterceptor):
            def list_workflows(self, input):
                then = (datetime.now(UTC) - LAG).isoformat()
                lagging = f"StartTime < '{then}' AND (CloseTime IS NULL OR CloseTime < '{then}')"
                return super().list_workflows(replace(input, query=f"({input.query}) AND {lagging}"))

        return Outbound(next)


@pytest.fixture(scope="module")
def stack():
    define = stacks.define_servers

    def define_with_settings(*arguments):
        servers = define(*arguments)
        servers["temporal"].command += [f"--dynamic-config-value={setting}" for setting in SETTINGS]
        return servers

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stacks, "define_servers", define_with_settings)
        with stacks.Stack() as started:
            patch.undo()
            yield started


@pytest.fixture
async def harness(stack):
    made = Harness(stack, await Client.connect(stack.temporal_address, interceptors=[LaggingLists()]))
    yield made
    await made._close()


async def test_new_keys_make_no_lists(fleet, harness, monkeypatch):
    await fleet.start(watcher=False)
    lists, list_workflows = [], Client.list_workflows
    monkeypatch.setattr(Client, "list_workflows", lambda *a, **k: lists.append(a) or list_workflows(*a, **k))
    keys = [f"key-{number}" for number in range(30)]
    for key in keys:
        await fleet.want([], key=key)
    statuses = await asyncio.gather(*map(fleet.reconcile, keys))
    assert {status["state"] for status in statuses} == {"idle"}
    # A worker lists the open operations once, when it starts.
    assert len(lists) <= 1


async def test_an_operation_that_is_paused_in_temporal_is_open_and_suspended(fleet, harness):
    await fleet.start()
    await fleet.want("ab", limit=1)
    await fleet.waits("a")
    which = {"namespace": "default", "workflow_id": fleet.handle("a").id}
    service = harness.client.workflow_service
    await service.pause_workflow_execution(PauseWorkflowExecutionRequest(**which, request_id="1"))
    assert (await fleet.state("a", "suspended"))["error"] == "its workflow is paused in Temporal"
    await fleet.stays_quiet()
    await fleet.key_sees(running="a", waiting="b", failed="")

    async def is_listed():
        return [one async for one in open_operation_executions(harness.client, harness.instance)]

    await eventually(is_listed)
    await service.unpause_workflow_execution(UnpauseWorkflowExecutionRequest(**which, request_id="2"))
    await fleet.open("ab")
    await fleet.key_sees(done="ab", timeout=60)
    assert await fleet.steps("a") == WHOLE
