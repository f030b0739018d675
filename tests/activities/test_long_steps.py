import asyncio
from datetime import timedelta

import pytest
from temporalio.testing import ActivityEnvironment

from longwatch.activities import long_steps
from longwatch.activities.guard import LONGEST_PAUSE
from longwatch.activities.long_steps import LongSteps
from longwatch.core.wire.keys import StepResult
from longwatch.workflows.key.dispatch import SLOT_SECONDS

TEMPORALS_TIMEOUT = 10


@pytest.fixture
async def gets_a_ticket(monkeypatch):
    """Runs a step whose slot is already used up. One step of the controller `busy` has just ended."""
    monkeypatch.setattr(long_steps, "_BUSY_FOR", 60)
    steps, others = LongSteps(None, "instance", timedelta()), asyncio.all_tasks()

    async def run(controller, seconds):
        work = asyncio.sleep(seconds, StepResult())
        return bool((await ActivityEnvironment().run(steps.run, controller, "step", work, 0)).ticket)

    assert not await run("busy", 0)
    yield run
    for task in asyncio.all_tasks() - others - {asyncio.current_task()}:
        task.cancel()


async def test_a_slow_step_keeps_its_slot_only_while_its_own_controllers_steps_end(
    gets_a_ticket, monkeypatch
):
    monkeypatch.setattr(long_steps, "_EXTRA_SLOT_SECONDS", 60)
    assert not await gets_a_ticket("busy", 0.2)
    assert await gets_a_ticket("hung", 30)


@pytest.mark.promise(name="isolation")
async def test_a_hung_step_of_a_busy_controller_gives_its_slot_back(gets_a_ticket, monkeypatch):
    monkeypatch.setattr(long_steps, "_EXTRA_SLOT_SECONDS", 0.1)
    assert await gets_a_ticket("busy", 30)


def test_temporal_cannot_time_a_slot_out_during_a_pause_that_the_guard_allows():
    assert SLOT_SECONDS + long_steps._EXTRA_SLOT_SECONDS + LONGEST_PAUSE < TEMPORALS_TIMEOUT
