"""What records cost, when they go, and what happens without the rights to them."""

import asyncio
import base64
from functools import partial

import pytest
import yaml
from prometheus_client import REGISTRY
from temporalio.client import Client, WorkflowExecutionStatus

from longwatch import Right
from longwatch.cli.common.plugins import load_plugin
from longwatch.client import suspensions
from longwatch.core import rbac
from longwatch.core.wire.operations import Attempt
from longwatch.kube import CONFIG_MAP, LEASE
from longwatch.records import results
from longwatch.records.operations import Record
from longwatch.records.store import RECORD, Store
from longwatch.testing import eventually
from tests.cli.temporal_plugins import CODEC
from tests.support.procedures import REBOOTED, REBOOTS, WAIT, WHOLE, controller

NAMES = (
    "prod-1-7d95f77a-b77852a8087224ebe1da",
    {
        "state.longwatch/instance": "prod-1-7d95f77a",
        "state.longwatch/key": "65b5aca314e1456dc929",
        "state.longwatch/item": "a48b03f0b28016fd9641",
        "state.longwatch/state": "running",
    },
)


async def test_an_operation_costs_three_writes_a_pass_none_and_an_unwanted_item_keeps_no_record(
    api, stack, fleet
):
    def writes():
        found = api.seen(verb="write", records=True)
        return [one.verb for one in found if one.verb == "delete" or b"state.longwatch/item" in one.body]

    await fleet.start(kubeconfig=api.kubeconfig_for(stack.kubeconfig))
    await fleet.open("a")
    await fleet.want("a")
    await fleet.key_sees(done="a")
    await fleet.stays_quiet()
    assert (writes(), await fleet.leases()) == (["create", "patch", "patch"], {"a": "done"})
    await fleet.want("")
    await fleet.key_sees(done="")
    assert await fleet.leases() == {}


@pytest.mark.promise(name="stopped-stays-stopped")
async def test_an_object_that_is_made_again_runs_its_done_items_again_but_not_its_aborted_ones(fleet):
    await fleet.start()
    await fleet.open("a")
    await fleet.want("ab")
    await fleet.waits("b")
    await fleet.handle("b").signal("abort")
    await fleet.key_sees(done="a", failed="b")
    await fleet.remove()
    await asyncio.wait_for(fleet.key_handle().result(), 30)
    assert await fleet.leases() == {"b": "cancelled"}

    await fleet.open("b")
    await fleet.want("ab")
    await fleet.ran("a", WHOLE * 2)
    assert (await fleet.state("b", "failed"))["error"] == "aborted"
    assert "act" not in await fleet.steps("b")


async def test_without_the_rights_passes_go_on_and_operations_wait_until_they_are_granted(stack, fleet, kube):
    rights = [right for right in rbac.worker_rights([controller]) if right.kind != LEASE]
    await fleet.start(watcher=False, kubeconfig=await fleet.harness._identity(rights))
    await fleet.open("a")
    await fleet.want("a")
    status = await fleet.reconcile()
    assert status["state"] == "failing"
    assert "grant get on leases" in status["error"]
    labels = {"task_queue": fleet.harness.instance, "cause": "no_records"}
    assert REGISTRY.get_sample_value("longwatch_worker_blocked", labels) == 1
    assert await fleet.records() == []

    await fleet.harness.stop()
    await fleet.start()
    await fleet.ran("a", WHOLE)


async def test_a_controller_without_operations_works_without_the_rights(script, harness):
    rights = [Right(CONFIG_MAP, "get")]
    await harness.start(script.controller, watcher=False, kubeconfig=await harness._identity(rights))
    await script.put()
    status = await harness.reconcile(script.controller, f"{script.namespace}/a")
    assert status["recent"][0]["outcome"] == "done"


async def test_a_damaged_record_stops_its_key_and_is_named(fleet, kube):
    await fleet.start()
    await fleet.want("a", REBOOTS)
    await fleet.waits("a")
    name = Store(kube, "default", fleet.harness.instance).name
    [lease] = await kube.list(
        LEASE, "default", labels=f"state.longwatch/instance={name},state.longwatch/state"
    )
    await kube.patch(
        LEASE, lease["metadata"]["name"], "default", {"metadata": {"annotations": {RECORD: "{"}}}
    )
    await fleet.open("a")
    assert f"Lease default/{lease['metadata']['name']} is damaged" in (await fleet.reconcile())["error"]
    assert await fleet.steps("a") == ["begin"]


@pytest.mark.slow
async def test_an_operation_adds_no_history_while_everything_is_suspended(fleet, harness):
    await fleet.start()
    await fleet.want("a")
    await fleet.waits("a")
    await suspensions.record_change(harness.client, harness.instance, "suspend", "", "")
    await asyncio.sleep(suspensions.LEASE)
    await fleet.open("a")

    async def length_once_it_waits():
        seen = await fleet.state("a", "suspended", step=WAIT)
        described = await fleet.handle("a").describe()
        assert described.status == WorkflowExecutionStatus.RUNNING
        return "suspend --all" in seen["waiting_for"] and described.history_length

    length = await eventually(length_once_it_waits)
    events = (await fleet.handle("a").fetch_history()).events
    assert not any(event.HasField("timer_started_event_attributes") for event in events)
    await harness.stop()
    await fleet.start()
    await asyncio.sleep(3)
    assert await eventually(length_once_it_waits) == length
    await suspensions.record_change(harness.client, harness.instance, "resume", "", "")
    await fleet.ran("a", WHOLE)


async def test_the_names_of_records_are_a_stored_format(kube, namespace):
    store, attempt = Store(kube, namespace, "Prod_1"), Attempt("rollout", "all", "UpdateNode", "demo/node-1")
    await store.change(attempt, lambda _: Record(attempt))
    [lease] = await kube.list(LEASE, namespace)
    assert (lease["metadata"]["name"], lease["metadata"]["labels"]) == NAMES


async def test_records_go_to_the_contexts_namespace_unless_a_flag_names_another(
    stack, fleet, processes, tmp_path, kube
):
    config = yaml.safe_load(stack.kubeconfig.read_text())
    config["contexts"][0]["context"]["namespace"] = fleet.namespace
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    name = Store(kube, "", fleet.harness.instance).name
    for flags, namespace in (((), fleet.namespace), (("--state-namespace=kube-public",), "kube-public")):
        await processes.start("worker", *fleet.flags, f"--kubeconfig={tmp_path / 'config'}", *flags)
        await eventually(partial(kube.get, LEASE, name, namespace))
    assert not await kube.get(LEASE, name, "default")


async def test_a_recorded_result_goes_through_the_workers_codec(stack, fleet, processes, kube):
    await processes.start("run", *fleet.flags, "--temporal-plugin", CODEC)
    await fleet.open(["a", "a-back"])
    await fleet.want("a", REBOOTS)
    await fleet.ran("a", REBOOTED)
    [record] = await Store(kube, "default", fleet.harness.instance).of_instance("running", "done")
    result = record.once["reboot#1"].result
    assert b"boot-" not in base64.b64decode(result)
    encrypting = await Client.connect(stack.temporal_address, plugins=[load_plugin(CODEC)])
    assert (await results.unpack(encrypting.data_converter, result)).startswith("boot-")
