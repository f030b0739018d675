"""`longwatch suspend OPERATION ITEM` and `resume OPERATION ITEM`."""

import pytest

from longwatch.client.suspensions import record_change
from longwatch.records.store import Store
from tests.support.procedures import WHOLE


async def test_one_operation_is_held_while_the_others_go_on(fleet, processes):
    await fleet.want("ab")
    await fleet.start()
    await fleet.waits("ab")
    suspended = await processes.run("suspend", "Procedure", "a", "--reason", "incident 42")
    assert (suspended.returncode, suspended.stderr) == (0, "")
    assert suspended.stdout.startswith("Procedure a is suspended\n")
    records = await Store(fleet.kube, "default", fleet.harness.instance).of_instance("running")
    assert {one.attempt.item: one.suspended for one in records} == {"a": True, "b": False}

    await fleet.open("ab")
    await fleet.state("b")
    assert await fleet.steps("a") == ["begin"]
    resumed = await processes.run("resume", "Procedure", "a")
    assert (resumed.returncode, resumed.stdout) == (0, "Procedure a is resumed\n")
    await fleet.ran("a", WHOLE)


async def test_resume_overrides_the_keys_suspension_but_not_that_of_all_keys(fleet, harness, processes):
    await fleet.want("a")
    await fleet.start()
    await fleet.waits("a")
    assert (await processes.run("suspend", "fleet", fleet.key())).returncode == 0
    await fleet.state("a", "suspended")
    assert (await processes.run("resume", "Procedure", "a")).returncode == 0
    await fleet.state("a", "running")

    await record_change(harness.client, harness.instance, "suspend", "fleet", "")
    refused = await processes.run("resume", "Procedure", "a")
    assert refused.returncode == 1
    assert "`longwatch resume --all fleet` ends that" in refused.stderr


async def test_without_a_worker_the_signal_is_kept_but_not_confirmed(fleet, processes):
    await fleet.want("a")
    await fleet.start()
    await fleet.waits("a")
    await fleet.harness.stop()
    failed = await processes.run("suspend", "Procedure", "a")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "no worker is polling" in failed.stderr
    assert "Temporal has kept the suspend signal" in failed.stderr
    await fleet.start()
    await fleet.state("a", "suspended")


@pytest.mark.parametrize("command", ["suspend", "resume"])
async def test_an_operation_that_has_ended_has_failed_or_is_missing_is_refused(fleet, processes, command):
    await fleet.open("a")
    await fleet.trouble("b", "begin", "fatal")
    await fleet.want("ab")
    await fleet.start()
    await fleet.key_sees(done="a", failed="b")
    for arguments, code, message in (
        (["a"], 1, "Procedure a has ended already (done)"),
        (["b"], 1, "Procedure b is failed; it runs no step until `longwatch retry`"),
        (["z"], 1, "has no operation Procedure z"),
        (["--all"], 2, "give its ITEM and no --all"),
    ):
        refused = await processes.run(command, "Procedure", *arguments)
        assert (refused.returncode, message in refused.stderr) == (code, True), refused.stderr
