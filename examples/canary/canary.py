"""A small operation. A canary's image goes to the stable Deployment after it has baked for a while."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from pydantic import Field
from temporalio import workflow

from longwatch import Context, Controller, Done, Gone, KeyWorkflow, Operation, Outcome, Right, Settings, Watch
from longwatch.kube import DEPLOYMENT, Conflict, Json, NotFound, labels_of

CANARY_OF = "example.com/canary-of"
BAKING = "example.com/baking"


class CanarySettings(Settings):
    bake_time: timedelta = Field(timedelta(minutes=10), description="How long a canary runs on its own.")


@dataclass(frozen=True)
class Promotion:
    """The operation's input. It stays in the history, so it holds names and no whole objects."""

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
class Promote(Operation[Promotion]):
    async def perform(self, promotion: Promotion) -> None:
        try:
            await self.write(announce, promotion)
            await self.sleep(promotion.bake_time, summary="Let the canary bake")
            await self.write(promote, promotion)
        finally:
            await self.write(withdraw_announcement, promotion)


@workflow.defn
class CanaryWorkflow(KeyWorkflow):
    async def reconcile(self) -> Outcome:
        found = await self.read(inspect_canary)
        if not found.is_canary:
            return Gone()
        # The item is the stable Deployment, so two canaries of it take turns.
        namespace = self.key.partition("/")[0]
        wanted = {f"{namespace}/{found.promotion.stable}": found.promotion} if found.promotion else {}
        # A canary that turns unhealthy is no longer wanted, which ends its bake.
        states = await self.operate(Promote, wanted, limit=1, cancel_unwanted=True)
        return Done("baking" if states.running else "nothing to promote")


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


async def announce(ctx: Context, promotion: Promotion) -> None:
    await patch_stable(ctx, promotion, {"metadata": {"annotations": {BAKING: promotion.image}}})


async def promote(ctx: Context, promotion: Promotion) -> None:
    # The input is as old as the bake, so the step checks that it still holds.
    if (await inspect_canary(ctx)).promotion == promotion:
        pod = {"containers": [{"name": promotion.container, "image": promotion.image}]}
        await patch_stable(ctx, promotion, {"spec": {"template": {"spec": pod}}})


async def withdraw_announcement(ctx: Context, promotion: Promotion) -> None:
    await patch_stable(ctx, promotion, {"metadata": {"annotations": {BAKING: None}}})


async def patch_stable(ctx: Context, promotion: Promotion, patch: Json) -> None:
    # A Deployment that was deleted or replaced has nothing of ours on it.
    with suppress(Conflict, NotFound):
        await ctx.kube.patch(
            DEPLOYMENT, promotion.stable, ctx.namespace, patch, type="strategic", uid=promotion.stable_uid
        )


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
    operations=[Promote],
    steps=[inspect_canary, announce, promote, withdraw_announcement],
    rights=[Right(DEPLOYMENT, "get patch")],
    settings=CanarySettings(),
)
