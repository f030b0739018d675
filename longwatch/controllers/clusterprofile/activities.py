"""The clusterprofile controller's reads and writes."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime

from longwatch import Context
from longwatch.controllers.clusterprofile import rules
from longwatch.controllers.clusterprofile.rules import (
    BINDING,
    CLUSTER,
    CLUSTER_SET,
    PROFILE,
    NewProfile,
    OldProfile,
    ProfilePlan,
    Selection,
)
from longwatch.controllers.clusterprofile.versions import list_profiles, needing_v1alpha1, served_kind
from longwatch.kube import NAMESPACE, Json, Kind, by_name, is_terminating

# The object, the reason and the message.
_Fault = tuple[Json, str, str]


async def plan_profiles(ctx: Context, try_cache: bool = False) -> ProfilePlan:
    if not await _is_active(ctx):
        return ProfilePlan(gone="the namespace is missing or terminating")
    bindings = await ctx.kube.list(BINDING, ctx.key)
    if try_cache and rules.bound_sets(bindings) and not rules.undecided_sets(bindings):
        selection, profiles, tasks = await _compare(ctx, bindings, cached=True)
        plan = rules.provisional_plan(len(selection.wanted), tasks)
        if plan and not any(_faults(selection, profiles)):
            return plan
    selection, profiles, tasks = await _compare(ctx, bindings)
    if not bindings and not any(map(rules.is_ours, profiles.values())):
        return ProfilePlan(gone="the namespace has no binding and no profile of ours")
    faults = [*_faults(selection, profiles), *_doubts(selection, profiles, bindings)]
    for fault in faults:
        await ctx.fault(*fault)
    batch = ctx.batch("profiles", tasks, key=rules.turn, limit=rules.batch_limit(tasks))
    undecided = len(rules.undecided_sets(bindings))
    return replace(rules.plan_of(len(selection.wanted), batch), faulty=bool(faults), undecided=undecided)


async def create_profiles(ctx: Context, profiles: list[NewProfile]) -> None:
    kind = await served_kind(ctx, profiles[0].name)
    # If a name was taken since the plan, the conflict restarts the pass, which then sees whose profile it is.
    await ctx.each(profiles, lambda profile: ctx.kube.create(kind, rules.manifest(ctx.key, profile)))


async def delete_profiles(ctx: Context, profiles: list[OldProfile]) -> None:
    """Read the bindings, sets and clusters again, and delete the profiles that are still unwanted."""
    if not await _is_active(ctx):
        return
    kind = await served_kind(ctx, profiles[0].name)
    selection, _ = await _select(ctx, await ctx.kube.list(BINDING, ctx.key), metadata_only=True)
    await ctx.each(
        (profile for profile in profiles if selection.drops(profile.name)),
        lambda profile: ctx.kube.delete(kind, profile.name, ctx.key, uid=profile.uid),
    )


async def update_profiles(ctx: Context, names: list[str]) -> None:
    """Copy status and labels. It reads the clusters itself, since their claims are too large for a plan."""
    only = {"metadata.name": names[0]} if len(names) == 1 else None
    listed, (served, profiles) = await asyncio.gather(
        ctx.kube.list(CLUSTER, fields=only), list_profiles(ctx, fields=only)
    )
    clusters = by_name(listed)
    legacy = set() if served == PROFILE else await needing_v1alpha1(ctx, only)
    ours = [name for name in names if name in clusters and name in profiles and rules.is_ours(profiles[name])]

    def kind_of(name: str) -> Kind:
        return PROFILE if name in legacy else served

    async def copy_status(name: str) -> None:
        if patch := rules.status_patch(profiles[name], clusters[name], datetime.now(UTC)):
            # The patch replaces the list of conditions, so the version guards other writers' entries.
            uid, version = (profiles[name]["metadata"][part] for part in ("uid", "resourceVersion"))
            await ctx.kube.patch(
                kind_of(name), name, ctx.key, patch, subresource="status", uid=uid, resource_version=version
            )

    async def restore_identity(name: str) -> None:
        if patch := rules.identity_patch(profiles[name], clusters[name]):
            await ctx.kube.patch(kind_of(name), name, ctx.key, patch, uid=profiles[name]["metadata"]["uid"])

    # These are separate, so that a refused status write does not hold back the labels, or the reverse.
    await ctx.each(ours, copy_status)
    await ctx.each(ours, restore_identity)


async def _is_active(ctx: Context) -> bool:
    namespace = await ctx.kube.get(NAMESPACE, ctx.key, metadata_only=True)
    return namespace is not None and not is_terminating(namespace)


async def _compare(
    ctx: Context, bindings: list[Json], *, cached: bool = False
) -> tuple[Selection, dict[str, Json], list[rules.Task]]:
    (selection, clusters), (_, profiles) = await asyncio.gather(
        _select(ctx, bindings, cached=cached), list_profiles(ctx, cached=cached)
    )
    return selection, profiles, rules.tasks(selection, by_name(clusters), profiles, datetime.now(UTC))


async def _select(
    ctx: Context, bindings: list[Json], *, metadata_only: bool = False, cached: bool = False
) -> tuple[Selection, list[Json]]:
    """What the bindings select, and the clusters that were read to find out."""
    bound, undecided = rules.bound_sets(bindings), rules.undecided_sets(bindings)
    if not bound and not undecided:
        return Selection({}, []), []
    sets = await ctx.kube.list(CLUSTER_SET)
    labels = rules.server_side_filter(bound | undecided, sets)
    clusters = await ctx.kube.list(CLUSTER, labels=labels, metadata_only=metadata_only, cached=cached)
    return rules.select(bound, sets, clusters, undecided), clusters


def _faults(selection: Selection, profiles: dict[str, Json]) -> Iterator[_Fault]:
    for cluster_set, error in selection.broken:
        yield cluster_set, "InvalidSelector", f"{error}; no profile is deleted where it is bound"
    for name, cluster in selection.wanted.items():
        if name in profiles and not rules.is_ours(profiles[name]):
            message = "another manager's profile holds this name, so the cluster of that name gets none here"
            yield profiles[name], "NameTaken", message
        elif rules.has_incomplete_claim(cluster):
            message = "a claim without a name or a value is left out of the cluster's profiles"
            yield cluster, "IncompleteClaim", message
        elif rules.has_repeated_claim(cluster):
            yield cluster, "RepeatedClaim", "several claims share a name, and profiles get only the first"


def _doubts(selection: Selection, profiles: dict[str, Json], bindings: list[Json]) -> Iterator[_Fault]:
    """Every new binding is undecided for a moment, so that is a fault only if profiles depend on it."""
    if any(name in profiles and rules.is_ours(profiles[name]) for name in selection.in_doubt):
        undecided = rules.undecided_sets(bindings)
        message = "Bound is absent or Unknown, so its set's profiles are neither created nor deleted"
        for binding in bindings:
            if rules.set_named_by(binding) in undecided:
                yield binding, "BindingUndecided", message
