"""What the commands for keys and instances do to operations."""

import asyncio
import json
from datetime import timedelta

import pytest
from temporalio.client import Client
from temporalio.worker import Replayer

from longwatch import LongwatchPlugin
from longwatch.cli.common.plugins import load_plugin
from longwatch.client import restart as restarting
from longwatch.client import suspensions
from longwatch.client.keys import RemoteKey
from longwatch.client.replay import open_histories, replay_all
from longwatch.client.suspensions import wake_held
from longwatch.testing import eventually
from tests.cli.temporal_plugins import CODEC
from tests.support.procedures import WAIT, WHOLE, Procedure, controller
from tests.support.suspensions import shorten_lease


@pytest.mark.promise(name="honest-status")
async def test_operations_are_read_with_the_codec_and_unknown_without_it(stack, fleet, processes):
    fleet.harness.client = await Client.connect(stack.temporal_address, plugins=[load_plugin(CODEC)])
    await fleet.want("x")
    await fleet.start()
    await fleet.waits("x")

    async def listed(*arguments):
        result = await processes.run("operations", "-o", "json", *arguments)
        return json.loads(result.stdout), result.stderr

    async def says_what_it_waits_for():
        found, _ = await listed("--temporal-plugin", CODEC)
        return [one for one in found if one["waiting_for"]]

    (seen,) = await eventually(says_what_it_waits_for, 60)
    assert (seen["state"], seen["step"], seen["waiting_for"]) == ("running", WAIT, "the gate of x")
    (hidden,), warning = await listed("--state", "failed")
    assert (hidden["item"], hidden["state"]) == ("x", "unknown")
    assert "--temporal-plugin" in warning


@pytest.mark.promise(name="upgrades")
async def test_replay_names_an_operation_that_would_get_stuck(fleet, harness, monkeypatch):
    await fleet.want("x")
    await fleet.start()
    await fleet.waits("x")
    await harness.stop()

    async def replayed(change):
        monkeypatch.setattr(Procedure, "change", change)
        replayer = Replayer(workflows=[], plugins=[LongwatchPlugin([controller])])
        results = await replay_all(replayer, open_histories(harness.client, harness.instance))
        assert len(results) == 2
        return {one.workflow_id: one.result for one in results}

    key, operation = fleet.key_handle().id, fleet.handle("x").id
    assert await eventually(lambda: replayed("patched")) == {key: "ok", operation: "ok"}
    assert await replayed("unpatched") == {key: "ok", operation: "stuck"}


@pytest.mark.promise(name="suspension")
async def test_suspend_all_stops_an_operation_before_its_next_step(fleet, harness, monkeypatch):
    shorten_lease(monkeypatch)
    await fleet.want("x")
    await fleet.start()
    await fleet.waits("x")

    await suspensions.record_change(harness.client, harness.instance, "suspend", "fleet", "")
    await asyncio.sleep(suspensions.LEASE)
    await fleet.open("x")
    await fleet.state("x", "suspended")
    assert await fleet.steps("x") == ["begin"]

    await suspensions.record_change(harness.client, harness.instance, "resume", "fleet", "")
    await wake_held(harness.client, harness.instance, "fleet", {}, "")
    await fleet.ran("x", WHOLE)


@pytest.mark.slow
@pytest.mark.promise(name="limits-and-holds")
async def test_a_restarted_key_keeps_its_operations_within_the_limit_and_can_resume_them(
    fleet, harness, monkeypatch
):
    await fleet.want("xyz", limit=1)
    await fleet.open("x")
    await fleet.start()
    await fleet.waits("y")
    await harness.stop()
    # With no worker, the key cannot pass this on to its operation, just as if it were stuck.
    await fleet.key_handle().signal("suspend")
    key = RemoteKey(harness.client, harness.instance, "fleet", fleet.key())
    old = await key.execution()
    monkeypatch.setattr(restarting, "RPC_TIMEOUT", timedelta(seconds=2))
    handover = await restarting.prepare_restart(key, old)

    assert await restarting.restart(key, old, old.workflow_type, handover, "")
    await fleet.start()
    await fleet.state("y", "suspended")
    await fleet.key_handle().signal("resume")
    await fleet.waits("y")
    await fleet.open("yz")

    await fleet.key_sees(done="xyz")
    assert [await fleet.steps(item) for item in "xyz"] == [WHOLE] * 3
    assert await fleet.most_at_once() == 1
