"""The skyhook controller's reads and writes."""

import asyncio

from longwatch import Context
from longwatch.kube import NODE, Json, by_name, labels_of
from longwatch.rules.skyhook import SKYHOOK, Announcement, Changes, Matcher, SkyhookPlan, event_note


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
    """Matches again: it removes labels too, and every label of every node would not fit in a plan."""
    matcher, nodes = await _read(ctx, {"metadata.name": names[0]} if len(names) == 1 else None)
    patches = {name: matcher.patch(labels_of(nodes[name])) for name in names if name in nodes}

    async def label(name: str) -> None:
        # A version would conflict with heartbeats. A label that lands out of date wakes another pass.
        patch = {"metadata": {"labels": patches[name]}}
        await ctx.kube.patch(NODE, name, None, patch, uid=nodes[name]["metadata"]["uid"])

    done = await ctx.each((name for name, patch in patches.items() if patch), label)
    return matcher.changes(patches[name] for name in done)


async def announce_counts(ctx: Context, news: list[Announcement]) -> None:
    async def announce(one: Announcement) -> None:
        metadata = {"name": one.name, "uid": one.uid}
        skyhook = {"apiVersion": SKYHOOK.api_version, "kind": SKYHOOK.name, "metadata": metadata}
        await ctx.kube.post_event(skyhook, "NodesMatched", event_note(one.tally))

    await ctx.each(news, announce)


async def _read(ctx: Context, fields: dict[str, str] | None = None) -> tuple[Matcher, dict[str, Json]]:
    skyhooks, nodes = await asyncio.gather(
        ctx.kube.list(SKYHOOK), ctx.kube.list(NODE, fields=fields, metadata_only=True)
    )
    return Matcher(skyhooks), by_name(nodes)
