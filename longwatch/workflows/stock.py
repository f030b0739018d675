"""The workflow of a controller whose pass is one function."""

from functools import cache
from typing import cast

from temporalio import workflow

from longwatch.core.declaration import Controller
from longwatch.core.wire import FUNCTION_STEP, Verdict, decode
from longwatch.workflows.base import KeyWorkflow
from longwatch.workflows.passes import Pass


class _OneStep(KeyWorkflow):
    async def _run_round(self, current: Pass) -> Verdict:
        return decode(Verdict, await current.named_step(FUNCTION_STEP, [], may_write=True, rereads=True))


def workflow_class(controller: Controller) -> type[KeyWorkflow]:
    return cast(type[KeyWorkflow], controller.workflow or _stock_workflow(controller.name))


@cache
def _stock_workflow(controller: str) -> type[KeyWorkflow]:
    """A workflow type named after the controller. It runs none of the user's code, so needs no sandbox."""
    cls = type("StockWorkflow", (_OneStep,), {"__module__": __name__})
    return workflow.defn(name=f"longwatch.{controller}", sandboxed=False)(cls)
