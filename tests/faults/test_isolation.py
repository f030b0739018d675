"""One key cannot hurt the rest, whether its step hangs, blocks, exits or holds requests open."""

import asyncio
import gc
import logging
import signal
import sys
import time

import pytest
import structlog
from temporalio.worker import Worker

from longwatch import LongwatchPlugin
from longwatch.activities import context
from longwatch.kube import CONFIG_MAP
from longwatch.testing import eventually
from longwatch.worker import WORKER_OPTIONS
from longwatch.workflows.key import loop
from tests.support.copier import SOURCE, copier


async def copy_is_made(script):
    """Whether another controller of the same worker is served."""
    await script.put("source", {"labels": {SOURCE: ""}}, copies=1, text="x")
    await eventually(lambda: script.kube.get(CONFIG_MAP, "source-000", script.namespace), 20)


@pytest.mark.slow
@pytest.mark.promise(name="isolation")
async def test_hung_steps_starve_neither_other_controllers_nor_their_own(harness, script, monkeypatch):
    release, hanging = asyncio.Event(), set()

    async def hang(ctx):
        if ctx.name.startswith("hung"):
            hanging.add(ctx.name)
            await release.wait()

    for slots in ("workflow_tasks", "activities", "local_activities"):
        monkeypatch.setitem(WORKER_OPTIONS, f"max_concurrent_{slots}", 4)
    script.action = hang
    await harness.start(script.controller, copier, namespaces=[script.namespace])
    for number in range(10):
        await script.put(f"hung{number}")
    await eventually(lambda: len(hanging) == 10, 20)

    await copy_is_made(script)
    await script.put("healthy")
    await script.status("healthy", state="idle")
    assert (await script.status("hung0", passes=0, state="running"))["running_since"]

    # Giving up its slot neither interrupts a step nor runs it twice.
    release.set()
    for name in hanging:
        await script.status(name, state="idle", failures=0)
        assert len(script.seen(name)) == 1


@pytest.mark.promise(name="isolation")
async def test_keys_whose_requests_hang_leave_the_api_server_to_the_others(api, harness, script):
    async def create_many(ctx):
        def create(number):
            metadata = {"name": f"held-{ctx.name}-{number}", "namespace": ctx.namespace}
            return ctx.kube.create(CONFIG_MAP, {"metadata": metadata})

        await ctx.each(range(40), create)

    script.action = create_many
    held = api.hold(verb="create", resource="configmaps", times=None)
    await harness.start(script.controller, copier, namespaces=[script.namespace], kubeconfig=api.kubeconfig)
    for number in range(5):
        await script.put(f"key{number}")
    await eventually(lambda: len(script.passes) == 5)
    await held.reached(48)

    await copy_is_made(script)
    assert not any(request.status for request in held.hits)
    held.release()


@pytest.mark.promise(name="isolation")
async def test_a_step_that_exits_fails_only_its_own_pass(script):
    async def leave(_):
        sys.exit("no licence file")

    async def misbehave(ctx):
        if ctx.name == "exits":
            await leave(ctx)
        elif ctx.name == "exits-in-each":
            await ctx.each([1], leave)
        elif ctx.name == "cancels":
            raise asyncio.CancelledError

    script.action = misbehave
    await script.start()
    for name in ("exits", "exits-in-each", "cancels", "healthy"):
        await script.put(name)
    await script.status("exits", state="failing", error="SystemExit: no licence file")
    await script.status("exits-in-each", state="failing", error="SystemExit: no licence file")
    await script.status("cancels", state="failing", error="CancelledError")
    await script.status("healthy", state="idle")


@pytest.mark.promise(name="isolation")
async def test_passes_are_recorded_while_the_log_cannot_be_written(script, monkeypatch):
    async def fail_once(_):
        script.action = None
        raise RuntimeError("the real cause")

    def full_disk(*_):
        raise OSError("No space left on device")

    for module in (loop, context):
        monkeypatch.setattr(module, "log", structlog.wrap_logger(None, processors=[full_disk]))
    script.action = fail_once
    await script.start()
    await script.put()
    status = await script.status(passes=2, state="idle", timeout=15)
    assert status["recent"][-1]["message"] == "RuntimeError: the real cause"


@pytest.mark.promise(name="isolation")
async def test_a_step_that_blocks_for_seconds_makes_no_step_run_again(script):
    waiting, blocked = asyncio.Event(), asyncio.Event()

    async def act(ctx):
        if ctx.name == "blocker":
            await waiting.wait()
            script.action = None
            time.sleep(3.1)  # noqa: ASYNC251
            blocked.set()
        else:
            waiting.set()
            await blocked.wait()
        await ctx.kube.patch(CONFIG_MAP, ctx.name, ctx.namespace, {"metadata": {"annotations": {"a": "b"}}})

    script.action = act
    await script.start()
    for name in ("blocker", "bystander"):
        await script.put(name)
    for name in ("blocker", "bystander"):
        (record,) = (await script.status(name, state="idle"))["recent"]
        assert (record["outcome"], record["write_count"], len(script.seen(name))) == ("done", 1, 1)


@pytest.mark.promise(name="isolation")
async def test_the_plugin_changes_nothing_global_in_its_host(stack, harness, script):
    def settings():
        running = asyncio.get_running_loop()
        return (
            (gc.get_threshold(), gc.get_freeze_count(), gc.isenabled()),
            [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
            (logging.root.level, list(logging.root.handlers), structlog.get_config()),
            (running.get_exception_handler(), running.get_task_factory(), sys.excepthook),
        )

    before = settings()
    plugin = LongwatchPlugin([script.controller], kubeconfig=stack.kubeconfig)
    async with Worker(harness.client, task_queue=harness.instance, plugins=[plugin]):
        await script.put()
        await script.status(state="idle")
        assert settings() == before
