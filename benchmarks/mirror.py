"""A controller shaped like the built-ins, with the least work: it copies one value within a ConfigMap."""

import asyncio
import os
from dataclasses import dataclass

import structlog
from temporalio import workflow

from longwatch import Context, Controller, Done, Gone, KeyWorkflow, Outcome, Right, Watch
from longwatch.kube import CONFIG_MAP

# A value that starts with SLOW is written by an ordinary activity. One that ends in HANG is never written by
# a process that has the variable HANGS, so that a pass is sure to be under way when that process is killed.
SLOW, HANG, HANGS = "slow", "hang", "BENCHMARK_HANGS"
# A process that has this variable waits so many seconds before each write, as if for a slow API.
SLOW_API = "BENCHMARK_SLOW_API"

log = structlog.get_logger()


@dataclass(frozen=True)
class Plan:
    uid: str = ""
    value: str = ""


async def compare(ctx: Context) -> Plan:
    if not (found := await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace)):
        return Plan()
    data = found["data"]
    return Plan(found["metadata"]["uid"], "" if data["wanted"] == data.get("seen") else data["wanted"])


async def copy_value(ctx: Context, plan: Plan) -> None:
    if plan.value.endswith(HANG) and HANGS in os.environ:
        log.info("hanging")
        await asyncio.Event().wait()
    if SLOW_API in os.environ:
        await asyncio.sleep(float(os.environ[SLOW_API]))
    await ctx.kube.patch(CONFIG_MAP, ctx.name, ctx.namespace, {"data": {"seen": plan.value}}, uid=plan.uid)


@workflow.defn(name="benchmarks.mirror", sandboxed=False)
class MirrorWorkflow(KeyWorkflow):
    async def reconcile(self) -> Outcome:
        plan = await self.read(compare, summary="Compare the two values")
        if not plan.uid:
            return Gone()
        if plan.value:
            await self.write(copy_value, plan, slow=plan.value.startswith(SLOW), summary="Copy the value")
        return Done()


controller = Controller(
    "mirror",
    watches=[Watch(CONFIG_MAP, label_selector="mirror", fields=["data.wanted", "data.note"])],
    workflow=MirrorWorkflow,
    steps=[compare, copy_value],
    rights=[Right(CONFIG_MAP, "get patch")],
)
