"""What a pass shows of its operations on the key's object, and how its finalizer waits for them."""

from datetime import timedelta

import pytest
from temporalio import workflow

from examples.website.website import WEBSITE
from longwatch import Context, Controller, Done, Gone, KeyWorkflow, Right, Watch
from longwatch.kube import CONFIG_MAP, Finalizer, find_condition
from longwatch.testing import eventually
from tests.support.procedures import Job
from tests.support.processes import ROOT
from tests.workflows.operations import composing
from tests.workflows.operations.composing import Change, changes  # noqa: F401

# ruff: noqa: F811
FINALIZER = Finalizer(WEBSITE, "example.com/operations")


async def exists(ctx: Context) -> bool:
    return bool(await FINALIZER.get(ctx.kube, ctx.name, ctx.namespace))


@workflow.defn(sandboxed=False)
class Site(KeyWorkflow):
    async def reconcile(self):
        if not await self.write(exists, rereads=True):
            return Gone(finalizer=FINALIZER)
        await self.operate(Change, {"a": Job("a")}, limit=1, condition="Changing")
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
    await kube.create(WEBSITE, {"metadata": {"name": "blog", "namespace": namespace}, "spec": {"image": "x"}})
    return lambda: kube.get(WEBSITE, "blog", namespace)


async def shows(site, *wanted):
    async def is_shown():
        found = find_condition(((await site()).get("status") or {}).get("conditions"), "Changing") or {}
        assert tuple(map(found.get, ("status", "reason", "message"))) == wanted
        return True

    await eventually(is_shown)


async def goes(site):
    async def is_gone():
        return not await site()

    await eventually(is_gone)


async def test_a_condition_follows_the_operation(changes, site):
    await changes.harness.start(controller, namespaces=[changes.namespace])
    await shows(site, "True", "Running", "a: Wait for the gate, waiting for the gate of a")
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
    await changes.kube.delete(WEBSITE, "blog", changes.namespace)
    if end != "terminated before":
        await changes.ran("a", ["one", "two", "undo-two", "undo-one"])
        await changes.harness.reconcile(controller, f"{changes.namespace}/blog")
        assert FINALIZER.is_on(await site())
        await (changes.trouble("a", "undo-one", "") if end == "clean-up" else changes.handle("a").terminate())
    await goes(site)


async def test_a_function_can_return_the_finalizer_too(harness, kube, namespace, site):
    plain = Controller("site", reconcile=as_a_function, **SHARED)
    await harness.start(plain, namespaces=[namespace])
    await harness.settled(plain, f"{namespace}/blog")
    assert FINALIZER.is_on(await site())
    await kube.delete(WEBSITE, "blog", namespace)
    await goes(site)


def test_steps_that_are_not_listed_are_found_in_the_classes_and_their_helpers():
    found = Controller("site", workflow=Site, operations=[Change], **SHARED).steps
    assert [step.__name__ for step in found] == ["do", "exists", "gate_is_open", "undo"]
