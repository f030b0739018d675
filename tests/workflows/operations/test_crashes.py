"""Operations under real kills of the worker, and restarts of Temporal."""

import asyncio

import pytest

from longwatch.testing import eventually
from tests.support.procedures import WHOLE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
CONTROLLER = "tests.support.procedures:controller"


@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_worker_killed_after_each_step_repeats_none_and_keeps_the_limit(fleet, harness):
    await fleet.start(worker=False)
    kills = await harness.start_crashing_worker(CONTROLLER)
    await fleet.open("ab")
    await fleet.want("ab", limit=1)
    await fleet.state("b", timeout=200)
    assert kills == ["begin", "gate_is_open", "act", "tidy", "finish"] * 2
    assert [await fleet.steps(item) for item in "ab"] == [WHOLE] * 2
    assert await fleet.most_at_once() == 1


@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_step_whose_result_is_lost_runs_again_unless_it_may_run_only_once(fleet, harness):
    await fleet.start(worker=False)
    await harness.start_crashing_worker(CONTROLLER, lose_results=True)
    await fleet.open("a")
    await fleet.want("a")
    failed = await fleet.state("a", "failed", timeout=200)
    assert failed["error"].startswith("Act lost its worker and may or may not have run")
    assert await fleet.steps("a") == ["begin", "begin", "act", "tidy", "tidy", "finish", "finish"]


@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_wait_survives_a_restart_of_temporal(stack, fleet):
    await fleet.start()
    await fleet.want("ab", limit=1)
    await fleet.waits("a")
    await asyncio.to_thread(stack.stop, "temporal", kill=True)
    try:
        await fleet.open("ab")
    finally:
        await asyncio.to_thread(stack.start_again, "temporal")
    await eventually(lambda: fleet.steps("b"), 90)
    await fleet.key_sees(done="ab", timeout=90)
    assert [await fleet.steps(item) for item in "ab"] == [WHOLE] * 2
    assert await fleet.most_at_once() == 1
