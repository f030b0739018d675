"""Keys whose workflow task keeps failing: how they are shown, and how they are freed."""

import asyncio
import json
from datetime import timedelta

import pytest
from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.api.failure.v1 import Failure
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import PollWorkflowTaskQueueRequest, RespondWorkflowTaskFailedRequest

from longwatch.client import stuck
from longwatch.client.keys import RemoteKey
from longwatch.client.restart import prepare_restart, restart
from longwatch.client.signals import signal_with_start
from longwatch.client.stuck import stuck_among, why_stuck
from longwatch.client.visibility import open_executions
from longwatch.testing import eventually
from tests.cli.changing import CHANGING, Changing, changing
from tests.cli.obedient import listed_as, puppet, put


def remote(harness, key, controller="changing"):
    return RemoteKey(harness.client, harness.instance, controller, key)


@pytest.fixture
def get_stuck(kube, namespace, harness, monkeypatch):
    """Runs a pass for a ConfigMap with each text, changes the code, and wakes the keys. Returns the keys."""

    async def run(**texts):
        await harness.start(changing, watcher=False)
        keys = [await put(kube, namespace, name, text=text) for name, text in texts.items()]
        for key in keys:
            await harness.reconcile(changing, key)
        await harness.stop()
        monkeypatch.setattr(Changing, "changed", True)
        await harness.start(changing, watcher=False)
        for key in keys:
            handle = remote(harness, key).handle
            await handle.signal("reconcile", "while stuck")
            await eventually(lambda handle=handle: why_stuck(harness.client, handle.id))
        return keys

    return run


@pytest.mark.slow
@pytest.mark.promise(name="honest-status")
async def test_a_stuck_key_is_shown_with_its_cause_and_the_way_out(get_stuck, harness, processes):
    (key,) = await get_stuck(a="one")
    await harness.stop()

    table, listed, failing, text, described = await asyncio.gather(
        processes.run("get"),
        processes.run("get", "--state", "stuck", "-o", "json"),
        processes.run("get", "--state", "failing"),
        processes.run("describe", "changing", key),
        processes.run("describe", "changing", key, "-o", "json"),
    )

    way_out = f"`longwatch reconcile --restart changing {key}`"
    for shown in (*json.loads(listed.stdout), json.loads(described.stdout)):
        assert (shown["key"], shown["state"], shown["passes"]) == (key, "stuck", 1)
        assert "Nondeterminism error" in shown["error"]
        assert way_out in shown["remedy"]
    assert len(json.loads(listed.stdout)) == 1
    assert table.stdout.splitlines()[1].split()[:4] == ["changing", key, "stuck", "1"]
    assert "Nondeterminism error" in table.stdout
    assert way_out in table.stderr
    assert "Warning: 1 stuck key" in failing.stderr
    assert "State:       stuck\nError:       [TMPRL1100] Nondeterminism error" in text.stdout
    assert way_out in text.stdout


@pytest.mark.slow
async def test_steps_changed_under_an_open_workflow_are_named_and_a_rollback_loses_nothing(
    get_stuck, harness, processes, monkeypatch
):
    (key,) = await get_stuck(a="one")
    refused = await processes.run("reconcile", "changing", key)
    assert refused.returncode == 1
    assert f"cannot run changing {key}: [TMPRL1100] Nondeterminism error" in refused.stderr
    assert "--restart" in refused.stderr
    await harness.stop()

    monkeypatch.setattr(Changing, "changed", False)
    await harness.start(changing, watcher=False)

    async def recovered():
        return not await why_stuck(harness.client, remote(harness, key).handle.id)

    await eventually(recovered, 90)
    status, _ = await remote(harness, key).next_pass()
    assert status["details"] == {"seen": ["one", "one"]}
    assert status["recent"][0]["causes"][0]["reason"] == "while stuck"


@pytest.mark.slow
@pytest.mark.promise(name="stopped-stays-stopped")
async def test_a_restart_frees_a_stuck_key_and_keeps_its_suspension_and_memory(get_stuck, harness, processes):
    plain, paused, large = await get_stuck(plain="one", paused="two", large="x" * 5000)
    await remote(harness, paused).handle.signal("suspend")

    freed, still_paused, forgetful = await asyncio.gather(
        processes.run("reconcile", "--restart", CHANGING, plain),
        processes.run("reconcile", "--restart", "changing", paused),
        processes.run("reconcile", "--restart", "changing", large),
    )

    assert [(one.returncode, one.stderr) for one in (freed, still_paused, forgetful)] == [(0, "")] * 3
    assert "Kept: what the controller remembered\nNot kept: the record of pass 1," in freed.stdout
    assert "\nPass 2 at " in freed.stdout
    assert (await harness.status(changing, plain))["details"] == {"seen": ["one", "one"]}
    assert "It is still suspended" in still_paused.stdout
    status = await harness.status(changing, paused)
    assert (status["state"], status["passes"], status["details"]) == ("suspended", 1, {"seen": ["two"]})
    assert "Not kept: whatever the controller remembered in pass 1" in forgetful.stdout
    assert len((await harness.status(changing, large))["details"]["seen"]) == 1


@pytest.mark.promise(name="stopped-stays-stopped")
async def test_restarting_a_key_that_answers_keeps_everything_and_a_late_suspension_too(
    kube, namespace, harness
):
    await harness.start(changing, watcher=False)
    key = remote(harness, await put(kube, namespace, "a", text="x" * 5000))
    before = await harness.reconcile(changing, key.key)
    old = await key.execution()

    handover = await prepare_restart(key, old)
    await key.handle.signal("suspend")
    assert await restart(key, old, old.workflow_type, handover, "a drill")

    after = await key.status()
    assert (await key.execution()).run_id != old.run_id
    assert (handover.lost, after["state"]) == ([], "suspended")
    assert (after["recent"], after["details"]) == (before["recent"], {"seen": ["x" * 5000]})


async def take_a_task(harness):
    request = PollWorkflowTaskQueueRequest(namespace="default", task_queue=TaskQueue(name=harness.instance))
    return await harness.client.workflow_service.poll_workflow_task_queue(request)


@pytest.mark.promise(name="honest-status")
async def test_temporal_marks_a_stuck_key_in_listings_until_it_recovers(harness, monkeypatch):
    """The SDK would take a minute over five attempts, so the test fails them itself."""
    client = harness.client
    handle = await signal_with_start(client, harness.instance, puppet, "a/b", "suspend", "")
    assert await why_stuck(client, handle.id) is None
    for _ in range(5):
        failed = RespondWorkflowTaskFailedRequest(
            namespace="default",
            task_token=(await take_a_task(harness)).task_token,
            cause=WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_WORKFLOW_WORKER_UNHANDLED_FAILURE,
            failure=Failure(message="a bug"),
        )
        await client.workflow_service.respond_workflow_task_failed(failed)
    await listed_as(harness, "stuck")
    executions = [one async for one in open_executions(client, harness.instance)]
    assert await stuck_among(client, executions) == {handle.id: "a bug"}
    monkeypatch.setattr(stuck, "_MOST_WORKFLOWS_ASKED_ABOUT", 0)
    assert await stuck_among(client, executions) == {handle.id: "its workflow task keeps failing"}

    await harness.start(puppet, watcher=False)
    await listed_as(harness, "suspended")
    assert await why_stuck(client, handle.id) is None


@pytest.mark.promise(name="honest-status")
async def test_a_task_that_keeps_timing_out_is_stuck_and_one_lost_worker_is_not(harness):
    handle = await harness.client.start_workflow(
        "longwatch.puppet",
        id=f"{harness.instance}/puppet/a/b",
        task_queue=harness.instance,
        task_timeout=timedelta(seconds=1),
    )
    await take_a_task(harness)
    assert (await take_a_task(harness)).attempt == 2
    assert await why_stuck(harness.client, handle.id) is None
    await take_a_task(harness)
    assert "keeps timing out" in await eventually(lambda: why_stuck(harness.client, handle.id))
