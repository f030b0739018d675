"""A pass in several steps. A canary's image goes to the stable Deployment after it has baked for a while."""

from dataclasses import dataclass
from datetime import timedelta

from pydantic import Field
from temporalio import workflow

from longwatch import Context, Controller, Done, Gone, KeyWorkflow, Outcome, Right, Settings, Watch
from longwatch.kube import DEPLOYMENT, Json, labels_of

CANARY_OF = "example.com/canary-of"
BAKING = "example.com/baking"


class CanarySettings(Settings):
    bake_time: timedelta = Field(timedelta(minutes=10), description="How long a canary runs on its own.")


@dataclass(frozen=True)
class Promotion:
    """The plan. It stays in the workflow's history, so it holds names and no whole objects."""

    stable: str
    stable_uid: str
    container: str
    image: str
    bake_time: timedelta


@dataclass(frozen=True)
class Finding:
    is_canary: bool
    promotion: Promotion | None = None


@workflow.defn
class CanaryWorkflow(KeyWorkflow):
    async def reconcile(self) -> Outcome:
        found = await self.read(inspect_canary)
        if not found.is_canary:
            return Gone()
        if not found.promotion:
            return Done("nothing to promote")
        await self.write(announce, found.promotion)
        await self.sleep(found.promotion.bake_time, summary="Let the canary bake")
        promoted = await self.write(promote, found.promotion, rereads=True)
        return Done("promoted" if promoted else "not promoted: things changed during the bake")


async def inspect_canary(ctx: Context) -> Finding:
    canary = await ctx.kube.get(DEPLOYMENT, ctx.name, ctx.namespace)
    if not canary or not (name := labels_of(canary).get(CANARY_OF)):
        return Finding(is_canary=False)
    stable = await ctx.kube.get(DEPLOYMENT, name, ctx.namespace)
    if not stable or not is_healthy(canary) or container(stable)["image"] == container(canary)["image"]:
        return Finding(is_canary=True)
    uid, bake_time = stable["metadata"]["uid"], ctx.settings(CanarySettings).bake_time
    return Finding(
        True, Promotion(name, uid, container(stable)["name"], container(canary)["image"], bake_time)
    )


async def announce(ctx: Context, plan: Promotion) -> None:
    patch = {"metadata": {"annotations": {BAKING: plan.image}}}
    await ctx.kube.patch(DEPLOYMENT, plan.stable, ctx.namespace, patch, uid=plan.stable_uid)


async def promote(ctx: Context, plan: Promotion) -> bool:
    # The plan is as old as the wait, so its grounds are read again.
    holds = (await inspect_canary(ctx)).promotion == plan
    patch: Json = {"metadata": {"annotations": {BAKING: None}}}
    if holds:
        patch["spec"] = {
            "template": {"spec": {"containers": [{"name": plan.container, "image": plan.image}]}}
        }
    await ctx.kube.patch(DEPLOYMENT, plan.stable, ctx.namespace, patch, type="strategic", uid=plan.stable_uid)
    return holds


def container(deployment: Json) -> Json:
    first: Json = deployment["spec"]["template"]["spec"]["containers"][0]
    return first


def is_healthy(deployment: Json) -> bool:
    status, wanted = deployment["status"], deployment["spec"]["replicas"]
    current: bool = status.get("observedGeneration") == deployment["metadata"]["generation"]
    return current and all(status.get(n) == wanted for n in ("replicas", "updatedReplicas", "readyReplicas"))


controller = Controller(
    "canary",
    watches=[Watch(DEPLOYMENT, label_selector=CANARY_OF)],
    workflow=CanaryWorkflow,
    steps=[inspect_canary, announce, promote],
    rights=[Right(DEPLOYMENT, "get patch")],
    settings=CanarySettings(),
)
