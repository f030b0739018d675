"""What the rollout commands read from the cluster."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import TypeVar

import click

from longwatch.cli.common.options import combined, kubeconfig_options, option
from longwatch.cli.common.session import run_within
from longwatch.controllers.rollout.activities.admission import read_pods
from longwatch.controllers.rollout.activities.reads import list_if_served
from longwatch.controllers.rollout.rules.fleet.plan import Cluster, Plan, plan_fleet
from longwatch.controllers.rollout.rules.spec.kinds import FORMS, some_of
from longwatch.controllers.rollout.rules.spec.objects import Rollout, read_rollout
from longwatch.controllers.rollout.rules.status.progress import stored_gate
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import NODE, Forbidden, Kube, by_name
from longwatch.process.connections import ClusterChoice, connect_cluster

T = TypeVar("T")

# Longer tables are cut, so that the output for thousands of nodes fits on a screen or two.
MOST_ROWS = 20


def _settings(taint: str | RolloutSettings) -> RolloutSettings:
    try:
        return RolloutSettings(rollout_runtime_required_taint=taint) if isinstance(taint, str) else taint
    except ValueError:
        raise ValueError("it must be a taint such as example.com/new=true:NoSchedule") from None


rollout_options = combined(
    kubeconfig_options,
    option(
        "--rollout-runtime-required-taint",
        "settings",
        type=_settings,
        default="",
        show_default=False,
        metavar="TAINT",
        help="The controller's setting, if you have changed it.",
    ),
)


def run(choice: ClusterChoice, timeout: timedelta | None, command: Callable[[Kube], Awaitable[T]]) -> T:
    async def connected() -> T:
        async with await connect_cluster(choice) as kube:
            return await command(kube)

    return run_within(timeout, connected())


async def read_cluster(kube: Kube, settings: RolloutSettings) -> Cluster:
    """Stages' Jobs are left out, so that the user need not name the controller's namespace."""
    rollouts: list[Rollout] = []
    policies = {}

    async def read_objects() -> None:
        for form in FORMS.values():
            if (objects := await list_if_served(kube, form.kind)) is not None:
                rollouts.extend(read_rollout(form, obj) for obj in objects)
                policies[form] = by_name(await list_if_served(kube, form.policy_kind) or [])

    _, nodes = await asyncio.gather(read_objects(), kube.list(NODE))
    return Cluster(settings, rollouts, nodes, policies)


async def read_plan(kube: Kube, settings: RolloutSettings, name: str) -> Plan:
    """The object's plan as the controller has it. `name` may begin with the kind, as `-o name` prints it."""
    cluster, name = await read_cluster(kube, settings), name.rpartition("/")[2]
    if not (named := [each for each in cluster.rollouts if each.name == name]):
        known = sorted({each.name for each in cluster.rollouts})
        others = f"; the cluster has {some_of(known)}" if known else ""
        raise click.ClickException(f"there is no NodeWright or Skyhook named {name!r}{others}")
    closed = {each.name: gate for each in cluster.rollouts if (gate := stored_gate(each))}
    pods = []
    # Without them, only the batches to come are less exact.
    with suppress(Forbidden):
        pods = await read_pods(kube, [each for each in named if each.status.get("status") != "complete"])
    plans = plan_fleet(replace(cluster, pods=pods, closed_gates=closed))
    return next(plan for plan in plans if plan.rollout.name == name)
