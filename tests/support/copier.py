"""A controller of several steps: a ConfigMap with `copies: N` keeps N copies of its `text`."""

from dataclasses import dataclass, field
from datetime import timedelta

from temporalio import workflow

from longwatch import Context, Controller, Gone, KeyWorkflow, Right, Settings, Watch
from longwatch.kube import CONFIG_MAP

SOURCE, COPY_OF = "copier.test/source", "copier.test/copy-of"


class CopierSettings(Settings):
    batch: int = 1000
    concurrency: int = 16


@dataclass
class Plan:
    exists: bool
    text: str = ""
    outdated: list[str] = field(default_factory=list)
    surplus: list[tuple[str, str]] = field(default_factory=list)


async def compare(ctx):
    source = await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace)
    data = source["data"] if source else {"copies": "0", "text": ""}
    wanted = [f"{ctx.name}-{number:03}" for number in range(int(data["copies"]))]
    copies = await ctx.kube.list(CONFIG_MAP, ctx.namespace, labels={COPY_OF: ctx.name})
    texts = {copy["metadata"]["name"]: copy["data"]["text"] for copy in copies}
    uids = {copy["metadata"]["name"]: copy["metadata"]["uid"] for copy in copies}
    outdated = [name for name in wanted if texts.get(name) != data["text"]]
    return Plan(
        bool(source), data["text"], outdated, [item for item in uids.items() if item[0] not in wanted]
    )


async def plan_copies(ctx: Context) -> Plan:
    plan = await compare(ctx)
    plan.outdated = ctx.batch("copies", plan.outdated, key=str, limit=ctx.settings(CopierSettings).batch)
    return plan


async def write_copies(ctx: Context, plan: Plan) -> None:
    async def write(name):
        metadata = {"name": name, "namespace": ctx.namespace, "labels": {COPY_OF: ctx.name}}
        await ctx.kube.apply(CONFIG_MAP, {"metadata": metadata, "data": {"text": plan.text}})

    await ctx.each(plan.outdated, write, concurrency=ctx.settings(CopierSettings).concurrency)


async def delete_copies(ctx: Context, doomed: list[tuple[str, str]]) -> None:
    still = set(doomed) & set((await compare(ctx)).surplus)
    await ctx.each(
        sorted(still), lambda copy: ctx.kube.delete(CONFIG_MAP, copy[0], ctx.namespace, uid=copy[1])
    )


@workflow.defn(name="copier", sandboxed=False)
class Copier(KeyWorkflow):
    async def reconcile(self):
        plan = await self.read(plan_copies)
        if plan.outdated:
            await self.write(write_copies, plan)
        if plan.surplus:
            await self.write(delete_copies, plan.surplus, rereads=True)
        return None if plan.exists else Gone()


# It does not watch its copies, so only the engine can correct a late write.
copier = Controller(
    "copier",
    watches=[Watch(CONFIG_MAP, label_selector=SOURCE, fields=["data"])],
    workflow=Copier,
    steps=[plan_copies, write_copies, delete_copies],
    rights=[Right(CONFIG_MAP, "get list create patch delete")],
    window=timedelta(),
    settings=CopierSettings(),
)
