"""An object has one holder at a time, and no hold outlasts its operation."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import timedelta

import pytest

from longwatch import Right
from longwatch.client import gate
from longwatch.kube import CONFIG_MAP, HORIZONTAL_POD_AUTOSCALER, LEASE, NODE, annotations_of
from longwatch.records.holds import HELD_BY
from longwatch.records.store import INSTANCE, KEY, Store
from longwatch.testing import eventually
from tests.support import temporal_data
from tests.support.procedures import WAIT, gate_is_open
from tests.workflows.operations.composing import BODIES, OFTEN, PATH, Change, changes, controller, do, undo  # noqa: F401

# ruff: noqa: F811


@pytest.fixture(autouse=True)
async def objects(kube, namespace):
    for name in "xyz":
        await kube.create(CONFIG_MAP, {"metadata": {"name": name, "namespace": namespace}})


async def marks(changes, name="x"):
    return annotations_of(await changes.kube.get(CONFIG_MAP, name, changes.namespace))


async def holder(changes, name="x"):
    return (await marks(changes, name)).get(HELD_BY, "").partition(" (")[0]


async def set_holder(changes, text):
    await changes.kube.patch(
        CONFIG_MAP, "x", changes.namespace, {"metadata": {"annotations": {HELD_BY: text}}}
    )


async def says(changes, item, text):
    async def has_said():
        waiting_for = (await changes.state(item, "running"))["waiting_for"]
        assert text in waiting_for, waiting_for
        return True

    await eventually(has_said)


async def one_holds_and_one_waits(changes):
    await changes.want("a", {"value": "hold x"})
    await changes.waits("a")
    await changes.want("b", {"value": "hold x"}, key="other")
    await says(changes, "b", f"ConfigMap {changes.namespace}/x, which is held by Change a (instance ")


@pytest.mark.promise(name="limits-and-holds")
async def test_a_second_operation_waits_for_the_holder_and_both_name_the_other(changes, processes):
    await changes.start()
    await one_holds_and_one_waits(changes)
    await says(changes, "a", "the gate of a; meanwhile Change b (instance ")
    shown = (await processes.run("operations", "Change", "a")).stdout
    assert f"Holds:       ConfigMap {changes.namespace}/x\n" in shown
    assert await changes.steps("b") == []

    await changes.open("ab")
    await changes.state("b")
    assert [one["item"] for one in await changes.records()] == list("aabb")
    assert await marks(changes) == {}


@pytest.mark.parametrize("end", ["failure", "abort", "cut-off", "termination", "lost-record"])
@pytest.mark.promise(name="limits-and-holds")
async def test_however_the_holder_ends_the_waiter_goes_on(changes, end):
    await changes.start()
    await one_holds_and_one_waits(changes)
    if end == "failure":
        await changes.trouble("a", "after", "fatal")
        await changes.open("a")
    elif end == "termination":
        await changes.handle("a").terminate()
    elif end == "lost-record":
        store = Store(changes.kube, "default", changes.harness.instance)
        for lease in await changes.kube.list(LEASE, "default", labels=f"{INSTANCE}={store.name},{KEY}"):
            if lease["spec"]["holderIdentity"].startswith("Change a"):
                await changes.kube.delete(LEASE, lease["metadata"]["name"], "default")
        await changes.open("a")
    else:
        await changes.handle("a").signal("abort", {"force": end == "cut-off"})
    await changes.waits("b")
    assert await holder(changes) == "Change b"
    steps = [(one["item"], one["step"]) for one in await changes.records()]
    assert (("a", "undo-x") in steps[:-1]) == (end in ("failure", "abort"))
    assert steps[-1] == ("b", "x")


async def test_a_persons_hold_stands_and_a_waiter_that_gives_up_leaves_no_mark(changes, monkeypatch):
    async def impatient(operation, job):
        async with operation.holding(CONFIG_MAP, "x", changes.namespace, timeout=timedelta(seconds=1)):
            await operation.write(do, job.item, "x")

    monkeypatch.setitem(BODIES, "impatient", impatient)
    await set_holder(changes, "Kim, until Friday")
    await changes.start()
    await changes.want("a", {"value": "impatient"})
    assert "which is held by Kim, until Friday" in (await changes.state("a", "failed"))["error"]
    assert await marks(changes) == {HELD_BY: "Kim, until Friday"}


@pytest.mark.parametrize(("text", "state"), [(None, "done"), ("Kim", "failed")])
@pytest.mark.promise(name="limits-and-holds")
async def test_no_step_runs_without_its_hold(changes, text, state):
    await changes.start()
    await changes.want("a", {"value": "hold x"})
    await changes.waits("a")
    await changes.trouble("a", "after", "hang")
    await set_holder(changes, text)
    await changes.open("a")
    if text is None:
        await changes.ran("a", ["x", "after"])
        assert await holder(changes) == "Change a"
        await changes.trouble("a", "after", "")
    ended = await changes.state("a", state)
    assert ("x is now held by Kim" in ended["error"]) == bool(text)
    assert await changes.steps("a") == (["x"] if text else ["x", "after"])
    assert await holder(changes) == (text or "")


@pytest.mark.parametrize("wanted", [("x y", "y x"), ("x y", "y z", "z x")])
@pytest.mark.promise(name="limits-and-holds")
async def test_of_operations_that_wait_for_each_other_one_fails(changes, monkeypatch, wanted):
    async def one_then_the_other(operation, job):
        _, first, second = job.value.split()
        async with operation.holding(CONFIG_MAP, first, changes.namespace):
            await operation.until(gate_is_open, job, timeout=None, summary=WAIT)
            async with operation.holding(CONFIG_MAP, second, changes.namespace):
                await operation.write(do, job.item, second)

    monkeypatch.setitem(BODIES, "both", one_then_the_other)
    items = "abc"[: len(wanted)]
    await changes.start()
    for item, names in zip(items, wanted, strict=True):
        await changes.want(item, {"value": f"both {names}"}, key=item)
    await changes.waits(items)
    await changes.open(items)

    async def errors():
        found = [await changes.handle(item).query("status") for item in items]
        return all(one["state"] in ("done", "failed") for one in found) and found

    [error] = filter(None, (one["error"] for one in await eventually(errors)))
    assert "deadlock over ConfigMap" in error
    assert error.count("(instance") == len(items) - 1
    assert [await marks(changes, name) for name in "xyz"] == [{}] * 3


@pytest.mark.promise(name="clean-up")
async def test_an_undo_step_takes_its_hold_again_and_blocks_may_nest_and_overlap(changes, monkeypatch):
    async def briefly(operation, job):
        async with AsyncExitStack() as stack:
            for _ in range(2):
                await stack.enter_async_context(operation.holding(CONFIG_MAP, "x", changes.namespace))
            operation.on_failure(undo, job.item, "x")

    async def fail_later(operation, job):
        await asyncio.gather(briefly(operation, job), briefly(operation, job))
        await operation.until(gate_is_open, job, timeout=None, every=OFTEN, summary=WAIT)

    monkeypatch.setitem(BODIES, "later", fail_later)
    await changes.start()
    await changes.want("a", {"value": "later"})
    await changes.waits("a")
    assert await marks(changes) == {}
    await set_holder(changes, "Kim")
    await changes.handle("a").signal("abort")
    await changes.state("a", "aborting", step=f"Hold ConfigMap {changes.namespace}/x")
    assert await changes.steps("a") == []
    await set_holder(changes, None)
    await changes.state("a", "failed")
    assert (await changes.steps("a"), await marks(changes)) == (["undo-x"] * 2, {})


async def test_two_versions_of_a_kind_name_one_object(changes, monkeypatch):
    older = replace(HORIZONTAL_POD_AUTOSCALER, api_version="autoscaling/v1")

    async def nested(operation, job):
        async with operation.holding(HORIZONTAL_POD_AUTOSCALER, "x", changes.namespace):
            async with operation.holding(older, "x", changes.namespace):
                await operation.write(do, job.item, "x")
            # A step would take the object back, and so hide that it had been free.
            await operation.sleep(timedelta(days=1), summary="Rest")

    async def found():
        return annotations_of(await changes.kube.get(older, "x", changes.namespace))

    monkeypatch.setitem(BODIES, "nested", nested)
    spec = {"maxReplicas": 1, "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "x"}}
    await changes.kube.create(
        older, {"metadata": {"name": "x", "namespace": changes.namespace}, "spec": spec}
    )
    allowed = replace(controller, rights=[*controller.rights, Right(older, "get patch")])
    await changes.harness.start(allowed, namespaces=[changes.namespace])
    await changes.want("a", {"value": "nested"})
    await changes.state("a", "running", step="Rest")
    assert (await found()).get(HELD_BY, "").startswith("Change a")
    await changes.harness.skip_timer(Change, "a", "Rest")
    await changes.state("a")
    assert HELD_BY not in await found()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((CONFIG_MAP, "absent", "own"), "/absent does not exist"),
        ((CONFIG_MAP, "x", "elsewhere"), "elsewhere"),
        ((CONFIG_MAP, "x"), "needs a namespace"),
        ((NODE, "x", "own"), "takes no namespace"),
        (("node/x", "x"), "takes a Kind"),
    ],
)
async def test_what_cannot_be_held_fails_the_operation_with_the_cause(changes, monkeypatch, arguments, error):
    async def hold(operation, job):
        async with operation.holding(*(changes.namespace if each == "own" else each for each in arguments)):
            await operation.write(do, job.item, "x")

    monkeypatch.setitem(BODIES, "mistake", hold)
    await changes.start()
    await changes.want("a", {"value": "mistake"})
    assert error in (await changes.state("a", "failed"))["error"]
    assert await changes.steps("a") == []


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.promise(name="limits-and-holds")
async def test_a_hold_stands_with_the_worker_killed_after_each_step(changes, harness):
    await changes.start(worker=False)
    kills = await harness.start_crashing_worker(PATH)
    await changes.open("a")
    await changes.want("a", {"value": "hold x"})
    await changes.state("a", timeout=200)
    assert kills == ["take-hold", "do", "gate_is_open", "do", "let-go"]
    assert (await changes.steps("a"), await marks(changes)) == (["x", "after"], {})


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.promise(name="limits-and-holds")
async def test_the_holds_of_operations_that_temporal_lost_are_released(stack, changes, harness, monkeypatch):
    monkeypatch.setattr(gate, "TAKEOVER_AFTER", 1)
    await changes.start()
    await one_holds_and_one_waits(changes)
    await harness.stop()
    await temporal_data.restore(stack, None)
    await changes.want("")
    await changes.remove("other")
    assert len(await marks(changes)) == 2
    await changes.start()

    async def is_free():
        return await marks(changes) == {}

    await eventually(is_free, 90)
