"""The promises that hold inside an operation."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta

import pytest
from prometheus_client import REGISTRY
from temporalio import workflow
from temporalio.api.workflowservice.v1 import DescribeWorkerDeploymentVersionRequest
from temporalio.common import VersioningBehavior, WorkerDeploymentVersion
from temporalio.service import RPCError
from temporalio.worker import Worker, WorkerDeploymentConfig

from longwatch import Context, Controller, KeyWorkflow, LongwatchPlugin, Operation, Right, Watch
from longwatch.activities import operation_step
from longwatch.core import rbac
from longwatch.kube import CONFIG_MAP, SECRET
from longwatch.testing import eventually
from tests.support import procedures
from tests.support.procedures import CUT_SHORT, WAIT, WHOLE, Job, Procedure


async def waiting_for(fleet, item, text):
    async def says():
        return text in (await fleet.state(item, "running"))["waiting_for"]

    await eventually(says)


@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_failed_step_is_retried_alone_and_says_why(fleet):
    labels = {"controller": "fleet", "operation": "Procedure"}
    before = REGISTRY.get_sample_value("longwatch_operations_total", labels | {"state": "done"}) or 0
    await fleet.start()
    await fleet.open("a")
    await fleet.trouble("a", "tidy", "error")
    await fleet.want("a")
    await waiting_for(fleet, "a", "a retry, after: RuntimeError: tidy is broken")
    await fleet.trouble("a", "tidy", "")
    await fleet.state("a")
    steps = await fleet.steps("a")
    assert steps.count("tidy") > 1
    assert [step for step in steps if step != "tidy"] == ["begin", "act", "finish"]
    status = await fleet.handle("a").query("status")
    assert [step["step"] for step in status["steps"]] == ["Begin", WAIT, "Act", "Tidy", "Finish"]
    assert REGISTRY.get_sample_value("longwatch_operations_total", labels | {"state": "done"}) == before + 1
    timed = labels | {"step": "tidy", "outcome": "done"}
    assert REGISTRY.get_sample_value("longwatch_operation_step_seconds_sum", timed) > 0


@pytest.mark.slow
@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_step_fails_at_its_timeout_or_at_once_if_no_retry_can_help_or_it_may_run_only_once(fleet):
    await fleet.start()
    await fleet.open("abc")
    await fleet.trouble("a", "begin", "error")
    await fleet.trouble("b", "begin", "fatal")
    await fleet.trouble("c", "act", "error")
    await fleet.want("abc", {"step_timeout": 5})
    assert [(await fleet.state(item, "failed"))["error"] for item in "abc"] == [
        "Begin was still failing at its timeout: RuntimeError: begin is broken",
        "Begin failed: begin is broken",
        "Act failed: RuntimeError: act is broken",
    ]
    assert len(await fleet.steps("a")) > 1
    assert (await fleet.steps("b"), await fleet.steps("c")) == (["begin"], WHOLE)


async def start_without(fleet, step):
    steps = [each for each in procedures.controller.steps if each is not step]
    await fleet.harness.start(replace(procedures.controller, steps=steps), namespaces=[fleet.namespace])


async def test_a_step_that_is_not_declared_fails_at_once_and_the_clean_up_runs(fleet):
    await start_without(fleet, procedures.gate_is_open)
    await fleet.want("a")
    assert (await fleet.state("a", "failed"))["error"] == (
        f"{WAIT} did not run: gate_is_open is not among the `steps` of the fleet controller"
    )
    assert await fleet.steps("a") == CUT_SHORT


async def test_a_step_that_another_process_scheduled_waits_a_while_for_a_worker_that_has_it(
    fleet, monkeypatch
):
    monkeypatch.setattr(operation_step, "PROCESS_ID", "an outgoing worker")
    await start_without(fleet, procedures.begin)
    await fleet.open("ab")
    await fleet.want("a")
    await waiting_for(fleet, "a", "begin is not among the `steps` of the fleet controller on the worker")
    monkeypatch.setattr(operation_step, "_ATTEMPTS_AT_AN_UNKNOWN_STEP", 2)
    assert (await fleet.state("a", "failed"))["error"].startswith("Begin did not run: begin is not among")

    monkeypatch.setattr(operation_step, "_ATTEMPTS_AT_AN_UNKNOWN_STEP", 1000)
    await fleet.want("ab")
    await waiting_for(fleet, "b", "begin is not among")
    await fleet.harness.stop()
    await fleet.start()
    await fleet.state("b")
    assert await fleet.steps("b") == WHOLE


async def test_an_error_with_no_message_still_fails_the_operation(fleet):
    await fleet.start()
    await fleet.want("a", {"value": "fail with no message"})
    assert (await fleet.state("a", "failed"))["error"] == "StepFailed"


@pytest.mark.slow
@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_once_step_that_a_shutdown_cuts_short_says_that_it_may_have_run(fleet, harness):
    await fleet.start()
    await fleet.open("a")
    await fleet.trouble("a", "act", "hang")
    await fleet.want("a")
    await fleet.ran("a", ["begin", "act"])
    await harness.stop()
    await fleet.start()
    assert "may or may not have run" in (await fleet.state("a", "failed"))["error"]
    assert await fleet.steps("a") == WHOLE


@pytest.mark.promise(name="no-needless-work")
async def test_a_wait_times_out_with_what_it_waited_for_and_the_clean_up_runs(fleet, harness):
    await fleet.start()
    await fleet.want("a", {"wait": 0.5})
    await fleet.want("b", {"wait": 3600}, key="other")
    await harness.skip_timer(Procedure, "b", WAIT)
    for item in "ab":
        assert (await fleet.state(item, "failed"))[
            "error"
        ] == f"{WAIT} timed out waiting for the gate of {item}"
        assert await fleet.steps(item) == CUT_SHORT


async def test_a_sleep_is_a_timer_that_a_test_can_skip(fleet, harness):
    await fleet.start()
    await fleet.open("a")
    await fleet.want("a", {"sleep": 86400})
    await harness.skip_timer(Procedure, "a", "Soak")
    await fleet.ran("a", WHOLE)


@pytest.mark.promise(name="no-needless-work")
async def test_a_wait_looks_again_on_each_change_and_its_history_does_not_grow(
    api, stack, fleet, monkeypatch
):
    monkeypatch.setattr("longwatch.activities.operation_step.RECHECK_INTERVAL", 3600)
    await fleet.start(kubeconfig=api.kubeconfig_for(stack.kubeconfig))
    await fleet.want("a")
    await waiting_for(fleet, "a", "the gate of a")

    async def settled_length():
        described = (await fleet.handle("a").describe()).raw_description
        is_quiet = len(described.pending_activities) == 1 and not described.HasField("pending_workflow_task")
        return is_quiet and described.workflow_execution_info.history_length

    length = await eventually(settled_length)
    for other in "xyz":
        looks = len(api.seen(verb="get", resource="configmaps"))
        await fleet.open(other)
        await eventually(lambda looks=looks: len(api.seen(verb="get", resource="configmaps")) > looks)
    assert await settled_length() == length
    await fleet.open("a")
    await fleet.ran("a", WHOLE)


@pytest.mark.promise(name="no-needless-work")
async def test_a_wait_for_what_cannot_be_watched_looks_again_on_a_timer(stack, fleet, monkeypatch):
    monkeypatch.setattr("longwatch.activities.operation_step.RECHECK_INTERVAL", 0.2)
    rules = [
        {"apiGroups": [""], "resources": ["configmaps", "namespaces"], "verbs": ["get", "create"]},
        {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["*"]},
    ]
    await fleet.start(watcher=False, kubeconfig=await asyncio.to_thread(stack.kubeconfig_for, rules))
    await fleet.want("a")
    await fleet.reconcile()
    await waiting_for(fleet, "a", "the gate of a")
    await fleet.open("a")
    await fleet.ran("a", WHOLE)


@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_wait_moves_to_the_next_worker_when_its_own_shuts_down(fleet, harness):
    await fleet.start()
    await fleet.want("a")
    await waiting_for(fleet, "a", "the gate of a")
    await harness.stop()
    await fleet.open("a")
    await fleet.start()
    await fleet.ran("a", WHOLE)


@pytest.mark.parametrize("how", ["signal", "cancel"])
@pytest.mark.promise(name="clean-up")
async def test_an_abort_runs_the_whole_clean_up_with_its_retries_and_leaves_it_failed(fleet, how):
    await fleet.start()
    await fleet.trouble("a", "finish", "error")
    await fleet.want("ab", limit=1)
    await fleet.waits("a")
    await (fleet.handle("a").signal("abort") if how == "signal" else fleet.handle("a").cancel())

    async def has_retried():
        return (await fleet.steps("a"))[:4] == [*CUT_SHORT, "finish"]

    await eventually(has_retried)
    await fleet.trouble("a", "finish", "")
    assert (await fleet.state("a", "failed"))["error"].startswith("aborted")
    await fleet.key_sees(failed="a", waiting="b")
    assert "act" not in await fleet.steps("a")


async def test_an_abort_that_arrives_inside_a_finally_block_does_not_cut_it_short(fleet):
    await fleet.start()
    await fleet.open("a")
    await fleet.trouble("a", "tidy", "hang")
    await fleet.want("a")
    await fleet.state("a", "running", step="Tidy")
    await fleet.handle("a").signal("abort")
    await fleet.state("a", "aborting")
    await fleet.trouble("a", "tidy", "")
    await fleet.state("a", "done")
    assert await fleet.steps("a") == WHOLE


@workflow.defn(sandboxed=False)
class Branches(Operation[Job]):
    async def perform(self, job: Job) -> None:
        async def branch(step):
            await self.write(step, job)
            await self.write(procedures.act, job)

        try:
            await asyncio.gather(branch(procedures.begin), self.sleep(timedelta(days=1)))
        finally:
            await self.write(procedures.finish, job)


@workflow.defn(sandboxed=False)
class Brancher(KeyWorkflow):
    async def reconcile(self):
        await self.operate(Branches, {"a": Job("a")}, limit=1)


@pytest.mark.promise(name="clean-up")
async def test_the_clean_up_of_an_abort_waits_for_the_steps_of_all_branches_to_stop(fleet, harness):
    controller = Controller(
        "brancher",
        watches=[Watch(CONFIG_MAP, label_selector=procedures.WANTS)],
        workflow=Brancher,
        operations=[Branches],
        steps=[procedures.begin, procedures.act, procedures.finish],
        rights=[Right(CONFIG_MAP, "get create")],
    )
    await harness.start(controller, namespaces=[fleet.namespace])
    await fleet.trouble("a", "begin", "hang")
    await fleet.want("a")
    await fleet.ran("a", ["begin"])
    await harness.client.get_workflow_handle(f"{harness.instance}~Branches/a").signal("abort")
    await harness.operation(Branches, "a", "aborting")
    await asyncio.sleep(1)
    assert await fleet.steps("a") == ["begin"]
    await fleet.trouble("a", "begin", "")
    await harness.operation(Branches, "a", "failed")
    assert await fleet.steps("a") == ["begin", "finish"]


@dataclass
class Lag:
    seconds: int

    def __bool__(self):
        return self.seconds == 0


async def lag(ctx: Context, job: Job) -> Lag:
    ctx.waiting_for("the replica")
    return Lag(0 if await procedures.gates_of(ctx) else 5)


async def first_batch(ctx: Context, count: int) -> list[int]:
    return ctx.batch("numbers", range(count), key=str, limit=3)


async def has_a_password(ctx: Context, job: Job) -> bool:
    ctx.waiting_for("the password")
    return bool(await ctx.kube.get(SECRET, "password", ctx.namespace))


async def start_with(fleet, monkeypatch, step, body, *rights, **options):
    monkeypatch.setitem(procedures.BODIES, "own", body)
    declared = procedures.controller
    controller = replace(declared, steps=[*declared.steps, step], rights=[*declared.rights, *rights])
    await fleet.harness.start(controller, namespaces=[fleet.namespace], **options)
    await fleet.want("a", {"value": "own"})
    return controller


async def test_a_wait_tests_the_result_itself_and_not_its_json(fleet, monkeypatch):
    await start_with(fleet, monkeypatch, lag, lambda self, job: self.until(lag, job, timeout=None))
    await waiting_for(fleet, "a", "the replica")
    await fleet.open("a")
    await fleet.state("a")


async def test_a_batch_that_would_drop_items_fails_its_step(fleet, monkeypatch):
    async def body(self, job):
        assert await self.read(first_batch, 3) == [0, 1, 2]
        await self.read(first_batch, 4)

    await start_with(fleet, monkeypatch, first_batch, body)
    assert "batch numbers has 4 items, over its limit of 3" in (await fleet.state("a", "failed"))["error"]


@pytest.mark.parametrize(("verbs", "is_watched"), [("get", False), ("get list watch", True)])
@pytest.mark.promise(name="credentials")
async def test_a_wait_polls_a_secret_unless_the_author_granted_more(
    api, stack, fleet, monkeypatch, verbs, is_watched
):
    monkeypatch.setattr(operation_step, "RECHECK_INTERVAL", 3600 if is_watched else 0.2)
    controller = await start_with(
        *(
            fleet,
            monkeypatch,
            has_a_password,
            lambda self, job: self.until(has_a_password, job, timeout=None),
        ),
        Right(SECRET, verbs),
        kubeconfig=api.kubeconfig_for(stack.kubeconfig),
    )
    await waiting_for(fleet, "a", "the password")
    await fleet.kube.create(SECRET, {"metadata": {"name": "password", "namespace": fleet.namespace}})
    await fleet.state("a")
    assert any(one.verb != "get" for one in api.seen(resource="secrets")) == is_watched
    granted = [
        rule for rule in rbac.rules(rbac.worker_rights([controller])) if rule["resources"] == ["secrets"]
    ]
    assert [rule["verbs"] for rule in granted] == [verbs.split()]


async def test_a_versioned_worker_puts_the_queue_of_operations_in_its_deployment(stack, harness):
    version = WorkerDeploymentVersion(harness.instance, "1")
    deployment = WorkerDeploymentConfig(version, True, VersioningBehavior.AUTO_UPGRADE)
    plugin = LongwatchPlugin([procedures.controller], watcher=False, kubeconfig=stack.kubeconfig)
    request = DescribeWorkerDeploymentVersionRequest(
        namespace="default", version=version.to_canonical_string()
    )

    async def has_the_queue():
        with suppress(RPCError):
            found = await harness.client.workflow_service.describe_worker_deployment_version(request)
            return f"{harness.instance}~operations" in {queue.name for queue in found.version_task_queues}

    async with Worker(
        harness.client, task_queue=harness.instance, plugins=[plugin], deployment_config=deployment
    ):
        await eventually(has_the_queue)
