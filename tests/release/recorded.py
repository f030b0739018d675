"""A user's workflow class, for what no built-in does. Its histories are recorded, so keep it as it is."""

from datetime import timedelta

from temporalio import workflow

from longwatch import Context, Gone, KeyWorkflow
from longwatch.kube import CONFIG_MAP


async def read_data(ctx: Context) -> dict[str, str] | None:
    found = await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace)
    return found and found["data"]


async def act(ctx: Context, data: dict[str, str]) -> None:
    pass


@workflow.defn
class UsersWorkflow(KeyWorkflow):
    async def reconcile(self):
        data = await self.read(read_data)
        if data is None:
            return Gone()
        if data != self.recall(dict):
            await self.sleep(timedelta(seconds=int(data["pause"])))
            await self.write(act, data, rereads=True)
            self.remember(data)
        return None
