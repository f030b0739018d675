"""A controller that copies each ConfigMap to the cluster that it names, and one that waits for an answer."""

from temporalio import workflow

from longwatch import Context, Controller, KeyWorkflow, Operation, Right, Watch
from longwatch.kube import CONFIG_MAP, Json

LABEL = "tests.longwatch/for-a-member"
_WATCHES = [Watch(CONFIG_MAP, fields=["data"], label_selector=LABEL)]


async def copy(ctx):
    if source := await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace):
        body = {
            "metadata": {"name": f"{ctx.namespace}-{ctx.name}", "namespace": "default"},
            "data": source["data"],
        }
        await ctx.cluster(source["data"]["cluster"]).apply(CONFIG_MAP, body, only_if_changed=True)


copier = Controller("copier", watches=_WATCHES, reconcile=copy, rights=[Right(CONFIG_MAP, "get")])


async def cluster_of(ctx: Context) -> str:
    return (await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace))["data"]["cluster"]


async def answer(ctx: Context, cluster: str) -> Json | None:
    ctx.waiting_for("an answer")
    found = await ctx.cluster(cluster).get(CONFIG_MAP, f"{ctx.namespace}-answer", "default")
    return found and found["data"]


@workflow.defn(sandboxed=False)
class AwaitAnswer(Operation[str]):
    async def perform(self, cluster: str) -> None:
        await self.until(answer, cluster, timeout=None)


@workflow.defn(sandboxed=False)
class Asking(KeyWorkflow):
    async def reconcile(self):
        await self.operate(AwaitAnswer, {self.key: await self.read(cluster_of)}, limit=1)


asker = Controller(
    "asker", watches=_WATCHES, workflow=Asking, operations=[AwaitAnswer], rights=[Right(CONFIG_MAP, "get")]
)
