"""The cordon controller's reads and writes."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime

from longwatch import Context
from longwatch.controllers.cordon import rules
from longwatch.controllers.cordon.rules import CordonPlan, Eviction, PodToMark
from longwatch.controllers.eviction import (
    ENABLE,
    EVICTION_AUTOSCALER,
    DrainSettings,
    is_displaced,
    is_draining,
    read_switch,
)
from longwatch.kube import (
    NAMESPACE,
    NODE,
    POD,
    POD_DISRUPTION_BUDGET,
    Conflict,
    InvalidSelector,
    Json,
    NotFound,
    Selector,
    is_terminating,
    timestamp,
)


async def match_pods(ctx: Context) -> CordonPlan:
    """Find the node's pods that an EvictionAutoScaler covers, in two rounds of concurrent reads."""
    settings = ctx.settings(DrainSettings)
    node, on_node = await asyncio.gather(
        ctx.kube.get(NODE, ctx.name),
        # The API server's cache has an index by node. It may lag, but the next pass catches up.
        ctx.kube.list(POD, fields={"spec.nodeName": ctx.name}, cached=True),
    )
    if not node or not is_draining(node, settings):
        return CordonPlan()
    by_namespace: dict[str, list[Json]] = defaultdict(list)
    for pod in on_node:
        if is_displaced(pod, node, settings):
            by_namespace[pod["metadata"]["namespace"]].append(pod)
    matched: list[Json] = []
    evictions: list[Eviction] = []

    async def match_in(namespace: str) -> None:
        uids, selectors = await _autoscalers(ctx, namespace)
        for name, pods in rules.match_pods(by_namespace[namespace], selectors).items():
            matched.extend(pods)
            evictions.append(Eviction(namespace, name, uids[name], pods[-1]["metadata"]["name"]))

    await ctx.each(by_namespace, match_in)
    unmarked = [_to_mark(pod) for pod in matched if rules.needs_condition(pod)]
    return CordonPlan(
        cordoned=True,
        cooldown=settings.cooldown.total_seconds(),
        matched=len(matched),
        pods=ctx.batch("pods", unmarked, key=lambda pod: pod.uid),
        evictions=ctx.batch("evictions", evictions, key=lambda eviction: eviction.uid),
    )


async def mark_pods(ctx: Context, pods: list[PodToMark]) -> int:
    """Set DisruptionTarget on the pods, and return how many were skipped because they had changed.

    Pods often change during a drain. Raising that conflict would restart the pass, which would then write
    every EvictionAutoScaler a second time.
    """
    patch = {"status": {"conditions": [rules.disruption_condition(datetime.now(UTC))]}}
    changed = []

    async def mark(pod: PodToMark) -> None:
        try:
            # The precondition keeps us from replacing a condition that someone has set since the read.
            await ctx.kube.patch(
                POD,
                pod.name,
                pod.namespace,
                patch,
                type="strategic",
                subresource="status",
                uid=pod.uid,
                resource_version=pod.resource_version,
            )
        except (Conflict, NotFound):
            changed.append(pod)

    await ctx.each(pods, mark)
    return len(changed)


async def record_evictions(ctx: Context, evictions: list[Eviction]) -> None:
    async def record(eviction: Eviction) -> None:
        last = {"podName": eviction.pod, "evictionTime": timestamp(datetime.now(UTC))}
        patch = {"spec": {"lastEviction": last}}
        # If it was deleted or replaced, that event causes another pass.
        with suppress(Conflict, NotFound):
            await ctx.kube.patch(
                EVICTION_AUTOSCALER, eviction.name, eviction.namespace, patch, uid=eviction.uid
            )

    await ctx.each(evictions, record)


async def _autoscalers(ctx: Context, name: str) -> tuple[dict[str, str], dict[str, Selector]]:
    """The uids of a namespace's EvictionAutoScalers, and the selectors of their budgets, both by name."""
    autoscalers, namespace, budgets = await asyncio.gather(
        ctx.kube.list(EVICTION_AUTOSCALER, name, metadata_only=True),
        ctx.kube.get(NAMESPACE, name, metadata_only=True),
        ctx.kube.list(POD_DISRUPTION_BUDGET, name),
    )
    uids = {a["metadata"]["name"]: a["metadata"]["uid"] for a in autoscalers if not is_terminating(a)}
    selectors: dict[str, Selector] = {}
    if uids and namespace and await _is_enabled(ctx, namespace):
        for budget in budgets:
            if budget["metadata"]["name"] in uids:
                try:
                    selectors[budget["metadata"]["name"]] = Selector.parse(budget["spec"].get("selector"))
                except InvalidSelector as error:
                    await ctx.fault(budget, "InvalidSelector", str(error))
    return uids, selectors


async def _is_enabled(ctx: Context, namespace: Json) -> bool:
    try:
        return read_switch(namespace, ENABLE) is not False
    except ValueError as error:
        await ctx.fault(namespace, "InvalidAnnotation", str(error))
        return False


def _to_mark(pod: Json) -> PodToMark:
    metadata = pod["metadata"]
    return PodToMark(metadata["namespace"], metadata["name"], metadata["uid"], metadata["resourceVersion"])
