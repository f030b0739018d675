"""What a pass shows of its operations on the key's object, and how its finalizer waits for them."""

from datetime import timedelta

import pytest
from temporalio import workflow
from temporalio.client import WorkflowExecutionStatus

from examples.website.website import WEBSITE
from longwatch import Context, Controller, Done, Gone, KeyWorkflow, Right, Watch
from longwatch.client import gate
from longwatch.core.keys import workflow_id
from longwatch.kube import CONFIG_MAP, Finalizer, find_condition
from longwatch.testing import eventually
from tests.support import temporal_data
from tests.support.procedures import WAIT, Job
from tests.support.processes import ROOT
from tests.workflows.operations import composing
from tests.workflows.operations.composing import Change, changes  # noqa: F401

# ruff: noqa: F811
FINALIZER = Finalizer(WEBSITE, "example.com/operations")
PATH = "tests.workflows.operations.test_on_the_object:controller"
AT_THE_GATE = ("True", "Running", "a: Wait for the gate, waiting for the gate of a")
UNDONE = ["one", "two", "undo-two", "undo-one"]


async def exists(ctx: Context) -> bool:
    return bool(await FINALIZER.get(ctx.kube, ctx.name, ctx.namespace))


@workflow.defn(sandboxed=False)
class Site(KeyWorkflow):
    async def reconcile(self):
        if not await self.write(exists, rereads=True):
            return Gone(finalizer=FINALIZER)
        item = self.key.partition("/")[2]
        await self.operate(Change, {item: Job(item)}, limit=1, condition="Changing")
        return Done()


async def as_a_function(ctx):
    return Done() if await exists(ctx) else Gone(finalizer=FINALIZER)


SHARED = {
    "watches": [Watch(WEBSITE)],
    "rights": [
        *(Right(WEBSITE, "get patch"), Right(WEBSITE, "patch", subresource="status")),
        Right(CONFIG_MAP, "get create"),
    ],
    "window": timedelta(),
}
controller = Controller(
    "site", workflow=Site, operations=[Change], steps=[exists, *composing.controller.steps], **SHARED
)


@pytest.fixture
async def site(stack, kube, namespace):
    crd = ROOT / "examples/website/crd.yaml"
    stack.kubectl("apply", "-f", crd)
    stack.kubectl("wait", "--for=condition=Established", "-f", crd)
    return await new_site(kube, namespace, "a")


async def new_site(kube, namespace, name):
    """Returns a function that reads it. Its name is also its operation's item."""
    await kube.create(WEBSITE, {"metadata": {"name": name, "namespace": namespace}, "spec": {"image": "x"}})
    return lambda: kube.get(WEBSITE, name, namespace)


async def shows(site, *wanted, timeout=30):
    async def is_shown():
        found = find_condition(((await site()).get("status") or {}).get("conditions"), "Changing") or {}
        assert tuple(map(found.get, ("status", "reason", "message"))) == wanted
        return True

    await eventually(is_shown, timeout)


async def goes(site, timeout=30):
    async def is_gone():
        return not await site()

    await eventually(is_gone, timeout)


async def test_a_condition_follows_the_operation(changes, site):
    await changes.harness.start(controller, namespaces=[changes.namespace])
    await shows(site, *AT_THE_GATE)
    await changes.trouble("a", "switch", "fatal")
    await changes.open("a")
    await shows(site, "False", "Failed", "a: Do failed: switch is broken")
    await changes.trouble("a", "switch", "")
    await changes.harness.retry(Change, "a", once="repeat")
    await shows(site, "False", "Idle", "")


@pytest.mark.parametrize("end", ["clean-up", "termination", "terminated before"])
@pytest.mark.promise(name="clean-up")
async def test_the_finalizer_goes_after_the_operations(changes, site, end):
    await changes.harness.start(controller, namespaces=[changes.namespace])
    await changes.trouble("a", "undo-one", "hang")
    await changes.waits("a")
    if end == "terminated before":
        await changes.handle("a").terminate()
        await shows(site, "False", "Failed", f"a: {(await changes.state('a', 'failed'))['error']}")
    await changes.kube.delete(WEBSITE, "a", changes.namespace)
    if end != "terminated before":
        await changes.ran("a", UNDONE)
        await changes.harness.reconcile(controller, f"{changes.namespace}/a")
        assert FINALIZER.is_on(await site())
        await (changes.trouble("a", "undo-one", "") if end == "clean-up" else changes.handle("a").terminate())
    await goes(site)


@pytest.mark.slow
@pytest.mark.timeout(400)
async def test_the_condition_and_the_finalizer_hold_with_a_kill_after_each_step(changes, harness, site):
    await harness.start(controller, namespaces=[changes.namespace], worker=False)
    kills = await harness.start_crashing_worker(PATH)
    await shows(site, *AT_THE_GATE, timeout=150)
    await changes.kube.delete(WEBSITE, "a", changes.namespace)
    await goes(site, 150)
    # Read after the object has gone, these show that it outlasted the clean-up.
    assert await changes.steps("a") == UNDONE
    assert kills == ["do", "do", "gate_is_open", "undo", "undo"]


@pytest.mark.slow
@pytest.mark.timeout(400)
async def test_the_condition_and_the_finalizer_hold_with_a_kill_after_their_own_writes(
    api, changes, processes, site
):
    async def die_at(write):
        """The write lands, and the worker is killed before it hears so. Then another starts."""
        await write.reached(timeout=120)
        await processes.started[-1].kill()
        write.release()
        processes.spawn(*command)

    command = ["worker", "--controllers", PATH, "--kubeconfig", api.kubeconfig]
    condition = api.hold(after=True, verb="patch", resource="websites/status")
    await changes.harness.start(controller, namespaces=[changes.namespace], worker=False)
    processes.spawn(*command)
    # The operation goes on while the pass waits for this answer. A step that the kill hit would run again.
    await changes.state("a", "running", step=WAIT, timeout=120)
    await die_at(condition)
    await shows(site, *AT_THE_GATE, timeout=120)

    removal = api.hold(after=True, verb="patch", resource="websites")
    await changes.kube.delete(WEBSITE, "a", changes.namespace)
    await die_at(removal)
    assert (await site(), await changes.steps("a")) == (None, UNDONE)

    async def has_completed():
        key = workflow_id(changes.harness.instance, "site", changes.key())
        described = await changes.harness.client.get_workflow_handle(key).describe()
        return described.status == WorkflowExecutionStatus.COMPLETED

    await eventually(has_completed, 120)
    assert (await changes.steps("a"), await changes.leases()) == (UNDONE, {})


@pytest.mark.slow
@pytest.mark.timeout(400)
async def test_the_condition_and_the_finalizer_hold_after_the_loss_of_temporal(
    stack, kube, namespace, changes, site, monkeypatch
):
    monkeypatch.setattr(gate, "TAKEOVER_AFTER", 1)
    failed, deleted = [await new_site(kube, namespace, name) for name in "bc"]
    broken = ("False", "Failed", "b: Do failed: switch is broken")
    await changes.trouble("b", "switch", "fatal")
    await changes.trouble("c", "undo-one", "hang")
    await changes.open("b")
    await changes.harness.start(controller, namespaces=[namespace])
    await changes.waits("ac")
    await shows(failed, *broken)
    await kube.delete(WEBSITE, "c", namespace)
    await changes.ran("c", UNDONE)
    await changes.harness.stop()

    await temporal_data.wipe(stack)
    for name in "ab":
        await kube.patch(WEBSITE, name, namespace, {"status": {"conditions": None}}, subresource="status")
    assert FINALIZER.is_on(await deleted())
    await changes.harness.start(controller, namespaces=[namespace])
    await shows(failed, *broken, timeout=90)
    await shows(site, *AT_THE_GATE, timeout=90)
    await goes(deleted, 90)
    assert (await changes.steps("c"), await changes.leases()) == (UNDONE, {"a": "running", "b": "failed"})


async def test_a_function_can_return_the_finalizer_too(harness, kube, namespace, site):
    plain = Controller("site", reconcile=as_a_function, **SHARED)
    await harness.start(plain, namespaces=[namespace])
    await harness.settled(plain, f"{namespace}/a")
    assert FINALIZER.is_on(await site())
    await kube.delete(WEBSITE, "a", namespace)
    await goes(site)


def test_steps_that_are_not_listed_are_found_in_the_classes_and_their_helpers():
    found = Controller("site", workflow=Site, operations=[Change], **SHARED).steps
    assert [step.__name__ for step in found] == ["do", "exists", "gate_is_open", "undo"]
