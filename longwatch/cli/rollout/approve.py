"""`longwatch rollout approve`."""

from contextlib import suppress
from datetime import timedelta

import click

from longwatch.cli.common.output import say
from longwatch.cli.common.session import timeout_option
from longwatch.cli.rollout.cluster import read_plan, rollout_options, run
from longwatch.controllers.rollout.rules.fleet.plan import Gate, Plan
from longwatch.controllers.rollout.rules.node.gates import AWAITING_APPROVAL, approval_of
from longwatch.controllers.rollout.rules.spec.kinds import OWN_PREFIX, some_of
from longwatch.controllers.rollout.rules.spec.options import APPROVED
from longwatch.controllers.rollout.rules.status.progress import progress
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import Conflict, Kube
from longwatch.process.connections import ClusterChoice


@click.command()
@click.argument("name")
@rollout_options
@timeout_option("1m")
def approve(
    name: str, kubeconfig: str | None, context: str | None, settings: RolloutSettings, timeout: timedelta
) -> None:
    """Let a rollout that waits for approval go on. Fails if it is not waiting for one.

    The approval is an annotation on the object, so it needs the right to patch that. It does not outlast an
    edit to the spec.
    """

    async def converse(kube: Kube) -> None:
        first_seen = None
        while True:
            plan = await read_plan(kube, settings, name)
            rollout, gate = plan.rollout, plan.gate
            if not gate or gate.condition != AWAITING_APPROVAL:
                found = progress(plan, [])
                why = f"it is {found.state}" + (f": {found.message}" if found.message else "")
                if not rollout.options.approval and not plan.problem:
                    why = f"its annotation {OWN_PREFIX}approval does not ask for one"
                raise click.ClickException(f"{rollout.name} is not waiting for approval; {why}")
            first_seen = first_seen or approval_of(rollout)
            if approval_of(rollout) != first_seen:
                raise click.ClickException(f"{rollout.name} changed meanwhile, and was not approved")
            patch, version = (
                {"annotations": {APPROVED: first_seen}},
                rollout.obj["metadata"]["resourceVersion"],
            )
            with suppress(Conflict):
                await kube.patch(
                    rollout.form.kind, rollout.name, None, {"metadata": patch}, resource_version=version
                )
                say(*_outcome(plan, gate))
                return

    run(ClusterChoice(kubeconfig, context), timeout, converse)


def _outcome(plan: Plan, gate: Gate) -> list[str]:
    rollout = plan.rollout
    what = "the next batch" if rollout.options.approval == "every-batch" else "the remaining batches"
    return [
        f"Approved {what} of {rollout.form.name} {rollout.name}, generation {rollout.generation}.",
        f"Next{', in the maintenance window' if rollout.options.window else ''}: {some_of(gate.nodes)}",
    ]
