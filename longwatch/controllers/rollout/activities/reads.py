"""The reads that the steps share."""

import asyncio
from collections.abc import Mapping
from datetime import UTC, datetime

from longwatch import Context
from longwatch.controllers.rollout.messages import Visit
from longwatch.controllers.rollout.rules import runs
from longwatch.controllers.rollout.rules.fleet import Cluster
from longwatch.controllers.rollout.rules.forms import FORMS, Form, name_of, node_label
from longwatch.controllers.rollout.rules.objects import Rollout, read_rollout
from longwatch.controllers.rollout.rules.rival import DEPLOYMENT_LABEL, LEASE_NAME, find_rival
from longwatch.controllers.rollout.rules.turns import NodeView
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import (
    DEPLOYMENT,
    JOB,
    LEASE,
    NODE,
    POD,
    Json,
    Kind,
    KindMissing,
    Kube,
    by_name,
    labels_of,
)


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


async def read_current(ctx: Context, visit: Visit) -> Rollout | None:
    """The object, or None if the operation must stop: the object has changed, or NVIDIA's operator runs.

    A wait calls this only when it is about to write. Otherwise it would wake on every status update.
    """
    form = FORMS[visit.form]
    # A list is as current as a get. But since Kubernetes 1.31 the API server need not decode it from etcd.
    by_its_name = ctx.kube.list(form.kind, fields={"metadata.name": visit.rollout})
    found, rival = await asyncio.gather(by_its_name, read_rival(ctx.kube))
    rollout = read_rollout(form, found[0]) if found and not rival else None
    if not rollout or rollout.problem or (rollout.uid, rollout.generation) != (visit.uid, visit.generation):
        return None
    return rollout


async def read_node(ctx: Context, visit: Visit, *, all_pods: bool = True) -> NodeView | None:
    """The node and what runs on it, or None if it is gone."""
    form, namespace = FORMS[visit.form], namespace_of(ctx)

    async def read_jobs() -> list[Json]:
        labels = {form.key("node"): node_label(visit.node)}
        return await ctx.kube.list(JOB, namespace, labels=labels) if form.uses_jobs else []

    node, pods, jobs = await asyncio.gather(
        ctx.kube.get(NODE, visit.node),
        ctx.kube.list(POD, None if all_pods else namespace, fields={"spec.nodeName": visit.node}),
        read_jobs(),
    )
    if node is None:
        return None
    now, stage_pods = datetime.now(UTC), [pod for pod in pods if runs.is_stage_pod(pod, namespace)]
    objects = jobs if form.uses_jobs else stage_pods
    found = [runs.observe(form, run, stage_pods, now) for run in identified(form, objects)]
    others = {run.name for run in found if run.rollout != visit.rollout and run.is_at_work}
    # The pods of the other form's stages count too.
    others |= {
        name_of(pod) for pod in stage_pods if form.key("name") not in labels_of(pod) and runs.is_working(pod)
    }
    return NodeView(node, pods, [run for run in found if run.rollout == visit.rollout], sorted(others), now)


def identified(form: Form, objects: list[Json]) -> list[runs.Run]:
    return [run for obj in objects if (run := runs.identify(form, obj))]


async def list_if_served(kube: Kube, kind: Kind) -> list[Json] | None:
    try:
        return await kube.list(kind)
    except KindMissing:
        return None
