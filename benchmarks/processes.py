"""A process under test, and its log."""

import asyncio
import json
import signal
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from benchmarks import machine
from benchmarks.bare import Json
from benchmarks.observing import PATIENCE
from benchmarks.results import NotDone
from longwatch.process.children import Child

Found = TypeVar("Found")


class Process:
    def __init__(
        self, name: str, command: list[str], env: dict[str, str], log: Path, folder: Path | None = None
    ) -> None:
        self.name, self._log = name, log
        self._entries: dict[str, list[Json]] = defaultdict(list)
        self._read_to, self._cpu = 0, 0.0
        self._profiler: Child | None = None
        with log.open("wb") as output:
            self.started = time.perf_counter()
            self._child = Child(command, env=env, cwd=folder, stdout=output, stderr=subprocess.STDOUT)
        self.pid = self._child.pid

    def logged(self, event: str) -> list[Json]:
        """The JSON log entries with this message so far."""
        with self._log.open("rb") as log:
            log.seek(self._read_to)
            whole, newline, _ = log.read().rpartition(b"\n")
        self._read_to += len(whole) + len(newline)
        for line in whole.splitlines():
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                self._entries[entry["event"]].append(entry)
        return self._entries[event]

    @property
    def passes(self) -> list[Json]:
        return self.logged("pass finished")

    async def until(self, what: str, check: Callable[[], Found], patience: float = PATIENCE) -> Found:
        """Wait for something in the log. Reading a file puts no load on a server."""
        deadline = time.monotonic() + patience
        while not (found := check()):
            if self._child.poll() is not None or time.monotonic() > deadline:
                raise NotDone(f"{self.name} never logged {what}")
            await asyncio.sleep(0.02)
        return found

    async def ready(self) -> float:
        """Wait until it is ready, and return the seconds since its launch."""
        await self.until("that it is ready", lambda: self.logged("ready"), 5 * PATIENCE)
        return time.perf_counter() - self.started

    async def passes_after(self, count: int, patience: float = PATIENCE) -> list[Json]:
        await self.until(f"more than {count} passes", lambda: len(self.passes) > count, patience)
        return self.passes[count:]

    def cpu_seconds(self) -> float:
        if self._child.returncode is None:
            self._cpu = machine.cpu_seconds(self.pid)
        return self._cpu

    def log_tail(self) -> str:
        lines = self._log.read_text(errors="replace").splitlines()[-12:]
        return "\n".join([f"The log of {self.name} ends:", *(f"  {line[:400]}" for line in lines)])

    def profile(self, py_spy: str, output: Path) -> None:
        options = ["--nonblocking", "--format=raw", f"--output={output}", f"--pid={self.pid}"]
        self._profiler = Child([py_spy, "record", *options], stdout=subprocess.DEVNULL)

    def stop(self, *, kill: bool = True) -> None:
        self.cpu_seconds()
        self._child.stop(0 if kill else 30)
        if self._profiler:
            self._profiler.send_signal(signal.SIGINT)
            self._profiler.wait()
