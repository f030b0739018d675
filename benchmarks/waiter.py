"""A controller whose operations each wait for a ConfigMap of their own, and then create another."""

from datetime import timedelta

from temporalio import workflow

from longwatch import Context, Controller, Done, KeyWorkflow, Operation, Right, Watch
from longwatch.kube import CONFIG_MAP

WANTS = "benchmark.longwatch/wants"


async def read_wants(ctx: Context) -> tuple[dict[str, str], int]:
    data = ((await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace)) or {})["data"]
    items = (f"{ctx.name}-{number}" for number in range(int(data["items"])))
    return {item: item for item in items}, int(data["limit"])


async def gate_exists(ctx: Context, item: str) -> bool:
    return bool(await ctx.kube.get(CONFIG_MAP, f"gate-{item}", ctx.namespace))


async def pass_gate(ctx: Context, item: str) -> None:
    await ctx.kube.apply(CONFIG_MAP, {"metadata": {"name": f"passed-{item}", "namespace": ctx.namespace}})


@workflow.defn
class Wait(Operation[str]):
    async def perform(self, item: str) -> None:
        await self.until(gate_exists, item, timeout=timedelta(hours=1))
        await self.write(pass_gate, item)


@workflow.defn
class Waiter(KeyWorkflow):
    async def reconcile(self) -> Done:
        wanted, limit = await self.read(read_wants)
        states = await self.operate(Wait, wanted, limit=limit, progress=False)
        return Done(f"{len(states.running)} running, {len(states.done)} done")


controller = Controller(
    "waiter",
    watches=[Watch(CONFIG_MAP, label_selector=WANTS)],
    workflow=Waiter,
    operations=[Wait],
    steps=[read_wants, gate_exists, pass_gate],
    rights=[Right(CONFIG_MAP, "get create patch")],
)
