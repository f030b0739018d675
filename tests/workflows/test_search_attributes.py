"""The optional search attributes. Each test has its own Temporal namespace, in which to register them."""

import asyncio
import re
import shlex
from contextlib import asynccontextmanager
from datetime import timedelta

import pytest
from google.protobuf.duration_pb2 import Duration
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest
from temporalio.client import Client
from temporalio.service import OperatorService, RPCError, RPCStatusCode
from temporalio.worker import Worker

from longwatch import LongwatchPlugin
from longwatch.client.search_attributes import check_search_attributes
from longwatch.client.signals import start_and_signal
from longwatch.core.keys import workflow_id
from longwatch.core.wire import SUSPEND
from longwatch.core.wire.keys import KeyState, Start
from longwatch.core.wire.operations import ABORT, operation_id
from longwatch.local import servers
from longwatch.local.stack import Stack
from longwatch.process import children as programs
from longwatch.process.errors import Misconfigured
from longwatch.testing import eventually
from longwatch.worker import WORKER_OPTIONS
from longwatch.workflows.search_attributes import CONTROLLER, STATE
from tests.monitoring.monitored import Chore, Moods, moods, wish
from tests.release.test_replay import CONTROLLERS, FILES, load
from tests.support.processes import ROOT
from tests.support.replaying import replay_errors

PAGE = (ROOT / "docs/run/search-attributes.md").read_text()
OPEN = "ExecutionStatus = 'Running'"


@pytest.fixture(scope="module")
def stack():
    """With no cache, all parts of Temporal know of a new attribute at the same moment."""
    uncached = servers.CACHE_SEARCH_ATTRIBUTES.replace("=false", "=true")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(servers, "CACHE_SEARCH_ATTRIBUTES", uncached)
        with Stack() as started:
            patch.undo()
            yield started


@pytest.fixture(autouse=True)
async def _own_temporal_namespace(stack, harness):
    request = RegisterNamespaceRequest(
        namespace=harness.instance, workflow_execution_retention_period=Duration(seconds=86400)
    )
    await harness.client.workflow_service.register_namespace(request)
    harness.client = await Client.connect(stack.temporal_address, namespace=harness.instance)

    async def is_known():
        try:
            return await harness.client.count_workflows()
        except RPCError:
            return None

    await eventually(is_known)


async def run_temporal(stack, command):
    arguments = [stack.binary("temporal"), *shlex.split(command.replace("\\\n", ""))[1:]]
    result = await asyncio.to_thread(programs.run, arguments, env=stack.env(), timeout=60)
    assert result.returncode == 0, result.stderr


async def accepted(client):
    async def check():
        try:
            await check_search_attributes(client)
        except Misconfigured as error:
            raise AssertionError(str(error)) from None
        return True

    await eventually(check)


def new_worker(stack, harness, **choice):
    plugin = LongwatchPlugin([moods], watcher=False, kubeconfig=stack.kubeconfig, **choice)
    options = WORKER_OPTIONS | {"graceful_shutdown_timeout": timedelta()}
    return Worker(harness.client, task_queue=harness.instance, plugins=[plugin], **options)


async def test_a_worker_does_not_start_until_the_command_in_its_error_has_been_run(stack, harness, processes):
    flags = ("--controllers", "cordon", "--longwatch-search-attributes")
    refused = await processes.run("worker", *flags, env={"TEMPORAL_NAMESPACE": harness.instance})
    assert refused.returncode == 1
    (line,) = refused.stderr.splitlines()
    await run_temporal(stack, re.search("are not registered.*run `(.*)`", line)[1])
    await accepted(harness.client)


@pytest.mark.parametrize(("kind", "may_list"), [("Int", True), ("Text", False)])
async def test_an_attribute_of_another_type_is_refused(stack, harness, monkeypatch, kind, may_list):
    async def denied(*_, **__):
        raise RPCError("Request unauthorized.", RPCStatusCode.PERMISSION_DENIED, b"")

    async def is_refused():
        with pytest.raises(Misconfigured) as raised:
            await asyncio.wait_for(new_worker(stack, harness, search_attributes=True).run(), 20)
        return ("LongwatchState is not of type Keyword" if may_list else "for Text type") in str(raised.value)

    flags = f"--name {CONTROLLER.name} --type Keyword --name {STATE.name} --type {kind}"
    await run_temporal(stack, f"temporal operator search-attribute create -n {harness.instance} {flags}")
    if not may_list:
        monkeypatch.setattr(OperatorService, "list_search_attributes", denied)
    await eventually(is_refused)


async def test_a_restart_does_not_bring_back_attributes_that_are_not_registered(
    stack, kube, namespace, harness
):
    await wish(kube, namespace, a="idle")
    start = Start(f"{namespace}/a", state=KeyState(), search_attributes=True)
    await start_and_signal(harness.client, harness.instance, "moods", Moods.run, start, SUSPEND, "")
    async with new_worker(stack, harness):
        handle = harness.client.get_workflow_handle(workflow_id(harness.instance, "moods", start.key))

        async def has_run():
            return (await (await handle.describe()).memo_value("longwatch"))["state"] == "suspended"

        await eventually(has_run)


@pytest.mark.slow
@pytest.mark.promise(name="upgrades")
async def test_open_workflows_follow_the_option_on_and_off_and_still_replay(stack, kube, namespace, harness):
    client, instance = harness.client, harness.instance
    command = re.search(r"```sh\n(.*?)```", PAGE, re.DOTALL)[1]
    await run_temporal(stack, command.replace("default", instance))
    await accepted(client)

    @asynccontextmanager
    async def passes_of(*names, **choice):
        async with new_worker(stack, harness, **choice):
            for name in names:
                await harness.reconcile(moods, f"{namespace}/{name}")
            yield

    async def finds(query, /, **states):
        async def check():
            found = {run.id.rpartition("/")[2]: run async for run in client.list_workflows(query)}
            assert {name: run.typed_search_attributes.get(STATE) for name, run in found.items()} == states
            return True

        await eventually(check)

    # The key c continues as new after each of its passes.
    await wish(kube, namespace, a="idle", b="stalled", c="mistaken", d="operating")
    async with passes_of("a", "b", "c"):
        await finds(OPEN, a=None, b=None, c=None)

    async with passes_of("a", "b", "c", "d", search_attributes=True):
        troubled = {"b": "stalled", "c": "failing", "d": "stalled", "failed": "failed"}
        await finds(f"LongwatchController = 'moods' AND {OPEN}", a="idle", running="running", **troubled)
        await finds("LongwatchState = 'done'", done="done")
        _, needs_a_person, under_way, stuck = re.findall(r"\| `(.*'Running')` \|", PAGE)
        await finds(needs_a_person, **troubled)
        await finds(under_way.replace("longwatch~", f"{instance}~"), running="running")
        await finds(stuck)

        idle = client.get_workflow_handle(workflow_id(instance, "moods", f"{namespace}/a"))
        await harness.reconcile(moods, f"{namespace}/a")
        events = (await idle.fetch_history()).events
        upserts = [e.upsert_workflow_search_attributes_event_attributes.search_attributes for e in events]
        assert sum("LongwatchState" in upsert.indexed_fields for upsert in upserts) == 1
        await idle.signal(SUSPEND)
        await finds("LongwatchState = 'suspended'", a="suspended")
        await idle.signal("resume")

    async with passes_of("a", "b", "c", "d"):
        await client.get_workflow_handle(operation_id(instance, Chore.__name__, "running")).signal(ABORT)
        await finds(f"LongwatchState IS NOT NULL AND {OPEN}", failed="failed", running="failed")
        await harness.reconcile(moods, f"{namespace}/c")
        await finds(f"LongwatchController IS NULL AND {OPEN}", a=None, b=None, c=None, d=None)

    histories = [history async for history in client.list_workflows().map_histories()]
    histories += map(load, FILES)
    for choice in (False, True):
        assert await replay_errors(histories, [moods, *CONTROLLERS], search_attributes=choice) == []
