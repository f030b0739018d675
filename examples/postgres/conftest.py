"""A PgCluster on real servers, with a client that commits rows and a check on the number of primaries."""

import asyncio
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from postgres import PG_CLUSTER, cluster_of
from releases import NEW, OLD
from servers import CommandFailed, Server, folder, program, run

from longwatch.testing import eventually

HERE = Path(__file__).parent


@pytest.fixture(scope="session", autouse=True)
def crds(stack):
    stack.kubectl("apply", "-f", str(HERE / "crd.yaml"))
    stack.kubectl("wait", "--for=condition=Established", "-f", str(HERE / "crd.yaml"))


@pytest.fixture(scope="session")
def releases():
    return Path(subprocess.check_output([sys.executable, HERE / "releases.py"], text=True).strip())


class Database:
    def __init__(self, kube, obj):
        self.kube, self.cluster = kube, cluster_of(obj)
        self.servers, self.key = self.cluster.servers, self.cluster.servers[0].cluster
        self.acknowledged, self.primaries, self.splits, self.tasks = [], [], [], []

    async def change(self, **spec):
        await self.kube.patch(PG_CLUSTER, "db", self.cluster.namespace, {"spec": spec})

    async def status(self):
        return (await self.kube.get(PG_CLUSTER, "db", self.cluster.namespace)).get("status", {})

    async def versions(self):
        return [await server.ask("show server_version") for server in self.servers]

    async def until_healthy(self, timeout=60):
        async def is_healthy():
            states = [await one.is_writable() or await one.is_streaming() for one in self.servers]
            return all(states)

        await eventually(is_healthy, timeout)

    async def start_client(self):
        await self.until_healthy()
        assert await self.servers[0].ask("create table rows (id int primary key)") is not None
        self.tasks = [asyncio.create_task(self._commit()), asyncio.create_task(self._count_primaries())]
        await self.commit_more()

    async def commit_more(self):
        before = len(self.acknowledged)
        await eventually(lambda: len(self.acknowledged) >= before + 5)

    async def stop_client(self):
        for task in self.tasks:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    async def check(self):
        """Commits go on, none is lost, and no two servers were ever writable together."""
        await self.commit_more()
        await self.stop_client()
        rows = await (await self.cluster.primary()).ask("select id from rows")
        assert set(self.acknowledged) - set(map(int, rows.split())) == set()
        assert self.splits == []

    async def refuse_new_standbys(self):
        """A standby that restarts then cannot stream, which keeps an upgrade or a rollback waiting."""
        self.servers[0].path("/pg_hba.conf").write_text("host all all 127.0.0.1/32 trust\n")
        assert await self.servers[0].ask("select pg_reload_conf()") == "t"

    def kill_primary(self):
        os.kill(int(self.servers[0].path("/postmaster.pid").read_text().split()[0]), signal.SIGKILL)

    async def _commit(self):
        hosts = ",".join(f"127.0.0.1:{server.port}" for server in self.servers)
        url = f"postgresql://{hosts}/postgres?target_session_attrs=read-write"
        for number in itertools.count():
            with suppress(CommandFailed):
                await run(program(OLD, "psql"), "-X", url, "-c", f"insert into rows values ({number})")
                self.acknowledged.append(number)
            await asyncio.sleep(0.05)

    async def _count_primaries(self):
        while True:
            writable = [server for server in self.servers if await server.is_writable()]
            # The servers are asked in turn, so a switchover between two answers is ruled out first.
            if len(writable) > 1 and await writable[0].is_writable():
                self.splits.append(writable)
            if writable and self.primaries[-1:] != [writable[-1].name]:
                self.primaries.append(writable[-1].name)
            await asyncio.sleep(0.1)


def reserve_port(held):
    """A socket that is bound but does not listen keeps other programs off the port of a stopped server."""
    reservation = held.enter_context(socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation.getsockname()[1]


@pytest.fixture
def folders(releases, monkeypatch):
    # The servers' user could not reach `tmp_path`.
    with tempfile.TemporaryDirectory(prefix="postgres-") as name:
        root = Path(name)
        root.chmod(0o755)
        for part in ("releases", "data"):
            (root / part).mkdir()
            (root / part).chmod(0o755)
            monkeypatch.setenv(f"PG_{part.upper()}", str(root / part))
        if os.getuid() == 0:
            shutil.chown(folder(), "nobody")
        for version in (OLD, NEW):
            (root / "releases" / version).symlink_to(releases / version)
        yield


@pytest.fixture
def quirky_release(folders, releases):
    def make(version, real, quirk):
        """Make `version` stand for a real release, but with a line of shell that runs before its pg_ctl.

        `$2` is the server's data folder, and `$3` the action. Call this before any server runs.
        """
        control, programs = program(version, "pg_ctl"), releases / real / "bin"
        control.parent.parent.unlink(missing_ok=True)
        control.parent.mkdir(parents=True)
        control.write_text(f'#!/bin/sh\n{quirk}\nexec {programs / "pg_ctl"} "$@"\n')
        for path in (control, *control.parents[:2]):
            path.chmod(0o755)
        for name in ("psql", "initdb", "pg_basebackup"):
            program(version, name).symlink_to(programs / name)

    return make


@pytest.fixture
async def db(folders, kube, nodes, namespace, harness):
    with ExitStack() as held:
        servers = [{"name": one, "port": reserve_port(held), "node": f"{namespace}-{one}"} for one in "abc"]
        for server in servers:
            await nodes.add(server["node"])
        body = {
            "metadata": {"name": "db", "namespace": namespace},
            "spec": {"version": OLD, "servers": servers},
        }
        made = Database(kube, await kube.create(PG_CLUSTER, body))
        try:
            yield made
            await made.stop_client()
        finally:
            # A worker would start the servers again.
            await harness.stop()
            for server in filter(Server.has_data, made.servers):
                await server.stop("immediate")
        if await kube.get(PG_CLUSTER, "db", namespace):
            await kube.patch(PG_CLUSTER, "db", namespace, {"metadata": {"finalizers": None}})
            await kube.delete(PG_CLUSTER, "db", namespace)
