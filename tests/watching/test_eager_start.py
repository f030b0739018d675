"""A watcher beside a worker hands it a new key's first task directly."""

from datetime import timedelta

import pytest
from temporalio.worker import Worker

from longwatch import LongwatchPlugin
from longwatch.testing import eventually
from tests.support.scripted import kinds


@pytest.fixture
def run_together(stack, harness, script):
    def worker():
        plugin = LongwatchPlugin([script.controller], kubeconfig=stack.kubeconfig)
        return Worker(harness.client, task_queue=harness.instance, plugins=[plugin])

    return worker


async def is_watching(script):
    await script.put("first")
    await script.status("first")


async def test_a_new_key_starts_eagerly_and_one_that_is_still_open_is_signalled(script, run_together):
    async with run_together():
        await is_watching(script)
        await script.put(n=1)
        first = (await script.status())["recent"][0]
        assert first["causes"][0]["reason"].startswith(f"ConfigMap {script.key()} entered")
        (started,) = await script.events("workflow_execution_started")
        assert started.workflow_execution_started_event_attributes.eager_execution_accepted
        assert not await script.signals()
        assert not await script.timers()

        # The pass never returns Gone, so the workflow outlives the object.
        await script.remove()
        await script.saw(None)
        await script.put(n=2)
        await script.saw({"n": "2"})
        assert kinds((await script.status(passes=3))["recent"][0]) == ["event"]
        assert len(await script.signals()) == 2


@pytest.mark.promise(name="no-needless-work")
async def test_a_controller_that_waits_first_still_waits(script, run_together):
    script.declare(window=timedelta(seconds=1), wait_first=True)
    async with run_together():
        await is_watching(script)
        await script.put()
        await eventually(script.seen)
        assert await script.timers()
