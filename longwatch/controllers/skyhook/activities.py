"""The skyhook controller's reads and writes."""

import asyncio

from longwatch import Context
from longwatch.controllers.skyhook.rules import (
    KINDS,
    NODEWRIGHT,
    SKYHOOK,
    Announcement,
    Changes,
    Matcher,
    SkyhookPlan,
    event_note,
)
from longwatch.kube import NODE, Json, Kind, KindMissing, by_name, labels_of


async def match_nodes(ctx: Context) -> SkyhookPlan:
    matcher, nodes = await _read(ctx)
    for skyhook, error in matcher.broken:
        await ctx.fault(skyhook, "InvalidSelector", f"{error}; its labels stay as they are")
    outdated = [name for name, node in nodes.items() if matcher.patch(labels_of(node))]
    batch = ctx.batch("nodes", outdated, key=str)
    return SkyhookPlan(
        nodes=len(nodes),
        skyhooks=len(matcher),
        counts=matcher.counts(map(labels_of, nodes.values())),
        relabel=batch,
        more=bool(batch) and batch[-1] != max(outdated),
    )


async def label_nodes(ctx: Context, names: list[str]) -> Changes:
    """Match these nodes again and patch them. Removals need a fresh read, and patches are too big to plan."""
    matcher, nodes = await _read(ctx, {"metadata.name": names[0]} if len(names) == 1 else None)
    patches = {name: matcher.patch(labels_of(nodes[name])) for name in names if name in nodes}

    async def label(name: str) -> None:
        # A resourceVersion would conflict with heartbeats. A label that is stale on arrival wakes a new pass.
        patch = {"metadata": {"labels": patches[name]}}
        await ctx.kube.patch(NODE, name, None, patch, uid=nodes[name]["metadata"]["uid"])

    done = await ctx.each((name for name, patch in patches.items() if patch), label)
    return matcher.changes(patches[name] for name in done)


async def announce_counts(ctx: Context, news: list[Announcement]) -> None:
    async def announce(one: Announcement) -> None:
        metadata = {"name": one.name, "uid": one.uid}
        skyhook = {"apiVersion": KINDS[one.kind].api_version, "kind": one.kind, "metadata": metadata}
        await ctx.kube.post_event(skyhook, "NodesMatched", event_note(one.tally))

    await ctx.each(news, announce)


async def _read(ctx: Context, fields: dict[str, str] | None = None) -> tuple[Matcher, dict[str, Json]]:
    skyhooks, nodewrights, nodes = await asyncio.gather(
        _list_if_served(ctx, SKYHOOK),
        _list_if_served(ctx, NODEWRIGHT),
        ctx.kube.list(NODE, fields=fields, metadata_only=True),
    )
    if skyhooks is None and nodewrights is None:
        raise KindMissing("the server serves neither Skyhooks nor NodeWrights; install one of their CRDs")
    return Matcher(skyhooks or (), nodewrights or ()), by_name(nodes)


async def _list_if_served(ctx: Context, kind: Kind) -> list[Json] | None:
    try:
        return await ctx.kube.list(kind)
    except KindMissing:
        return None
