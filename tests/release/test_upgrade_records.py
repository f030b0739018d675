"""What a real 0.2.0 left open or failed gets its records at the upgrade, and so outlives Temporal's data."""

import asyncio

import pytest

from longwatch.activities.survey import Surveyor
from longwatch.client import gate
from longwatch.client.suspensions import record_change
from longwatch.core.wire.operations import Survey
from longwatch.records.store import Store
from longwatch.testing import eventually
from tests.release.installing import source_of_0_2_0
from tests.support import temporal_data
from tests.support.procedures import CUT_SHORT, WHOLE

# It needs the git history.
pytestmark = [pytest.mark.install, pytest.mark.timeout(400)]


@pytest.mark.parametrize("then", ["carries on", "is lost"])
@pytest.mark.promise(name="upgrades")
async def test_the_operations_of_0_2_0_get_their_records(
    stack, fleet, harness, processes, tmp_path, monkeypatch, then
):
    monkeypatch.setattr(gate, "TAKEOVER_AFTER", 1)
    store = Store(fleet.kube, "default", harness.instance)
    old = await processes.start("run", *fleet.flags, cwd=source_of_0_2_0(tmp_path))
    # The items: waiting, aborted, failed after its once step, cleaning up after it, done, and suspended.
    await fleet.trouble("f", "finish", "fatal")
    await fleet.trouble("c", "finish", "error")
    await fleet.open("fcd")
    await fleet.want("wafcd")
    await fleet.want("s", key="suspended")
    await fleet.waits("was")
    await fleet.handle("a").signal("abort")
    await fleet.key_handle("suspended").signal("suspend")
    await record_change(harness.client, harness.instance, "suspend", "another", "")
    await fleet.key_sees(failed="af", done="d")
    await fleet.state("c", "running", step="Finish")
    await fleet.state("s", "suspended")
    await old.terminate()
    assert await fleet.leases() == {}

    await fleet.start()

    async def has_every_record():
        record, _ = await store.read_instance()
        assert (record.suspended_keys, list(record.suspensions)) == (
            [f"fleet/{fleet.key('suspended')}"],
            ["another"],
        )
        return await fleet.leases() == dict.fromkeys("wcs", "running") | dict.fromkeys("af", "failed") | {
            "d": "done"
        }

    await eventually(has_every_record, 60)
    if then == "is lost":
        await harness.stop()
        await temporal_data.wipe(stack)
    for item in "fc":
        await fleet.trouble(item, "finish", "")
    await fleet.open("was")
    if then == "is lost":
        await fleet.start()
    await fleet.key_sees(
        **({"failed": "acf", "done": "wd"} if then == "is lost" else {"failed": "af", "done": "wcd"}),
        timeout=90,
    )
    await fleet.want("wafcd", cancel_unwanted=True)
    await fleet.stays_quiet()
    assert [(await fleet.steps(item)).count("act") for item in "wafcds"] == [1, 0, 1, 1, 1, 0]

    refused, retried = await asyncio.gather(*(processes.run("retry", "Procedure", item) for item in "fa"))
    assert ("its once step Act has begun" in refused.stderr, retried.returncode) == (True, 0)
    assert (await processes.run("retry", "Procedure", "f", "--once", "skip")).returncode == 0
    await fleet.ran("f", WHOLE + CUT_SHORT)
    await fleet.ran("a", CUT_SHORT + WHOLE)
    await fleet.key_handle("suspended").signal("resume")
    await fleet.key_sees("suspended", done="s")


@pytest.mark.promise(name="upgrades")
async def test_a_once_step_that_a_last_worker_of_0_2_0_runs_gets_into_the_record(
    fleet, harness, processes, tmp_path
):
    """In a rolling update, an old worker can finish an operation that a new one has given its record."""
    old_source = source_of_0_2_0(tmp_path)
    old = await processes.start("run", *fleet.flags, cwd=old_source)
    await fleet.want("v")
    await fleet.waits("v")
    await old.terminate()
    await fleet.start()
    await fleet.reconcile()
    assert await fleet.leases() == {"v": "running"}
    await harness.stop()

    await fleet.open("v")
    old = await processes.start("worker", *fleet.flags, cwd=old_source)
    await fleet.state("v", timeout=90)
    await fleet.handle("v").result()
    await old.terminate()
    await fleet.start()
    await fleet.stays_quiet()
    assert (await fleet.leases(), await fleet.steps("v")) == ({"v": "done"}, WHOLE)


@pytest.mark.promise(name="upgrades")
async def test_a_done_item_gets_its_record_though_a_worker_of_0_2_0_took_the_first_survey(
    fleet, processes, tmp_path, monkeypatch
):
    async def as_0_2_0_answers(surveyor):
        return Survey()

    old = await processes.start("run", *fleet.flags, cwd=source_of_0_2_0(tmp_path))
    await fleet.open("d")
    await fleet.want("d")
    await fleet.key_sees(done="d")
    await old.terminate()
    with monkeypatch.context() as patch:
        patch.setattr(Surveyor, "run", as_0_2_0_answers)
        await fleet.start()
        await fleet.reconcile()
        assert await fleet.leases() == {}
    await fleet.stays_quiet()
    assert await fleet.leases() == {"d": "done"}
