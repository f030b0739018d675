"""Watchers and workers that die or are paused. Each test ends in the state of an undisturbed run."""

import asyncio
import signal
from itertools import count

import pytest

from longwatch.kube import CONFIG_MAP
from longwatch.testing import eventually
from tests.support.copier import COPY_OF


@pytest.mark.slow
@pytest.mark.promise(name="every-change")
async def test_creates_edits_and_deletes_made_while_the_watcher_was_dead_are_served(
    harness, processes, copies
):
    await harness.start(copies.script.controller, watcher=False)
    watcher = await processes.start("watcher", *copies.flags)
    for name in ("edited", "deleted"):
        await copies.want(2, "old", name)
        await copies.become(2, "old", name)
    await watcher.kill()

    await copies.want(1, "new", "created")
    await copies.want(3, "new", "edited")
    await copies.script.remove("deleted")
    await processes.start("watcher", *copies.flags)
    for name, number in (("created", 1), ("edited", 3), ("deleted", 0)):
        await copies.become(number, "new", name)
    await copies.script.handle("deleted").result()


@pytest.mark.slow
@pytest.mark.promise(name="crash-safety")
async def test_one_of_two_watchers_and_one_of_two_workers_die_while_edits_go_on(processes, copies):
    roles = ("watcher", "worker", "watcher", "worker")
    watcher, worker, *_ = await asyncio.gather(*(processes.start(role, *copies.flags) for role in roles))
    names, edits = [f"key{number}" for number in range(8)], count()

    async def edit_until(happened):
        async def edit():
            number = next(edits)
            await asyncio.gather(*(copies.want(1 + number % 3, number, name) for name in names))
            return happened()

        await eventually(edit, 60)

    await edit_until(lambda: worker.lines("pass finished"))
    await asyncio.gather(watcher.kill(), worker.kill())
    more = iter([False] * 5 + [True])
    await edit_until(lambda: next(more))
    for name in names:
        await copies.want(2, "last", name)
    for name in names:
        await copies.become(2, "last", name)


@pytest.mark.slow
@pytest.mark.promise(name="fresh-writes")
async def test_a_frozen_worker_starts_nothing_from_its_old_plan_and_its_late_write_is_put_right(
    api, harness, processes, copies
):
    flags = (*copies.flags, "--concurrency", "1", "--kubeconfig", api.kubeconfig)
    frozen = await processes.start("worker", *flags)
    await harness.start(copies.script.controller, worker=False, namespaces=[copies.script.namespace])
    on_its_way = api.hold(verb="write")
    await copies.want(5, "old")
    late = await on_its_way.reached()
    frozen.child.send_signal(signal.SIGSTOP)

    await harness.start(copies.script.controller, watcher=False)
    await copies.want(3, "new")
    await copies.become(3, "new")
    await copies.script.status(state="idle")
    on_its_way.release()
    await eventually(lambda: late.status)
    assert await copies.texts() == ["old", "new", "new"]

    frozen.child.send_signal(signal.SIGCONT)
    await copies.become(3, "new")
    assert [write for write in api.writes if write.json["data"]["text"] == "old"] == [late]


@pytest.mark.promise(name="fresh-writes")
async def test_objects_wanted_again_between_a_plan_and_its_deletes_stay(api, kube, harness, copies):
    script = copies.script
    await harness.start(script.controller, kubeconfig=api.kubeconfig, namespaces=[script.namespace])
    await copies.want(3, "x")
    await script.status(state="idle")
    before = await kube.list(CONFIG_MAP, script.namespace, labels=COPY_OF)

    planned = api.hold(verb="list", resource="configmaps", after=True)
    await copies.want(0, "x")
    await planned.reached()
    await copies.want(3, "x")
    planned.release()
    await script.status(passes=3, state="idle")
    assert len(api.seen(verb="get", name="a")) > 3, "no step went on to the deletes"
    assert await kube.list(CONFIG_MAP, script.namespace, labels=COPY_OF) == before


async def test_sigterm_lets_the_pass_under_way_finish(api, processes, copies):
    process = await processes.start(
        "run", *copies.flags, "--concurrency", "1", "--kubeconfig", api.kubeconfig
    )
    held = api.hold(verb="write")
    await copies.want(3, "x")
    await held.reached()
    stopping = asyncio.create_task(process.terminate())
    await process.logs("stopping")
    held.release()
    assert await stopping == 0
    assert await copies.texts() == ["x"] * 3
