"""`Operation.give_way`, which limits the rate of starts."""

import asyncio
import time

import pytest

from longwatch.activities import pacing
from tests.support.procedures import GIVE_WAY, GIVES_WAY, WHOLE, Procedure

JOB = {"value": GIVES_WAY}


async def test_starts_keep_their_order_and_their_distance_and_a_cancelled_one_leaves_no_gap(monkeypatch):
    monkeypatch.setattr(pacing, "INTERVAL", 0.05)
    pace, started = pacing.Pace(), {}

    async def start(item):
        await pace.wait()
        started[item] = time.monotonic()

    began = time.monotonic()
    tasks = {item: asyncio.create_task(start(item)) for item in "abcd"}
    await tasks["a"]
    tasks["b"].cancel()
    await tasks["d"]
    assert list(started) == ["a", "c", "d"]
    assert started["c"] - began >= 0.045
    assert started["d"] - began >= 0.095


@pytest.fixture
async def held(fleet, monkeypatch):
    """The operation `a` has begun at once, and `b` would give way for longer than any test."""
    monkeypatch.setattr(pacing, "INTERVAL", 600)
    await fleet.start()
    await fleet.want("a", JOB)
    await fleet.waits("a")
    await fleet.want("ab", JOB)
    await fleet.state("b", "running", step=GIVE_WAY)
    return fleet


@pytest.mark.promise(name="suspension")
async def test_an_operation_that_is_aborted_while_it_gives_way_runs_no_step(held):
    await held.handle("b").signal("abort")
    await held.state("b", "failed")
    assert await held.steps("b") == []


async def test_a_test_can_skip_giving_way(held):
    await held.harness.skip_timer(Procedure, "b", GIVE_WAY)
    await held.waits("b")
    assert await held.steps("b") == ["begin"]


@pytest.mark.slow
@pytest.mark.promise(name="suspension")
async def test_an_operation_that_is_suspended_while_it_gives_way_begins_only_when_resumed(held):
    await held.handle("b").signal("suspend")
    await held.state("b", "suspended")
    # The next worker would let it go on at once.
    await held.harness.stop()
    await held.open("b")
    await held.start()
    await asyncio.sleep(1)
    assert await held.steps("b") == []
    await held.handle("b").signal("resume")
    await held.ran("b", WHOLE)
