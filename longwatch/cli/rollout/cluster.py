"""What the rollout commands read from the cluster."""

from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import TypeVar

import click

from longwatch.cli.options import combined, kubeconfig_options, option
from longwatch.cli.session import run_within
from longwatch.controllers.rollout.activities.reads import list_if_served
from longwatch.controllers.rollout.rules.fleet import Cluster, Plan, plan_fleet
from longwatch.controllers.rollout.rules.forms import FORMS, some_of
from longwatch.controllers.rollout.rules.objects import read_rollout
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import NODE, Kube, by_name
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
    rollouts, policies = [], {}
    for form in FORMS.values():
        if (objects := await list_if_served(kube, form.kind)) is not None:
            rollouts += [read_rollout(form, obj) for obj in objects]
            policies[form] = by_name(await list_if_served(kube, form.policy_kind) or [])
    return Cluster(settings, rollouts, await kube.list(NODE), policies)


def find_plan(cluster: Cluster, name: str) -> Plan:
    """`name` may begin with the kind, as `kubectl get -o name` prints it."""
    plans = {plan.rollout.name: plan for plan in plan_fleet(cluster)}
    if plan := plans.get(name.rpartition("/")[2]):
        return plan
    known = f"; the cluster has {some_of(sorted(plans))}" if plans else ""
    raise click.ClickException(f"there is no NodeWright or Skyhook named {name!r}{known}")
