"""Temporal and the API server going away, and a second cluster turning up."""

import asyncio
import subprocess
from contextlib import asynccontextmanager

import pytest

from longwatch.kube import NAMESPACE, Kube
from longwatch.local.stack import Stack
from longwatch.testing import eventually
from tests.support.scripted import Copies, Script


@asynccontextmanager
async def down(stack, server):
    await asyncio.to_thread(stack.stop, server, kill=True)
    try:
        yield
    finally:
        await asyncio.to_thread(stack.start_again, server)


def resident_mib(process):
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process.child.pid)])) / 1024


@pytest.mark.parametrize("server", ["temporal", "kube-apiserver"])
@pytest.mark.slow
@pytest.mark.promise(name="crash-safety")
async def test_a_server_killed_in_mid_pass_delays_it_and_loses_nothing(stack, api, processes, copies, server):
    await processes.start("run", *copies.flags, "--concurrency", "1", "--kubeconfig", api.kubeconfig)
    held = api.hold(verb="write", skip=1)
    await copies.want(4, "x")
    await held.reached()
    async with down(stack, server):
        held.release()
    await copies.become(4, "x")
    await copies.want(2, "y")
    await copies.become(2, "y")


@pytest.mark.parametrize("events", [1000, pytest.param(10_000, marks=pytest.mark.soak)])
@pytest.mark.slow
@pytest.mark.promise(name="every-change")
async def test_events_during_a_temporal_outage_take_no_memory_and_all_converges(
    stack, processes, copies, events
):
    process = await processes.start("run", *copies.flags)
    names = [f"key{number}" for number in range(20)]
    # Keeping each version's 4 KB would take more than the growth allowed.
    padding = "x" * 4096

    async def edit(rounds):
        for number in rounds:
            await asyncio.gather(*(copies.want(1, f"{number}{padding}", name) for name in names))

    async with down(stack, "temporal"):
        await edit(range(10))
        before = resident_mib(process)
        await edit(range(10, events // len(names)))
        await asyncio.gather(*(copies.want(2, "last", name) for name in names))
        assert resident_mib(process) - before < min(events / 500, 5)
    for name in names:
        await copies.become(2, "last", name)


@pytest.mark.slow
@pytest.mark.promise(name="fresh-writes")
async def test_two_clusters_left_on_one_instance_name_write_nothing_into_each_other(
    harness, processes, copies
):
    namespace = copies.script.namespace
    other = await asyncio.to_thread(Stack().start)
    try:
        async with await Kube.connect(other.kubeconfig) as other_kube:
            await other_kube.create(NAMESPACE, {"metadata": {"name": namespace}})
            theirs = Copies(Script(other_kube, namespace, harness))
            await theirs.want(2, "theirs")
            await copies.want(1, "ours")
            await harness.start(copies.script.controller, worker=False, namespaces=[namespace])
            await eventually(copies.script.signals)
            wrong = await processes.start("worker", *copies.flags, "--kubeconfig", other.kubeconfig)

            assert "--instance" in (await wrong.logs("pass finished"))[0]["message"]
            await wrong.terminate()
            await harness.start(copies.script.controller, watcher=False)
            await copies.become(1, "ours")
            assert await theirs.texts() == []
    finally:
        await asyncio.to_thread(other.close)
