"""Run these with `pytest` in this folder. The first run downloads PostgreSQL from conda-forge."""

import time
from dataclasses import replace
from datetime import timedelta

import pytest
from backups import PG_BACKUP, nightly, on_request
from postgres import PG_CLUSTER, ClusterWorkflow, Create, Failover, Release, clusters
from releases import NEW, OLD
from servers import folder, program, run
from temporalio import workflow

from longwatch import Operation
from longwatch.controllers import rollout
from longwatch.kube import NODE, POD, Kind, annotations_of, is_terminating
from longwatch.testing import PodRule, eventually

NODEWRIGHT = Kind("nodewright.nvidia.com/v1alpha1", "NodeWright", "nodewrights", namespaced=False)


@workflow.defn(sandboxed=False)
class Upgrade(Operation[Release]):
    """A new release of the operator, which cannot replay the histories of the old one."""

    async def perform(self, release: Release) -> None:
        await self.sleep(timedelta(days=1))


@workflow.defn(sandboxed=False)
class Patient(ClusterWorkflow):
    """On a busy machine, even a clean-up with nothing to do can outlast the example's grace period."""

    async def cancel(self, operation, item, *, reason, grace):
        await super().cancel(operation, item, reason=reason, grace=timedelta(hours=1))


async def start(harness, db, *more, controller=clusters):
    await harness.start(controller, *more)
    await harness.operation(Upgrade, db.key, timeout=120)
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


async def test_a_bad_upgrade_rolls_back_and_a_good_one_waits_for_the_primarys_node(
    kube, harness, db, quirky_release
):
    # This release starts on b and not on c, so there is a finished server to roll back.
    quirky_release("17.99", NEW, 'case "$2" in */c) exit 1;; esac')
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
    await eventually(names_the_holder, 90)
    assert db.primaries == ["a"]
    await hold_node(None)
    await upgraded(harness, db, 60)
    await db.check()


async def test_a_rollout_waits_for_a_switchover_and_both_name_the_other(
    kube, harness, nodes, namespace, db, quirky_release
):
    # The switchover stands still between the demotion and the promotion for as long as this file is there.
    pause, node = folder("pause"), db.servers[0].node
    pause.touch()
    quirky_release(NEW, NEW, f'while [ "$3" = promote ] && [ -e {pause} ]; do sleep 0.1; done')
    await kube.patch(NODE, node, None, {"metadata": {"labels": {"reboot": namespace}}})
    await nodes.direct(node, PodRule(container="interrupt", reboot=True, reboot_marker="rebooted"))
    # This pod stands for the primary, which a drain would delete.
    spec = {"nodeName": node, "containers": [{"name": "main", "image": "example.invalid/postgres"}]}
    await kube.create(POD, {"metadata": {"name": "primary", "namespace": namespace}, "spec": spec})
    boot_id = (await kube.get(NODE, node))["status"]["nodeInfo"]["bootID"]
    await start(
        harness,
        db,
        rollout.configured(rollout_namespace=namespace, rollout_agent_image="example.invalid/agent:1.0.0"),
    )
    await db.change(version=NEW)
    await harness.operation(Upgrade, db.key, "running", step="Promote", timeout=120)

    kernel = {"version": "1.0.0", "image": "example.invalid/kernel", "interrupt": {"type": "reboot"}}
    spec = {
        "nodeSelectors": {"matchLabels": {"reboot": namespace}},
        "packages": {"kernel": kernel},
        "drainConfig": {"disableEviction": True, "force": True},
    }
    await kube.create(NODEWRIGHT, {"metadata": {"name": "kernel"}, "spec": spec})

    async def both_name_the_other():
        upgrade = await harness.operation(Upgrade, db.key, "running", step="Promote")
        assert f"rollout kernel waits for Node {node}" in upgrade["waiting_for"]
        blocked = annotations_of(await kube.get(NODE, node)).get("rollout.longwatch/blocked_kernel", "")
        return f"held by Upgrade {db.key}" in blocked

    async def is_complete():
        return (await kube.get(NODEWRIGHT, "kernel"))["status"]["status"] == "complete"

    await eventually(both_name_the_other, 90)
    assert not (await kube.get(NODE, node))["spec"].get("unschedulable")
    assert not is_terminating(await kube.get(POD, "primary", namespace))

    pause.unlink()
    await upgraded(harness, db, 90)
    await eventually(is_complete, 120)
    assert (await kube.get(NODE, node))["status"]["nodeInfo"]["bootID"] != boot_id
    assert not await kube.get(POD, "primary", namespace)
    await db.check()
    assert db.primaries == ["a", "b"]


async def test_backups_run_on_request_and_by_the_calendar_and_deletion_stops_the_servers(
    kube, harness, namespace, db
):
    async def finished():
        found = await kube.list(PG_BACKUP, namespace)
        return {one["metadata"]["name"]: path for one in found if (path := one.get("status", {}).get("path"))}

    async def scheduled():
        names = [one["metadata"]["name"] for one in await kube.list(PG_BACKUP, namespace)]
        return [name for name in names if name.startswith("db-")]

    async def all_have_finished():
        return len(await finished()) == len(await kube.list(PG_BACKUP, namespace)) > 1

    async def is_deleted():
        return not await kube.get(PG_CLUSTER, "db", namespace)

    await start(harness, db, on_request, nightly)
    await kube.create(
        PG_BACKUP, {"metadata": {"name": "now", "namespace": namespace}, "spec": {"cluster": "db"}}
    )
    await run(program(OLD, "pg_verifybackup"), (await eventually(finished, 90))["now"])
    assert not await scheduled()
    await db.change(backupSchedule="*/3 * * * * *")
    first, *_ = await eventually(scheduled, 60)
    await db.change(backupSchedule=None)
    await harness.reconcile(nightly, db.key)
    await eventually(all_have_finished, 120)
    await run(program(OLD, "pg_verifybackup"), (await finished())[first])

    await db.check()
    await kube.delete(PG_CLUSTER, "db", namespace)
    await eventually(is_deleted, 60)
    assert await db.versions() == [None] * 3


@pytest.mark.parametrize("upgrade", ["waiting", "rolling back", "hanging", "stuck"])
async def test_a_failover_pre_empts_an_upgrade_and_loses_no_row(
    harness, db, upgrade, quirky_release, record_property
):
    if upgrade == "hanging":
        # An upgraded server never comes up on the old release, so the rollback outlasts its grace period.
        hang = f'[ "$3" = start ] && grep -qxF {NEW} "$2.version" && touch "$2.hangs" && exec sleep 600'
        quirky_release(OLD, OLD, hang)
    controller = replace(clusters, workflow=Patient) if upgrade == "waiting" else clusters
    await start(harness, db, controller=controller)
    await db.refuse_new_standbys()
    await db.change(version=NEW)
    await harness.operation(Upgrade, db.key, "running", step="Streaming", timeout=60)
    if upgrade == "rolling back":
        await harness.skip_timer(Upgrade, db.key, "Streaming")
        await harness.operation(Upgrade, db.key, "running", step="Roll back")
    elif upgrade == "hanging":
        await harness.skip_timer(Upgrade, db.key, "Streaming")
        await eventually(db.servers[1].path(".hangs").exists, 60)
    elif upgrade == "stuck":
        await harness.stop()
        await harness.start(replace(clusters, operations=[Create, Upgrade, Failover]))
        await harness.skip_timer(Upgrade, db.key, "Streaming")
        await harness.operation(Upgrade, db.key, "stuck", timeout=60)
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
    elif upgrade == "hanging":
        error = (await harness.operation(Upgrade, db.key, "failed"))["error"]
        assert error.endswith(
            "the primary is lost; then its clean-up was cut off when its grace period ended"
        )
    await db.until_healthy()
    await db.check()
    assert db.primaries[:2] == ["a", "c"]
