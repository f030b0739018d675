"""Stopped work stays stopped when Temporal forgets, or when a second one appears."""

import asyncio
import json
import signal
from functools import partial

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest

from longwatch.client import gate
from longwatch.client.signals import describe_if_any
from longwatch.client.suspensions import read_suspensions, record_change
from longwatch.kube import LEASE
from longwatch.records.store import InstanceRecord, Store
from longwatch.testing import eventually
from tests.support import temporal_data
from tests.support.procedures import BACK, REBOOTED, REBOOTS
from tests.support.suspensions import shorten_lease

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
STOPPED = ["begin", "finish"]


async def suspend(fleet, key="a"):
    await fleet.key_handle(key).signal("suspend")

    async def is_recorded():
        return (await fleet.status(key))["suspension_recorded"]

    await eventually(is_recorded)


async def is_suspended(fleet, key="a"):
    status = await fleet.status(key)
    return status and status["state"] == "suspended"


@pytest.mark.parametrize("workers", ["stopped", "running"])
@pytest.mark.parametrize("data", ["lost", "restored"])
@pytest.mark.promise(name="stopped-stays-stopped")
async def test_nothing_that_was_stopped_starts_and_no_once_step_repeats(
    stack, fleet, harness, monkeypatch, tmp_path, data, workers
):
    monkeypatch.setattr(gate, "TAKEOVER_AFTER", 1)
    await fleet.start()
    # The items: rebooted, failed, aborted, paused by itself, done, under a suspended key, and cordoned.
    await fleet.want("rfapd", REBOOTS)
    await fleet.want("s", REBOOTS, key="suspended")
    await fleet.want("c", REBOOTS, key="limited", limit=1)
    await fleet.waits("rfapdsc")
    await temporal_data.copy(stack, tmp_path)

    await fleet.want("bc", REBOOTS, key="limited", limit=1)
    await fleet.trouble("f", "note", "fatal")
    await fleet.open(["r", "f", "f-back", "d", "d-back"])
    await fleet.handle("a").signal("abort")
    await fleet.handle("p").signal("suspend")
    await suspend(fleet, "suspended")
    await fleet.state("r", "running", step=BACK, timeout=60)
    await fleet.key_sees(failed="af", done="d", timeout=60)
    await fleet.state("s", "suspended")
    await fleet.trouble("f", "note", "")
    await fleet.open("aps")
    before = {item: await fleet.steps(item) for item in "rfapds"}

    if workers == "stopped":
        await harness.stop()
    await temporal_data.restore(stack, tmp_path if data == "restored" else None)
    if workers == "stopped":
        await fleet.start()

    async def has_read_its_record(item):
        seen = await fleet.state(item, "failed", timeout=90)
        return (item == "a" or seen["once"]) and seen

    failed = {item: await eventually(partial(has_read_its_record, item)) for item in "rfa"}
    await fleet.key_sees(failed="afpr", done="d", timeout=90)
    assert [failed[item]["once"] for item in "rfa"] == [["Reboot"], ["Reboot"], []]
    assert [failed[item]["error"] for item in "fa"] == ["Note failed: note is broken", "aborted"]
    await eventually(lambda: is_suspended(fleet, "suspended"), 60)
    await fleet.key_sees("limited", running="c", waiting="b", timeout=60)
    await fleet.stays_quiet("a")
    assert {item: await fleet.steps(item) for item in before} == before
    assert await fleet.steps("b") == []

    # Everything goes on once a person says so.
    await fleet.open(["b", "c", *(f"{item}-back" for item in "rapsbc")])
    await fleet.key_handle("suspended").signal("resume")
    for item in "rfap":
        await fleet.handle(item).signal("retry", "skip")
    await fleet.key_sees(done="rfapd", timeout=60)
    await fleet.key_sees("suspended", done="s", timeout=60)
    await fleet.key_sees("limited", done="bc", timeout=60)
    assert [(await fleet.steps(item)).count("reboot") for item in "rfapdsbc"] == [1] * 8
    notes = [one["value"] for one in await fleet.records() if (one["item"], one["step"]) == ("f", "note")]
    assert notes == [notes[0]] * 2


@pytest.mark.promise(name="stopped-stays-stopped")
async def test_suspend_all_outlives_temporals_data_and_so_does_its_end(stack, fleet, harness, monkeypatch):
    monkeypatch.setattr(gate, "TAKEOVER_AFTER", 1)
    store = Store(fleet.kube, "default", harness.instance)

    async def recorded():
        return list((await store.read_instance())[0].suspensions)

    await fleet.start()
    await fleet.want("a", REBOOTS)
    await fleet.waits("a")
    await record_change(harness.client, harness.instance, "suspend", "fleet", "incident 42")
    await eventually(recorded)
    await temporal_data.wipe(stack)
    await fleet.open(["a", "a-back"])
    found = await eventually(lambda: read_suspensions(harness.client, harness.instance))
    assert found["fleet"].reason == "incident 42"
    await eventually(lambda: is_suspended(fleet), 60)
    assert await fleet.steps("a") == ["begin"]

    await record_change(harness.client, harness.instance, "resume", "fleet", "")
    await fleet.ran("a", ["begin", *REBOOTED], timeout=60)
    assert await recorded() == []


async def expire(harness, handle):
    """What Temporal does to a closed workflow at the end of its retention."""
    while execution := await describe_if_any(handle):
        request = DeleteWorkflowExecutionRequest(
            namespace="default",
            workflow_execution=WorkflowExecution(workflow_id=handle.id, run_id=execution.run_id),
        )
        await harness.client.workflow_service.delete_workflow_execution(request)
        await asyncio.sleep(0.5)


@pytest.mark.promise(name="stopped-stays-stopped")
async def test_a_terminated_key_and_the_end_of_retention_start_nothing(fleet, harness, processes):
    await fleet.start()
    await fleet.open(["d", "d-back"])
    await fleet.want("dt", REBOOTS)
    await fleet.key_sees(done="d")
    await fleet.waits("t")
    await fleet.handle("t").terminate()
    await fleet.key_sees(failed="t")
    await asyncio.gather(*(expire(harness, fleet.handle(item)) for item in "dt"))
    await suspend(fleet)
    await fleet.key_handle().terminate()

    refused = await processes.run("reconcile", "fleet", fleet.key())
    assert "is suspended" in refused.stderr
    assert (await processes.run("resume", "fleet", fleet.key())).returncode == 0
    await fleet.key_sees(done="d", failed="t")
    await fleet.open(["t", "t-back"])
    await fleet.stays_quiet()

    assert (await processes.run("retry", "Procedure", "t")).returncode == 0
    await fleet.key_sees(done="dt")
    assert (await fleet.steps("d"), await fleet.steps("t")) == (REBOOTED, ["begin", *REBOOTED])


async def test_a_run_whose_record_is_gone_takes_no_further_step_and_keeps_its_place(fleet, kube):
    await fleet.start()
    await fleet.want("ab", REBOOTS, limit=1)
    await fleet.waits("a")
    for lease in await kube.list(LEASE, "default", labels="state.longwatch/state"):
        await kube.delete(LEASE, lease["metadata"]["name"], "default")
    await fleet.open("a")
    assert "its record is gone" in (await fleet.state("a", "failed"))["error"]
    await fleet.key_sees(failed="a", waiting="b")
    await fleet.stays_quiet()
    assert await fleet.steps("a") == ["begin"]


@pytest.mark.promise(name="stopped-stays-stopped")
async def test_a_second_temporal_waits_for_the_first_and_then_keeps_what_was_stopped(
    fleet,
    processes,
    tmp_path,
    embedded_port,
):
    await fleet.start()
    await fleet.want("abc", REBOOTS)
    await fleet.waits("abc")
    await fleet.handle("a").signal("abort")
    await fleet.open("b")
    await fleet.state("b", "running", step=BACK)
    await fleet.key_sees(failed="a")
    before = await fleet.records()

    env = {"TEMPORAL_ADDRESS": f"127.0.0.1:{embedded_port}"}
    second = await processes.start("run", *fleet.flags, "--embedded-temporal", tmp_path / "second", env=env)
    assert "another Temporal, at 127.0.0.1" in (await second.logs("this worker starts no step"))[0]["cause"]

    async def listed(command):
        return json.loads((await processes.run(command, "-o", "json", env=env)).stdout)

    async def says_why():
        return [key for key in await listed("get") if "another Temporal" in key["error"]]

    await eventually(says_why)
    await asyncio.sleep(gate.TAKEOVER_AFTER)
    assert await fleet.records() == before

    await fleet.harness.stop()
    await fleet.open(["a", "c", "a-back", "b-back", "c-back"])
    await fleet.ran("c", ["begin", *REBOOTED], timeout=60)
    states = {one["item"]: (one["state"], one["once"]) for one in await listed("operations")}
    assert (states["a"], states["b"]) == (("failed", []), ("failed", ["Reboot"]))
    assert (await fleet.steps("a"), await fleet.steps("b")) == (STOPPED, ["begin", "reboot"])


@pytest.mark.promise(name="fresh-writes")
async def test_a_frozen_worker_runs_no_step_that_temporal_has_given_up_on(fleet, processes):
    items = "abcdefghijkl"
    await fleet.start()
    await fleet.want(items, REBOOTS, limit=12)
    await fleet.waits(items)
    frozen = await processes.start("worker", *fleet.flags)
    # Its polls must be open for Temporal to hand it tasks.
    await asyncio.sleep(2)
    frozen.child.send_signal(signal.SIGSTOP)
    await fleet.open([*items, *(f"{item}-back" for item in items)])
    details = (await fleet.key_sees(running="", timeout=120))["details"]
    assert details["failed"], "the frozen worker was given no once step"
    before = await fleet.records()

    frozen.child.send_signal(signal.SIGCONT)
    await frozen.logs("a step did not go on, because Temporal had given up on it")
    await fleet.stays_quiet()
    assert await fleet.records() == before
    assert [await fleet.steps(item) for item in details["failed"]] == [STOPPED] * len(details["failed"])


async def test_an_outage_of_the_api_server_does_not_count_towards_a_takeover(
    kube, namespace, harness, monkeypatch
):
    monkeypatch.setattr(gate, "TAKEOVER_AFTER", 1)
    shorten_lease(monkeypatch)
    store = Store(kube, namespace, harness.instance)
    await store.write_instance(InstanceRecord("another", "elsewhere:7233"), "")
    second = gate.Gate(harness.client, harness.instance, store)
    assert "elsewhere:7233" in (await second.why_not(None, None)).reason
    # It reads nothing meanwhile.
    await asyncio.sleep(1.2)
    assert await second.why_not(None, None)

    async def has_taken_over():
        return not await second.why_not(None, None)

    await eventually(has_taken_over)
