"""A controller whose steps can be changed under its open workflows, which leaves them stuck."""

import os
from dataclasses import dataclass, replace
from datetime import timedelta

from temporalio import workflow

from longwatch import KeyWorkflow
from tests.cli.obedient import look, publisher

CHANGING = "tests.cli.changing:changing"
# Makes a command's process import the changed code.
CHANGED = {"TEST_STEPS_CHANGED": "1"}


@dataclass
class Texts:
    seen: list[str]


@workflow.defn(sandboxed=False)
class Changing(KeyWorkflow):
    changed = "TEST_STEPS_CHANGED" in os.environ

    async def reconcile(self):
        if self.changed:
            await self.sleep(timedelta(milliseconds=1))
        earlier = self.recall(Texts) or Texts([])
        self.remember(Texts([*earlier.seen, await self.read(look)]))


changing = replace(publisher, name="changing", workflow=Changing, steps=[look])
