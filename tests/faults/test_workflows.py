"""Workflows under load, and workflows that someone interferes with."""

import asyncio
import random
import time
import uuid
from datetime import timedelta

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import WorkflowFailureError
from temporalio.worker import Replayer

from longwatch import Gone, LongwatchPlugin
from longwatch.client.signals import signal_with_start
from longwatch.kube import CONFIG_MAP
from longwatch.testing import eventually
from tests.support.scripted import kinds

soak = pytest.mark.soak


@soak
@pytest.mark.timeout(600)
@pytest.mark.promise(name="steps-keep-their-place")
async def test_200_edits_a_second_for_two_minutes_roll_runs_over_and_the_last_edit_wins(
    processes, script, copies
):
    await processes.start("run", *copies.flags)
    began, edits = time.monotonic(), 0
    while edits < 200 * 120:
        await asyncio.gather(*(copies.want(1, edits + number) for number in range(10)))
        edits += 10
        await asyncio.sleep(began + edits / 200 - time.monotonic())
    await copies.want(1, "last")
    await copies.become(1, "last")
    runs = await eventually(script.runs)
    assert len(runs) > 2
    assert max(len(run.events) for run in runs) < 350


@pytest.mark.slow
@pytest.mark.promise(name="every-change")
async def test_wake_ups_that_race_continue_as_new_are_all_counted_and_every_run_replays(script):
    await script.start()
    await script.put()
    await script.status()
    counted = {}

    async def tally():
        recent = (await script.status())["recent"]
        counted.update(
            {one["number"]: sum(c["count"] for c in one["causes"] if c["kind"] == "manual") for one in recent}
        )
        return sum(counted.values())

    for _ in range(100):
        await asyncio.gather(*(script.handle().signal("reconcile") for _ in range(5)))
        await tally()

    async def all_counted():
        return await tally() == 500

    await eventually(all_counted)
    runs = await eventually(script.runs)
    assert max(len(run.events) for run in runs) < 350
    for run in runs:
        await Replayer(workflows=[], plugins=[LongwatchPlugin([script.controller])]).replay_workflow(run)


@pytest.mark.slow
@pytest.mark.promise(name="every-change")
async def test_a_wake_up_that_races_completion_is_never_lost(harness, script):
    async def gone(_):
        return Gone()

    async def wake():
        await signal_with_start(
            harness.client, harness.instance, script.controller, script.key(), "reconcile", None
        )

    script.action, pauses = gone, random.Random(1)
    await script.start(watcher=False)
    for _ in range(25):
        await wake()
        await asyncio.sleep(pauses.uniform(0, 0.03))
        asked = time.time()
        await wake()
        await eventually(lambda asked=asked: script.passes and script.passes[-1].at > asked)


async def end(script, how):
    handle = script.handle()
    if how == "reset":
        (first_task, *_) = await script.events("workflow_task_completed")
        request = ResetWorkflowExecutionRequest(
            namespace="default",
            workflow_execution=WorkflowExecution(workflow_id=handle.id),
            workflow_task_finish_event_id=first_task.event_id,
            request_id=str(uuid.uuid4()),
        )
        await script.harness.client.workflow_service.reset_workflow_execution(request)
    else:
        await getattr(handle, how)()
        with pytest.raises(WorkflowFailureError):
            await handle.result()


@pytest.mark.parametrize("how", ["terminate", "cancel", "reset"])
@pytest.mark.promise(name="crash-safety")
async def test_a_workflow_that_someone_ends_comes_back_with_the_next_event(script, how):
    await script.start()
    await script.put(n=1)
    await script.status()
    await end(script, how)
    await script.put(n=2)
    await script.saw({"n": "2"})
    await script.status(state="idle")


@pytest.mark.parametrize("how", ["terminate", "cancel"])
@pytest.mark.promise(name="crash-safety")
async def test_a_workflow_that_someone_ends_comes_back_at_the_resync_without_an_event(script, how):
    await script.put()
    await script.start(resync=timedelta(seconds=2))
    await script.status()
    await end(script, how)

    async def back():
        return (await script.handle().describe()).close_time is None

    await eventually(back)
    assert kinds((await script.status())["recent"][-1]) == ["resync"]


async def test_a_cancel_in_mid_pass_ends_the_workflow_instead_of_failing_the_pass(script):
    async def slow(_):
        await asyncio.sleep(1)
        raise RuntimeError

    script.action = slow
    await script.start()
    await script.put()
    await eventually(lambda: len(script.passes) == 2)
    await end(script, "cancel")
    assert (await script.handle().describe()).status.name == "CANCELED"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("keys", [40, pytest.param(2000, marks=soak)])
@pytest.mark.slow
@pytest.mark.promise(name="fresh-writes")
async def test_a_cold_worker_takes_over_many_workflows_at_once(
    kube, harness, processes, script, copies, keys
):
    names, slots = [f"key{number}" for number in range(keys)], asyncio.Semaphore(16)

    async def want(name, text):
        async with slots:
            await copies.want(1, text, name)

    async def all_hold(text):
        found = await kube.list(CONFIG_MAP, script.namespace, labels="copier.test/copy-of")
        return sum(copy["data"]["text"] == text for copy in found) == keys

    await processes.start("watcher", *copies.flags)
    first = await processes.start("worker", *copies.flags)
    await asyncio.gather(*(want(name, "old") for name in names))
    await eventually(lambda: all_hold("old"), 400)
    await first.kill()
    await asyncio.gather(*(want(name, "new") for name in names))

    cold = await processes.start("worker", *copies.flags)
    await eventually(lambda: all_hold("new"), 400)
    assert not [line for line in cold.lines() if line["level"] == "error" or "deadlock" in str(line).lower()]
    assert len(cold.lines("pass finished")) <= 2 * keys


@pytest.mark.promise(name="isolation")
async def test_keys_that_fail_for_ever_do_not_starve_healthy_ones_on_two_slots(
    api, processes, script, copies
):
    flags = (*copies.flags, "--max-concurrent-activities", "2", "--kubeconfig", api.kubeconfig)
    process = await processes.start("run", *flags)

    def doomed(request):
        return request.name.startswith("doomed")

    refusal = api.fail(403, verb="write", where=doomed, times=None)
    for number in range(20):
        await copies.want(1, "x", f"doomed{number}")
    await eventually(lambda: len({line["key"] for line in process.lines("pass finished")}) == 20)
    # From now on they hang as well, and so take every slot that they are given.
    refusal.release()
    await api.hold(verb="write", where=doomed, times=None).reached(2)

    await copies.want(2, "x", "healthy")
    await copies.become(2, "x", "healthy", timeout=20)
    assert not any(request.status for request in api.faults[-1].hits)
