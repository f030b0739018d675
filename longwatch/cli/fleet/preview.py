"""`longwatch fleet preview`."""

import asyncio
import json
from dataclasses import asdict, dataclass
from datetime import timedelta
from io import BytesIO
from typing import BinaryIO

import click

from longwatch.cli.common.options import provider_file_option
from longwatch.cli.common.output import counted, output_option, say, say_json, say_table
from longwatch.cli.common.session import timeout_option
from longwatch.cli.fleet.status import hub_options
from longwatch.cli.rollout import preview as rollout
from longwatch.cli.rollout.cluster import MOST_ROWS, run
from longwatch.cli.rollout.manifests import read_manifests, read_objects
from longwatch.controllers.fleet import FLEET_ROLLOUT, FleetRollout
from longwatch.controllers.fleet.activities import list_profiles
from longwatch.controllers.fleet.model import Wave
from longwatch.controllers.fleet.rules import member, waves
from longwatch.controllers.rollout.rules.spec.kinds import some_of
from longwatch.controllers.rollout.rules.status.preview import Preview
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import Json, Kube, KubeError, by_name, parse
from longwatch.kube.members import Members
from longwatch.process.connections import ClusterChoice

_CLUSTERS_AT_ONCE = 8


@dataclass(frozen=True)
class ClusterPreview:
    """`problem` says why the cluster would fail, or why there is no preview."""

    name: str
    preview: Preview | None
    problem: str


@dataclass(frozen=True)
class FleetPreview:
    name: str
    waves: list[tuple[Wave, list[ClusterPreview]]]
    left_alone: list[str]


@click.command()
@rollout.file_options
@output_option
@hub_options
@provider_file_option
@timeout_option("5m")
def preview(
    filename: BinaryIO,
    fail_on_block: bool,
    output: str,
    namespace: str | None,
    kubeconfig: str | None,
    context: str | None,
    clusterprofile_provider_file: str | None,
    timeout: timedelta,
) -> None:
    """Show the waves of a FleetRollout, and what its template would do on each cluster.

    It only reads, and reaches the clusters as the controller does. Fails if the FleetRollout is invalid,
    a wave is empty, or a cluster would fail or cannot be read.

    \b
    longwatch fleet preview -f kernel.yaml
    """
    try:
        fleet = _only_fleet(read_objects(filename))
        member.check_template(fleet.spec.template)
        manifests = read_manifests(BytesIO(json.dumps(fleet.spec.template).encode()))
    except (ValueError, TypeError, KubeError) as error:
        raise click.ClickException(f"{filename.name}: {error}") from None

    async def converse(hub: Kube) -> FleetPreview:
        home = fleet.metadata.namespace or namespace or hub._own_namespace
        key, profiles = f"{home}/{fleet.metadata.name}", await list_profiles(hub, home)
        try:
            names = waves.sort_into_waves(fleet, profiles)
        except ValueError as error:
            raise click.ClickException(f"FleetRollout {key} would start nothing: {error}") from None
        for name in waves.unknown_exclusions(fleet, profiles):
            raise click.ClickException(
                f"no profile in {home} has the excluded name {name}; check the spelling"
            )
        owner, turn = member.owner_of(await hub.cluster_uid(), key), asyncio.Semaphore(_CLUSTERS_AT_ONCE)
        async with Members(hub, [home], clusterprofile_provider_file) as members:

            async def look(name: str) -> ClusterPreview:
                async with turn:
                    return await _on_cluster(members.client(f"{home}/{name}"), name, manifests[0], owner)

            chosen = [name for each in names.values() for name in each]
            found = dict(zip(chosen, await asyncio.gather(*map(look, chosen)), strict=True))
        by_wave = [(wave, [found[name] for name in names[wave.name]]) for wave in fleet.spec.waves]
        return FleetPreview(key, by_wave, sorted(by_name(profiles).keys() - found))

    found = run(ClusterChoice(kubeconfig, context), timeout, converse)
    if output == "json":
        listed = [wave.model_dump() | {"clusters": list(map(asdict, each))} for wave, each in found.waves]
        say_json({"name": found.name, "waves": listed, "left_alone": found.left_alone})
    else:
        _show(found)
    for wave, clusters in found.waves:
        if not clusters:
            raise click.ClickException(f"wave {wave.name} selects no cluster, so no later wave would start")
        for each in clusters:
            if problem := each.problem or (each.preview and rollout.fault_of([each.preview], fail_on_block)):
                raise click.ClickException(f"{each.name}: {problem}")


def _only_fleet(objects: list[Json]) -> FleetRollout:
    ours = (FLEET_ROLLOUT.api_version, FLEET_ROLLOUT.name)
    if len(found := [each for each in objects if (each["apiVersion"], each["kind"]) == ours]) != 1:
        raise ValueError(f"it must hold one FleetRollout of {ours[0]}, and it has {len(found)}")
    return parse(FleetRollout, found[0])


async def _on_cluster(kube: Kube, name: str, template: Json, owner: str) -> ClusterPreview:
    try:
        current = await kube.get(member.check_template(template), template["metadata"]["name"])
        member.manifest(template, owner, current)
        [found] = await rollout.read_previews(kube, RolloutSettings(), [template])
    except (ValueError, KubeError, click.ClickException) as error:
        return ClusterPreview(name, None, str(error))
    is_empty = not found.selected and not found.problem
    return ClusterPreview(name, found, "the template selects none of its nodes" if is_empty else "")


def _show(found: FleetPreview) -> None:
    rows = [
        (
            wave.name,
            "on approval"
            if wave.approval
            else f"after {found.waves[index - 1][0].name}"
            if index
            else "at once",
            str(wave.max_concurrent),
            wave.soak,
            some_of(each.name for each in clusters) or "none",
        )
        for index, (wave, clusters) in enumerate(found.waves)
    ]
    total = sum(len(clusters) for _, clusters in found.waves)
    say(f"FleetRollout {found.name}: {counted(total, 'cluster')} in {counted(len(rows), 'wave')}", "")
    say_table([("WAVE", "STARTS", "AT ONCE", "SOAK", "CLUSTERS"), *rows])
    if found.left_alone:
        say("", f"In no wave, and left alone: {some_of(found.left_alone, MOST_ROWS)}")
    for wave, clusters in found.waves:
        for each in clusters:
            say("", f"--- {each.name}, in wave {wave.name}", *filter(None, [each.problem]))
            if each.preview:
                rollout.show(each.preview)
