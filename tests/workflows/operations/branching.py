"""A controller whose operation and pass run branches. Both run in the workflow sandbox."""

import asyncio
from datetime import timedelta

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from longwatch import Controller, KeyWorkflow, Operation, Right, Watch
    from longwatch.kube import CONFIG_MAP
    from tests.support.procedures import WANTS, Job, begin, finish, read_wants, tidy


@workflow.defn
class Pair(Operation[Job]):
    """Works on `<item>1` and `<item>2` at once. Each branch cleans up in a task of its own."""

    async def perform(self, job: Job) -> None:
        await asyncio.gather(*(self._branch(Job(job.item + number)) for number in "12"))

    async def _branch(self, job: Job) -> None:
        try:
            await self.write(begin, job)
            await self.sleep(timedelta(days=1) if self.item != "c" else timedelta())
        finally:
            await asyncio.gather(self.write(tidy, job))
            await self.write(finish, job)


@workflow.defn
class Pairs(KeyWorkflow):
    async def reconcile(self):
        wants = await self.read(read_wants)
        if not wants["items"]:
            return
        jobs = {item: Job(item) for item in wants["items"]}
        if wants["job"].get("value") != "raise":
            self.remember(await self.operate(Pair, jobs, limit=10))
            return
        await self.operate(Pair, {}, limit=10)
        starting = asyncio.create_task(self.operate(Pair, jobs, limit=10))
        # This lets the branch send its command, all within one workflow task.
        for _ in range(5):
            await workflow.wait_condition(lambda: True)
        raise RuntimeError(f"the pass failed while operations were starting: {starting.cancel()}")


controller = Controller(
    "fleet",
    watches=[Watch(CONFIG_MAP, label_selector=WANTS)],
    workflow=Pairs,
    operations=[Pair],
    steps=[read_wants, begin, tidy, finish],
    rights=[Right(CONFIG_MAP, "get create")],
    window=timedelta(),
)
