"""`longwatch fleet status` and `approve`, which act on what a FleetRollout's status says."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import click

from longwatch.cli.common.following import finish, follow, watch_options, why_nobody_works
from longwatch.cli.common.options import combined, kubeconfig_options
from longwatch.cli.common.output import say, say_table
from longwatch.cli.common.session import timeout_option
from longwatch.cli.rollout.cluster import MOST_ROWS, run
from longwatch.controllers.fleet import FLEET_ROLLOUT, FleetRollout
from longwatch.controllers.fleet.rules.waves import APPROVED, current_run
from longwatch.controllers.rollout.rules.spec.kinds import some_of
from longwatch.kube import Conflict, Forbidden, Json, Kube, key_of
from longwatch.process.connections import ClusterChoice

hub_options = combined(
    click.option("--namespace", "-n", metavar="NAME", help="By default that of the kubeconfig's context."),
    kubeconfig_options,
)


@dataclass(frozen=True)
class Progress:
    name: str
    generation: int
    state: str
    message: str
    complete: int
    selected: int
    waves: list[Json]
    left_alone: list[str]
    # Says so if no controller is at work.
    warning: str


@click.command()
@click.argument("name")
@watch_options
@hub_options
def status(
    name: str,
    watch: bool,
    output: str,
    timeout: timedelta | None,
    namespace: str | None,
    kubeconfig: str | None,
    context: str | None,
) -> None:
    """Show a FleetRollout's progress by wave and cluster, and what it waits for.

    --watch goes on through approvals and clusters that are out of reach. With it, JSON is one object a line.

    \b
    longwatch fleet status kernel -n fleet --watch
    """

    async def converse(kube: Kube) -> Progress:
        async def look() -> Progress:
            return await _progress(kube, await _read(kube, name, namespace))

        return await follow(look, _news, output) if watch else await look()

    finish(run(ClusterChoice(kubeconfig, context), timeout, converse), _show, watch, output)


@click.command()
@click.argument("name")
@click.argument("wave", required=False)
@hub_options
@timeout_option("1m")
def approve(
    name: str,
    wave: str | None,
    namespace: str | None,
    kubeconfig: str | None,
    context: str | None,
    timeout: timedelta,
) -> None:
    """Let the wave that waits for approval start. Fails if none is waiting, or another one than WAVE.

    The approval is an annotation on the FleetRollout. It does not outlast an edit to the template.
    """

    async def converse(kube: Kube) -> None:
        first_seen = None
        while True:
            fleet = await _read(kube, name, namespace)
            found, metadata = await _progress(kube, fleet), fleet.metadata
            if found.state != "awaiting-approval":
                why = f"it is {found.state}: {found.message}"
                raise click.ClickException(f"{found.name} is not waiting for approval; {why}")
            due = next(each for each in fleet.status.waves if each.state == found.state)
            if wave not in (None, due.name):
                raise click.ClickException(f"the wave that waits for approval is {due.name}, and not {wave}")
            approval = {APPROVED + due.name: current_run(fleet)}
            if approval != (first_seen := first_seen or approval):
                raise click.ClickException(f"{found.name} changed meanwhile, and was not approved")
            with suppress(Conflict):
                patch, version = {"metadata": {"annotations": approval}}, metadata.resource_version
                await kube.patch(
                    FLEET_ROLLOUT, metadata.name, metadata.namespace, patch, resource_version=version
                )
                say(f"Approved wave {due.name} of {found.name}: {some_of(c.name for c in due.clusters)}")
                return

    run(ClusterChoice(kubeconfig, context), timeout, converse)


async def _read(kube: Kube, name: str, namespace: str | None) -> FleetRollout:
    """`name` may begin with its namespace, as a key does."""
    given, _, name = name.rpartition("/")
    namespace = given or namespace or kube._own_namespace
    if fleet := await kube.get(FLEET_ROLLOUT, name, namespace, model=FleetRollout):
        return fleet
    known = ""
    with suppress(Forbidden):
        known = some_of(map(key_of, await kube.list(FLEET_ROLLOUT, metadata_only=True)))
    raise click.ClickException(
        f"there is no FleetRollout {namespace}/{name}" + (known and f"; there is {known}")
    )


async def _progress(kube: Kube, fleet: FleetRollout) -> Progress:
    stored, metadata = fleet.status, fleet.metadata
    key, state, message = f"{metadata.namespace}/{metadata.name}", stored.state, stored.message
    if stored.observed_generation != metadata.generation:
        state, message = "waiting", "The controller has not seen this generation yet. Is `fleet` running?"
    states = [cluster.state for wave in stored.waves for cluster in wave.clusters]
    waves = [wave.model_dump() for wave in stored.waves]
    warning = "" if state == "complete" else await why_nobody_works(kube, "fleet", key)
    done, alone = states.count("done"), stored.left_alone
    return Progress(key, metadata.generation, state, message, done, len(states), waves, alone, warning)


def _news(found: Progress) -> str:
    clusters = (cluster for wave in found.waves for cluster in wave["clusters"])
    busy = (
        f"{each['name']}: {each['message'] or 'starting'}" for each in clusters if each["state"] == "running"
    )
    return found.warning or f"{found.message} {some_of(busy, 2)}"


def _show(found: Progress) -> None:
    say(
        f"FleetRollout {found.name}, generation {found.generation}: {found.state}",
        f"{found.complete}/{found.selected} clusters done",
        *filter(None, [found.message, found.warning]),
    )
    waves, busy = [], []
    for wave in found.waves:
        clusters = wave["clusters"]
        done = f"{sum(each['state'] == 'done' for each in clusters)}/{len(clusters)}"
        waves.append((wave["name"], wave["state"], done, some_of(each["name"] for each in clusters) or "-"))
        busy += [(c["name"], wave["name"], c["state"], c["message"]) for c in clusters if c["message"]]
    if waves:
        say("")
        say_table([("WAVE", "STATE", "DONE", "CLUSTERS"), *waves])
    if busy:
        say("")
        busy.sort(key=lambda row: row[2] != "failed")
        say_table([("CLUSTER", "WAVE", "STATE", "DETAIL"), *busy[:MOST_ROWS]])
        if len(busy) > MOST_ROWS:
            say(f"... and {len(busy) - MOST_ROWS} more; -o json lists every cluster")
    if found.left_alone:
        say("", f"In no wave, and left alone: {some_of(found.left_alone, MOST_ROWS)}")
