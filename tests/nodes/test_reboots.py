"""Both kinds through real reboots."""

from functools import partial

import pytest

from tests.controllers.rollout import reboots
from tests.controllers.rollout.fleet import nodewright_only, skyhook_only
from tests.nodes.fleet import on_machines
from tests.nodes.workload import guarded_workload

pytestmark = on_machines


@pytest.fixture
async def first(fleet):
    """The node that a rollout takes first, with the controller running."""
    await fleet.start()
    return fleet.names[0]


async def check_the_hosts(fleet, rollout):
    for node in fleet.names:
        stages = [(stage, boot) for _, _, stage, boot in await fleet.stages_on_host(rollout, node)]
        assert stages == [("apply", 0), ("config", 0), ("post-interrupt", 1)], node


@nodewright_only
async def test_a_reboot_that_comes_after_the_agent_has_exited_is_waited_for(fleet, first):
    await fleet.nodes.delay_reboot(first)
    async with guarded_workload(fleet):
        rollout = await reboots.late_reboot(fleet, partial(fleet.nodes.allow_reboot, first))
    await check_the_hosts(fleet, rollout)


@skyhook_only
async def test_an_agent_that_the_shutdown_ends_with_code_1_has_not_failed(fleet, first):
    await fleet.nodes.slow_the_shutdown(first)
    async with guarded_workload(fleet):
        rollout = await reboots.slow_shutdown(fleet)
    await check_the_hosts(fleet, rollout)


@skyhook_only
async def test_the_interrupt_finds_its_folder_after_an_edit_during_config(fleet, first):
    await fleet.keep_one_node()
    await fleet.nodes.hold(first, "config")
    rollout = await reboots.edit_before_the_interrupt(fleet, partial(fleet.nodes.release, first))
    await check_the_hosts(fleet, rollout)
