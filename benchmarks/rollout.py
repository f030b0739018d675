"""The rollout controller on a small fleet and a large one, and the size of its status on a very large one.

Run it with `python -m benchmarks.rollout`. Each measurement gets a fresh stack.

In `scaling`, stages end as soon as they start. That fills the machine, so the figures are the cost of the
controller, the servers and the simulated kubelet. In `paced`, stages take time, as real ones do.
"""

import asyncio
import json
import random
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import aiohttp
import click
import orjson
import uvloop

from benchmarks import machine
from benchmarks.bare import Api, Json, each
from benchmarks.observing import counts_by, watching
from benchmarks.processes import Process
from benchmarks.results import Figure, NotDone, Result, render, require
from longwatch.local.errors import StackError
from longwatch.local.kubelet import PodRule, node
from longwatch.local.kubelet.nodes import RULES
from longwatch.local.kubelet.rules import write_rules
from longwatch.local.ports import HOST, Ports
from longwatch.local.stack import Stack

_READS = ("get", "list", "watch")
_ETCD_LIMIT_KIB = 1536
_PATIENCE = 7200
_SCENARIOS = "scaling", "paced", "status"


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


FORMS = {
    "skyhook": Form("Skyhook", "/api/v1/namespaces/default/pods"),
    "nodewright": Form("NodeWright", "/apis/batch/v1/namespaces/default/jobs"),
}


@dataclass(frozen=True)
class Measured:
    seconds_per_node: float
    writes_per_node: float
    gaps: list[float]


@dataclass(frozen=True)
class Cluster:
    api: Api
    form: Form
    process: Process
    metrics_url: str

    async def roll_out(self, packages: Json, has_stages_left: Callable[[], bool] = lambda: False) -> Json:
        """Create a rollout of all nodes at 10% a batch, and return it once it is complete.

        Each look at a large object loads the API server, so they begin only when no stage is left.
        """
        spec = {"packages": packages, "interruptionBudget": {"percent": 10}}
        kind = {"apiVersion": f"{self.form.group}/v1alpha1", "kind": self.form.kind}
        await self.api.create(self.form.objects, kind | {"metadata": {"name": "fleet"}, "spec": spec})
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
        return sum(count for verb, count in verbs.items() if verb not in _READS)


@asynccontextmanager
async def _cluster(form: Form, nodes: list[Json]) -> AsyncIterator[Cluster]:
    with Stack() as stack, closing(Ports()) as ports:
        api = Api(stack.kubeconfig)
        async with api.session:
            await each(nodes, lambda manifest: api.create("/api/v1/nodes", manifest))
            command = [
                *(sys.executable, "-m", "longwatch", "run", "--controllers=rollout"),
                *("--rollout-namespace=default", "--rollout-agent-image=example.invalid/agent:1.0.0"),
                f"--metrics-bind-address={HOST}:{ports['metrics']}",
            ]
            process = Process("Longwatch", command, stack.env(), stack.directory / "longwatch.log")
            try:
                await process.ready()
                yield Cluster(api, form, process, f"{ports.url('metrics')}/metrics")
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


async def _measure(form: Form, nodes: list[Json], count: int) -> Measured:
    """Install the package, which `count` of the nodes lack."""
    stages = ["apply", "config", "interrupt", "post-interrupt"]
    # By node and stage, when its Pod or Job was first seen and when it had succeeded.
    began: dict[str, dict[str, float]] = defaultdict(dict)
    ended: dict[str, dict[str, float]] = defaultdict(dict)

    def note(obj: Json) -> None:
        stage = json.loads(obj["metadata"]["annotations"][f"{form.group}/package"])["stage"]
        name = obj["spec"].get("template", obj)["spec"]["nodeName"]
        began[name].setdefault(stage, time.perf_counter())
        true = {each["type"] for each in obj["status"].get("conditions", ()) if each["status"] == "True"}
        if true & {"Initialized", "Complete"}:
            ended[name].setdefault(stage, time.perf_counter())

    async with (
        _cluster(form, nodes) as cluster,
        watching(cluster.api, form.stages, note),
    ):
        started = time.perf_counter()
        done = await cluster.roll_out(
            _tuning(),
            lambda: sum(map(len, ended.values())) < len(stages) * count,
        )
        seconds, writes = time.perf_counter() - started, await cluster.writes()
    click.echo(f"{count:,} nodes took {seconds:.0f} s and {writes:,} writes", err=True)
    require(done["status"]["completeNodes"] == f"{len(nodes)}/{len(nodes)}", "some nodes were not counted")
    require([list(each) for each in ended.values()] == [stages] * count, "some stages did not run")
    gaps = [
        began[name][later] - ended[name][earlier] for name in began for earlier, later in pairwise(stages)
    ]
    return Measured(seconds / count, writes / count, gaps)


async def _scaling(form: Form, small: int, large: int, result: Result) -> None:
    few, many = await _measure(form, _nodes(small), small), await _measure(form, _nodes(large), large)
    against = f"{small:,} nodes"
    result.figures = [
        Figure(
            f"Time for each of {large:,} nodes",
            "s",
            [many.seconds_per_node],
            1.3,
            against,
            [few.seconds_per_node],
        ),
        Figure(
            f"API writes for each of {large:,} nodes",
            "",
            [many.writes_per_node],
            1.3,
            against,
            [few.writes_per_node],
        ),
        Figure(f"From a stage's end to the next one's start, {small:,} nodes", "s", few.gaps, 1),
        Figure(f"From a stage's end to the next one's start, {large:,} nodes", "s", many.gaps, 1),
    ]
    result.notes.append(_long_gaps(few.gaps + many.gaps))


async def _paced(form: Form, count: int, batches: int, seconds: tuple[float, float], result: Result) -> None:
    """Run the fleet's last batches. The object that each stage reads is largest at about 670 nodes done."""
    chance, nodes, due = random.Random(1), _nodes(count), max(count * batches // 10, 1)
    _mark_installed(form, nodes[due:], _tuning())
    for manifest in nodes[:due]:
        # A stage's pod has one or the other of these containers.
        rules = [
            PodRule(container=name, seconds=chance.uniform(*seconds)) for name in ("*-init", "interrupt")
        ]
        manifest["metadata"]["annotations"] = {RULES: write_rules(rules)}
    gaps = (await _measure(form, nodes, due)).gaps
    stages = "stages of {:g} to {:g} s".format(*seconds)
    work = f"From a stage's end to the next one's start, {count:,} nodes, {stages}"
    result.figures = [Figure(work, "s", gaps, 1)]
    result.notes.append(_long_gaps(gaps))


def _long_gaps(gaps: list[float]) -> str:
    return f"{sum(gap > 1 for gap in gaps):,} of {len(gaps):,} gaps were longer than 1 s"


async def _status_size(form: Form, count: int, result: Result) -> None:
    """The nodes already hold five packages, since the status is at its largest when all are installed."""
    packages = {name: _package(name) for name in ("driver", "kernel", "network", "security", "tuning")}
    manifests = _nodes(count)
    _mark_installed(form, manifests, packages)
    async with _cluster(form, manifests) as cluster:
        done = await cluster.roll_out(packages)
    status = done["status"]
    require(status["completeNodes"] == f"{count}/{count}", "some nodes were not counted")
    for field in ("nodeState", "nodeStatus", "nodeBootIds"):
        if (kept := len(status.get(field, ()))) < count:
            said = [each["message"] for each in status["conditions"] if field in each["message"]]
            require(said, f"status.{field} has {kept:,} of {count:,} nodes, and no condition says so")
            result.notes.append(f"status.{field} has {kept:,} of {count:,} nodes: {said[0]}")
    size = len(orjson.dumps(done)) / 1024
    result.figures = [Figure(f"The object at {count:,} nodes and 5 packages", "KiB", [size], _ETCD_LIMIT_KIB)]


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


@click.command(context_settings={"show_default": True})
@click.option("--small", type=click.IntRange(1), default=100, help="Nodes in the fleet to compare with.")
@click.option("--large", type=click.IntRange(1), default=1000, help="Nodes in the large fleet.")
@click.option("--status-nodes", type=click.IntRange(1), default=5000, help="Nodes for the status.")
@click.option(
    "--only", type=click.Choice(_SCENARIOS), multiple=True, help="Run this scenario. May be repeated."
)
@click.option(
    "--stage-seconds", type=(float, float), default=(30, 90), help="The range of a paced stage's length."
)
@click.option("--batches", type=click.IntRange(1, 10), default=1, help="How many paced batches to run.")
@click.option("--form", type=click.Choice(list(FORMS)), default="skyhook", help="Which kind to roll out.")
def main(
    small: int,
    large: int,
    status_nodes: int,
    only: Sequence[str],
    stage_seconds: tuple[float, float],
    batches: int,
    form: str,
) -> None:
    """Benchmark the rollout controller. Exits with 1 if a target is missed or a scenario fails."""
    scenarios = {
        "scaling": partial(_scaling, FORMS[form], small, large),
        "paced": partial(_paced, FORMS[form], large, batches, stage_seconds),
        "status": partial(_status_size, FORMS[form], status_nodes),
    }
    try:
        results = uvloop.run(_run({name: scenarios[name] for name in only or scenarios}))
    except StackError as error:
        raise click.ClickException(str(error)) from None
    # Only a recent etcd lets the API server answer consistent lists from its cache.
    etcd = machine.server_version("etcd")
    click.echo(render(results, {"Hardware": machine.hardware(), "Form": FORMS[form].kind, "etcd": etcd}))
    sys.exit(not all(result.passed for result in results))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.rollout")
