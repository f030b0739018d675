"""Chooses the version of ClusterProfile: v1alpha2 where the hub serves it, and otherwise v1alpha1."""

from typing import Any

from longwatch import Context
from longwatch.controllers.clusterprofile.rules import PROFILE, PROFILE_V1ALPHA2
from longwatch.kube import Json, Kind, KindMissing, by_name


async def list_profiles(ctx: Context, **options: Any) -> tuple[Kind, dict[str, Json]]:
    """The version that the hub serves, and the namespace's profiles by name. `options` are `Kube.list`'s."""
    try:
        return PROFILE_V1ALPHA2, by_name(await ctx.kube.list(PROFILE_V1ALPHA2, ctx.key, **options))
    except KindMissing:
        return PROFILE, by_name(await ctx.kube.list(PROFILE, ctx.key, **options))


async def served_kind(ctx: Context, name: str) -> Kind:
    """The version to use, found by listing one profile, which need not exist."""
    kind, _ = await list_profiles(ctx, fields={"metadata.name": name}, metadata_only=True)
    return kind


async def needing_v1alpha1(ctx: Context, fields: dict[str, str] | None) -> set[str]:
    """The profiles that have `status.credentialProviders`.

    v1alpha2 lacks that field, so the API server would erase it on any write through that version.
    """
    try:
        profiles = by_name(await ctx.kube.list(PROFILE, ctx.key, fields=fields))
    except KindMissing:
        return set()
    return {name for name, each in profiles.items() if each.get("status", {}).get("credentialProviders")}
