"""Backups of a PgCluster: one for each PgBackup, and a PgBackup at each tick of the cluster's schedule."""

from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from postgres import PG_CLUSTER, cluster_of
from temporalio import workflow

from longwatch import Again, Context, Controller, Done, Gone, KeyWorkflow, Operation, Right, StepFailed, Watch
from longwatch.kube import Kind

with workflow.unsafe.imports_passed_through():
    from servers import Cluster, folder

PG_BACKUP = Kind("example.com/v1", "PgBackup", "pgbackups")


@dataclass(frozen=True)
class Request:
    cluster: Cluster
    # Holds the request's uid, so that a new request with an old name gets a new backup.
    id: str


@workflow.defn
class Backup(Operation[Request]):
    async def perform(self, request: Request) -> str:
        # It holds nothing, so a failover never waits for it.
        return await self.write(base_backup, request, timeout=timedelta(hours=1))


@workflow.defn
class BackupWorkflow(KeyWorkflow):
    async def reconcile(self) -> Done | Gone:
        if not (request := await self.read(open_request)):
            return Gone()
        states = await self.operate(Backup, {self.key: request}, limit=1, condition="Running")
        if path := states.results.get(self.key):
            await self.write(report_backup, path)
        return Done()


@workflow.defn
class NightlyWorkflow(KeyWorkflow):
    async def reconcile(self) -> Again | Gone:
        if not (schedule := await self.read(backup_schedule)):
            return Gone()
        if "timer" in self.causes:
            await self.write(request_backup, f"{self.now():%Y%m%d-%H%M}")
        return Again.at(schedule)


async def open_request(ctx: Context) -> Request | None:
    backup = await ctx.kube.get(PG_BACKUP, ctx.name, ctx.namespace)
    if not backup or backup.get("status", {}).get("path"):
        return None
    if not (obj := await ctx.kube.get(PG_CLUSTER, backup["spec"]["cluster"], ctx.namespace)):
        raise StepFailed(f"there is no PgCluster {backup['spec']['cluster']}")
    return Request(cluster_of(obj), f"{ctx.name}-{backup['metadata']['uid'][:8]}")


async def base_backup(ctx: Context, request: Request) -> str:
    target = folder(request.cluster.namespace, request.cluster.name, "_backups", request.id)
    if not target.exists():
        primary = await request.cluster.require_primary()
        await ctx.external(f"back up {primary.name}", partial(primary.copy_to, target))
    return str(target)


async def report_backup(ctx: Context, path: str) -> None:
    await ctx.kube.patch(PG_BACKUP, ctx.name, ctx.namespace, {"status": {"path": path}}, subresource="status")


async def backup_schedule(ctx: Context) -> str | None:
    obj = await ctx.kube.get(PG_CLUSTER, ctx.name, ctx.namespace)
    return obj["spec"].get("backupSchedule") if obj else None


async def request_backup(ctx: Context, stamp: str) -> None:
    metadata = {"name": f"{ctx.name}-{stamp}", "namespace": ctx.namespace}
    await ctx.kube.apply(PG_BACKUP, {"metadata": metadata, "spec": {"cluster": ctx.name}})


on_request = Controller(
    "pg-backups",
    watches=[Watch(PG_BACKUP, fields=["spec"])],
    workflow=BackupWorkflow,
    operations=[Backup],
    rights=[
        Right(PG_CLUSTER, "get"),
        Right(PG_BACKUP, "get"),
        Right(PG_BACKUP, "patch", subresource="status"),
    ],
)
nightly = Controller(
    "pg-nightly",
    watches=[Watch(PG_CLUSTER, fields=["spec.backupSchedule"])],
    workflow=NightlyWorkflow,
    rights=[Right(PG_CLUSTER, "get"), Right(PG_BACKUP, "create patch")],
)
