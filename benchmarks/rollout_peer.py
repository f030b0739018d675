"""A whole rollout beside NVIDIA's operator, on the same simulated nodes.

Run it with `python -m benchmarks.rollout_peer`. NVIDIA_OPERATOR names that operator's program, and
LONGWATCH_CRDS should then name its CRDs. Without it, the time is compared with the floor that the stages set.
"""

import heapq
import math
import os
import random
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import aiohttp
import click

from benchmarks import machine
from benchmarks.bare import Api, Json, each
from benchmarks.observing import counts_by, watching
from benchmarks.processes import Process
from benchmarks.results import Figure, Result, require
from benchmarks.rollout import AGENT_IMAGE, FORMS, READS, Cluster, longwatch_command, pid_of, run_scenarios
from longwatch.local.kubelet import PodRule, node, nodes
from longwatch.local.kubelet.rules import write_rules
from longwatch.local.ports import HOST, Ports
from longwatch.local.stack import Stack

_CONTAINER_SECONDS = 0.5
# Each of three stages has three containers, and the interrupt has one that runs twice.
_CONTAINERS = 11
_RULES = write_rules(
    [
        PodRule(container="kernel-*", seconds=_CONTAINER_SECONDS),
        PodRule(container="interrupt", seconds=_CONTAINER_SECONDS, reboot=True, reboot_marker="rebooted"),
    ]
)
_KERNEL = {"version": "1.0.0", "image": "example.invalid/kernel", "interrupt": {"type": "reboot"}}


@dataclass(frozen=True)
class Job:
    """`reboots` has the length of each node's reboot, oldest node first."""

    reboots: Sequence[float]
    at_once: int
    pace: str = "batches"

    @property
    def floor(self) -> float:
        """The time that the containers and the reboots alone would take."""
        lengths = [seconds + _CONTAINERS * _CONTAINER_SECONDS for seconds in self.reboots]
        if self.pace == "batches":
            return sum(max(lengths[at : at + self.at_once]) for at in range(0, len(lengths), self.at_once))
        free_at = [0.0] * self.at_once
        for length in lengths:
            heapq.heapreplace(free_at, free_at[0] + length)
        return max(free_at)


@dataclass(frozen=True)
class Taken:
    seconds: float
    writes: int
    cpu: dict[str, float]


def _uneven_reboots(count: int) -> list[float]:
    chance = random.Random(1)
    return [min(chance.lognormvariate(math.log(5), 1.3), 90) for _ in range(count)]


_JOBS = {
    "100-nodes": Job([3] * 100, 25),
    "400-nodes": Job([3] * 400, 40),
    "uneven": Job(_uneven_reboots(60), 10, "rolling"),
}


def _node(number: int, reboot_seconds: float) -> Json:
    manifest = node(f"node-{number:04}")
    manifest["metadata"]["annotations"] = {nodes.RULES: _RULES, nodes.REBOOT_SECONDS: str(reboot_seconds)}
    return manifest


async def _start(operator: str | None, stack: Stack, port: int) -> Process:
    log = stack.directory / "controller.log"
    if not operator:
        process = Process("Longwatch", longwatch_command(port), stack.env(), log)
        await process.ready()
        return process
    stack.stop("temporal", kill=True)
    env = {"ENABLE_WEBHOOKS": "false", "LEADER_ELECTION": "false", "PROBE_PORT": "0", "LOG_LEVEL": "info"}
    env |= {"METRICS_PORT": f"{HOST}:{port}", "NAMESPACE": "default", "AGENT_IMAGE": AGENT_IMAGE}
    process = Process("NVIDIA's operator", [operator], stack.env() | env, log)
    await process.until("that its workers have started", lambda: "Starting workers" in log.read_text())
    return process


async def _take(job: Job, operator: str | None) -> Taken:
    form, unfinished = FORMS["skyhook"], {f"node-{number:04}" for number in range(len(job.reboots))}

    def note(found: Json) -> None:
        if found["metadata"].get("labels", {}).get(f"{form.group}/status_fleet") == "complete":
            unfinished.discard(found["metadata"]["name"])

    with Stack() as stack, closing(Ports()) as ports:
        api = Api(stack.kubeconfig)
        async with api.session:
            await each(list(enumerate(job.reboots)), lambda one: api.create("/api/v1/nodes", _node(*one)))
            process = await _start(operator, stack, ports["metrics"])
            servers = {"API server": "kube-apiserver"} | ({} if operator else {"Temporal": "temporal"})
            pids = {name: pid_of(stack, key) for name, key in servers.items()}
            pids["Controller"] = process.pid
            try:
                async with watching(api, "/api/v1/nodes", note):
                    before, began = (
                        {k: machine.cpu_seconds(pid) for k, pid in pids.items()},
                        time.perf_counter(),
                    )
                    await Cluster(api, form, process, "", stack).roll_out(
                        {"kernel": _KERNEL}, lambda: bool(unfinished), {"count": job.at_once}, job.pace
                    )
                    seconds = time.perf_counter() - began
                cpu = {name: machine.cpu_seconds(pid) - before[name] for name, pid in pids.items()}
                writes = await _writes(f"{ports.url('metrics')}/metrics")
            finally:
                process.stop()
            counts = [nodes.reboots_of(one) for one in (await api.list_metadata("/api/v1/nodes"))["items"]]
    require(set(counts) == {1}, f"{process.name} did not reboot each node once")
    click.echo(f"{process.name} took {seconds:.0f} s and {writes:,} writes", err=True)
    return Taken(seconds, writes, cpu)


async def _writes(url: str) -> int:
    async with aiohttp.request("GET", url, raise_for_status=True) as answer:
        text = await answer.text()
    verbs = counts_by(text, "longwatch_kube_requests_total", "verb")
    verbs += counts_by(text, "rest_client_requests_total", "method")
    return sum(count for verb, count in verbs.items() if verb.lower() not in READS)


async def _compare(job: Job, turns: int, result: Result) -> None:
    operator, ours, theirs = os.environ.get("NVIDIA_OPERATOR"), [], []
    for _ in range(turns):
        ours.append(await _take(job, None))
        theirs += [await _take(job, operator)] if operator else []
    work, seconds = f"{len(job.reboots)} nodes, {job.at_once} at a time", [one.seconds for one in ours]
    result.figures = [Figure(work, "s", seconds, None, "the floor", [job.floor])]
    result.cpu = {"Longwatch": [one.cpu for one in ours]}
    if not theirs:
        return
    peer, is_rolling = "NVIDIA's operator", job.pace == "rolling"
    result.cpu[peer] = [one.cpu for one in theirs]
    for what, unit, target, value in (
        (work, "s", 0.5 if is_rolling else 1, lambda one: one.seconds),
        ("API writes", "", None if is_rolling else 0.5, lambda one: one.writes),
        ("The API server's CPU", "s", None if is_rolling else 0.8, lambda one: one.cpu["API server"]),
    ):
        result.figures.append(
            Figure(what, unit, list(map(value, ours)), target, peer, list(map(value, theirs)))
        )


@click.command(context_settings={"show_default": True})
@click.option("--only", type=click.Choice(list(_JOBS)), multiple=True, help="Run this job. May be repeated.")
@click.option("--turns", type=click.IntRange(1), default=1, help="How often each side runs each job.")
def main(only: Sequence[str], turns: int) -> None:
    """Time whole rollouts. Exits with 1 if a target is missed or a rollout fails."""
    run_scenarios({name: partial(_compare, _JOBS[name], turns) for name in only or _JOBS}, {})


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.rollout_peer")
