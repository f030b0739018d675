"""The promises of `operate`."""

import asyncio

import pytest
from temporalio.client import WorkflowExecutionStatus

from longwatch.kube import CONFIG_MAP, EVENT
from longwatch.testing import eventually
from tests.support import procedures
from tests.support.procedures import CUT_SHORT, WHOLE, controller


@pytest.mark.promise(name="limits-and-holds")
async def test_it_starts_items_in_order_up_to_the_limit_and_each_end_wakes_the_key(fleet, kube, namespace):
    await fleet.start()
    await fleet.want("cabd", limit=2)
    await fleet.key_sees(running="ca", waiting="bd", done="", failed="")
    await fleet.open("a")
    status = await fleet.key_sees(running="cb", waiting="d", done="a")
    assert status["recent"][0]["causes"][0]["reason"] == "Procedure a: done"
    assert status["recent"][0]["writes"] == ["start Procedure b"]
    await fleet.open("bcd")
    status = await fleet.key_sees(running="", waiting="", done="cabd")
    assert (status["state"], status["next_deadline"]) == ("idle", None)
    assert [await fleet.steps(item) for item in "abcd"] == [WHOLE] * 4
    assert await fleet.most_at_once() == 2

    uid = (await kube.get(CONFIG_MAP, "a", namespace))["metadata"]["uid"]
    events = {
        (e["reason"], e["note"]) for e in await kube.list(EVENT, namespace) if e["regarding"]["uid"] == uid
    }
    assert {
        ("OperationStarted", "Procedure a started"),
        ("OperationSucceeded", "Procedure a succeeded"),
    } < events


@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_done_item_runs_again_only_with_a_changed_input_or_after_it_was_unwanted(fleet):
    await fleet.start()
    await fleet.want("a", {"value": "1"})
    await fleet.waits("a")
    await fleet.want("a", {"value": "2"})
    await fleet.reconcile()
    await fleet.open("a")
    await fleet.ran("a", WHOLE * 2)
    assert [record["value"] for record in await fleet.records()] == list("11112222")
    await fleet.key_sees(done="a")
    assert (await fleet.reconcile())["details"]["done"] == ["a"]

    await fleet.want("")
    await fleet.key_sees(done="")
    assert await fleet.steps("a") == WHOLE * 2
    await fleet.want("a", {"value": "2"})
    await fleet.ran("a", WHOLE * 3)


@pytest.mark.slow
@pytest.mark.promise(name="limits-and-holds")
async def test_a_failure_halts_the_rest_even_once_unwanted_unless_the_author_says_otherwise(fleet, kube):
    await fleet.start()
    await fleet.open("abc")
    await fleet.trouble("a", "act", "error")
    await fleet.want("abc", limit=1)
    status = await fleet.key_sees(failed="a", waiting="bc")
    assert (status["state"], status["error"]) == (
        "stalled",
        "Procedure a: Act failed: RuntimeError: act is broken",
    )
    assert "OperationFailed" in [event["reason"] for event in await kube.list(EVENT, fleet.namespace)]

    await fleet.want("bc", limit=1)
    await fleet.reconcile()
    await fleet.key_sees(failed="a", running="", waiting="bc")
    assert await fleet.steps("a") == WHOLE

    await fleet.want("bc", limit=1, count_failed=False)
    await fleet.key_sees(failed="", done="bc")
    await fleet.state("a", "cancelled")


@pytest.mark.slow
@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_failed_item_runs_again_with_a_changed_input(fleet):
    await fleet.start()
    await fleet.trouble("a", "begin", "fatal")
    await fleet.want("ab", limit=1)
    await fleet.key_sees(failed="a")
    await fleet.trouble("a", "begin", "")
    await fleet.open("ab")
    await fleet.want("ab", {"value": "fixed"}, limit=1)
    await fleet.key_sees(done="ab")
    assert await fleet.steps("a") == ["begin", *WHOLE]


@pytest.mark.promise(name="limits-and-holds")
async def test_a_second_key_waits_for_an_item_and_takes_others_meanwhile(fleet):
    await fleet.start()
    await fleet.want("a", {"value": "first"})
    await fleet.waits("a")
    await fleet.want("ab", {"value": "second"}, key="other", limit=1)
    await fleet.key_sees("other", waiting="a", running="b")
    await fleet.open("ab")
    await fleet.key_sees("other", done="ab")
    values = [record["value"] for record in await fleet.records() if record["item"] == "a"]
    assert values == ["first"] * 4 + ["second"] * 4


@pytest.mark.slow
@pytest.mark.promise(name="clean-up")
async def test_an_unwanted_item_does_not_start_and_finishes_unless_it_is_to_be_cancelled(fleet):
    await fleet.start()
    await fleet.want("abc", limit=2)
    await fleet.waits("ab")
    await fleet.want("")
    await fleet.key_sees(running="ab", waiting="")
    await fleet.open("ac")
    await fleet.ran("a", WHOLE)

    await fleet.trouble("b", "tidy", "hang")
    await fleet.want("d", limit=1, cancel_unwanted=True)
    await fleet.state("b", "aborting", step="Tidy")
    await fleet.reconcile()
    await fleet.key_sees(running="b", waiting="d")
    await fleet.trouble("b", "tidy", "")
    await fleet.key_sees(running="d", failed="")
    assert (await fleet.steps("b"), await fleet.steps("c")) == (CUT_SHORT, [])


@pytest.mark.slow
@pytest.mark.promise(name="clean-up")
async def test_gone_cancels_the_operations_and_waits_for_their_clean_up(fleet, harness):
    await fleet.start()
    await fleet.trouble("a", "tidy", "hang")
    await fleet.trouble("b", "begin", "fatal")
    await fleet.want("ab")
    await fleet.key_sees(running="a", failed="b")
    await fleet.waits("a")
    await fleet.remove()
    await fleet.state("a", "aborting", step="Tidy")
    await fleet.state("b", "cancelled")
    last = (await fleet.reconcile())["recent"][0]
    assert (last["outcome"], last["message"]) == ("again", "waiting for operations to clean up: 1")
    await fleet.trouble("a", "tidy", "")
    await asyncio.wait_for(fleet.key_handle().result(), 30)
    assert await fleet.steps("a") == CUT_SHORT


@pytest.mark.promise(name="bad-input")
async def test_a_mistaken_call_fails_the_pass_with_its_cause_and_touches_no_operation(fleet, harness):
    await fleet.start()
    await fleet.want("a")
    await fleet.waits("a")
    for items, job, limit, says in [
        (
            "b",
            {"value": "x" * 70_000},
            5,
            "the input of Procedure b is 70068 bytes, over the limit of 64 KiB",
        ),
        (["b", "no/such/name"], {}, 5, "invalid item of Procedure 'no/such/name'"),
        ("b", {}, -1, "the limit of Procedure must be a whole number from 0 up, not -1"),
    ]:
        await fleet.want(items, job, limit=limit, cancel_unwanted=True)
        status = await fleet.reconcile()
        assert status["recent"][0]["outcome"] == "failed"
        assert says in status["error"]
    await fleet.waits("a")
    assert [record["item"] for record in await fleet.records()] == ["a"]


@pytest.mark.promise(name="limits-and-holds")
async def test_a_new_workflow_of_the_key_finds_the_operations_of_one_that_was_terminated(fleet, harness):
    await fleet.start()
    await fleet.open("a")
    await fleet.trouble("b", "begin", "fatal")
    await fleet.want("abcde", limit=3)
    await fleet.key_sees(done="a", failed="b", running="cd")
    await fleet.waits("cd")
    await fleet.key_handle().terminate()
    await fleet.handle("d").terminate()

    async def is_listed():
        query = f"WorkflowId = '{fleet.handle('d').id}' AND ExecutionStatus = 'Terminated'"
        return (await harness.client.count_workflows(query)).count

    await eventually(is_listed)
    details = (await fleet.reconcile())["details"]
    assert (details["done"], sorted(details["failed"]), details["running"]) == (["a"], ["b", "d"], ["c"])
    assert details["waiting"] == ["e"]
    assert (await fleet.steps("a"), await fleet.steps("d")) == (WHOLE, ["begin"])


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.promise(name="limits-and-holds")
async def test_the_limit_and_what_is_done_are_carried_over_continue_as_new(fleet, harness, monkeypatch):
    async def with_no_once_step(operation, job):
        """Such an item keeps no record once it is done, so only the key knows of it."""
        await operation.write(procedures.begin, job)
        await operation.until(procedures.gate_is_open, job, timeout=None)
        await operation.write(procedures.finish, job)

    monkeypatch.setitem(procedures.BODIES, "plain", with_no_once_step)
    items = [f"n{number}" for number in range(130)]
    await fleet.start()
    await fleet.want(items, {"value": "plain"}, limit=110)
    first_run = (await eventually(lambda: harness.status(controller, fleet.key()))) and (
        await fleet.key_handle().describe()
    ).raw_info.first_run_id
    await fleet.key_sees(running="".join(items[:110]), timeout=300)
    await fleet.open(items)
    await fleet.key_sees(done="".join(items), timeout=400)
    assert (await fleet.key_handle().describe()).run_id != first_run
    assert (await fleet.key_handle().describe()).status == WorkflowExecutionStatus.RUNNING
    assert await fleet.most_at_once() <= 110
    assert len(await fleet.records()) == 2 * len(items)
