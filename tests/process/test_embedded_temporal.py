"""`longwatch run --embedded-temporal`. Each test has a server of its own, beside the stack's."""

import asyncio
import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from click.testing import CliRunner
from temporalio.client import Client

from longwatch.cli import longwatch
from longwatch.cli.embedded import DATABASE, UNFINISHED, EmbeddedTemporal
from longwatch.process.connections import Misconfigured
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
async def test_after_the_move_to_a_temporal_service_keys_come_back_and_operations_start_from_the_top(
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
    await fleet.key_sees(done="wn")
    assert [await fleet.steps(item) for item in "dwn"] == [WHOLE, ["begin", *WHOLE], WHOLE]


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
async def test_search_attributes_are_registered_on_request_and_again_after_a_restart(embedded):
    for item in "ab":
        process, fleet = await embedded.start("--longwatch-search-attributes=true")
        await fleet.want(item, key=item)
        await fleet.waits(item)

        async def is_found(client=fleet.harness.client, item=item):
            query = "LongwatchController = 'fleet' AND LongwatchState = 'running'"
            return any([run.id.endswith(f"~Procedure/{item}") async for run in client.list_workflows(query)])

        await eventually(is_found)
        await process.terminate()
