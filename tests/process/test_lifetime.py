"""What a running process logs, what it leaves alone, and how it ends."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import time

import pytest
import structlog
from temporalio.worker import Worker

from longwatch.controllers.cordon import cordon
from longwatch.process.endpoints import BindAddress
from longwatch.process.shutdown import run_until_signalled
from longwatch.process.tasks import TaskEnded, supervise
from longwatch.service import Service, ServiceOptions
from longwatch.watcher import Watcher
from tests.deploy.helpers import readiness
from tests.support.processes import ROOT


async def returns():
    pass


async def raises():
    raise KeyError("a bug")


async def is_cancelled():
    asyncio.current_task().cancel()
    await asyncio.sleep(1)


@pytest.mark.parametrize(
    ("ending", "says"), [(returns, "it returned"), (raises, "KeyError"), (is_cancelled, "it was cancelled")]
)
@pytest.mark.promise(name="honest-status")
async def test_a_background_task_that_ends_in_any_way_stops_the_others_and_is_named(ending, says):
    cleaned_up = []

    async def other():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.001)
            cleaned_up.append(True)

    with pytest.raises(TaskEnded, match=f"inner ended: {says}"):
        await supervise({"other": other(), "outer": supervise({"inner": ending()})})
    assert cleaned_up


async def test_debug_shows_each_event_wake_up_and_request_and_no_credential(stack, processes, copies):
    process = await processes.start("run", *copies.flags, "--log-level", "debug")
    await copies.want(1, "private-text")
    await process.logs("pass finished")
    await process.logs("signal sent")

    key = copies.script.key()
    assert any(line["object"] == key and line["keys"] == [key] for line in process.lines("watch event"))
    assert process.lines("wake-up")[0]["key"] == process.lines("signal sent")[0]["key"] == key
    assert {"list", "watch", "get"} <= {line["verb"] for line in process.lines("request")}
    assert stack.token not in (text := process.log_file.read_text())
    assert "private-text" not in text


@pytest.mark.promise(name="isolation")
async def test_in_a_host_program_it_prints_no_debug_line_and_leaves_the_collector_alone(
    script, capsys, monkeypatch, request
):
    configured = structlog.get_config()
    request.addfinalizer(lambda: structlog.configure(**configured))
    structlog.reset_defaults()
    calls = []
    for name in ("disable", "freeze", "set_threshold"):
        monkeypatch.setattr(gc, name, lambda *_, name=name: calls.append(name))
    await script.start()
    await script.put()
    await script.status()
    printed = "".join(capsys.readouterr())
    assert "pass finished" in printed
    assert "debug" not in printed
    assert not calls


@pytest.mark.usefixtures("stack_environment")
@pytest.mark.promise(name="honest-status")
async def test_a_process_is_not_ready_while_it_stops_because_its_worker_has_ended(
    harness, ports, monkeypatch
):
    worker_ends, watcher_may_stop = asyncio.Event(), asyncio.Event()

    async def slow_to_stop(_):
        try:
            await asyncio.Event().wait()
        finally:
            await watcher_may_stop.wait()

    monkeypatch.setattr(Worker, "run", lambda _: worker_ends.wait())
    monkeypatch.setattr(Watcher, "run", slow_to_stop)
    monkeypatch.setattr(Watcher, "problems", lambda _: [])
    address = BindAddress("127.0.0.1", ports["probes"])
    options = ServiceOptions([cordon], instance=harness.instance, health_probe_address=address)
    running = asyncio.create_task(Service(options).run())
    await readiness(address.port, 200)
    worker_ends.set()
    await readiness(address.port, 503, "stopping")
    watcher_may_stop.set()
    with pytest.raises(TaskEnded, match="the worker ended"):
        await running


@pytest.mark.promise(name="isolation")
def test_a_log_that_cannot_be_written_raises_nothing():
    code = (
        "import structlog; from longwatch.process.logs import configure_logging; "
        "configure_logging('info', 'json'); structlog.get_logger().info('lost'); print('carried on')"
    )
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as broken:
        result = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=broken, cwd=ROOT)
    assert result.stdout == b"carried on\n"


def test_an_exit_in_a_task_that_a_step_created_does_not_end_the_process():
    async def exits():
        sys.exit("no licence")

    async def main():
        with pytest.raises(SystemExit):
            await asyncio.create_task(exits())
        finished.append(True)

    finished = []
    run_until_signalled(main, returns)
    assert finished


@pytest.mark.slow
@pytest.mark.promise(name="isolation")
async def test_sigterm_ends_the_process_within_20_s_while_temporal_is_frozen(stack, processes, copies):
    process = await processes.start("run", *copies.flags)
    await copies.want(1, "x")
    await process.logs("pass finished")
    temporal = stack._server("temporal").process
    temporal.send_signal(signal.SIGSTOP)
    try:
        await copies.want(1, "y")
        began = time.monotonic()
        assert await process.terminate() == 0
        assert time.monotonic() - began < 20
    finally:
        temporal.send_signal(signal.SIGCONT)
