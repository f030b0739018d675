"""A controller whose keys take the state that their ConfigMaps ask for, for the tests of monitoring."""

from datetime import timedelta

from temporalio import workflow
from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.api.failure.v1 import Failure
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import PollWorkflowTaskQueueRequest, RespondWorkflowTaskFailedRequest

from longwatch import Context, Controller, Done, Failed, KeyWorkflow, Operation, Right, Stalled, Watch
from longwatch.kube import CONFIG_MAP

LABEL = "monitored.test/key"


async def read_wish(ctx: Context) -> str:
    return (await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace))["data"]["wish"]


@workflow.defn(sandboxed=False)
class Chore(Operation[str]):
    async def perform(self, item: str) -> None:
        await self.read(read_wish)
        if item == "failed":
            raise RuntimeError("as wished")
        if item == "running":
            await self.sleep(timedelta(days=1), summary="Rest")


@workflow.defn(sandboxed=False)
class Moods(KeyWorkflow):
    async def reconcile(self):
        wish = await self.read(read_wish)
        if wish == "operating":
            await self.operate(Chore, {item: item for item in ("running", "failed", "done")}, limit=3)
        if wish == "mistaken":
            raise RuntimeError("a mistake in the workflow's own code")
        return {"failing": Failed("as wished"), "stalled": Stalled("as wished")}.get(wish, Done())


moods = Controller(
    "moods",
    watches=[Watch(CONFIG_MAP, label_selector=LABEL)],
    workflow=Moods,
    operations=[Chore],
    steps=[read_wish],
    rights=[Right(CONFIG_MAP, "get")],
    window=timedelta(),
)


async def wish(kube, namespace, **wishes):
    """Each key is to be "idle", "failing", "stalled", "mistaken" or "operating"."""
    for name, wished in wishes.items():
        metadata = {"name": name, "namespace": namespace, "labels": {LABEL: ""}}
        await kube.apply(CONFIG_MAP, {"metadata": metadata, "data": {"wish": wished}})


async def fail_workflow_tasks(harness, workflows=1):
    """Fail the tasks of the instance's waiting workflows, until Temporal reports them as stuck.

    A real worker would let each repeated attempt time out, which takes a minute in all.
    """
    service, where = harness.client.workflow_service, {"namespace": harness.client.namespace}
    reported = set()
    while len(reported) < workflows:
        poll = PollWorkflowTaskQueueRequest(task_queue=TaskQueue(name=harness.instance), **where)
        task = await service.poll_workflow_task_queue(poll)
        if task.attempt >= 6:
            reported.add(task.workflow_execution.workflow_id)
        failed = RespondWorkflowTaskFailedRequest(
            task_token=task.task_token,
            cause=WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_NON_DETERMINISTIC_ERROR,
            failure=Failure(message="the code has changed"),
            **where,
        )
        await service.respond_workflow_task_failed(failed)
