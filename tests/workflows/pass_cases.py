"""Passes that meet failures, conflicts and long waits. Their histories are recorded, so keep their steps."""

import asyncio
from datetime import timedelta

from temporalio import workflow

from longwatch import Context, KeyWorkflow
from longwatch.kube import CONFIG_MAP

HOUR = timedelta(hours=1)
# The steps of the current test, in order. A step named in `faults` meets that fault once.
done, faults = [], {}


async def act(ctx: Context, what: str) -> None:
    match faults.pop(what, None):
        case "error":
            raise RuntimeError(f"could not {what}")
        case "conflict":
            await ctx.kube.patch(CONFIG_MAP, ctx.name, ctx.namespace, {}, resource_version="1")
        case asyncio.Event() as gate:
            try:
                await gate.wait()
            except asyncio.CancelledError:
                done.append(f"cancelled {what}")
                raise
    done.append(what)


async def look(ctx: Context, what: str) -> str:
    done.append(what)
    return what


async def annotate(ctx: Context, plan: str) -> None:
    await ctx.kube.patch(CONFIG_MAP, ctx.name, ctx.namespace, {"data": {"plan": plan}})
    done.append(f"wrote {plan}")


@workflow.defn(sandboxed=False)
class Cases(KeyWorkflow):
    async def reconcile(self):
        await getattr(self, self.key.rpartition("/")[2])()

    async def do(self, what):
        await self.write(act, what, rereads=True)

    async def hosts(self):
        turn = asyncio.Semaphore(1)

        async def patch_host(host):
            async with turn:
                await self.do(f"stop {host}")
                await self.sleep(timedelta(milliseconds=100))
                await self.do(f"start {host}")

        await asyncio.gather(*map(patch_host, "abc"))

    async def group(self):
        async with asyncio.TaskGroup() as group:
            group.create_task(self.do("hang"))
            group.create_task(self.do("fail"))

    async def slowgroup(self):
        async def fail():
            await self.sleep(timedelta(milliseconds=100))
            await self.do("fail")

        async with asyncio.TaskGroup() as group:
            group.create_task(self.write(act, "hang", rereads=True, slow=True))
            group.create_task(fail())

    async def alerts(self):
        await self.do("silence")
        try:
            await self.do("resize")
        finally:
            await self.do("restore")

    async def ticket(self):
        await self.do("open")
        await self.sleep(timedelta(milliseconds=100))
        await self.do("resize")

    async def taint(self):
        try:
            await self.sleep(HOUR)
        finally:
            await self.do("remove taint")
            await self.do("release lease")

    async def soak(self):
        self.remember({"soaks": (self.recall(dict) or {}).get("soaks", 0) + 1})
        await self.do("begin")
        try:
            await self.sleep(timedelta(seconds=4))
        finally:
            await self.do("end")

    async def shards(self):
        await self.do("rotate")
        await self.sleep(timedelta(milliseconds=100))
        for shard in range(30):
            await self.read(look, f"shard {shard}")

    async def zones(self):
        for zone in range(3):
            await self.do(f"shift {zone}")

    async def patient(self):
        await self.sleep(HOUR)

    async def aged(self):
        plan = await self.read(look, "plan")
        await self.sleep(timedelta(seconds=1.5))
        fresh = await self.read(look, "other")
        await self.write(annotate, fresh)
        await self.write(annotate, plan)
