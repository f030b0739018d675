"""The rollout controller on a small fleet and a large one, and the size of its status on a very large one.

Run it with `python -m benchmarks.rollout`. Each measurement gets a fresh stack.

Stages end as soon as they start. That fills the machine, so the figures are the cost of the controller, the
servers and the simulated kubelet.
"""

import asyncio
import json
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import aiohttp
import click
import orjson
import uvloop

from benchmarks import machine
from benchmarks.bare import Api, Json, each
from benchmarks.commands import timed
from benchmarks.observing import counts_by, watching
from benchmarks.processes import Process
from benchmarks.results import Figure, NotDone, Result, render, require
from benchmarks.slow_network import delayed_kubeconfig
from longwatch.controllers.rollout.rules.spec.options import APPROVED
from longwatch.local.kubelet import PodRule, node
from longwatch.local.kubelet.nodes import RULES
from longwatch.local.kubelet.rules import write_rules
from longwatch.local.ports import HOST, Ports
from longwatch.local.stack import Stack
from longwatch.process.errors import Misconfigured

READS = ("get", "list", "watch")
AGENT_IMAGE = "example.invalid/agent:1.0.0"
_ETCD_LIMIT_KIB = 1536
_PATIENCE = 7200
_SCENARIOS = "scaling", "latency", "waits", "status"


@dataclass(frozen=True)
class Form:
    kind: str
    stages: str

    @property
    def group(self) -> str:
        return f"{self.kind.lower()}.nvidia.com"

    @property
    def objects(self) -> str:
        return f"/apis/{self.group}/v1alpha1/{self.kind.lower()}s"

    def manifest(self, packages: Json, budget: Json | None = None, pace: str = "batches") -> Json:
        spec = {"packages": packages, "interruptionBudget": budget or {"percent": 10}}
        metadata = {"name": "fleet", "annotations": {"rollout.longwatch/pace": pace}}
        return {"apiVersion": f"{self.group}/v1alpha1", "kind": self.kind, "metadata": metadata, "spec": spec}


FORMS = {
    "skyhook": Form("Skyhook", "/api/v1/namespaces/default/pods"),
    "nodewright": Form("NodeWright", "/apis/batch/v1/namespaces/default/jobs"),
}


@dataclass(frozen=True)
class Cluster:
    api: Api
    form: Form
    process: Process
    metrics_url: str
    stack: Stack

    async def roll_out(
        self,
        packages: Json,
        has_stages_left: Callable[[], bool] = lambda: False,
        budget: Json | None = None,
        pace: str = "batches",
    ) -> Json:
        """Create a rollout of all nodes, by default at 10% a batch, and return it once it is complete.

        Each look at a large object loads the API server, so they begin only when no stage is left.
        """
        await self.api.create(self.form.objects, self.form.manifest(packages, budget, pace))
        deadline = time.monotonic() + _PATIENCE
        # A table holds the status column without the status, which is large.
        table = {"Accept": "application/json;as=Table;g=meta.k8s.io;v=v1"}
        while time.monotonic() < deadline and self.process._child.poll() is None:
            await asyncio.sleep(0.25)
            if has_stages_left():
                continue
            async with self.api.session.get(f"{self.form.objects}/fleet", headers=table) as answer:
                if "complete" in (await answer.json())["rows"][0]["cells"]:
                    return await self.api.get(f"{self.form.objects}/fleet")
        raise NotDone(f"the rollout did not complete\n{self.process.log_tail()}")

    async def writes(self) -> int:
        """The process's write requests so far, failed ones included."""
        async with aiohttp.request("GET", self.metrics_url, raise_for_status=True) as answer:
            verbs = counts_by(await answer.text(), "longwatch_kube_requests_total", "verb")
        return sum(count for verb, count in verbs.items() if verb not in READS)

    def connections(self) -> int:
        return machine.connections(self.process.pid, int(self.stack.server.rpartition(":")[2]))

    async def watches(self) -> int:
        """Those of all clients, by the API server's count."""
        async with self.api.session.get("/metrics", raise_for_status=True) as answer:
            return counts_by(await answer.text(), "apiserver_longrunning_requests", "verb")["WATCH"]

    async def costs(self) -> dict[tuple[str, str], float]:
        """By name and unit, counters that only grow."""
        return {
            ("Time", "s"): time.perf_counter(),
            ("API writes", ""): await self.writes(),
            ("Bytes read", "KiB"): machine.bytes_read(self.process.pid) / 1024,
            ("The API server's CPU", "s"): machine.cpu_seconds(pid_of(self.stack, "kube-apiserver")),
        }


def pid_of(stack: Stack, server: str) -> int:
    return int(cast(Any, stack._servers[server].process).pid)


def longwatch_command(metrics_port: int) -> list[str]:
    return [
        *(sys.executable, "-m", "longwatch", "run", "--controllers=rollout", "--rollout-namespace=default"),
        *(f"--rollout-agent-image={AGENT_IMAGE}", f"--metrics-bind-address={HOST}:{metrics_port}"),
    ]


@asynccontextmanager
async def _cluster(form: Form, nodes: list[Json], delay: float = 0) -> AsyncIterator[Cluster]:
    with Stack() as stack, closing(Ports()) as ports:
        api = Api(stack.kubeconfig)
        async with api.session, delayed_kubeconfig(stack, delay) as delayed:
            await each(nodes, lambda manifest: api.create("/api/v1/nodes", manifest))
            command = longwatch_command(ports["metrics"]) + ([f"--kubeconfig={delayed}"] if delay else [])
            process = Process("Longwatch", command, stack.env(), stack.directory / "longwatch.log")
            try:
                await process.ready()
                yield Cluster(api, form, process, f"{ports.url('metrics')}/metrics", stack)
            finally:
                process.stop()


def _name(number: int) -> str:
    return f"ip-10-0-{number // 250}-{number % 250}.us-west-2.compute.internal"


def _package(name: str) -> Json:
    return {"version": "1.0.0", "image": f"registry.example.invalid/platform/packages/{name}"}


def _nodes(count: int) -> list[Json]:
    return [node(_name(number)) for number in range(count)]


def _mark_installed(form: Form, manifests: list[Json], packages: Json) -> None:
    state = {
        f"{name}|{package['version']}": {
            "name": name,
            "version": package["version"],
            "image": package["image"],
            "stage": "post-interrupt" if "interrupt" in package else "config",
            "state": "complete",
        }
        for name, package in packages.items()
    }
    for manifest in manifests:
        manifest["metadata"]["annotations"] = {f"{form.group}/nodeState_fleet": json.dumps(state)}


def _tuning() -> Json:
    """One package with an interrupt, which is a cordon and four stages on each node."""
    return {"tuning": _package("tuning") | {"interrupt": {"type": "noop"}}}


async def _measure(form: Form, count: int) -> dict[tuple[str, str], float]:
    nodes = _nodes(count)
    stages = ["apply", "config", "interrupt", "post-interrupt"]
    # By node, the stages that have succeeded, in order.
    ended: dict[str, dict[str, None]] = defaultdict(dict)

    def note(obj: Json) -> None:
        stage = json.loads(obj["metadata"]["annotations"][f"{form.group}/package"])["stage"]
        name = obj["spec"].get("template", obj)["spec"]["nodeName"]
        true = {each["type"] for each in obj["status"].get("conditions", ()) if each["status"] == "True"}
        if true & {"Initialized", "Complete"}:
            ended[name].setdefault(stage)

    async with (
        _cluster(form, nodes) as cluster,
        watching(cluster.api, form.stages, note),
    ):
        before = await cluster.costs()
        done = await cluster.roll_out(
            _tuning(),
            lambda: sum(map(len, ended.values())) < len(stages) * count,
        )
        after = await cluster.costs()
    require(done["status"]["completeNodes"] == f"{len(nodes)}/{len(nodes)}", "some nodes were not counted")
    require([list(each) for each in ended.values()] == [stages] * count, "some stages did not run")
    return {cost: (after[cost] - before[cost]) / count for cost in after}


async def _scaling(form: Form, small: int, large: int, result: Result) -> None:
    few, many = await _measure(form, small), await _measure(form, large)
    result.figures = [
        Figure(
            f"{what} for each of {large:,} nodes", unit, [cost], 1.3, f"{small:,} nodes", [few[what, unit]]
        )
        for (what, unit), cost in many.items()
    ]


async def _latency(form: Form, result: Result) -> None:
    async with _cluster(form, _nodes(100), delay=0.2) as cluster, watching(cluster.api, form.stages) as seen:
        await cluster.process.passes_after(0)
        began = time.perf_counter()
        await cluster.api.create(form.objects, form.manifest(_tuning(), {"count": 30}))
        await cluster.process.until(
            "30 first stages", lambda: sum("-apply-" in key for key in seen.times) >= 30
        )
    seconds = sorted(at for key, at in seen.times.items() if "-apply-" in key)[29] - began
    result.figures = [
        Figure("Until a batch of 30 has begun, with 200 ms added to each request", "s", [seconds], 10)
    ]


async def _waits(form: Form, count: int, result: Result) -> None:
    """Every node is in one batch, and its first stage never ends."""
    manifests, rules = _nodes(count), write_rules([PodRule(container="tuning-*", hold=True)])
    for manifest in manifests:
        manifest["metadata"]["annotations"] = {RULES: rules}
    async with _cluster(form, manifests) as cluster, watching(cluster.api, form.stages) as seen:
        await cluster.process.passes_after(0)
        idle, others = cluster.connections(), await cluster.watches()
        await cluster.api.create(form.objects, form.manifest(_tuning(), {"count": count}))
        await cluster.process.until("every first stage", lambda: len(seen.times) >= count, _PATIENCE)
        await asyncio.sleep(30)
        samples = []
        # A wait looks again every 30 s.
        for _ in range(30):
            await asyncio.sleep(1)
            samples.append(cluster.connections())
        watches = await cluster.watches() - others
        status = await timed("rollout status fleet", f"with {count:,} waiting nodes", cluster.stack.env())
    work = f"{count:,} waiting nodes"
    result.figures = [
        Figure(f"{work}: further watches", "", [watches]),
        Figure(f"{work}: connections to the API server", "", samples, None, "no rollout", [idle]),
        status,
    ]


async def _status_size(form: Form, count: int, result: Result) -> None:
    """The nodes already hold five packages, since the status is at its largest when all are installed."""
    packages = {name: _package(name) for name in ("driver", "kernel", "network", "security", "tuning")}
    manifests = _nodes(count)
    _mark_installed(form, manifests, packages)
    async with _cluster(form, manifests) as cluster:
        done = await cluster.roll_out(packages)
        file, env = cluster.stack.directory / "fleet.json", cluster.stack.env()
        file.write_text(json.dumps(form.manifest(packages | _tuning())))
        commands = "rollout status fleet", f"rollout preview --filename={file}"
        result.figures = [await timed(command, f"at {count:,} nodes", env) for command in commands]
        result.figures.append(await _approval(cluster, count))
    status = done["status"]
    require(status["completeNodes"] == f"{count}/{count}", "some nodes were not counted")
    for field in ("nodeState", "nodeStatus", "nodeBootIds"):
        if (kept := len(status.get(field, ()))) < count:
            said = [each["message"] for each in status["conditions"] if field in each["message"]]
            require(said, f"status.{field} has {kept:,} of {count:,} nodes, and no condition says so")
            result.notes.append(f"status.{field} has {kept:,} of {count:,} nodes: {said[0]}")
    size = len(orjson.dumps(done)) / 1024
    result.figures += [
        Figure(f"The object at {count:,} nodes and 5 packages", "KiB", [size], _ETCD_LIMIT_KIB)
    ]


async def _approval(cluster: Cluster, count: int) -> Figure:
    """One more node waits for an approval. The controller is stopped, so that it can be given again."""
    cluster.process.stop()
    await cluster.api.create("/api/v1/nodes", node(_name(count)))
    waiting = {"metadata": {"annotations": {"rollout.longwatch/approval": "every-batch", APPROVED: None}}}
    withdraw = partial(cluster.api.patch, f"{cluster.form.objects}/fleet", waiting)
    return await timed("rollout approve fleet", f"at {count:,} nodes", cluster.stack.env(), before=withdraw)


async def _run(scenarios: Mapping[str, Callable[[Result], Awaitable[None]]]) -> list[Result]:
    results = [Result(name) for name in scenarios]
    for result in results:
        click.echo(f"{result.scenario} ...", err=True)
        try:
            await scenarios[result.scenario](result)
        except NotDone as error:
            result.error = str(error)
            click.echo(error, err=True)
    return results


def run_scenarios(
    scenarios: Mapping[str, Callable[[Result], Awaitable[None]]], setting: Mapping[str, str]
) -> None:
    try:
        results = uvloop.run(_run(scenarios))
    except Misconfigured as error:
        raise click.ClickException(str(error)) from None
    # Only a recent etcd lets the API server answer consistent lists from its cache.
    etcd = machine.server_version("etcd")
    click.echo(render(results, {"Hardware": machine.hardware(), **setting, "etcd": etcd}))
    sys.exit(not all(result.passed for result in results))


@click.command(context_settings={"show_default": True})
@click.option("--small", type=click.IntRange(1), default=100, help="Nodes in the fleet to compare with.")
@click.option("--large", type=click.IntRange(1), default=1000, help="Nodes in the large fleet.")
@click.option("--status-nodes", type=click.IntRange(1), default=5000, help="Nodes for the status.")
@click.option(
    "--only", type=click.Choice(_SCENARIOS), multiple=True, help="Run this scenario. May be repeated."
)
@click.option("--form", type=click.Choice(list(FORMS)), default="skyhook", help="Which kind to roll out.")
def main(
    small: int,
    large: int,
    status_nodes: int,
    only: Sequence[str],
    form: str,
) -> None:
    """Benchmark the rollout controller. Exits with 1 if a target is missed or a scenario fails."""
    scenarios = {
        "scaling": partial(_scaling, FORMS[form], small, large),
        "latency": partial(_latency, FORMS[form]),
        "waits": partial(_waits, FORMS[form], large),
        "status": partial(_status_size, FORMS[form], status_nodes),
    }
    run_scenarios({name: scenarios[name] for name in only or scenarios}, {"Form": FORMS[form].kind})


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.rollout")
