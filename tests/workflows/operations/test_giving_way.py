"""`Operation.give_way`, behind two operations whose first step hangs."""

import asyncio

import pytest

from longwatch.activities import traffic
from tests.support.procedures import GIVE_WAY, GIVES_WAY, WHOLE, Procedure

JOB = {"value": GIVES_WAY}


async def hang_two_and_want_a_third(fleet):
    await fleet.start()
    for item in "ab":
        await fleet.trouble(item, "begin", "hang")
    await fleet.want("ab", JOB)
    for item in "ab":
        await fleet.ran(item, ["begin"])
    await fleet.want("abc", JOB)


@pytest.fixture
async def held(fleet, monkeypatch):
    """The operation `c` gives way, and would do so for longer than any test."""
    monkeypatch.setattr(traffic, "LONGEST_HOLD", 600)
    await hang_two_and_want_a_third(fleet)
    await fleet.state("c", "running", step=GIVE_WAY)
    return fleet


async def test_an_operation_gives_way_to_those_in_a_step_and_not_to_those_that_wait(held):
    await asyncio.sleep(1)
    assert await held.steps("c") == []
    await held.trouble("a", "begin", "")
    await held.waits("ac")
    assert await held.steps("c") == ["begin"]


async def test_hung_steps_do_not_keep_an_operation_from_beginning(fleet):
    await hang_two_and_want_a_third(fleet)
    await fleet.open("c")
    await fleet.ran("c", WHOLE)


async def test_an_operation_that_is_suspended_while_it_gives_way_begins_only_when_resumed(held):
    await held.handle("c").signal("suspend")
    await held.state("c", "suspended")
    await held.trouble("a", "begin", "")
    await held.waits("a")
    await asyncio.sleep(1)
    assert await held.steps("c") == []
    await held.handle("c").signal("resume")
    await held.waits("c")


async def test_an_operation_that_is_aborted_while_it_gives_way_runs_no_step_and_frees_the_queue(held):
    await held.handle("c").signal("abort")
    await held.state("c", "failed")
    await held.want("abcd", JOB)
    await held.trouble("a", "begin", "")
    await held.waits("d")
    assert await held.steps("c") == []


async def test_a_test_can_skip_giving_way(held):
    await held.harness.skip_timer(Procedure, "c", GIVE_WAY)
    await held.waits("c")
    assert await held.steps("c") == ["begin"]


@pytest.mark.slow
async def test_an_operation_that_gives_way_moves_to_the_next_worker(held):
    await held.harness.stop()
    assert await held.steps("c") == []
    for item in "ab":
        await held.trouble(item, "begin", "")
    await held.open("c")
    await held.start()
    await held.ran("c", WHOLE)
