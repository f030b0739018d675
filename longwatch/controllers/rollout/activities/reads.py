"""The reads that the steps share."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime

from longwatch import Context
from longwatch.controllers.rollout.messages import Visit
from longwatch.controllers.rollout.rules.fleet.plan import Cluster
from longwatch.controllers.rollout.rules.fleet.rival import DEPLOYMENT_LABEL, LEASE_NAME, find_rival
from longwatch.controllers.rollout.rules.node import runs
from longwatch.controllers.rollout.rules.node.admission import as_admitted
from longwatch.controllers.rollout.rules.node.decision import NodeView
from longwatch.controllers.rollout.rules.spec.kinds import FORMS, Form, name_of, node_label
from longwatch.controllers.rollout.rules.spec.objects import Rollout, read_rollout, with_metadata
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import (
    DEPLOYMENT,
    EVENT,
    JOB,
    LEASE,
    NODE,
    POD,
    Json,
    Kind,
    KindMissing,
    Kube,
    by_name,
)

# By revision, the objects whose spec this worker has parsed. A spec changes only with its generation.
_specs: dict[str, Rollout] = {}
_MOST_SPECS = 100


def namespace_of(ctx: Context) -> str:
    return ctx.settings(RolloutSettings).rollout_namespace


async def read_rival(kube: Kube) -> str | None:
    leases, deployments = await asyncio.gather(
        kube.list(LEASE, fields={"metadata.name": LEASE_NAME}, cached=True),
        kube.list(DEPLOYMENT, labels=DEPLOYMENT_LABEL, cached=True),
    )
    return find_rival(leases, deployments, datetime.now(UTC))


async def read_cluster(kube: Kube, settings: RolloutSettings) -> Cluster:
    """Both forms' objects, as far as their CRDs are installed, with the nodes and the unfinished runs."""
    listed = await asyncio.gather(*(list_if_served(kube, form.kind) for form in FORMS.values()))
    objects = {form: found for form, found in zip(FORMS.values(), listed, strict=True) if found is not None}
    rollouts = [read_rollout(form, obj) for form, found in objects.items() for obj in found]

    async def policies(form: Form) -> dict[str, Json]:
        is_needed = any(each.form is form and each.spec.deployment_policy for each in rollouts)
        return by_name((await list_if_served(kube, form.policy_kind) or []) if is_needed else [])

    async def open_runs(form: Form) -> list[runs.Run]:
        # Jobs that succeeded are kept for an hour, and can be thousands.
        fields = "status.successful=0" if form.uses_jobs else None
        found = await kube.list(
            form.runs_as, settings.rollout_namespace, labels=form.key("name"), fields=fields
        )
        return identified(form, found)

    nodes, all_policies, all_runs = await asyncio.gather(
        kube.list(NODE), asyncio.gather(*map(policies, objects)), asyncio.gather(*map(open_runs, objects))
    )
    by_form = dict(zip(objects, all_policies, strict=True)), dict(zip(objects, all_runs, strict=True))
    return Cluster(settings, rollouts, nodes, *by_form)


async def read_runs(
    ctx: Context, rollout: Rollout, node: str | None = None, labels: Mapping[str, str] | None = None
) -> list[runs.Run]:
    """All of an object's runs, or those on one node."""
    form, fields = rollout.form, None
    labels = {form.key("name"): rollout.name, **(labels or {})}
    if node and form.uses_jobs:
        labels[form.key("node")] = node_label(node)
    elif node:
        fields = {"spec.nodeName": node}
    return identified(
        form, await ctx.kube.list(form.runs_as, namespace_of(ctx), labels=labels, fields=fields)
    )


async def read_current(ctx: Context, visit: Visit, node: Json | None) -> Rollout | None:
    """The object, or None if the operation must stop: the object has changed, or NVIDIA's operator runs.

    For a node with an admission only the metadata is read, which shows a pause, an edit or a deletion.
    A wait calls this only when it is about to write. Otherwise it would wake on every status update.
    """
    if node is None:
        return None
    form, known = FORMS[visit.form], _specs.get(visit.revision)
    is_short = bool(known and as_admitted(known, node))
    # A list is as current as a get. But since Kubernetes 1.31 the API server need not decode it from etcd.
    by_its_name = ctx.kube.list(form.kind, fields={"metadata.name": visit.rollout}, metadata_only=is_short)
    found, rival = await asyncio.gather(by_its_name, read_rival(ctx.kube))
    if rival or not found:
        return None
    rollout = (
        with_metadata(known, found[0]["metadata"]) if known and is_short else read_rollout(form, found[0])
    )
    if rollout.problem or rollout.revision != visit.revision:
        return None
    _specs[visit.revision] = replace(rollout, obj=rollout.obj | {"status": None})
    if len(_specs) > _MOST_SPECS:
        del _specs[next(iter(_specs))]
    return as_admitted(rollout, node) or rollout


async def read_node(
    ctx: Context, visit: Visit, *, all_pods: bool = True, cached: bool = False
) -> NodeView | None:
    """The node and what runs on it, or None if it is gone. Nothing may be written from a `cached` view."""
    form, namespace = FORMS[visit.form], namespace_of(ctx)

    async def read_the_node() -> Json | None:
        if not cached:
            return await ctx.kube.get(NODE, visit.node)
        return next(iter(await ctx.kube.list(NODE, fields={"metadata.name": visit.node}, cached=True)), None)

    async def read_jobs() -> list[Json]:
        labels = {form.key("node"): node_label(visit.node)}
        return await ctx.kube.list(JOB, namespace, labels=labels, cached=cached) if form.uses_jobs else []

    node, pods, jobs = await asyncio.gather(
        read_the_node(),
        ctx.kube.list(
            POD, None if all_pods else namespace, fields={"spec.nodeName": visit.node}, cached=cached
        ),
        read_jobs(),
    )
    if node is None:
        return None
    now, stage_pods = datetime.now(UTC), [pod for pod in pods if runs.is_stage_pod(pod, namespace)]
    objects = jobs if form.uses_jobs else stage_pods
    found = [runs.observe(form, run, stage_pods, now) for run in identified(form, objects)]
    found = [await _with_cause(ctx, form, run, stage_pods) if run.not_started else run for run in found]
    others = {run.name for run in found if run.rollout != visit.rollout and run.is_at_work}
    # So do the pods of the other form's stages, and those whose Job has gone with its object.
    known = {name_of(pod) for run in found for pod in runs.attempts_of(form, run, stage_pods)}
    others |= {name_of(pod) for pod in stage_pods if name_of(pod) not in known and runs.is_working(pod)}
    return NodeView(node, pods, [run for run in found if run.rollout == visit.rollout], sorted(others), now)


async def _with_cause(ctx: Context, form: Form, run: runs.Run, pods: list[Json]) -> runs.Run:
    """Why a pod is not made, or gets no sandbox or volume, is only in an Event."""
    about = [run.obj, *runs.attempts_of(form, run, pods)][-1]
    fields = {"regarding.uid": about["metadata"]["uid"], "type": "Warning"}
    events = await ctx.kube.list(EVENT, namespace_of(ctx), fields=fields)
    first = min(events, key=lambda event: event["metadata"]["creationTimestamp"], default=None)
    return replace(run, not_started=f"{run.not_started}: {' '.join(first['note'].split())}") if first else run


def identified(form: Form, objects: list[Json]) -> list[runs.Run]:
    return [run for obj in objects if (run := runs.identify(form, obj))]


async def list_if_served(kube: Kube, kind: Kind, *, metadata_only: bool = False) -> list[Json] | None:
    try:
        return await kube.list(kind, metadata_only=metadata_only)
    except KindMissing:
        return None
