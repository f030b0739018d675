"""A user's controllers, written against 0.1.0. Both releases run this file, so keep it as it is.

Each of their writes creates one more ConfigMap, so that a repeated write shows.
"""

from dataclasses import dataclass
from datetime import timedelta

from pydantic import Field
from temporalio import workflow

from longwatch import Context, Controller, Done, Failed, Gone, KeyWorkflow, Outcome, Right, Settings, Watch
from longwatch.controllers import cordon as stock_cordon
from longwatch.controllers import surge as stock_surge
from longwatch.kube import CONFIG_MAP

# They would share --cooldown, and only surge's may end within a test.
cordon = stock_cordon.configured(cooldown="1h")
surge = stock_surge.configured(cooldown="2s")


class GreeterSettings(Settings):
    greeting: str = Field("Hello", description="The first word.")


async def is_shut(ctx: Context) -> bool:
    """No controller watches the gate, so only a timer can notice that it has opened."""
    return ctx.name in ((await ctx.kube.get(CONFIG_MAP, "gate", ctx.namespace)) or {}).get("data", {})


async def note(ctx: Context, text: str) -> None:
    metadata = {"generateName": "note-", "namespace": ctx.namespace, "labels": {"note": ctx.name}}
    await ctx.kube.create(CONFIG_MAP, {"metadata": metadata, "data": {"text": text}})


async def greet(ctx: Context) -> Outcome:
    found = await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace)
    if not found:
        return Gone()
    if await is_shut(ctx):
        return Failed("the gate is shut", retry_within=timedelta(seconds=3))
    if not found["data"]["who"]:
        await ctx.fault(found, "Nobody", "there is nobody to greet")
        return Done()
    text = f"{ctx.settings(GreeterSettings).greeting}, {found['data']['who']}"
    notes = await ctx.kube.list(CONFIG_MAP, ctx.namespace, labels={"note": ctx.name})
    if text not in [each["data"]["text"] for each in notes]:
        await note(ctx, text)
    return Done()


@dataclass(frozen=True)
class Order:
    who: str


async def read_order(ctx: Context) -> Order | None:
    found = await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace)
    return Order(found["data"]["who"]) if found else None


@workflow.defn
class Baker(KeyWorkflow):
    async def reconcile(self) -> Outcome:
        order = await self.read(read_order)
        if not order:
            return Gone()
        if order != self.recall(Order):
            await self.write(note, f"Began for {order.who}")
            while await self.read(is_shut):
                await self.sleep(timedelta(seconds=3), summary="Bake")
            await self.write(note, f"Baked for {order.who}", rereads=True)
            self.remember(order)
        return Done()


RIGHTS = [Right(CONFIG_MAP, "get list create")]
greeter = Controller(
    "greeter",
    watches=[Watch(CONFIG_MAP, label_selector="greeter")],
    reconcile=greet,
    rights=RIGHTS,
    settings=GreeterSettings(),
)
baker = Controller(
    "baker",
    watches=[Watch(CONFIG_MAP, label_selector="baker")],
    workflow=Baker,
    steps=[read_order, note, is_shut],
    rights=RIGHTS,
)
