"""Node maintenance: cordon, drain, run a Job, reboot and check each node, a few nodes at a time."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow

from longwatch import (
    Context,
    Controller,
    Done,
    Gone,
    KeyWorkflow,
    Leftover,
    Operation,
    Right,
    Settings,
    StepFailed,
    Watch,
)
from longwatch.kube import (
    JOB,
    NODE,
    POD,
    Json,
    Kind,
    Kube,
    Selector,
    annotations_of,
    is_condition_true,
    key_of,
)

MAINTENANCE = Kind("example.com/v1", "Maintenance", "maintenances", namespaced=False)
DONE, CORDONED = "example.com/maintained", "example.com/cordoned"
NAMESPACE = "kube-system"


@dataclass(frozen=True)
class Task:
    node: str
    image: str
    # Names the Job and the pod, and is written on the node once all is done.
    id: str


@workflow.defn
class Maintain(Operation[Task]):
    async def perform(self, task: Task) -> None:
        await self.until(approved, task, timeout=None, summary="Wait for approval")
        async with self.holding(NODE, task.node):
            try:
                await self.write(cordon, task)
                await self.until(drained, task, timeout=timedelta(minutes=30), summary="Drain")
                await self.until(job_succeeded, task, timeout=timedelta(hours=1), summary="Run the Job")
                boot_id = await self.write(reboot, task, once=True)
                await self.until(
                    is_back, task, boot_id, timeout=timedelta(minutes=15), summary="Check health"
                )
                await self.write(mark_done, task)
            finally:
                await self.write(uncordon, task)


@workflow.defn
class MaintenanceWorkflow(KeyWorkflow):
    async def reconcile(self) -> Done | Gone:
        if not (found := await self.read(nodes_due)):
            return Gone()
        due, budget = found
        states = await self.operate(Maintain, due, limit=budget)
        return Done(
            f"{len(states.running)} running, {len(states.waiting)} waiting, {len(states.failed)} failed"
        )


async def nodes_due(ctx: Context) -> tuple[dict[str, Task], int] | None:
    if not (maintenance := await ctx.kube.get(MAINTENANCE, ctx.name)):
        return None
    spec, due = maintenance["spec"], {}
    for node in await selected_nodes(ctx, spec):
        task_id = f"maintain-{maintenance['metadata']['uid'][:8]}-{node['metadata']['uid'][:8]}"
        if annotations_of(node).get(f"{DONE}-{ctx.name}") != task_id:
            due[key_of(node)] = Task(key_of(node), spec["image"], task_id)
    return due, spec["maxUnavailable"]


async def selected_nodes(ctx: Context, spec: Json) -> list[Json]:
    return await ctx.kube.list(NODE, labels=Selector.parse(spec["selector"]), metadata_only=True)


async def approved(ctx: Context, task: Task) -> bool:
    if not (maintenance := await ctx.kube.get(MAINTENANCE, ctx.name)):
        return False
    spec = maintenance["spec"]
    earlier = sum(key_of(node) < task.node for node in await selected_nodes(ctx, spec))
    batch: int = earlier // spec["maxUnavailable"] + 1
    ctx.waiting_for(f"spec.approvedBatches to reach {batch}")
    return bool(batch <= spec["approvedBatches"])


async def cordon(ctx: Context, task: Task) -> None:
    # The annotation tells our cordon from a person's, which stays.
    node = await get_node(ctx, task)
    if not node["spec"].get("unschedulable"):
        patch = {"metadata": {"annotations": {CORDONED: task.id}}, "spec": {"unschedulable": True}}
        await ctx.kube.patch(
            NODE, task.node, None, patch, resource_version=node["metadata"]["resourceVersion"]
        )


async def uncordon(ctx: Context, task: Task) -> None:
    node = await ctx.kube.get(NODE, task.node)
    if node and annotations_of(node).get(CORDONED) == task.id:
        patch = {"metadata": {"annotations": {CORDONED: None}}, "spec": {"unschedulable": None}}
        await ctx.kube.patch(
            NODE, task.node, None, patch, resource_version=node["metadata"]["resourceVersion"]
        )


async def drained(ctx: Context, task: Task) -> bool:
    fields = f"spec.nodeName={task.node},status.phase!=Succeeded,status.phase!=Failed"
    pods = [pod["metadata"] for pod in await ctx.kube.list(POD, fields=fields, metadata_only=True)]
    pods = [pod for pod in pods if not stays(pod)]
    ctx.waiting_for(f"{len(pods)} pods to end")
    for pod in pods:
        if "deletionTimestamp" not in pod and (
            refusal := await ctx.kube.evict(pod["name"], pod["namespace"], uid=pod["uid"])
        ):
            ctx.waiting_for(refusal)
    return not pods


def stays(pod: Json) -> bool:
    owners = {owner["kind"] for owner in pod.get("ownerReferences", ())}
    is_ours = pod["namespace"] == NAMESPACE and pod["name"].startswith("maintain-")
    return is_ours or bool(owners & {"DaemonSet", "Node"})


async def job_succeeded(ctx: Context, task: Task) -> bool:
    if not (job := await ctx.kube.get(JOB, task.id, NAMESPACE)):
        spec = {"ttlSecondsAfterFinished": 86400, "template": {"spec": on_node(task, "maintain")}}
        job = await ctx.kube.create(
            JOB, {"metadata": {"name": task.id, "namespace": NAMESPACE}, "spec": spec}
        )
    if is_condition_true(job, "Failed"):
        raise StepFailed(f"Job {NAMESPACE}/{task.id} failed; delete it before you retry")
    ctx.waiting_for(f"Job {NAMESPACE}/{task.id}")
    return is_condition_true(job, "Complete")


async def reboot(ctx: Context, task: Task) -> str:
    boot_id: str = (await get_node(ctx, task))["status"]["nodeInfo"]["bootID"]
    spec = on_node(task, "reboot", command=["nsenter", "--target=1", "--mount", "systemctl", "reboot"])
    metadata = {"generateName": f"{task.id}-reboot-", "namespace": NAMESPACE}
    await ctx.kube.create(POD, {"metadata": metadata, "spec": spec})
    return boot_id


def on_node(task: Task, name: str, **more: object) -> Json:
    container = {"name": name, "image": task.image, "securityContext": {"privileged": True}, **more}
    placement = {"nodeName": task.node, "tolerations": [{"operator": "Exists"}], "hostPID": True}
    return {"containers": [container], "restartPolicy": "Never", **placement}


async def is_back(ctx: Context, task: Task, old_boot_id: str) -> bool:
    node = await get_node(ctx, task)
    has_rebooted = node["status"]["nodeInfo"]["bootID"] != old_boot_id
    ctx.waiting_for("the node to be Ready" if has_rebooted else "a new boot ID")
    return has_rebooted and is_condition_true(node, "Ready")


async def mark_done(ctx: Context, task: Task) -> None:
    await ctx.kube.patch(
        NODE, task.node, None, {"metadata": {"annotations": {f"{DONE}-{ctx.name}": task.id}}}
    )


async def get_node(ctx: Context, task: Task) -> Json:
    if not (node := await ctx.kube.get(NODE, task.node)):
        raise StepFailed(f"node {task.node} is gone")
    return node


async def leftovers(kube: Kube, settings: Settings) -> AsyncIterator[Leftover]:
    # Its operation ran no clean-up, so only a person can tell whether the node is fit for work.
    for node in await kube.list(NODE, metadata_only=True):
        if CORDONED in annotations_of(node):
            yield Leftover(f"the cordon of node {key_of(node)}; check the node, and uncordon it")


controller = Controller(
    "maintenance",
    watches=[
        Watch(MAINTENANCE, fields=["spec"]),
        Watch(NODE, fields=["metadata.labels"], keys=lambda _, cache: map(key_of, cache.list(MAINTENANCE))),
    ],
    workflow=MaintenanceWorkflow,
    operations=[Maintain],
    leftovers=leftovers,
    steps=[nodes_due, approved, cordon, drained, job_succeeded, reboot, is_back, mark_done, uncordon],
    rights=[
        Right(MAINTENANCE, "get"),
        Right(NODE, "get list patch"),
        Right(POD, "list"),
        Right(POD, "create", subresource="eviction"),
        Right(POD, "create", namespace=NAMESPACE),
        Right(JOB, "get create", namespace=NAMESPACE),
    ],
)
