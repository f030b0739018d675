"""`longwatch run --embedded-temporal`. Each test has a server of its own, beside the stack's."""

import asyncio
import itertools
import json
import os
import shlex
import signal
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
from click.testing import CliRunner
from temporalio.client import Client
from temporalio.service import RPCError

from longwatch.cli import longwatch
from longwatch.process.embedded import DATABASE, UNFINISHED, EmbeddedTemporal
from longwatch.process.errors import Misconfigured
from longwatch.testing import Harness, eventually
from tests.deploy.helpers import fetch, readiness
from tests.support.procedures import WHOLE, Procedures

STARTED = "the embedded Temporal started"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "a ?folder #1%"


@pytest.fixture
def embedded(stack, kube, namespace, harness, processes, embedded_port, folder):
    """Points `processes` at the embedded server. Its `start` returns the process, and a `fleet` on it."""
    address = f"127.0.0.1:{embedded_port}"
    processes.env |= {"TEMPORAL_ADDRESS": address, "TEMPORAL_NAMESPACE": "ops"}
    del processes.env["LONGWATCH_UI_URL"]
    fleet = Procedures(kube, namespace, None)

    class Embedded:
        arguments = ("run", *fleet.flags, "--embedded-temporal", folder)

        async def start(self, *more):
            process = await processes.start(*self.arguments, *more)
            fleet.harness = Harness(stack, await Client.connect(address, namespace="ops"))
            fleet.harness.instance = harness.instance
            return process, fleet

    return Embedded()


def server_of(process):
    return process.lines(STARTED)[-1]["pid"]


def is_gone(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    return True


def listening_hosts(pid):
    """The addresses on which a process listens, as /proc writes them."""
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            sockets.add(os.readlink(descriptor))
    rows = [row.split() for table in Path("/proc/net").glob("tcp*") for row in table.read_text().splitlines()]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


@pytest.mark.server
@pytest.mark.slow
@pytest.mark.promise(name="crash-safety")
async def test_waits_and_timers_survive_the_death_of_the_server_and_of_the_process(
    embedded, processes, embedded_port, folder, ports
):
    probes = f"--health-probe-bind-address=127.0.0.1:{ports['probes']}"
    process, fleet = await embedded.start(probes)
    assert listening_hosts(server_of(process)) == {"0100007F"}
    environment = await asyncio.to_thread(Path(f"/proc/{server_of(process)}/environ").read_text)
    assert {each.partition("=")[0] for each in environment.split("\0") if each} == {"HOME", "PATH", "USER"}
    assert folder.stat().st_mode & 0o077 == 0
    await fleet.want("a")
    await fleet.want("t", {"sleep": 15}, key="timer")
    await fleet.waits("at")

    second, described = await asyncio.gather(
        processes.run(*embedded.arguments, probes),
        processes.run("describe", "fleet", fleet.key(), "-o", "json"),
    )
    assert (second.returncode, second.stderr.count("\n")) == (1, 1)
    assert f"another process already uses {folder}" in second.stderr
    ui, _, page = json.loads(described.stdout)["url"].partition("/namespaces/")
    assert ui == f"http://127.0.0.1:{embedded_port + 1000}"
    status, text = await fetch(embedded_port + 1000, f"/api/v1/namespaces/{page}")
    assert (status, fleet.key() in text) == (200, True)

    os.kill(server_of(process), signal.SIGKILL)
    assert (await process.logs("the embedded Temporal exited"))[0]["code"] == -signal.SIGKILL
    await eventually(lambda: len(process.lines(STARTED)) == 2, 60)
    await readiness(ports["probes"], 200)
    await fleet.open("t")
    await fleet.state("t", "running", step="Soak", timeout=90)

    await process.kill()
    await eventually(lambda: is_gone(server_of(process)))
    assert [await fleet.steps(item) for item in "at"] == [["begin"], ["begin"]]
    process, fleet = await embedded.start()
    await fleet.open("a")
    for item in "at":
        await fleet.ran(item, WHOLE, timeout=90)
    assert await process.terminate() == 0
    assert process.lines()[-1]["event"] == "stopped"
    assert is_gone(server_of(process))


@pytest.mark.server
@pytest.mark.slow
@pytest.mark.promise(name="crash-safety")
async def test_after_the_move_to_a_temporal_service_keys_come_back_and_what_was_running_starts_from_the_top(
    stack, embedded, processes, harness
):
    process, fleet = await embedded.start()
    await fleet.open("d")
    await fleet.want("d")
    await fleet.state("d")
    await fleet.want("w")
    await fleet.waits("w")
    assert await process.terminate() == 0
    # A change during the move is not missed.
    await fleet.want("wn")

    processes.env |= {"TEMPORAL_ADDRESS": stack.temporal_address, "TEMPORAL_NAMESPACE": "default"}
    fleet.harness = harness
    await processes.start("run", *fleet.flags)
    await fleet.open("wn")
    await fleet.key_sees(done="wn", timeout=60)
    assert [await fleet.steps(item) for item in "dwn"] == [WHOLE, ["begin", *WHOLE], WHOLE]


@pytest.fixture
def small_volume(processes, folder, tmp_path):
    """Mounts a tmpfs of a given size on each process's folder, in a user namespace, which takes no root."""

    def small_volume(size):
        folder.mkdir()
        mount = f'mount -t tmpfs -o size={size} tmpfs {shlex.quote(str(folder))} && exec "$0" "$@"'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, sys.executable]
        processes.python = tmp_path / "python"
        processes.python.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        processes.python.chmod(0o700)

    return small_volume


def fill(file):
    with pytest.raises(OSError, match="No space left"):
        file.write_bytes(bytes(32 * 2**20))


async def write_until_refused(client):
    """SQLite writes over its old write-ahead log before it asks for more room."""
    for size in (2**18, 1):
        with suppress(RPCError):
            for number in itertools.count():
                options = {"id": f"{size}-{number}", "rpc_timeout": timedelta(seconds=3)}
                await client.start_workflow("none", "x" * size, task_queue="none", **options)


@pytest.mark.server
@pytest.mark.slow
@pytest.mark.promise(name="crash-safety")
async def test_a_full_volume_fails_readiness_and_is_logged_once_and_work_goes_on_when_there_is_room(
    embedded, small_volume, folder, ports
):
    small_volume("32m")
    port = ports["probes"]
    process, fleet = await embedded.start(
        f"--health-probe-bind-address=127.0.0.1:{port}", f"--metrics-bind-address=127.0.0.1:{port}"
    )
    await fleet.want("a")
    await fleet.waits("a")
    filler = Path(f"/proc/{process.child.pid}/root{folder}/filler")
    await asyncio.to_thread(fill, filler)
    await readiness(port, 503, f"the embedded Temporal's volume is full: {folder}")
    assert "\nlongwatch_ready 0.0\n" in (await fetch(port, "/metrics"))[1]

    size_before = process.log_file.stat().st_size
    await write_until_refused(fleet.harness.client)
    await fleet.open("a")
    # By then the server and the SDK have each failed many calls.
    await process.logs("a step of an operation failed, retrying", timeout=90)
    assert await fleet.steps("a") == ["begin"]
    assert process.log_file.stat().st_size - size_before < 5000
    assert len(process.lines("the embedded Temporal's volume is full")) == 1

    await asyncio.to_thread(filler.unlink)
    await readiness(port, 200)
    assert "\nlongwatch_ready 1.0\n" in (await fetch(port, "/metrics"))[1]
    await fleet.ran("a", WHOLE, timeout=120)
    assert len(process.lines("the embedded Temporal's volume has room again")) == 1


@pytest.mark.server
@pytest.mark.slow
async def test_a_volume_that_is_too_small_to_start_on_is_named(embedded, processes, small_volume, folder):
    small_volume("64k")
    result = await processes.run(*embedded.arguments)
    assert result.returncode == 1
    assert f"volume is full: {folder}" in result.stderr.splitlines()[-1]


@pytest.fixture
def settings(monkeypatch, embedded_port):
    """Temporal settings for an `EmbeddedTemporal` in this process, with none of the user's."""
    for name in list(os.environ):
        if name.startswith(("TEMPORAL_", "LONGWATCH_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("TEMPORAL_ADDRESS", f"localhost:{embedded_port}")


async def start_and_stop(folder):
    server = EmbeddedTemporal(folder)
    with server.claimed():
        async with server.running():
            return await (await Client.connect(server.address)).count_workflows()


@pytest.mark.server
@pytest.mark.slow
@pytest.mark.promise(name="crash-safety")
async def test_a_damaged_database_is_reported_and_kept_but_a_half_created_one_is_replaced(settings, folder):
    folder.mkdir()
    (folder / DATABASE).write_text("damaged" * 1000)
    with pytest.raises(Misconfigured, match=r"did not start .* not a database"):
        await start_and_stop(folder)
    assert (folder / DATABASE).read_text() == "damaged" * 1000

    (folder / UNFINISHED).touch()
    assert (await start_and_stop(folder)).count == 0
    assert not (folder / UNFINISHED).exists()


@pytest.mark.server
@pytest.mark.slow
async def test_a_port_that_another_temporal_has_and_a_folder_that_cannot_be_made_are_refused(
    settings, folder
):
    first = EmbeddedTemporal(folder)
    with first.claimed():
        async with first.running():
            with pytest.raises(Misconfigured, match="in use; choose another port with TEMPORAL_ADDRESS"):
                await start_and_stop(folder / "second")
    with pytest.raises(Misconfigured, match=r"cannot keep Temporal's data in .*Not a directory"):
        await start_and_stop(folder / DATABASE / "third")


@pytest.mark.parametrize(
    ("variable", "value", "says"),
    [
        ("TEMPORAL_ADDRESS", "temporal.invalid:7233", "cannot listen on 'temporal.invalid:7233'"),
        ("TEMPORAL_ADDRESS", "127.0.0.1:65000", "a port up to 64535"),
        ("TEMPORAL_ADDRESS", "127.0.0.1:0", "cannot listen"),
        ("TEMPORAL_API_KEY", "key", "takes no credentials"),
        ("TEMPORAL_TLS", "true", "takes no credentials"),
    ],
)
def test_settings_for_another_temporal_are_refused(settings, monkeypatch, folder, variable, value, says):
    monkeypatch.setenv(variable, value)
    with pytest.raises(Misconfigured, match=says):
        EmbeddedTemporal(folder)


def test_an_empty_folder_name_is_refused(settings):
    result = CliRunner().invoke(longwatch, ["run", "--embedded-temporal="])
    assert result.exit_code == 2
    assert "'--embedded-temporal': it is empty" in result.output


@pytest.mark.server
@pytest.mark.slow
@pytest.mark.parametrize("used_before", [False, True])
async def test_search_attributes_are_registered_on_request_and_again_after_a_restart(embedded, used_before):
    if used_before:
        process, _ = await embedded.start()
        await process.terminate()
    for item in "ab":
        process, fleet = await embedded.start("--longwatch-search-attributes=true")
        await fleet.want(item, key=item)
        await fleet.waits(item)

        async def is_found(client=fleet.harness.client, item=item):
            query = "LongwatchController = 'fleet' AND LongwatchState = 'running'"
            return any([run.id.endswith(f"~Procedure/{item}") async for run in client.list_workflows(query)])

        await eventually(is_found)
        await process.terminate()
