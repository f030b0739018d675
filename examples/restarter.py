"""A pass in two steps. When a labelled ConfigMap changes, the Deployments that name it are restarted."""

import hashlib
import json
from dataclasses import dataclass

from temporalio import workflow

from longwatch import Context, Controller, Done, Gone, KeyWorkflow, Outcome, Right, Watch
from longwatch.kube import CONFIG_MAP, DEPLOYMENT, annotations_of, labels_of

# A ConfigMap opts in with this label. On a Deployment, the label's value is the name of the ConfigMap.
CONFIG = "example.com/config"
DIGEST = "example.com/config-digest"


@dataclass(frozen=True)
class Restart:
    """Part of the plan. It stays in the workflow's history, so it holds names and no whole objects."""

    name: str
    uid: str
    digest: str


@workflow.defn
class RestarterWorkflow(KeyWorkflow):
    async def reconcile(self) -> Outcome:
        outdated = await self.read(find_outdated)
        if outdated is None:
            return Gone()
        if outdated:
            await self.write(restart, outdated, summary="Restart Deployments")
        return Done(f"restarted: {len(outdated)}")


async def find_outdated(ctx: Context) -> list[Restart] | None:
    config = await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace)
    if not config or CONFIG not in labels_of(config):
        return None
    digest = hashlib.sha256(json.dumps(config.get("data"), sort_keys=True).encode()).hexdigest()[:16]
    return [
        Restart(found["metadata"]["name"], found["metadata"]["uid"], digest)
        for found in await ctx.kube.list(DEPLOYMENT, ctx.namespace, labels={CONFIG: ctx.name})
        if annotations_of(found["spec"]["template"]).get(DIGEST) != digest
    ]


async def restart(ctx: Context, plan: list[Restart]) -> None:
    async def patch(one: Restart) -> None:
        change = {"spec": {"template": {"metadata": {"annotations": {DIGEST: one.digest}}}}}
        await ctx.kube.patch(DEPLOYMENT, one.name, ctx.namespace, change, uid=one.uid)

    await ctx.each(plan, patch)


controller = Controller(
    "restarter",
    watches=[Watch(CONFIG_MAP, label_selector=CONFIG, fields=["data"])],
    workflow=RestarterWorkflow,
    steps=[find_outdated, restart],
    rights=[Right(CONFIG_MAP, "get"), Right(DEPLOYMENT, "list patch")],
)
