"""A user's operation with every kind of step. Its histories are recorded, so keep it as it is.

The data of a key's ConfigMap maps each wanted item to how it behaves. The ConfigMap `gate` lets items pass.
"""

from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow

from longwatch import Context, Gone, KeyWorkflow, Operation, StepFailed
from longwatch.kube import CONFIG_MAP

WAIT, SLEEP = "Wait for the gate", "Rest"


@dataclass(frozen=True)
class Task:
    item: str
    behaviour: str


async def read_tasks(ctx: Context) -> dict[str, str] | None:
    found = await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace)
    return found and found["data"]


async def look(ctx: Context, task: Task) -> str:
    return task.item


async def prepare(ctx: Context, item: str) -> None:
    pass


async def gate_of(ctx: Context, task: Task) -> str | None:
    return (await ctx.kube.get(CONFIG_MAP, "gate", ctx.namespace))["data"].get(task.item)


async def act_once(ctx: Context, gate: str) -> None:
    if gate == "broken":
        raise StepFailed("it is broken")


async def tidy(ctx: Context, task: Task) -> None:
    pass


STEPS = [read_tasks, look, prepare, gate_of, act_once, tidy]


@workflow.defn
class UsersOperation(Operation[Task]):
    async def perform(self, task: Task) -> None:
        await self.write(prepare, await self.read(look, task))
        try:
            timeout = timedelta(seconds=1 if task.behaviour == "impatient" else 3600)
            gate = await self.until(gate_of, task, timeout=timeout, summary=WAIT)
            await self.sleep(timedelta(seconds=3600 if task.behaviour == "sleepy" else 0.1), summary=SLEEP)
            await self.write(act_once, gate, once=True)
        finally:
            await self.write(tidy, task)


@workflow.defn
class OperatingWorkflow(KeyWorkflow):
    async def reconcile(self):
        tasks = await self.read(read_tasks)
        if tasks is None:
            return Gone()
        wanted = {item: Task(item, behaviour) for item, behaviour in tasks.items()}
        self.remember(await self.operate(UsersOperation, wanted, limit=20, cancel_unwanted=True))
        return None
