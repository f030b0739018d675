"""Three kinds of operation that hold ConfigMaps, and note it if another one writes to theirs meanwhile."""

import json
from datetime import timedelta

from temporalio import workflow

from longwatch import Context, Controller, Done, KeyWorkflow, Operation, Right, Watch
from longwatch.kube import CONFIG_MAP

PLAN, CLASH = "contenders.test/plan", "contenders.test/clash"


async def read_plan(ctx: Context) -> dict[str, dict[str, list[str]]]:
    return json.loads((await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace))["data"]["plan"])


async def sign(ctx: Context, name: str, item: str) -> None:
    await ctx.kube.patch(CONFIG_MAP, name, ctx.namespace, {"data": {"user": item}})


async def check(ctx: Context, name: str, item: str) -> None:
    user = (await ctx.kube.get(CONFIG_MAP, name, ctx.namespace))["data"]["user"]
    if user != item:
        metadata = {"generateName": "clash-", "namespace": ctx.namespace, "labels": {CLASH: ""}}
        await ctx.kube.create(CONFIG_MAP, {"metadata": metadata, "data": {item: user}})


async def use(operation, names):
    async with operation.holding(CONFIG_MAP, names[0], operation.key.partition("/")[0]):
        await operation.write(sign, names[0], operation.item)
        await (use(operation, names[1:]) if names[1:] else operation.sleep(timedelta(milliseconds=100)))
        await operation.write(check, names[0], operation.item)


@workflow.defn(sandboxed=False)
class Upgrade(Operation[list[str]]):
    async def perform(self, names: list[str]) -> None:
        await use(self, names)


@workflow.defn(sandboxed=False)
class Backup(Upgrade):
    pass


@workflow.defn(sandboxed=False)
class Failover(Upgrade):
    pass


KINDS = [Upgrade, Backup, Failover]


@workflow.defn(sandboxed=False)
class Contest(KeyWorkflow):
    async def reconcile(self):
        plan, running, done, failed = await self.read(read_plan), [], [], {}
        for kind in KINDS:
            states = await self.operate(
                kind, plan[kind.__name__], limit=6, count_failed=False, progress=False
            )
            running += [(kind.__name__, item) for item in states.running]
            done, failed = done + states.done, failed | states.failed
        self.remember({"running": running, "done": done, "failed": failed})
        return Done()


def _controller(name):
    return Controller(
        "contest",
        watches=[Watch(CONFIG_MAP, label_selector=f"{PLAN}={name}")],
        workflow=Contest,
        operations=KINDS,
        rights=[Right(CONFIG_MAP, "get create patch")],
        window=timedelta(milliseconds=200),
    )


east, west = _controller("east"), _controller("west")
