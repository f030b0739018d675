"""The plugin in someone else's worker, under their data converter and their codec."""

import asyncio
from datetime import timedelta

import pytest
from cryptography.fernet import Fernet
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter
from temporalio.worker import Worker

from examples.canary.canary import controller as canary
from examples.own_worker.encryption import ENCRYPTED, encrypting
from longwatch import Again, Controller, LongwatchPlugin, Watch
from longwatch.client.keys import request_pass
from longwatch.kube import CONFIG_MAP, NODE
from longwatch.testing import eventually
from tests.controllers.cordon.objects import (
    create_autoscaler,
    create_budget,
    create_pod,
    last_eviction,
    set_cordon,
)
from tests.support.processes import ROOT

KEY = Fernet.generate_key().decode()
PRIVATE = "confidential"


async def stored(harness, workflow_id):
    """The memo and every run's history, as the server holds them."""
    handle = harness.client.get_workflow_handle(workflow_id)
    description = await handle.describe()
    parts, run_id = [description.raw_description.SerializeToString()], description.run_id
    while run_id:
        events = (await harness.client.get_workflow_handle(workflow_id, run_id=run_id).fetch_history()).events
        parts += [event.SerializeToString() for event in events]
        run_id = events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    return b"".join(parts)


def assert_encrypted(data):
    assert ENCRYPTED in data
    assert PRIVATE.encode() not in data


@pytest.mark.slow
async def test_the_example_serves_its_own_workflow_and_a_controller_with_nothing_readable_stored(
    stack, kube, harness, processes, namespace
):
    folder = ROOT / "examples/own_worker"
    processes.spawn(harness.instance, module="main", cwd=folder, env={"PAYLOAD_KEY": KEY})
    client = await Client.connect(
        stack.temporal_address, data_converter=encrypting(DataConverter.default, KEY)
    )
    await kube.create(NODE, {"metadata": {"name": namespace}})
    try:
        await create_pod(kube, namespace, PRIVATE, namespace)
        await create_budget(kube, namespace)
        await create_autoscaler(kube, namespace)
        await set_cordon(kube, namespace)
        assert (await eventually(lambda: last_eviction(kube, namespace), 60))["podName"] == PRIVATE
    finally:
        await kube.delete(NODE, namespace)
    handle = client.get_workflow_handle(f"{harness.instance}/cordon/{namespace}")
    await handle.result()
    assert PRIVATE in str(await handle.query("status"))
    assert_encrypted(await stored(harness, handle.id))

    # The default converter could not write the Decimal in the answer.
    order = {"customer": PRIVATE, "prices": ["0.10", "0.20"]}
    invoice = await client.execute_workflow("Checkout", order, id=namespace, task_queue=harness.instance)
    assert invoice == {"customer": PRIVATE, "total": "0.30"}
    assert_encrypted(await stored(harness, namespace))


async def talk(ctx):
    found = await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace)
    if not found:
        raise LookupError(f"a {PRIVATE} error")
    await ctx.fault(found, "Talkative", f"a {PRIVATE} fault")
    return Again(timedelta(hours=1), f"a {PRIVATE} message")


talkative = Controller("talkative", watches=[Watch(CONFIG_MAP)], reconcile=talk, window=timedelta())


@pytest.mark.parametrize("base", [DataConverter.default, pydantic_data_converter], ids=["json", "pydantic"])
async def test_errors_faults_reasons_and_carried_state_all_go_through_the_hosts_converter(
    stack, kube, harness, namespace, base
):
    converter, instance, key = encrypting(base, KEY), harness.instance, f"{namespace}/thing"
    client = await Client.connect(stack.temporal_address, data_converter=converter)
    handle = client.get_workflow_handle(f"{instance}/talkative/{key}")
    plugin = LongwatchPlugin([talkative, canary], watcher=False, kubeconfig=stack.kubeconfig)
    async with Worker(client, task_queue=instance, plugins=[plugin]) as worker:
        assert worker.client.data_converter == converter
        # A first pass is a local activity and a retry an ordinary one, and their failures are stored apart.
        for _ in range(2):
            status = await request_pass(client, instance, talkative, key, f"a {PRIVATE} reason")
            assert f"a {PRIVATE} error" in status["error"]
        await kube.create(CONFIG_MAP, {"metadata": {"name": "thing", "namespace": namespace}})
        await request_pass(client, instance, talkative, key, "")
        first_run = (await handle.describe()).run_id

        async def continued():
            await asyncio.gather(*(handle.signal("padding") for _ in range(50)))
            return (await handle.describe()).run_id != first_run

        await eventually(continued)
        assert f"a {PRIVATE} fault" in (await handle.query("status"))["error"]
        assert (await request_pass(client, instance, canary, key, "sandboxed"))["state"] == "gone"
    assert_encrypted(await stored(harness, handle.id))
