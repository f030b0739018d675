"""Run these with `pytest` in this folder. The first run downloads PostgreSQL from conda-forge."""

import time
from dataclasses import replace
from datetime import timedelta

import pytest
from postgres import PG_BACKUP, PG_CLUSTER, Create, Failover, Release, backups, clusters, nightly
from releases import NEW, OLD
from servers import program, run
from temporalio import workflow

from longwatch import Operation
from longwatch.kube import NODE
from longwatch.testing import eventually


@workflow.defn(sandboxed=False)
class Upgrade(Operation[Release]):
    """A new release of the operator, which cannot replay the histories of the old one."""

    async def perform(self, release: Release) -> None:
        await self.sleep(timedelta(days=1))


async def start(harness, db, *more):
    await harness.start(clusters, *more)
    await harness.operation(Upgrade, db.key, timeout=60)
    await db.start_client()


async def upgraded(harness, db, timeout):
    async def reports_it():
        return (await db.status())["versions"] == [NEW]

    await eventually(reports_it, timeout)
    await harness.operation(Upgrade, db.key, timeout=60)
    assert await db.versions() == [NEW] * 3


async def test_an_upgrade_loses_no_row_with_a_kill_after_each_step(harness, db):
    await start(harness, db)
    await harness.stop()
    await harness.start(clusters, worker=False)
    kills = await harness.start_crashing_worker("postgres:clusters")
    await db.change(version=NEW)
    await upgraded(harness, db, 240)
    await db.check()
    assert db.primaries == ["a", "b"]
    assert [kills.count(step) for step in ("restart", "streaming", "demote", "promote")] == [3, 3, 1, 1]
    assert not list(db.servers[0].path().parent.glob("*.fenced-*"))


async def test_a_bad_upgrade_rolls_back_and_a_good_one_waits_for_the_primarys_node(kube, harness, db):
    # This release starts on b and not on c, so there is a finished server to roll back.
    control = program("17.99", "pg_ctl")
    control.parent.mkdir(parents=True)
    control.write_text(f'#!/bin/sh\ncase "$2" in */c) exit 1;; esac\nexec {program(NEW, "pg_ctl")} "$@"\n')
    control.chmod(0o755)
    program("17.99", "psql").symlink_to(program(NEW, "psql"))
    await start(harness, db)
    await db.change(version="17.99")
    failed = await harness.operation(Upgrade, db.key, "failed", timeout=60)
    assert "c does not start on 17.99" in failed["error"]
    assert f"starting PostgreSQL {NEW}" in db.servers[1].path(".log").read_text()
    assert await db.versions() == [OLD] * 3

    async def hold_node(holder):
        annotations = {"operation.longwatch/held-by": holder}
        await kube.patch(NODE, db.servers[0].node, None, {"metadata": {"annotations": annotations}})

    async def names_the_holder():
        return "the-night-shift" in (await harness.operation(Upgrade, db.key, "running"))["waiting_for"]

    await hold_node("the-night-shift")
    await db.change(version=NEW)
    await eventually(names_the_holder)
    assert db.primaries == ["a"]
    await hold_node(None)
    await upgraded(harness, db, 60)
    await db.check()


async def test_backups_run_on_request_and_by_the_calendar_and_deletion_stops_the_servers(
    kube, harness, namespace, db
):
    async def finished():
        found = await kube.list(PG_BACKUP, namespace)
        return {one["metadata"]["name"]: path for one in found if (path := one.get("status", {}).get("path"))}

    async def scheduled():
        return [path for name, path in (await finished()).items() if name.startswith("db-")]

    async def is_deleted():
        return not await kube.get(PG_CLUSTER, "db", namespace)

    await start(harness, db, backups, nightly)
    await kube.create(
        PG_BACKUP, {"metadata": {"name": "now", "namespace": namespace}, "spec": {"cluster": "db"}}
    )
    await run(program(OLD, "pg_verifybackup"), (await eventually(finished))["now"])
    assert not await scheduled()
    await db.change(backupSchedule="*/3 * * * * *")
    await run(program(OLD, "pg_verifybackup"), (await eventually(scheduled))[0])

    await db.check()
    await kube.delete(PG_CLUSTER, "db", namespace)
    await eventually(is_deleted)
    assert await db.versions() == [None] * 3


@pytest.mark.parametrize("upgrade", ["waiting", "rolling back", "stuck"])
async def test_a_failover_pre_empts_an_upgrade_and_loses_no_row(harness, db, upgrade, record_property):
    await start(harness, db)
    await db.refuse_new_standbys()
    await db.change(version=NEW)
    await harness.operation(Upgrade, db.key, "running", step="Streaming")
    if upgrade == "rolling back":
        await harness.skip_timer(Upgrade, db.key, "Streaming")
        await harness.operation(Upgrade, db.key, "running", step="Roll back")
    elif upgrade == "stuck":
        await harness.stop()
        await harness.start(replace(clusters, operations=[Create, Upgrade, Failover]))
        await harness.skip_timer(Upgrade, db.key, "Streaming")
        await harness.operation(Upgrade, db.key, "stuck")
    # Only c gets these rows, so b is the wrong successor.
    await db.commit_more()

    db.kill_primary()
    died = time.monotonic()
    await eventually(lambda: list(db.servers[0].path().parent.glob("a.fenced-*")), 90)
    # `python -m benchmarks.failover` reads this.
    record_property("seconds_until_fenced", time.monotonic() - died)
    await harness.operation(Failover, db.key, timeout=60)
    if upgrade == "waiting":
        await upgraded(harness, db, 60)
    await db.until_healthy()
    await db.check()
    assert db.primaries[:2] == ["a", "c"]
