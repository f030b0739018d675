"""`longwatch run --embedded-temporal`: Temporal's single-binary server, as a child of this process."""

import asyncio
import fcntl
import logging
import os
import re
import subprocess
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import structlog

from longwatch.core.text import one_line
from longwatch.kube.backoff import Backoff
from longwatch.process.binaries import find_binary
from longwatch.process.children import Child
from longwatch.process.connections import temporal_config
from longwatch.process.errors import Misconfigured
from longwatch.process.tasks import cancel_all

HOST = "127.0.0.1"
# The Web UI listens this far above the server, as with `temporal server start-dev`.
UI_PORT_OFFSET = 1000
DATABASE = "temporal.db"
# This file exists from before the database is created until the server has first started on it.
UNFINISHED = "unfinished"
# Unlike a real service, the dev server would read their definitions again for each workflow that it lists.
CACHE_SEARCH_ATTRIBUTES = "--dynamic-config-value=system.forceSearchAttributesCacheRefreshOnRead=false"

# The server prints this once it listens. Probing the port instead could reach someone else's Temporal.
_STARTED = re.compile(r"(Temporal )?UI: ")
# The server picks its inner ports itself, and another program may take one first.
_FIRST_ATTEMPTS = 3
_STOP_GRACE = 5.0
# SQLite needs this much to move its write-ahead log into the database. A full volume may not report 0.
_LEAST_ROOM = 4 * 2**20

log = structlog.get_logger()


class EmbeddedTemporal:
    """Serves the address and the namespace that the Temporal settings name, with its data in `directory`.

    Every other command reads the same settings, and so finds the server with no flag of its own.
    """

    def __init__(self, directory: Path, search_attributes: Sequence[str] = ()) -> None:
        self._directory = directory.absolute()
        self._search_attributes = search_attributes
        self._port, self._namespace = _read_settings()
        self._binary = find_binary("temporal")
        self._child: Child | None = None
        self._last_words = ""
        self.address = f"{HOST}:{self._port}"
        self._down: str | None = None
        self._full: str | None = None

    @property
    def problem(self) -> str | None:
        """Why the server cannot do its work. On a full volume it still answers a health check."""
        return self._full or self._down

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder. Raises Misconfigured if another process has it, or if it cannot be written."""
        try:
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (self._directory / "lock").open("w")
        except OSError as error:
            raise Misconfigured(f"cannot keep Temporal's data in {self._directory}: {error}") from None
        with self._lock:
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Misconfigured(
                    f"another process already uses {self._directory}; stop it, or choose another folder"
                ) from None
            yield

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start the server, and start it again whenever it exits. The folder must be `claimed`.

        Raises Misconfigured if it cannot be started the first time.
        """
        try:
            await self._start_first()
            self._restarting = asyncio.create_task(self._keep_running())
            try:
                yield
            finally:
                await cancel_all([self._restarting])
        finally:
            await self._stop(_STOP_GRACE)

    async def watch(self) -> None:
        """For `supervise`. Cancelling this leaves the server up, so that the worker can finish its steps."""
        await asyncio.shield(self._restarting)

    async def watch_volume(self) -> None:
        """For `supervise`. While the volume is full, one line stands for the errors of every failed call."""

        def has_room(_: logging.LogRecord) -> bool:
            return not self._full

        sdk_log = logging.getLogger("temporalio.core")
        sdk_log.addFilter(has_room)
        try:
            while True:
                await self._check_volume()
                await asyncio.sleep(1)
        finally:
            sdk_log.removeFilter(has_room)

    async def _check_volume(self) -> None:
        volume = await asyncio.to_thread(os.fstatvfs, self._lock.fileno())
        # A filesystem with no limit reports no blocks at all.
        is_full = volume.f_blocks > 0 and volume.f_bavail * volume.f_frsize < _LEAST_ROOM
        if is_full and not self._full:
            self._full = (
                f"the embedded Temporal's volume is full: {self._directory} has under "
                f"{_LEAST_ROOM // 2**20} MiB free; make room or enlarge it"
            )
            log.error(
                "the embedded Temporal's volume is full",
                directory=str(self._directory),
                effect="until there is room, work can stop and Temporal's own errors are not logged",
            )
        elif self._full and not is_full:
            self._full = None
            log.info("the embedded Temporal's volume has room again", directory=str(self._directory))

    async def _start_first(self) -> None:
        await self._check_volume()
        for _ in range(_FIRST_ATTEMPTS):
            if await self._start():
                return
        raise Misconfigured(
            f"the embedded Temporal did not start on {self.address} with the data in {self._directory}: "
            + "; ".join(filter(None, [self._full, self._last_words]))
            + ("; choose another port with TEMPORAL_ADDRESS" if "in use" in self._last_words else "")
        )

    async def _keep_running(self) -> None:
        # It never gives up, because the SDK's worker cannot shut down while Temporal is away.
        backoff, loop = Backoff(0.2, 30), asyncio.get_running_loop()
        while True:
            began = loop.time()
            await self._exited.wait()
            code = await self._stop(0)
            self._down = f"the embedded Temporal exited with code {code}, and is being started again"
            log.error("the embedded Temporal exited", code=code, last_error=self._last_words)
            if loop.time() - began > 60:
                backoff.reset()
            await backoff.wait()
            await self._start()

    async def _start(self) -> bool:
        """Launch the server, and return whether it came up."""
        loop, settled, exited = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
        self._exited, self._last_words = exited, ""

        def notify(event: asyncio.Event) -> None:
            with suppress(RuntimeError):  # At the end of the process the loop may already be closed.
                loop.call_soon_threadsafe(event.set)

        def follow(child: Child) -> None:
            try:
                self._forward_output(child, lambda: notify(settled))
            finally:
                notify(exited)
                notify(settled)

        try:
            self._prepare_database()
            self._child = self._launch()
            # A thread, so that a busy event loop cannot block the server on a full pipe.
            threading.Thread(target=follow, args=[self._child], daemon=True).start()
            await settled.wait()
            if not exited.is_set():
                self._finish_database()
        except OSError as error:
            self._last_words = str(error)
            exited.set()
        if exited.is_set():
            await self._stop(0)
            return False
        assert self._child
        self._down = None
        log.info(
            "the embedded Temporal started",
            address=self.address,
            web_ui=f"http://{HOST}:{self._port + UI_PORT_OFFSET}",
            directory=str(self._directory),
            pid=self._child.pid,
        )
        return True

    async def _stop(self, grace: float) -> int | None:
        return await asyncio.to_thread(self._child.stop, grace) if self._child else None

    def _launch(self) -> Child:
        command = [
            *(str(self._binary), "server", "start-dev"),
            f"--ip={HOST}",
            f"--port={self._port}",
            f"--ui-port={self._port + UI_PORT_OFFSET}",
            f"--namespace={self._namespace}",
            *(f"--search-attribute={name}=Keyword" for name in self._search_attributes),
            # Relative, because the server puts the name into a URL without escaping it.
            f"--db-filename={DATABASE}",
            "--sqlite-pragma=journal_mode=WAL",
            # A step that must run only once relies on its start being on disk, even after a power cut.
            "--sqlite-pragma=synchronous=FULL",
            "--dynamic-config-value=frontend.enableServerVersionCheck=false",
            # The worker checks new attributes at once, which a cache would hide for a few seconds.
            *([] if self._search_attributes else [CACHE_SEARCH_ATTRIBUTES]),
            "--log-level=error",
        ]
        return Child(
            command,
            cwd=self._directory,
            # The server gets neither this process's credentials nor the user's presets for the CLI.
            # It needs USER when its uid has no entry in /etc/passwd, as in the image.
            env={
                "PATH": os.environ.get("PATH", os.defpath),
                "HOME": str(self._directory),
                "USER": "longwatch",
            },
            # If this process is killed, the folder stays locked until the server has gone too.
            pass_fds=[self._lock.fileno()],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )

    def _forward_output(self, child: Child, on_started: Callable[[], None]) -> None:
        """Log what the server writes, apart from its banner, until it exits."""
        assert child.stdout
        with child.stdout:
            for line in filter(None, map(str.strip, child.stdout)):
                if _STARTED.match(line):
                    on_started()
                elif not line.startswith("Temporal "):
                    # The cause is at the end of a Go error, which can be thousands of characters long.
                    self._last_words = one_line(
                        line if len(line) <= 600 else f"{line[:200]}…{line[-400:]}", 601
                    )
                    if not self._full:
                        log.warning("the embedded Temporal reported an error", error=self._last_words)

    def _prepare_database(self) -> None:
        """Discard a database whose creation was interrupted. It holds no workflow, and would never open."""
        if (self._directory / UNFINISHED).exists():
            for suffix in ("", "-wal", "-shm", "-journal"):
                (self._directory / f"{DATABASE}{suffix}").unlink(missing_ok=True)
        elif not (self._directory / DATABASE).exists():
            (self._directory / UNFINISHED).touch()

    def _finish_database(self) -> None:
        (self._directory / UNFINISHED).unlink(missing_ok=True)
        # The marker must not come back after a power cut, when the database holds workflows.
        folder = os.open(self._directory, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _read_settings() -> tuple[int, str]:
    """The port and the namespace. Settings that are meant for another Temporal are refused."""
    config = temporal_config()
    address = config["target_host"]
    found = re.fullmatch(r"(?:localhost|127\.0\.0\.1):([0-9]{1,5})", address)
    if not found or not 0 < int(found[1]) <= 65535 - UI_PORT_OFFSET:
        raise Misconfigured(
            f"--embedded-temporal cannot listen on {address!r}; "
            f"unset TEMPORAL_ADDRESS, or set it to {HOST}:PORT with a port up to {65535 - UI_PORT_OFFSET}"
        )
    if config.get("api_key") or config.get("tls"):
        raise Misconfigured(
            "--embedded-temporal takes no credentials; "
            "unset TEMPORAL_API_KEY and TEMPORAL_TLS*, or take them out of the profile"
        )
    return int(found[1]), config.get("namespace") or "default"
