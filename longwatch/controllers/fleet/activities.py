"""The step of a pass on the hub, and the steps of an operation on one cluster."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from longwatch import Context, OperationStates, StepFailed
from longwatch.controllers.fleet.model import FLEET_ROLLOUT, Delivery, FleetRollout, State
from longwatch.controllers.fleet.rules import member, waves
from longwatch.controllers.fleet.rules.member import News, Soak, Written
from longwatch.controllers.fleet.rules.waves import Target
from longwatch.kube import (
    CLUSTER_PROFILE,
    CLUSTER_PROFILE_V1ALPHA2,
    NODE,
    Invalid,
    Json,
    Kind,
    KindMissing,
    Kube,
    OutOfScope,
    is_terminating,
    parse_duration,
    set_condition,
)

# A soak looks again whenever a node changes, so it rests for a second after listing this many.
_NODES_PER_SECOND_OF_REST = 100


@dataclass(frozen=True)
class Plan:
    """`wanted` is None if that is not known."""

    state: State
    message: str
    wanted: dict[str, Target] | None = None


async def list_profiles(kube: Kube, namespace: str | None) -> list[Json]:
    """One that is being deleted counts as gone."""
    try:
        profiles = await kube.list(CLUSTER_PROFILE_V1ALPHA2, namespace, metadata_only=True)
    except KindMissing:
        profiles = await kube.list(CLUSTER_PROFILE, namespace, metadata_only=True)
    return [each for each in profiles if not is_terminating(each)]


async def advance(ctx: Context, states: OperationStates) -> Plan | None:
    """Record what is done before anything more is wanted, so that the run outlives Temporal's data."""
    fleet = await ctx.kube.get(FLEET_ROLLOUT, ctx.name, ctx.namespace, model=FleetRollout)
    if not fleet or fleet.metadata.deletion_timestamp:
        return None
    stored, profiles = fleet.status, await list_profiles(ctx.kube, ctx.namespace)
    try:
        ctx.cluster(ctx.key)  # This only checks that the namespace is served.
        status, wanted = waves.advance(fleet, profiles, states)
    except (ValueError, OutOfScope) as error:
        status, wanted = stored.model_copy(update={"state": "invalid", "message": str(error)}), None
    generation, reason = fleet.metadata.generation, status.state.title().replace("-", "")
    is_ready, now = status.state == "complete", datetime.now(UTC)
    ready = set_condition(
        stored.conditions, "Ready", is_ready, reason, status.message, now=now, observed_generation=generation
    )
    new: Json = status.model_dump(mode="json", by_alias=True) | {
        "observedGeneration": generation,
        "conditions": ready,
    }
    if new != stored.model_dump(mode="json", by_alias=True):
        # A merge patch removes an entry of a map only with a null.
        new["deliveries"] = dict.fromkeys(stored.deliveries) | new["deliveries"]
        version = fleet.metadata.resource_version
        await ctx.kube.patch(
            FLEET_ROLLOUT,
            ctx.name,
            ctx.namespace,
            {"status": new},
            subresource="status",
            resource_version=version,
        )
    if status.state in ("invalid", "waiting"):
        await ctx.fault(fleet, "SpecInvalid" if wanted is None else "WaveEmpty", status.message)
    return Plan(status.state, status.message, wanted)


async def deliver(ctx: Context, target: Target) -> Written | None:
    """A cluster can be out of reach for long, so each attempt asks whether it is still its turn."""
    cluster = ctx.cluster(f"{ctx.namespace}/{target.cluster}")
    fleet = await ctx.kube.get(FLEET_ROLLOUT, ctx.name, ctx.namespace, model=FleetRollout)
    if not fleet or not waves.is_its_turn(fleet, target):
        ctx.waiting_for("its wave to be under way")
        return None
    template = fleet.spec.template
    with _final():
        kind, name = member.check_template(template), template["metadata"]["name"]
    # If Temporal has lost the operation, writing again would undo an edit or a deletion on the cluster.
    delivery = fleet.status.deliveries.get(target.cluster)
    if not delivery or delivery.receipt != target.receipt:
        owner = member.owner_of(await ctx.kube.cluster_uid(), ctx.key)
        metadata = (await _write(cluster, kind, template, owner))["metadata"]
        delivery = Delivery(
            receipt=target.receipt,
            uid=metadata["uid"],
            generation=metadata["generation"],
            had_finalizer=bool(metadata.get("finalizers")),
        )
        patch = {"status": {"deliveries": {target.cluster: delivery.model_dump(by_alias=True)}}}
        await ctx.kube.patch(FLEET_ROLLOUT, ctx.name, ctx.namespace, patch, subresource="status")
    return Written(kind, name, delivery.uid, delivery.generation, delivery.had_finalizer)


async def _write(cluster: Kube, kind: Kind, template: Json, owner: str) -> Json:
    name = template["metadata"]["name"]
    with _final():
        body = member.manifest(template, owner, current := await cluster.get(kind, name, metadata_only=True))
        written = await cluster.apply(kind, body)
    if current:
        # An apply keeps what others have added to the spec, such as a narrower selector.
        whole = [{"op": "replace", "path": "/spec", "value": template["spec"]}]
        written = await cluster.patch(kind, name, None, whole, type="json", uid=written["metadata"]["uid"])
    return written


async def ended(ctx: Context, target: Target, written: Written) -> News | None:
    cluster, obj = await _object(ctx, target, written)
    ctx.waiting_for(member.progress(obj))
    erroring = f"{written.kind.group}/status_{written.name}=erroring"
    labels = ",".join(filter(None, (erroring, str(member.selector_of(obj)))))
    nodes = await cluster.list(NODE, labels=labels, metadata_only=True)
    with _final():
        return member.news_of(obj, nodes)


async def has_passed(ctx: Context, target: Target, written: Written, news: News) -> bool:
    now = await ended(ctx, target, written)
    return not now or now.state != news.state


async def begin_soak(ctx: Context, target: Target, written: Written) -> Soak | None:
    fleet = await ctx.kube.get(FLEET_ROLLOUT, ctx.name, ctx.namespace, model=FleetRollout)
    if not (wave := fleet and waves.wave_of(fleet, target)):
        ctx.waiting_for("the FleetRollout, which has changed or is invalid")
        return None
    seconds = parse_duration(wave.soak).total_seconds()
    return member.begin_soak(seconds, await _nodes(ctx, target, written) if seconds else [])


async def count_healthy(ctx: Context, target: Target, written: Written, soak: Soak) -> int:
    nodes = await _nodes(ctx, target, written)
    with _final():
        member.check_healthy(soak, written.kind, nodes)
    return len(nodes)


async def keep_checking(ctx: Context, target: Target, written: Written, soak: Soak) -> bool:
    """It is never true, so it raises or its wait times out."""
    await asyncio.sleep(await count_healthy(ctx, target, written, soak) / _NODES_PER_SECOND_OF_REST)
    ctx.waiting_for("the soak to end")
    return False


async def _object(ctx: Context, target: Target, written: Written) -> tuple[Kube, Json]:
    cluster = ctx.cluster(f"{ctx.namespace}/{target.cluster}")
    obj = await cluster.get(written.kind, written.name)
    with _final():
        return cluster, member.check_unchanged(obj, written)


async def _nodes(ctx: Context, target: Target, written: Written) -> list[Json]:
    cluster, obj = await _object(ctx, target, written)
    return await cluster.list(NODE, labels=member.selector_of(obj))


@contextmanager
def _final() -> Iterator[None]:
    """What the rules or the member refuse fails the operation, briefly, since a pass sees a short error."""
    try:
        yield
    except ValueError as error:
        raise StepFailed(str(error)) from None
    except Invalid as error:
        raise StepFailed(error.message) from None
