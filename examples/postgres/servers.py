"""PostgreSQL servers as processes on loopback. Each change can be repeated after a crash.

`PG_RELEASES` names a folder with a `<version>/bin` for each release, and `PG_DATA` the folder for all data.
"""

import asyncio
import os
import pwd
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

# Long backups could fill the default pool, and so delay the look at a primary.
_THREADS = ThreadPoolExecutor(256)


class CommandFailed(Exception):
    """A program could not be started, or ended with an error."""


async def run(*command: object) -> str:
    options: dict[str, Any] = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE, "cwd": "/"}
    if os.getuid() == 0:  # PostgreSQL refuses to run as root.
        nobody = pwd.getpwnam("nobody")
        options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    # The caller's PGHOST and the like must not lead to another server.
    env = {"PATH": os.defpath, "PGHOST": "127.0.0.1", "PGUSER": "postgres", "PGCONNECT_TIMEOUT": "5"}
    try:
        # `longwatch run` uses uvloop, whose subprocesses cannot change their user.
        process = Popen([str(part) for part in command], env=env, text=True, **options)  # noqa: ASYNC220
    except OSError as error:
        raise CommandFailed(str(error)) from None
    try:
        output, errors = await asyncio.wrap_future(_THREADS.submit(process.communicate))
    finally:
        process.kill()  # It is still running only if the step was cancelled.
    if process.returncode:
        raise CommandFailed(errors.strip())
    return str(output).strip()


def program(version: str, name: str) -> Path:
    return Path(os.environ["PG_RELEASES"], version, "bin", name)


def folder(*parts: str) -> Path:
    return Path(os.environ["PG_DATA"], *parts)


def servers_on_disk(cluster: str) -> list["Server"]:
    return [Server(cluster, path.stem) for path in folder(cluster).glob("*.version")]


@dataclass(frozen=True)
class Server:
    cluster: str
    name: str
    port: int = 0
    node: str = ""

    def path(self, suffix: str = "") -> Path:
        return folder(self.cluster, self.name + suffix)

    def version(self) -> str:
        """The release with which it last started, so a broken release is never the one to fall back on."""
        return self.path(".version").read_text()

    def has_data(self) -> bool:
        return self.path().exists()

    def is_standby(self) -> bool:
        return self.path("/standby.signal").exists()

    async def ask(self, query: str) -> str | None:
        """None if the server gives no answer."""
        with suppress(CommandFailed, FileNotFoundError):
            return await run(program(self.version(), "psql"), "-XAtq", "-p", self.port, "-c", query)
        return None

    async def is_writable(self) -> bool:
        return await self.ask("select pg_is_in_recovery()") == "f"

    async def is_a_dead_primary(self) -> bool:
        # The file comes second, which tells a death from a demotion that began meanwhile.
        return await self.ask("select 1") is None and not self.is_standby()

    async def is_streaming(self) -> bool:
        return await self.ask("select status from pg_stat_wal_receiver") == "streaming"

    async def position(self) -> int | None:
        """How much WAL a standby has. None until it has replayed its own and asked a primary for more."""
        received, replayed = "pg_last_wal_receive_lsn()", "pg_last_wal_replay_lsn()"
        answer = await self.ask(f"select greatest({received}, {replayed}) - '0/0' where {received} notnull")
        return int(answer) if answer else None

    async def create(self, version: str, ports: list[int]) -> None:
        hosts = f"host={','.join('127.0.0.1' for _ in ports)} port={','.join(map(str, ports))}"
        settings = {
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            # A commit is acknowledged only once two servers have it.
            "synchronous_standby_names": "ANY 1 (standby)",
            # Standbys find a new primary by themselves.
            "primary_conninfo": f"{hosts} application_name=standby target_session_attrs=primary",
            "wal_retrieve_retry_interval": "500ms",
            "wal_keep_size": "256MB",
        }
        draft = await new_draft(self.path())
        await run(program(version, "initdb"), "-D", draft, "-U", "postgres", "-A", "trust")
        # Given to initdb, these would make its own commits wait for a standby.
        with (draft / "postgresql.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())
        self._record(version)
        draft.rename(self.path())

    async def copy_to(self, target: Path) -> None:
        """Make a base backup. It starts as a standby, so that it cannot become a second primary."""
        draft = await new_draft(target)
        await run(program(self.version(), "pg_basebackup"), "-p", self.port, "-D", draft, "-c", "fast")
        await run("touch", draft / "standby.signal")
        draft.rename(target)

    async def clone(self, primary: "Server") -> None:
        self._record(primary.version())
        await primary.copy_to(self.path())

    async def start(self, version: str = "") -> None:
        """Make it run `version`, by default the last one. That restarts it if it runs another."""
        version = version or self.version()
        if version != self.version() or await self.ask("select 1") is None:
            await self.stop()
            await self._control("start", "-l", self.path(".log"), "-o", f"-p {self.port}", version=version)
            self._record(version)

    async def stop(self, mode: str = "fast") -> None:
        try:
            await self._control("status")
        except CommandFailed:
            return
        await self._control("stop", "-m", mode)

    async def demote(self) -> None:
        # The file comes first, so that nothing takes the stopped server for a lost primary.
        await run("touch", self.path("/standby.signal"))
        if await self.ask("select pg_is_in_recovery()") != "t":
            await self.stop()

    async def promote(self) -> None:
        if self.is_standby():
            await self._control("promote")

    async def fence(self) -> None:
        """Stop it for good. Its data may have commits that no standby has, so it is kept for a person."""
        await self.stop("immediate")
        self.path().rename(self.path(f".fenced-{time.time_ns()}"))

    async def _control(self, *arguments: object, version: str = "") -> None:
        await run(program(version or self.version(), "pg_ctl"), "-D", self.path(), *arguments)

    def _record(self, version: str) -> None:
        self.path(".next").write_text(version)
        self.path(".next").replace(self.path(".version"))


@dataclass(frozen=True)
class Cluster:
    name: str
    namespace: str
    servers: list[Server]

    async def primary(self) -> Server | None:
        writable = await asyncio.gather(*(server.is_writable() for server in self.servers))
        return self.servers[writable.index(True)] if any(writable) else None

    async def require_primary(self) -> Server:
        if not (primary := await self.primary()):
            raise RuntimeError("no server is writable")
        return primary

    def non_standbys(self) -> list[Server]:
        return [server for server in self.servers if server.has_data() and not server.is_standby()]


async def new_draft(target: Path) -> Path:
    """An empty folder, to be renamed to `target` once it is complete."""
    draft = target.with_name(f"{target.name}.draft")
    await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
    await run("mkdir", "-p", "-m", "700", draft)
    return draft
