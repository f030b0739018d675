"""Waiting for a pass while the workflow rolls over, completes or is ended."""

import asyncio
from dataclasses import replace
from datetime import timedelta

import pytest
from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import DataConverter, PayloadCodec

from longwatch import Context, Gone, KeyWorkflow
from longwatch.client.keys import Ended, RemoteKey, Unanswered
from longwatch.testing import eventually
from tests.cli.obedient import puppet

RELEASED = set()


def remote(script):
    return RemoteKey(script.harness.client, script.harness.instance, script.controller.name, script.key())


async def reconcile(script):
    seen = len(script.passes)
    status = await script.harness.reconcile(script.controller, script.key())
    assert len(script.passes) > seen, "it returned before any new pass"
    return status


async def swell(script, size):
    await script.handle().signal("ignored", "x" * size)


async def test_every_request_gets_a_later_pass_across_continue_as_new(script):
    await script.start(watcher=False)
    await reconcile(script)
    first_run = (await script.handle().describe()).run_id
    for _ in range(3):
        await asyncio.gather(reconcile(script), swell(script, 400_000), reconcile(script))
    await reconcile(script)
    assert (await script.handle().describe()).run_id != first_run


async def test_every_request_gets_a_pass_while_workflows_complete_and_start_anew(script):
    async def gone(ctx):
        return Gone()

    async def insist():
        for _ in range(4):
            assert (await reconcile(script))["recent"][0]["outcome"] == "gone"

    script.action = gone
    await script.start(watcher=False)
    await asyncio.gather(insist(), insist(), insist())


async def is_released(ctx: Context) -> bool:
    return ctx.key in RELEASED


@workflow.defn(sandboxed=False)
class Sleeper(KeyWorkflow):
    async def reconcile(self):
        while not await self.read(is_released):
            await self.sleep(timedelta(seconds=1))


@pytest.fixture
async def waiting(script):
    """A request for a pass, made while another pass is running."""
    script.declare(workflow=Sleeper, steps=[is_released])
    await script.put()
    await script.start()
    await script.status(passes=0, state="running")
    await script.handle().signal("reconcile")
    task = asyncio.create_task(remote(script).next_pass())
    done, _ = await asyncio.wait([task], timeout=0.5)
    assert not done, "it took the running pass for its own"
    yield task
    task.cancel()


async def test_a_pass_that_carries_on_in_a_new_run_is_not_taken_for_the_requested_one(script, waiting):
    first_run = (await script.handle().describe()).run_id

    async def is_in_a_new_run():
        await swell(script, 1_500_000)
        await script.status(passes=0)
        return (await script.handle().describe()).run_id != first_run

    await eventually(is_in_a_new_run)
    assert not waiting.done()
    RELEASED.add(script.key())
    _, served = await asyncio.wait_for(waiting, 30)
    assert served["number"] == 2
    assert "manual" in [cause["kind"] for cause in served["causes"]]


async def test_a_workflow_that_is_ended_meanwhile_ends_the_wait(script, waiting):
    await script.handle().terminate(reason="by hand")
    with pytest.raises(Ended, match=r"\(terminated\): by hand"):
        await asyncio.wait_for(waiting, 30)


class Wrapping(PayloadCodec):
    async def encode(self, payloads):
        return [
            Payload(metadata={"encoding": b"binary/wrapped"}, data=p.SerializeToString()) for p in payloads
        ]

    async def decode(self, payloads):
        return [
            Payload.FromString(p.data) if p.metadata["encoding"] == b"binary/wrapped" else p for p in payloads
        ]


async def test_a_status_behind_a_codec_is_said_to_be_so(stack, harness):
    plain = harness.client
    converter = replace(DataConverter.default, payload_codec=Wrapping())
    harness.client = await Client.connect(stack.temporal_address, data_converter=converter)
    await harness.start(puppet, watcher=False)
    await harness.reconcile(puppet, "no/such")
    with pytest.raises(Unanswered, match="the worker's codec"):
        await RemoteKey(plain, harness.instance, "puppet", "no/such").status()
