"""The cordon controller's reads and writes."""

from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime

from longwatch import Context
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
from longwatch.rules import cordon as rules
from longwatch.rules.cordon import CordonPlan, Eviction, PodToMark
from longwatch.rules.eviction import EVICTION_AUTOSCALER, CooldownSettings, is_drained, opted_in


async def match_pods(ctx: Context) -> CordonPlan:
    if not rules.is_cordoned(await ctx.kube.get(NODE, ctx.name)):
        return CordonPlan()
    by_namespace: dict[str, list[Json]] = defaultdict(list)
    # From the server's cache, which has an index by node: the list only adds work, and is repeated.
    for pod in await ctx.kube.list(POD, fields={"spec.nodeName": ctx.name}, cached=True):
        if is_drained(pod):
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
        cooldown=ctx.settings(CooldownSettings).cooldown.total_seconds(),
        matched=len(matched),
        pods=ctx.batch("pods", unmarked, key=lambda pod: pod.uid),
        evictions=ctx.batch("evictions", evictions, key=lambda eviction: eviction.uid),
    )


async def mark_pods(ctx: Context, pods: list[PodToMark]) -> int:
    """Returns how many had changed since the read, as pods often do in a drain.

    Letting that begin the pass again would write every EvictionAutoScaler again too.
    """
    patch = {"status": {"conditions": [rules.disruption_condition(datetime.now(UTC))]}}
    changed = []

    async def mark(pod: PodToMark) -> None:
        try:
            # The version guards a true condition that someone else has set since the read.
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
        # One that went or was replaced wakes another pass.
        with suppress(Conflict, NotFound):
            await ctx.kube.patch(
                EVICTION_AUTOSCALER, eviction.name, eviction.namespace, patch, uid=eviction.uid
            )

    await ctx.each(evictions, record)


async def _autoscalers(ctx: Context, namespace: str) -> tuple[dict[str, str], dict[str, Selector]]:
    """By name: the uid of each autoscaler, and the selector of each that is in force."""
    autoscalers = await ctx.kube.list(EVICTION_AUTOSCALER, namespace, metadata_only=True)
    uids = {a["metadata"]["name"]: a["metadata"]["uid"] for a in autoscalers if not is_terminating(a)}
    selectors: dict[str, Selector] = {}
    if uids and await _is_enabled(ctx, namespace):
        for budget in await ctx.kube.list(POD_DISRUPTION_BUDGET, namespace):
            if budget["metadata"]["name"] in uids:
                try:
                    selectors[budget["metadata"]["name"]] = Selector.parse(budget["spec"].get("selector"))
                except InvalidSelector as error:
                    await ctx.fault(budget, "InvalidSelector", str(error))
    return uids, selectors


async def _is_enabled(ctx: Context, name: str) -> bool:
    namespace = await ctx.kube.get(NAMESPACE, name, metadata_only=True)
    if not namespace:
        return False
    try:
        return opted_in(namespace) is not False
    except ValueError as error:
        await ctx.fault(namespace, "InvalidAnnotation", str(error))
        return False


def _to_mark(pod: Json) -> PodToMark:
    metadata = pod["metadata"]
    return PodToMark(metadata["namespace"], metadata["name"], metadata["uid"], metadata["resourceVersion"])
