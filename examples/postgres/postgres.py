"""A PostgreSQL operator: minor upgrades with rollback, a switchover and a failover."""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from temporalio import workflow

from longwatch import (
    Again,
    Context,
    Controller,
    Gone,
    KeyWorkflow,
    Leftover,
    Operation,
    Right,
    Settings,
    StepFailed,
    Watch,
)
from longwatch.kube import NODE, Finalizer, Json, Kind, KindMissing, Kube, key_of, remove_finalizer

with workflow.unsafe.imports_passed_through():
    from servers import Cluster, CommandFailed, Server, servers_on_disk

PG_CLUSTER = Kind("example.com/v1", "PgCluster", "pgclusters")
FINALIZER = Finalizer(PG_CLUSTER, "example.com/stop-servers")
SECOND, PATIENCE = timedelta(seconds=1), timedelta(minutes=5)
POLL, GRACE, FAILOVER = 2 * SECOND, 5 * SECOND, "the primary is lost"


@dataclass(frozen=True)
class Release:
    cluster: Cluster
    version: str


@dataclass(frozen=True)
class Found:
    wanted: Release
    has_primary: bool
    primary_is_down: bool


@workflow.defn
class Create(Operation[Cluster]):
    async def perform(self, cluster: Cluster) -> None:
        async with self.holding(PG_CLUSTER, cluster.name, cluster.namespace):
            await self.write(bootstrap, cluster)
            await self.write(join_standbys, cluster)


@workflow.defn
class Upgrade(Operation[Release]):
    async def perform(self, release: Release) -> None:
        cluster = release.cluster
        async with self.holding(PG_CLUSTER, cluster.name, cluster.namespace):
            for server, old_version, is_primary in await self.read(servers_due, release):
                if is_primary:
                    await self.switch_over(cluster, server)
                self.on_failure(roll_back, cluster, server, old_version)
                await self.write(restart, server, release.version)
                await self.until(streaming, server, every=SECOND, timeout=PATIENCE)

    async def switch_over(self, cluster: Cluster, primary: Server) -> None:
        async with self.holding(NODE, primary.node):
            await self.write(demote, primary)
            successor = await self.until(elect, cluster, primary.name, every=SECOND, timeout=PATIENCE)
            await self.write(promote, cluster, successor, once=True)


@workflow.defn
class Failover(Operation[Cluster]):
    async def perform(self, cluster: Cluster) -> None:
        async with self.holding(PG_CLUSTER, cluster.name, cluster.namespace):
            if await self.write(fence, cluster):
                successor = await self.until(elect, cluster, "", every=SECOND, timeout=None)
                await self.write(promote, cluster, successor)
            await self.write(join_standbys, cluster)


@workflow.defn
class ClusterWorkflow(KeyWorkflow):
    async def reconcile(self) -> Again | Gone:
        if not (found := await self.write(observe, rereads=True)):
            # Each cancelled operation's end causes another pass, which stops what its clean-up started.
            await self.write(stop_servers, rereads=True)
            return Gone(finalizer=FINALIZER)
        key, cluster = self.key, found.wanted.cluster
        if not (await self.operate(Create, {key: cluster}, limit=1, progress=False)).done:
            return Again(POLL, "creating the servers")

        # A switchover has no primary for a moment, and that is no reason for a failover.
        upgrades = await self.operation_states(Upgrade, progress=False)
        may_be_switching = upgrades.running and not upgrades.stuck
        is_lost = not found.has_primary and (found.primary_is_down or not may_be_switching)
        if is_lost:
            await self.cancel(Upgrade, key, reason=FAILOVER, grace=GRACE)
        # A finished failover is left out for one pass, so that the next loss starts another.
        is_due = is_lost and not (await self.operation_states(Failover, progress=False)).done
        wanted = {key: cluster} if is_due else {}
        failovers = await self.operate(Failover, wanted, limit=1, condition="FailingOver")
        limit = 0 if is_lost or failovers.running else 1
        await self.operate(Upgrade, {key: found.wanted}, limit=limit, condition="Upgrading")
        return Again(POLL)


def cluster_of(obj: Json) -> Cluster:
    name, namespace = obj["metadata"]["name"], obj["metadata"]["namespace"]
    return Cluster(name, namespace, [Server(f"{namespace}/{name}", **one) for one in obj["spec"]["servers"]])


async def observe(ctx: Context) -> Found | None:
    if not (obj := await FINALIZER.get(ctx.kube, ctx.name, ctx.namespace)):
        return None
    cluster = cluster_of(obj)
    primary = await cluster.primary()
    is_down = not primary and any([await server.is_a_dead_primary() for server in cluster.non_standbys()])
    versions = sorted({server.version() for server in cluster.servers if server.has_data()})
    status = {"primary": primary.name if primary else "", "versions": versions}
    if any(obj.get("status", {}).get(field) != value for field, value in status.items()):
        await ctx.kube.patch(PG_CLUSTER, ctx.name, ctx.namespace, {"status": status}, subresource="status")
    return Found(Release(cluster, obj["spec"]["version"]), bool(primary), is_down)


async def bootstrap(ctx: Context, cluster: Cluster) -> None:
    if not any(server.has_data() for server in cluster.servers):
        if not (obj := await ctx.kube.get(PG_CLUSTER, cluster.name, cluster.namespace)):
            raise StepFailed("the PgCluster is gone")
        version, ports = obj["spec"]["version"], [server.port for server in cluster.servers]
        await ctx.external("create the primary", lambda: cluster.servers[0].create(version, ports))
    for server in cluster.non_standbys():
        await ctx.external(f"start {server.name}", server.start)


async def join_standbys(ctx: Context, cluster: Cluster) -> None:
    primary = await cluster.require_primary()
    for server in cluster.servers:
        if not server.has_data():
            await ctx.external(f"clone {server.name}", partial(server.clone, primary))
        if server.is_standby():
            await ctx.external(f"start {server.name}", server.start)


async def stop_servers(ctx: Context) -> None:
    if not await FINALIZER.get(ctx.kube, ctx.name, ctx.namespace):
        for server in servers_on_disk(ctx.key):
            await ctx.external(f"stop {server.name}", server.stop)


async def servers_due(ctx: Context, release: Release) -> list[tuple[Server, str, bool]]:
    """Each server that runs another version, that version, and whether it is the primary, which is last."""
    primary = await release.cluster.require_primary()
    servers = sorted(release.cluster.servers, key=lambda server: server == primary)
    return [(one, one.version(), one == primary) for one in servers if one.version() != release.version]


async def restart(ctx: Context, server: Server, version: str) -> None:
    if not server.is_standby():
        raise StepFailed(f"{server.name} is not a standby")
    try:
        await ctx.external(f"start {server.name} on {version}", partial(server.start, version))
    except CommandFailed as error:
        raise StepFailed(f"{server.name} does not start on {version}: {error}") from None


async def streaming(ctx: Context, server: Server) -> bool:
    ctx.waiting_for(f"{server.name} to stream from the primary")
    return await server.is_streaming()


async def roll_back(ctx: Context, cluster: Cluster, server: Server, version: str) -> None:
    # A failover needs the standbys up, and after a switchover this server may be the primary.
    if ctx.cancel_reason == FAILOVER or not server.is_standby():
        return
    await ctx.external(f"start {server.name} on {version}", partial(server.start, version))
    # Commits need a standby, so the next one may stop only when this one is back.
    if await cluster.primary() and not await server.is_streaming():
        raise RuntimeError(f"{server.name} does not stream yet")


async def demote(ctx: Context, primary: Server) -> None:
    await ctx.external(f"demote {primary.name}", primary.demote)


async def fence(ctx: Context, cluster: Cluster) -> bool:
    """False if there is a primary after all, as when a switchover ended during the wait for the hold."""
    if await cluster.primary():
        return False
    for server in cluster.non_standbys():
        await ctx.external(f"fence {server.name}", server.fence)
    return True


async def elect(ctx: Context, cluster: Cluster, demoted: str) -> Server | None:
    """The standby with the most WAL. Two servers have each acknowledged commit, so one may be missing."""
    positions = {}
    for server in filter(Server.is_standby, cluster.servers):
        with suppress(CommandFailed):
            await ctx.external(f"start {server.name}", server.start)
            if (position := await server.position()) is None:
                ctx.waiting_for(f"{server.name} to replay its WAL")
                return None
            positions[server] = position
    if len(positions) < len(cluster.servers) - 1:
        ctx.waiting_for("all servers but one to run")
        return None
    return max(positions, key=lambda server: (positions[server], server.name != demoted))


async def promote(ctx: Context, cluster: Cluster, successor: Server) -> None:
    if others := [server.name for server in cluster.non_standbys() if server != successor]:
        raise StepFailed(f"{others[0]} may still be a primary")
    await ctx.external(f"promote {successor.name}", successor.promote)


async def leftovers(kube: Kube, settings: Settings) -> AsyncIterator[Leftover]:
    with suppress(KindMissing):
        for obj in filter(FINALIZER.is_on, await kube.list(PG_CLUSTER)):
            undo = partial(remove_finalizer, kube, PG_CLUSTER, obj, FINALIZER.name)
            yield Leftover(f"PgCluster {key_of(obj)}: remove the finalizer; its servers keep running", undo)


clusters = Controller(
    "pg-clusters",
    watches=[Watch(PG_CLUSTER, fields=["spec"])],
    workflow=ClusterWorkflow,
    operations=[Create, Upgrade, Failover],
    leftovers=leftovers,
    rights=[
        Right(PG_CLUSTER, "get patch"),
        Right(PG_CLUSTER, "patch", subresource="status"),
        Right(NODE, "get patch"),
    ],
)
