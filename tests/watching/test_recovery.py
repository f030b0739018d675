"""The watcher notices when workflows, a CRD or one of its own tasks are lost."""

import asyncio
import json
import sys
from datetime import timedelta

import pytest
from prometheus_client import REGISTRY
from structlog.testing import capture_logs
from temporalio.client import WorkflowExecutionStatus

from longwatch import Gone, Right, Watch
from longwatch.client.backlog import Backlog
from longwatch.testing import eventually
from longwatch.watcher import Watcher
from longwatch.watching import losses, stuck
from tests.kube.objects import CRD, install, named, new_kind
from tests.monitoring.monitored import fail_workflow_tasks
from tests.support.scripted import kinds


@pytest.fixture(autouse=True)
def _frequent_checks(monkeypatch):
    monkeypatch.setattr(losses, "CHECK_INTERVAL", 0.2)


def lost(cause):
    return REGISTRY.get_sample_value("longwatch_workflow_losses_total", {"cause": cause}) or 0


def warnings(logs):
    return [line for line in logs if "workflows were lost" in line["event"]]


async def run_status(handle):
    return (await handle.describe()).status


@pytest.mark.promise(name="crash-safety")
async def test_workflows_ended_in_bulk_come_back_if_their_keys_exist(harness, script):
    async def action(ctx):
        return Gone() if ctx.name == "finished" else None

    script.action = action
    # The last one's workflow id is shortened.
    ended = ["terminated", "cancelled", "x" * 253]
    others = ["untouched", "finished", "deleted"]
    for name in ended + others:
        await script.put(name)
    await script.start()
    for name in ended + others:
        await script.status(name)
    await script.remove("deleted")
    await script.status("deleted", passes=2)
    operation = await harness.client.start_workflow(
        "Upgrade", id=f"{harness.instance}~Upgrade/node", task_queue=harness.instance
    )
    before = lost("terminated")

    with capture_logs() as logs:
        await operation.terminate()
        await script.handle("deleted").terminate()
        await script.handle("cancelled").cancel()
        await asyncio.gather(script.handle(ended[0]).terminate(), script.handle(ended[2]).terminate())
        await eventually(lambda: all(len(script.seen(name)) == 2 for name in ended))
        await asyncio.sleep(1)

    assert kinds((await script.status("terminated"))["recent"][0]) == ["resync"]
    assert [len(script.seen(name)) for name in ended + others] == [2, 2, 2, 1, 1, 2]
    assert sum(line["keys"] for line in warnings(logs)) == 3
    assert lost("terminated") - before == len(warnings(logs))
    assert await run_status(script.handle("deleted")) == WorkflowExecutionStatus.TERMINATED


@pytest.mark.promise(name="no-needless-work")
async def test_an_idle_check_costs_a_few_calls_however_many_keys_there_are(harness, script, monkeypatch):
    await asyncio.gather(*(script.put(f"key-{number}") for number in range(15)))
    await script.start()
    await eventually(lambda: len(script.passes) == 15)
    service, calls = harness.client.workflow_service, []

    def note(name):
        real = getattr(service, name)
        monkeypatch.setattr(service, name, lambda *a, **k: calls.append(name) or real(*a, **k))

    for name in ("list_workflow_executions", "describe_workflow_execution", "describe_task_queue"):
        note(name)
    await eventually(lambda: calls.count("list_workflow_executions") >= 8)
    calls.clear()
    await eventually(lambda: calls.count("list_workflow_executions") >= 3)
    assert len(calls) <= 4 * (calls.count("list_workflow_executions") + 1)
    assert len(script.passes) == 15


@pytest.mark.promise(name="honest-status")
async def test_a_stuck_workflow_is_counted_and_logged_once(harness, script, monkeypatch):
    def count():
        return REGISTRY.get_sample_value("longwatch_workflows_stuck", {"task_queue": harness.instance})

    monkeypatch.setattr(stuck, "CHECK_INTERVAL", 0.2)
    await script.put()
    await script.start(worker=False)
    await eventually(lambda: count() == 0)
    with capture_logs() as logs:
        await fail_workflow_tasks(harness)
        await eventually(lambda: count() == 1)
        await script.start(watcher=False)
        await eventually(lambda: count() == 0)
    (line,) = [line for line in logs if line["event"] == "workflow is stuck"]
    assert (line["workflow_id"], line["cause"]) == (script.handle().id, "the code has changed")


@pytest.mark.promise(name="every-change")
async def test_a_resync_lists_again_and_reveals_what_a_blind_watch_missed(api, script):
    blind = api.silence(verb="watch", times=None)
    await script.start(kubeconfig=api.kubeconfig, resync=timedelta(seconds=1))
    await blind.reached()
    await script.put("created", n=1)
    await script.saw({"n": "1"}, "created")


async def test_a_controllers_own_shorter_resync_wakes_its_keys_without_a_list(api, script):
    await script.put()
    script.declare(resync=timedelta(seconds=0.5))
    await script.start(kubeconfig=api.kubeconfig)
    assert kinds((await script.status(passes=2))["recent"][0]) == ["resync"]
    assert len(api.seen(verb="list", resource="configmaps")) == 1


@pytest.mark.promise(name="every-change")
async def test_a_server_that_is_behind_the_watch_is_listed_again(api, script):
    await script.start(kubeconfig=api.kubeconfig)
    await eventually(lambda: [request for request in api.seen(verb="watch") if request.status])
    # As after a restore, the watcher holds a resourceVersion that the server has not reached.
    ahead = {"metadata": named("a", script.namespace)["metadata"] | {"resourceVersion": str(10**9)}}
    await api.inject(json.dumps({"type": "ADDED", "object": ahead}).encode() + b"\n")
    await script.saw(None)
    api.cut_watches()
    await script.put("b", n=1)
    await script.saw({"n": "1"}, "b")


@pytest.mark.parametrize("error", [RuntimeError("a bug"), asyncio.CancelledError()])
@pytest.mark.promise(name="honest-status")
async def test_a_sender_that_dies_stops_the_watcher_and_shows_in_readiness(
    kube, harness, script, monkeypatch, error
):
    async def die(_):
        raise error

    watcher = Watcher([script.controller], kube, harness.client, harness.instance)
    task = asyncio.create_task(watcher.run())
    await eventually(lambda: not watcher.problems())
    monkeypatch.setattr(Backlog, "age", die)
    with capture_logs() as logs:
        await script.put()
        await eventually(task.done)

    assert f"signals to script {script.key()}" in str(task.exception())
    assert watcher.problems() == ["the watcher has stopped"]
    assert [line["event"] for line in logs if line["log_level"] == "error"] == ["a background task ended"]


async def test_a_key_function_that_exits_costs_only_its_own_object(script):
    def keys(obj, _):
        return sys.exit("no licence") if obj["metadata"]["name"] == "exits" else [script.key()]

    script.declare(watches=[script.watch(keys=keys)])
    await script.start()
    await script.put("exits")
    await script.put()
    await script.status()


@pytest.mark.slow
@pytest.mark.promise(name="every-change")
async def test_the_keys_of_a_removed_crd_stop_failing_and_come_back_with_it(kube, harness, script):
    kind = await install(kube, new_kind())

    async def read_the_kind(ctx):
        await ctx.kube.get(kind, ctx.name, ctx.namespace)

    def missing():
        return REGISTRY.get_sample_value("longwatch_crds_missing", {"controller": "script"})

    script.action = read_the_kind
    rights = [*script.controller.rights, Right(kind, "get")]
    owner = script.declare("owner", watches=[Watch(kind)], rights=rights)
    reader = script.declare(watches=[script.watch(), Watch(kind, keys=lambda *_: [])], rights=rights)
    await kube.create(kind, named("object", script.namespace))
    await script.put()
    await harness.start(owner, reader)
    await script.status(state="idle")
    await eventually(lambda: harness.status(owner, script.key("object")))

    async def object_is_gone():
        return (await harness.status(owner, script.key("object")))["state"] == "gone"

    await kube.delete(CRD, f"{kind.plural}.{kind.group}")
    assert "CustomResourceDefinition" in (await script.status(state="stalled"))["error"]
    assert missing() == 1
    await eventually(object_is_gone)
    await install(kube, kind)
    await script.status(state="idle")
    assert missing() == 0
