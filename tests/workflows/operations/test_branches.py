"""Clean-up and starts when an operation or a pass runs several things at once."""

import asyncio

import pytest

from longwatch.core.wire.operations import operation_id
from longwatch.testing import eventually
from longwatch.worker import WORKER_OPTIONS
from tests.support.procedures import CUT_SHORT
from tests.workflows.operations.branching import Pair, controller


@pytest.fixture
async def pairs(fleet, harness, monkeypatch):
    # With no cache, every workflow task replays the whole history and ends in an eviction.
    monkeypatch.setitem(WORKER_OPTIONS, "max_cached_workflows", 0)
    await harness.start(controller, namespaces=[fleet.namespace])
    return fleet


async def abort(harness, item):
    await harness.client.get_workflow_handle(operation_id(harness.instance, "Pair", item)).signal("abort")


@pytest.mark.promise(name="clean-up")
async def test_a_failure_in_one_branch_runs_the_clean_up_of_the_other(pairs, harness):
    await pairs.trouble("a1", "begin", "hang")
    await pairs.want("a")
    await pairs.ran("a2", ["begin"])
    await pairs.trouble("a1", "begin", "fatal")
    assert (await harness.operation(Pair, "a", "failed"))["error"] == "Begin failed: begin is broken"
    assert [await pairs.steps(item) for item in ("a1", "a2")] == [CUT_SHORT] * 2


@pytest.mark.promise(name="clean-up")
async def test_an_abort_waits_for_the_clean_up_of_the_slowest_branch(pairs, harness):
    await pairs.trouble("a2", "tidy", "hang")
    await pairs.want("a")
    await pairs.ran("a1", ["begin"])
    await pairs.ran("a2", ["begin"])
    await abort(harness, "a")
    await pairs.ran("a1", CUT_SHORT)
    await asyncio.sleep(0.5)
    await pairs.trouble("a2", "tidy", "")
    await harness.operation(Pair, "a", "failed")
    assert await pairs.steps("a2") == CUT_SHORT


@pytest.mark.promise(name="clean-up")
async def test_an_abort_does_not_cut_short_a_clean_up_that_gathers_its_steps(pairs, harness):
    for item in ("c1", "c2"):
        await pairs.trouble(item, "tidy", "hang")
    await pairs.want("c")
    for item in ("c1", "c2"):
        await pairs.ran(item, ["begin", "tidy"])
    await abort(harness, "c")
    await harness.operation(Pair, "c", "aborting")
    for item in ("c1", "c2"):
        await pairs.trouble(item, "tidy", "")
    await pairs.key_sees(running="")
    assert [await pairs.steps(item) for item in ("c1", "c2")] == [CUT_SHORT] * 2


async def test_an_operation_starts_and_can_be_suspended_if_its_pass_fails_during_the_start(pairs, harness):
    await pairs.want("a", {"value": "raise"})

    async def has_failed():
        status = await harness.status(controller, pairs.key())
        assert status
        return any("while operations were starting: True" in one["message"] for one in status["recent"])

    await pairs.ran("a1", ["begin"], timeout=15)
    await eventually(has_failed)
    await pairs.key_handle().signal("suspend")
    await harness.operation(Pair, "a", "suspended")
    await abort(harness, "a")
    await harness.operation(Pair, "a", "failed")


async def test_a_new_workflow_of_the_key_steers_its_operations_without_a_call_of_operate(pairs, harness):
    await pairs.want("a")
    await pairs.ran("a1", ["begin"])
    await harness.operation(Pair, "a", "running")
    await pairs.want("")
    await harness.reconcile(controller, pairs.key())
    query = f"ParentWorkflowId = '{pairs.key_handle().id}'"

    async def is_listed():
        return (await harness.client.count_workflows(query)).count

    await eventually(is_listed)
    await pairs.key_handle().terminate()
    await harness.reconcile(controller, pairs.key())
    await pairs.key_handle().signal("suspend")
    await harness.operation(Pair, "a", "suspended")
    await abort(harness, "a")
    await harness.operation(Pair, "a", "failed")
