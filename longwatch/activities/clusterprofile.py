"""The clusterprofile controller's reads and writes."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime

from longwatch import Context
from longwatch.kube import NAMESPACE, Json, by_name, is_terminating
from longwatch.rules import clusterprofile as rules
from longwatch.rules.clusterprofile import (
    BINDING,
    CLUSTER,
    CLUSTER_SET,
    PROFILE,
    NewProfile,
    OldProfile,
    ProfilePlan,
    Selection,
)


async def plan_profiles(ctx: Context, try_cache: bool = False) -> ProfilePlan:
    if not await _is_active(ctx):
        return ProfilePlan(gone="the namespace is missing or terminating")
    bindings = await ctx.kube.list(BINDING, ctx.key)
    if try_cache and rules.bound_sets(bindings):
        selection, profiles, tasks = await _compare(ctx, bindings, cached=True)
        plan = rules.provisional_plan(len(selection.wanted), tasks)
        if plan and not any(_faults(selection, profiles)):
            return plan
    selection, profiles, tasks = await _compare(ctx, bindings)
    if not bindings and not any(map(rules.is_ours, profiles.values())):
        return ProfilePlan(gone="the namespace has no binding and no profile of ours")
    faults = list(_faults(selection, profiles))
    for fault in faults:
        await ctx.fault(*fault)
    batch = ctx.batch("profiles", tasks, key=rules.turn, limit=rules.batch_limit(tasks))
    return replace(rules.plan_of(len(selection.wanted), batch), faulty=bool(faults))


async def create_profiles(ctx: Context, profiles: list[NewProfile]) -> None:
    # A name taken since the read begins the pass again, which then sees whose profile it is.
    await ctx.each(profiles, lambda profile: ctx.kube.create(PROFILE, rules.manifest(ctx.key, profile)))


async def delete_profiles(ctx: Context, profiles: list[OldProfile]) -> None:
    if not await _is_active(ctx):
        return
    selection, _ = await _select(ctx, await ctx.kube.list(BINDING, ctx.key), metadata_only=True)
    await ctx.each(
        (profile for profile in profiles if selection.drops(profile.name)),
        lambda profile: ctx.kube.delete(PROFILE, profile.name, ctx.key, uid=profile.uid),
    )


async def update_profiles(ctx: Context, names: list[str]) -> None:
    """Reads what it copies, since claims and messages are too large for a plan."""
    only = {"metadata.name": names[0]} if len(names) == 1 else None
    clusters, profiles = map(
        by_name,
        await asyncio.gather(
            ctx.kube.list(CLUSTER, fields=only), ctx.kube.list(PROFILE, ctx.key, fields=only)
        ),
    )
    ours = [name for name in names if name in clusters and name in profiles and rules.is_ours(profiles[name])]

    async def copy_status(name: str) -> None:
        if patch := rules.status_patch(profiles[name], clusters[name], datetime.now(UTC)):
            # The patch replaces the list of conditions, so the version guards other writers' entries.
            uid, version = (profiles[name]["metadata"][part] for part in ("uid", "resourceVersion"))
            await ctx.kube.patch(
                PROFILE, name, ctx.key, patch, subresource="status", uid=uid, resource_version=version
            )

    async def restore_identity(name: str) -> None:
        if patch := rules.identity_patch(profiles[name], clusters[name]):
            await ctx.kube.patch(PROFILE, name, ctx.key, patch, uid=profiles[name]["metadata"]["uid"])

    # Apart, so that neither failing holds the other back.
    await ctx.each(ours, copy_status)
    await ctx.each(ours, restore_identity)


async def _is_active(ctx: Context) -> bool:
    namespace = await ctx.kube.get(NAMESPACE, ctx.key, metadata_only=True)
    return namespace is not None and not is_terminating(namespace)


async def _compare(
    ctx: Context, bindings: list[Json], *, cached: bool = False
) -> tuple[Selection, dict[str, Json], list[rules.Task]]:
    (selection, clusters), listed = await asyncio.gather(
        _select(ctx, bindings, cached=cached), ctx.kube.list(PROFILE, ctx.key, cached=cached)
    )
    profiles = by_name(listed)
    return selection, profiles, rules.tasks(selection, by_name(clusters), profiles, datetime.now(UTC))


async def _select(
    ctx: Context, bindings: list[Json], *, metadata_only: bool = False, cached: bool = False
) -> tuple[Selection, list[Json]]:
    """What the bindings select, and the clusters that were read to find out."""
    bound = rules.bound_sets(bindings)
    if not bound:
        return Selection({}, []), []
    sets = await ctx.kube.list(CLUSTER_SET)
    labels = rules.server_side_filter(bound, sets)
    clusters = await ctx.kube.list(CLUSTER, labels=labels, metadata_only=metadata_only, cached=cached)
    return rules.select(bound, sets, clusters), clusters


def _faults(selection: Selection, profiles: dict[str, Json]) -> Iterator[tuple[Json, str, str]]:
    for cluster_set, error in selection.broken:
        yield cluster_set, "InvalidSelector", f"{error}; no profile is deleted where it is bound"
    for name, cluster in selection.wanted.items():
        if name in profiles and not rules.is_ours(profiles[name]):
            message = "another manager's profile holds this name, so the cluster of that name gets none here"
            yield profiles[name], "NameTaken", message
        elif rules.has_incomplete_claim(cluster):
            message = "a claim without a name or a value is left out of the cluster's profiles"
            yield cluster, "IncompleteClaim", message
