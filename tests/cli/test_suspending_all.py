"""`suspend --all` and `resume --all`."""

import asyncio
import json
from dataclasses import replace
from datetime import timedelta

import click
import pytest
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Replayer, Worker

from longwatch import KeyWorkflow, LongwatchPlugin
from longwatch.activities.runner import StepRunner
from longwatch.cli import longwatch
from longwatch.cli.common.plugins import load_plugin
from longwatch.client import suspensions
from longwatch.client.gate import Gate
from longwatch.client.keys import RemoteKey
from longwatch.client.signals import signal_with_start
from longwatch.client.suspensions import read_suspensions, record_change, record_id, wake_held
from longwatch.core.wire.keys import StepRequest
from longwatch.kube import CONFIG_MAP
from longwatch.records.store import Store
from longwatch.testing import eventually
from tests.cli.obedient import error_line, listed_as, publish, publisher, puppet, put
from tests.cli.temporal_plugins import CODEC
from tests.support.suspensions import shorten_lease

HOUR = timedelta(hours=1)
other = replace(puppet, name="other")


async def wake(harness, controller, key):
    await signal_with_start(harness.client, harness.instance, controller, key, "reconcile", "")


async def change(harness, signal, controller="", reason=""):
    await record_change(harness.client, harness.instance, signal, controller, reason)


async def written(kube, namespace):
    names = {found["metadata"]["name"] for found in await kube.list(CONFIG_MAP, namespace)}
    return {name.removesuffix("-copy") for name in names if name.endswith("-copy")}


async def become_written(kube, namespace, *names):
    async def reached():
        return await written(kube, namespace) == set(names)

    await eventually(reached)


@pytest.mark.slow
@pytest.mark.promise(name="suspension")
async def test_suspend_all_holds_old_new_and_hand_started_keys_and_resume_all_leaves_one_suspended_by_hand(
    kube, namespace, harness, processes
):
    await harness.start(puppet, other, watcher=False)
    for name in ("old", "idle", "paused"):
        await harness.reconcile(puppet, await put(kube, namespace, name))
    await signal_with_start(harness.client, harness.instance, puppet, f"{namespace}/paused", "suspend", "")
    await listed_as(harness, "idle", "idle", "suspended")

    suspended = await processes.run("suspend", "--all", "puppet", "--reason", "incident 42")
    assert (suspended.returncode, suspended.stderr) == (0, "")
    keys = {
        name: await put(kube, namespace, name, write=f"{name}-copy")
        for name in ("old", "new", "by-hand", "paused", "unrelated")
    }
    for name in ("old", "new", "paused"):
        await wake(harness, puppet, keys[name])
    await harness.client.start_workflow(
        "longwatch.puppet", id=f"{harness.instance}/puppet/{keys['by-hand']}", task_queue=harness.instance
    )
    await harness.reconcile(other, keys["unrelated"])
    await listed_as(harness, "idle", "idle", *["suspended"] * 4)

    listed, described, reconciled, resumed_one, resumed_instance = await asyncio.gather(
        processes.run("get", "--state", "suspended", "-o", "json"),
        processes.run("describe", "puppet", f"{namespace}/idle"),
        processes.run("reconcile", "puppet", keys["old"]),
        processes.run("resume", "puppet", keys["new"]),
        processes.run("resume", "--all"),
    )
    assert [key["controller"] for key in json.loads(listed.stdout)] == ["puppet"] * 5
    assert "State:       suspended\n" in described.stdout
    said = [error_line(listed, 0), described.stdout, error_line(reconciled), error_line(resumed_one)]
    for text in (*said, resumed_instance.stdout):
        assert "ago (incident 42); `longwatch resume --all puppet` ends that" in text
    assert await written(kube, namespace) == {"unrelated"}

    resumed = await processes.run("resume", "--all", "puppet")
    assert resumed.stdout.splitlines() == [
        f"Ended the suspension of every key of puppet in instance {harness.instance}.",
        "Still suspended until `longwatch resume CONTROLLER KEY`: 1 key",
        f"  puppet {keys['paused']}",
    ]
    await become_written(kube, namespace, "unrelated", "old", "new", "by-hand")
    await listed_as(harness, *["idle"] * 5, "suspended")
    status = await harness.status(puppet, keys["new"])
    assert {one["outcome"] for one in status["recent"]} == {"done"}


@pytest.mark.promise(name="suspension")
async def test_a_worker_that_starts_later_obeys_and_a_key_that_is_never_woken_resumes_by_itself(
    kube, namespace, harness
):
    await change(harness, "suspend")
    await wake(harness, puppet, await put(kube, namespace, "a", write="a-copy"))
    await harness.start(puppet, watcher=False)
    await listed_as(harness, "suspended")
    assert not await written(kube, namespace)

    await change(harness, "resume")
    await become_written(kube, namespace, "a")


@workflow.defn(sandboxed=False)
class TwoStages(KeyWorkflow):
    async def reconcile(self):
        await self.write(publish, "first", rereads=True)
        for _ in range(2):
            await self.call(
                "open_ticket", None, task_queue=workflow.info().task_queue + "-desk", timeout=HOUR
            )
        await self.write(publish, "last", rereads=True)


@pytest.mark.promise(name="suspension")
async def test_a_pass_under_way_waits_before_its_next_call_even_across_runs_and_repeats_nothing(
    kube, namespace, harness, monkeypatch
):
    shorten_lease(monkeypatch)
    controller, tickets = replace(publisher, workflow=TwoStages), []

    @activity.defn
    async def open_ticket(_):
        tickets.append("opened")
        if len(tickets) == 1:
            await change(harness, "suspend")
            await asyncio.sleep(suspensions.LEASE)

    async with Worker(harness.client, task_queue=f"{harness.instance}-desk", activities=[open_ticket]):
        await harness.start(controller, watcher=False)
        key = RemoteKey(harness.client, harness.instance, controller.name, f"{namespace}/a")
        await wake(harness, controller, key.key)
        await listed_as(harness, "suspended")
        first_run = await key.execution()

        async def is_held_in_a_new_run():
            await key.handle.signal("ignored", "x" * 1_500_000)
            return (await key.status())["state"] == "suspended" and (
                await key.execution()
            ).run_id != first_run.run_id

        await eventually(is_held_in_a_new_run)
        assert len(tickets) == 1

        await change(harness, "resume")
        assert await wake_held(harness.client, harness.instance, "", {}, "") == []
        status = await eventually(lambda: finished(key))
        await key.handle.signal("suspend")

    first = status["recent"][-1]
    assert (first["outcome"], first["write_count"]) == ("done", 2)
    history = await harness.client.get_workflow_handle(first_run.id, run_id=first_run.run_id).fetch_history()
    await Replayer(workflows=[], plugins=[LongwatchPlugin([controller])]).replay_workflow(history)


async def finished(key):
    status = await key.status()
    return status["passes"] and status


async def test_the_gate_asks_only_when_its_lease_has_run_out_or_it_is_closed(
    kube, namespace, harness, monkeypatch
):
    monkeypatch.setattr(suspensions, "LEASE", 3600)
    gate = Gate(harness.client, harness.instance, Store(kube, namespace, harness.instance))

    async def is_suspended(controller):
        return bool(await gate.why_not(controller, "key"))

    assert not await is_suspended("a")
    await asyncio.gather(change(harness, "suspend", "a"), change(harness, "suspend", "b"))
    assert not await is_suspended("a"), "it made a request on the ordinary path"

    monkeypatch.setattr(gate, "_read_at", gate._read_at - 3601)
    assert await asyncio.gather(*map(is_suspended, "abc")) == [True, True, False]
    await change(harness, "resume", "a")
    assert await asyncio.gather(*map(is_suspended, "ab")) == [False, True]
    await harness.client.get_workflow_handle(record_id(harness.instance)).terminate()
    assert await asyncio.gather(*map(is_suspended, "ab")) == [False, True]
    assert list(await read_suspensions(harness.client, harness.instance)) == ["b"]


@pytest.mark.promise(name="suspension")
async def test_a_worker_that_cannot_read_the_record_starts_no_step(stack, kube, namespace):
    # Temporal refuses every request that names no namespace.
    client = await Client.connect(stack.temporal_address, namespace="")
    runner = StepRunner(kube, gate=Gate(client, "longwatch", Store(kube, namespace, "longwatch")))
    request = StepRequest(await put(kube, namespace, "a", write="a-copy"), may_write=True)
    result = await runner.run(puppet, "reconcile", request)
    assert result.stopped == "failed"
    assert result.error.startswith("cannot tell whether the controller is suspended")
    assert not await written(kube, namespace)


async def test_a_client_without_the_codec_still_sees_the_suspension(stack, harness):
    encrypting = await Client.connect(stack.temporal_address, plugins=[load_plugin(CODEC)])
    await record_change(encrypting, harness.instance, "suspend", "a", "a private matter")
    found = [await read_suspensions(client, harness.instance) for client in (encrypting, harness.client)]
    assert [one["a"].reason for one in found] == ["a private matter", ""]


async def test_a_misspelt_controller_and_a_suspension_that_still_covers_one_are_errors(harness, processes):
    await change(harness, "suspend")
    misspelt, covered = await asyncio.gather(
        processes.run("suspend", "--all", "cordn"), processes.run("resume", "--all", "cordon")
    )
    assert "unknown controller 'cordn'" in error_line(misspelt)
    assert "no key was resumed, because every key of instance" in error_line(covered)
    assert list(await read_suspensions(harness.client, harness.instance)) == [""]


@pytest.mark.parametrize("command", ["suspend", "resume"])
@pytest.mark.parametrize("arguments", [[], ["cordon"], ["--all", "cordon", "node-1"], ["--all", ""]], ids=str)
def test_a_missing_or_empty_argument_never_means_every_key(command, arguments):
    with pytest.raises(click.UsageError):
        longwatch.main([command, *arguments], standalone_mode=False)
