"""Runs the scenarios, each group on a fresh stack, and prints the tables."""

import json
import platform
import shutil
import sys
import time
import traceback
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import TextIO

import click
import uvloop
from temporalio.api.workflowservice.v1 import GetSystemInfoRequest

from benchmarks import (
    budgets,
    built_ins,
    cordon,
    costs,
    isolation,
    keys,
    machine,
    nodes,
    operations,
    pods,
    profiles,
    workers,
)
from benchmarks.bench import Bench, Options, fresh_bench
from benchmarks.results import NotDone, Result, render
from longwatch.process.errors import Misconfigured

# The scenarios of a group share a stack and what is seeded on it.
GROUPS = [
    {"cordon-one": cordon.one_node, "cordon-many": cordon.many_nodes},
    {"pods": pods.beside_kopf},
    {"limit": pods.at_the_limit},
    {"skyhook": nodes.settled_pass, "heartbeats": nodes.heartbeats, "sentinel": nodes.update_storm},
    {"profiles": profiles.creation, "status": profiles.status_change},
    {"surge": built_ins.surge},
    {"intent": built_ins.intent},
    {"cloudmap": built_ins.cloudmap},
    {"costs": costs.per_pass, "failover": keys.failover},
    {"sizing": keys.sizing, "commands": keys.commands, "restart": keys.restart, "sweep": keys.sweep},
    {"cpu": workers.cpu_per_pass},
    {"scale-out": workers.scale_out},
    {"budgets": budgets.one_cordon},
    {"hung-steps": isolation.hung_steps},
    {"hung-requests": isolation.hung_requests},
    {"wait": operations.reaction, "waits": operations.many_waits},
    {"long-wait": operations.long_wait},
]
NAMES = [name for group in GROUPS for name in group]


@click.command()
@click.option("--only", metavar="NAME,...", help=f"Run only these of: {', '.join(NAMES)}.")
@click.option("--limit", is_flag=True, help="Also watch 5,000 nodes and 150,000 pods.")
@click.option("--whole-sweep", is_flag=True, help="Follow a sweep to its last key.")
@click.option(
    "--scale",
    type=click.FloatRange(0, 5, min_open=True),
    default=1.0,
    show_default=True,
    help="Multiply every size by this. The targets are meant for 1.",
)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="Turns for each side.")
@click.option("--json", "json_file", type=click.File("w", lazy=False), help="Also write every sample here.")
@click.option(
    "--profile",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Record py-spy's folded stacks of each Longwatch process here. That slows the run.",
)
def main(
    only: str | None,
    limit: bool,
    whole_sweep: bool,
    scale: float,
    rounds: int,
    json_file: TextIO | None,
    profile: Path | None,
) -> None:
    """Benchmark Longwatch on the local stack. Exits with 1 if a target is missed or a scenario fails."""
    if not sys.platform.startswith("linux"):
        raise click.ClickException("the benchmarks read CPU time and memory from /proc, so they need Linux")
    chosen = (
        set(NAMES) - {"limit", "long-wait"} if only is None else {name.strip() for name in only.split(",")}
    )
    if unknown := chosen - set(NAMES):
        raise click.UsageError(f"no scenario is called {min(unknown)!r}; choose from {', '.join(NAMES)}")
    py_spy = shutil.which("py-spy") or shutil.which("py-spy", path=Path(sys.executable).parent)
    if profile:
        if not py_spy:
            raise click.UsageError("--profile needs py-spy: pip install py-spy")
        profile.mkdir(parents=True, exist_ok=True)
    options = Options(scale, rounds, whole_sweep, profile, py_spy)
    try:
        results, setting = uvloop.run(_run(chosen | {"limit"} if limit else chosen, options))
    except Misconfigured as error:
        raise click.ClickException(str(error)) from None
    click.echo(render(results, setting))
    if json_file:
        scenarios = [
            asdict(result)
            | {"figures": [asdict(f) | {"ratio": f.ratio, "met": f.met} for f in result.figures]}
            for result in results
        ]
        json.dump({"setting": setting, "scenarios": scenarios}, json_file, indent=2)
    sys.exit(not all(result.passed for result in results))


async def _run(chosen: set[str], options: Options) -> tuple[list[Result], dict[str, str]]:
    results, versions, started = [], "", time.monotonic()
    for group in GROUPS:
        if not (names := [name for name in group if name in chosen]):
            continue
        async with fresh_bench(options) as bench:
            versions = versions or await _versions(bench)
            for name in names:
                click.echo(f"{name} ... ", err=True, nl=False)
                result, began = Result(name), time.monotonic()
                bench.result = result
                try:
                    result.figures = await group[name](bench)
                except Exception as error:
                    result.error = str(error) if isinstance(error, NotDone) else repr(error)
                    tails = (process.log_tail() for process in bench.processes)
                    click.echo("\n".join(["", traceback.format_exc(), *tails]), err=True)
                finally:
                    bench.stop_processes()
                result.seconds = time.monotonic() - began
                results.append(result)
                click.echo(f"{'failed' if result.error else 'done'} in {result.seconds:.0f} s", err=True)
    how = f"scale {options.scale:g}, rounds {options.rounds}, {time.monotonic() - started:.0f} s"
    how += ", under py-spy" if options.profile else ""
    return results, {"Hardware": machine.hardware(), "Versions": versions, "Run": how}


async def _versions(bench: Bench) -> str:
    found = {"Python": platform.python_version()}
    found |= {package: version(package) for package in ("longwatch", "temporalio", "kopf")}
    found |= {"Kubernetes": machine.server_version("kube-apiserver"), "etcd": machine.server_version("etcd")}
    system = await bench.temporal.workflow_service.get_system_info(GetSystemInfoRequest())
    found["Temporal server"] = system.server_version
    return ", ".join(f"{name} {number}" for name, number in found.items())


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
