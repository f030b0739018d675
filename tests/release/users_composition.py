"""A user's operations that give way, hold, undo and are cancelled. Keep it as it is, for its histories.

The data of a key's ConfigMap maps each wanted item to the ConfigMap that it holds. An entry `cancel.<item>`
cancels the item, with a grace of so many seconds. The ConfigMap `gate` lets items pass.
"""

import asyncio
from datetime import timedelta

from temporalio import workflow

from longwatch import Again, Context, Gone, KeyWorkflow, Operation
from longwatch.kube import CONFIG_MAP, Finalizer
from tests.release.users_operation import WAIT, Task, act_once, gate_of

FINALIZER = Finalizer(CONFIG_MAP, "example.com/composing")
CANCEL = "cancel."


async def claim(ctx: Context) -> dict[str, str] | None:
    found = await FINALIZER.get(ctx.kube, ctx.name, ctx.namespace)
    return found and found["data"]


async def undo(ctx: Context, item: str) -> None:
    if item == "cut-off":
        await asyncio.Event().wait()


@workflow.defn
class ComposedOperation(Operation[Task]):
    async def perform(self, task: Task) -> str:
        await self.give_way()
        async with self.holding(CONFIG_MAP, task.behaviour, self.key.partition("/")[0]):
            self.on_failure(undo, task.item)
            gate = await self.until(gate_of, task, timeout=None, every=timedelta(seconds=1), summary=WAIT)
            await self.write(act_once, gate, once=True)
        return f"the result of {task.item}"


@workflow.defn
class ComposingWorkflow(KeyWorkflow):
    async def reconcile(self):
        data = await self.write(claim, rereads=True)
        if data is None:
            return Gone(finalizer=FINALIZER)
        wanted = {}
        for name, value in data.items():
            if name.startswith(CANCEL):
                grace = timedelta(seconds=int(value))
                await self.cancel(ComposedOperation, name.removeprefix(CANCEL), reason="a test", grace=grace)
            else:
                wanted[name] = Task(name, value)
        self.remember(await self.operate(ComposedOperation, wanted, limit=20))
        return Again.at("0 3 * * *", "Europe/Berlin")


DECLARATION = {
    "workflow": ComposingWorkflow,
    "operations": [ComposedOperation],
    "steps": [claim, gate_of, act_once, undo],
}
