"""Temporal's database and etcd are wiped or restored while the watcher and the worker keep running."""

import asyncio
import shutil
from datetime import timedelta

import pytest
from structlog.testing import capture_logs
from temporalio.worker import Replayer

from longwatch import Again, LongwatchPlugin
from longwatch.kube import CONFIG_MAP
from longwatch.local.stack import Stack
from longwatch.testing import eventually
from longwatch.watching import losses
from tests.support.temporal_data import replace_database, stopped
from tests.watching.test_recovery import lost, warnings

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stack():
    """A stack of its own, because a restore of etcd also blinds the stack's other controllers."""
    with Stack() as started:
        yield started


@pytest.mark.promise(name="crash-safety")
async def test_every_key_comes_back_after_temporal_is_restored_or_wiped(stack, script, monkeypatch, tmp_path):
    async def on_a_timer(ctx):
        return Again(timedelta(hours=1)) if ctx.name == "timer" else None

    monkeypatch.setattr(losses, "CHECK_INTERVAL", 0.5)
    script.action, names = on_a_timer, ["a", "timer", "quiet"]
    for name in names:
        await script.put(name)
    await script.start()
    for name in names:
        await script.status(name)
    before = lost("rolled_back")
    replayer = Replayer(workflows=[], plugins=[LongwatchPlugin([script.controller])])

    async def has_a_timer():
        return (await script.status("timer"))["next_deadline"]

    with capture_logs() as logs:
        async with stopped(stack, "temporal"):
            replace_database(stack.directory, tmp_path)
        # The copy has every workflow. It lacks these passes, which the worker's cache will still hold.
        for name in ("a", "timer"):
            for number in (2, 3):
                await script.put(name, n=number)
                await script.status(name, passes=number, timeout=60)
        await asyncio.sleep(1.5)
        assert not warnings(logs), "a mere restart is no loss"

        for number, copy in enumerate((tmp_path, tmp_path / "nothing"), 1):
            async with stopped(stack, "temporal"):
                replace_database(copy, stack.directory)
                script.passes.clear()
            await eventually(lambda: all(map(script.seen, names)), 60)
            await eventually(has_a_timer)
            await script.put("a", n=f"after {number}")
            await script.saw({"n": f"after {number}"})
            for name in names:
                await replayer.replay_workflow(await script.handle(name).fetch_history())
            assert len(warnings(logs)) == lost("rolled_back") - before == number


async def test_a_loss_that_both_checks_find_counts_once(harness, monkeypatch):
    detector, before = losses.LossDetector(harness.client, harness.instance, []), lost("rolled_back")
    describe, answered = detector._describe, asyncio.Event()

    async def lose_the_race(workflow_id):
        found = await describe(workflow_id)
        detector._report_rollback()
        answered.set()
        return found

    monkeypatch.setattr(detector, "_describe", lose_the_race)
    detector.note_signal("lost", "a")
    sampling = asyncio.create_task(detector._sample_signalled_runs())
    await answered.wait()
    sampling.cancel()
    assert lost("rolled_back") - before == 1


@pytest.mark.promise(name="every-change")
async def test_a_change_is_served_after_etcd_is_restored_from_a_snapshot(stack, kube, script, tmp_path):
    data, snapshot = stack.directory / "etcd", tmp_path / "etcd"
    await script.put(n="old")
    await script.start()
    async with stopped(stack, "etcd"):
        shutil.copytree(data, snapshot)
    metadata = {"generateName": "filler-", "namespace": script.namespace}
    await asyncio.gather(*(kube.create(CONFIG_MAP, {"metadata": metadata}) for _ in range(300)))
    await script.put(n="lost")
    await script.saw({"n": "lost"})

    async with stopped(stack, "kube-apiserver", "etcd"):
        shutil.rmtree(data)
        shutil.copytree(snapshot, data)
    await script.saw({"n": "old"}, timeout=60)
    await script.put(n="new")
    await script.saw({"n": "new"})
