"""One local stack, the processes under test on it, and the accounts of a measured turn."""

import asyncio
import itertools
import os
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import aiohttp
from temporalio.client import Client

from benchmarks import machine
from benchmarks.bare import Api, each
from benchmarks.observing import counts_by
from benchmarks.processes import Process
from benchmarks.results import Result
from longwatch.kube import Kind
from longwatch.local.stack import Stack

Made = TypeVar("Made")

_ROOT = Path(__file__).parent.parent
_SERVERS = {"Temporal": "temporal", "API server": "kube-apiserver", "etcd": "etcd"}
_WRITES = ("POST", "PUT", "PATCH", "APPLY", "DELETE")
_QUIET_CORES, _QUIET_FOR, _QUIET_PATIENCE = 0.15, 0.3, 30


@dataclass(frozen=True)
class Options:
    scale: float
    rounds: int
    whole_sweep: bool
    profile: Path | None
    py_spy: str | None


class Bench:
    def __init__(self, stack: Stack, api: Api, temporal: Client, options: Options) -> None:
        self.stack, self.api, self.temporal, self.options = stack, api, temporal, options
        self.result = Result("")
        self.processes: list[Process] = []
        self.etcd_url = stack._ports.url("etcd")
        self._temporal_metrics = stack._ports.url("temporal-metrics") + "/metrics"
        self._pids = {name: cast(Any, stack._servers[key].process).pid for name, key in _SERVERS.items()}
        self._pids["benchmark"] = os.getpid()
        self._made: dict[object, Any] = {}
        self._serial = itertools.count(1)

    @property
    def rounds(self) -> range:
        return range(self.options.rounds)

    def scaled(self, count: int, at_least: int = 1) -> int:
        return max(round(count * self.options.scale), at_least)

    def unique(self, prefix: str) -> str:
        return f"{prefix}-{next(self._serial)}"

    async def once(self, make: Callable[["Bench"], Awaitable[Made]]) -> Made:
        """Share what `make` seeds between the scenarios on this stack."""
        if make not in self._made:
            self._made[make] = await make(self)
        return cast(Made, self._made[make])

    async def longwatch(self, verb: str, controllers: str, instance: str, **env: str) -> Process:
        name = "Longwatch" if verb == "run" else verb
        arguments = ["longwatch", verb, "--controllers", controllers, "--instance", instance]
        process = self._launch(name, arguments, env)
        if self.options.profile and self.options.py_spy:
            await asyncio.sleep(0.2)  # py-spy gives up on an interpreter that has not started yet.
            file = self.options.profile / f"{self.unique(f'{self.result.scenario}-{verb}')}.folded"
            process.profile(self.options.py_spy, file)
        return process

    def kopf(self, module: str, **env: str) -> Process:
        flags = ["--standalone", "--all-namespaces", "--quiet"]
        return self._launch("kopf", ["kopf", "run", *flags, "--module", f"benchmarks.{module}"], env)

    def bare(self, scenario: str, instance: str) -> Process:
        return self._launch("bare", ["benchmarks.bare_temporal", scenario, instance], {})

    def stop_processes(self) -> None:
        while self.processes:
            self.processes.pop().stop()

    async def terminate(self, workflow_ids: Iterable[str]) -> None:
        """So that no timer of one turn fires in the next."""
        await each(workflow_ids, lambda id: self.temporal.get_workflow_handle(id).terminate())

    async def quiet(self) -> None:
        """Wait until our own processes are idle. Other programs show in the accounts, as `other`."""
        for _ in range(round(_QUIET_PATIENCE / _QUIET_FOR)):
            before = self._cpu().total()
            await asyncio.sleep(_QUIET_FOR)
            if self._cpu().total() - before <= _QUIET_CORES * _QUIET_FOR:
                return
        self.result.notes.append(f"The stack was still busy after {_QUIET_PATIENCE} s of waiting.")

    async def settled(self, process: Process) -> None:
        """Wait until no pass has ended for longer than a held signal and a debounce window take."""
        passes = -1
        while passes != len(process.passes):
            passes = len(process.passes)
            await asyncio.sleep(1.7)
            await self.quiet()

    @asynccontextmanager
    async def turn(self, side: str = "Longwatch") -> AsyncIterator[float]:
        """Start from quiet, yield the `perf_counter` reading, and account for the CPU time until the end."""
        await self.quiet()
        before, busy, started = self._cpu(), machine.busy_seconds(), time.perf_counter()
        yield started
        used = {name: seconds - before[name] for name, seconds in self._cpu().items()}
        other = max(machine.busy_seconds() - busy - sum(used.values()), 0)
        accounts = {"elapsed": time.perf_counter() - started, "other": other, **used}
        self.result.cpu.setdefault(side, []).append(accounts)

    async def writes_to(self, kind: Kind) -> int:
        """Write requests so far, with those that failed or changed nothing, by the API server's count."""
        async with self.api.session.get("/metrics", raise_for_status=True) as answer:
            verbs = counts_by(await answer.text(), "apiserver_request_total", "verb", resource=kind.plural)
        return sum(verbs[verb] for verb in _WRITES)

    async def temporal_calls(self) -> Counter[str]:
        """Calls so far by operation, by Temporal's count."""
        await asyncio.sleep(1.2)  # It publishes its counters once a second.
        async with aiohttp.request("GET", self._temporal_metrics, raise_for_status=True) as answer:
            text = await answer.text()
        return counts_by(text, "service_requests", "operation", service_name="frontend", namespace="default")

    def _launch(self, name: str, arguments: list[str], env: dict[str, str]) -> Process:
        log = self.stack.directory / f"{self.unique(name)}.log"
        self.processes.append(
            Process(name, [sys.executable, "-m", *arguments], self.stack.env() | env, log, _ROOT)
        )
        return self.processes[-1]

    def _cpu(self) -> Counter[str]:
        seconds: Counter[str] = Counter()
        seconds.update({name: machine.cpu_seconds(pid) for name, pid in self._pids.items()})
        for process in self.processes:
            seconds.update({process.name: process.cpu_seconds()})
        return seconds


@asynccontextmanager
async def fresh_bench(options: Options) -> AsyncIterator[Bench]:
    with Stack() as stack:
        for unused in ("kube-scheduler", "kube-controller-manager", "kubelet"):
            stack.stop(unused, kill=True)
        api = Api(stack.kubeconfig)
        async with api.session:
            yield Bench(stack, api, await Client.connect(stack.temporal_address), options)
