"""Operations and a rollout, while Temporal is wiped, restored and doubled, and a worker is frozen.

Between those, a person aborts and suspends work, and then removes whatever it was waiting for. No `once` step
may repeat, nothing that was stopped may write, no step may write after its time, no limit may be passed, and
the rest must finish or show as failed. A seed fixes the events, but not how they interleave with the
controllers.
"""

import asyncio
import signal
import time
from contextlib import suppress
from random import Random

import pytest
from temporalio.service import RPCError

from longwatch.client import suspensions
from longwatch.client.operations import RemoteOperation
from longwatch.kube import CONFIG_MAP, POD
from longwatch.records.store import Store
from longwatch.testing import eventually
from tests.controllers.rollout.fleet import REBOOT, Fleet, package
from tests.controllers.rollout.history import NODEWRIGHT, SKYHOOK
from tests.soak.seeds import seeds
from tests.support import temporal_data
from tests.support.procedures import BACK, REBOOTS, WAIT, WANTS, Procedures

HOSTS = {"a": "abcdefgh", "b": "ijklmnop", "c": "qrstuvwx"}
# The hosts that are added while a worker is frozen.
CAUGHT = "012345"
LIMIT, NODES, BUDGET = 3, 4, 2
PATIENCE = 180
HELD = "Wait for protected pods"


class World:
    def __init__(self, fleet, hosts, processes, rng, folder, second_port):
        self.second_port = second_port
        self.fleet, self.hosts, self.processes, self.rng, self.folder = fleet, hosts, processes, rng, folder
        self.client, self.instance = fleet.harness.client, fleet.harness.instance
        self.store = Store(fleet.kube, "default", self.instance)
        # The hosts and nodes that a person stopped before their reboots.
        self.stopped, self.stopped_nodes, self.suspended_key = set(), set(), None

    async def begin(self):
        for node in await self.fleet.add_nodes(NODES):
            await self.fleet.add_pod(f"guard-{node}", node, metadata={"labels": {"guard": "yes"}})
        self.rollout = await self.fleet.create(
            packages={"kernel": package(interrupt=REBOOT)},
            podNonInterruptLabels={"matchLabels": {"guard": "yes"}},
            interruptionBudget={"count": BUDGET},
        )
        for key, items in HOSTS.items():
            await self.hosts.want(items, REBOOTS, key=key, limit=LIMIT)
        self.flags = self.fleet.command(self.fleet.stack.kubeconfig)[1:]
        self.flags.append("--controllers=rollout,tests.support.procedures:controller")
        await self.start()
        await self.hosts.waits([item for items in HOSTS.values() for item in items[:LIMIT]])

    async def start(self):
        self.workers = [self.processes.spawn(role, *self.flags) for role in ("run", "worker")]
        for process in self.workers:
            await process.logs("ready", PATIENCE)

    def remote(self, item):
        is_node = item in self.fleet.names
        name = ("UpdateNode", f"demo/{item}") if is_node else ("Procedure", item)
        return RemoteOperation(self.client, self.instance, *name)

    async def at(self, step, among=None):
        """The items that are at this step and that nobody has stopped, in a seeded order."""
        items = [
            one for one in among or "".join(HOSTS.values()) if one not in self.stopped | self.stopped_nodes
        ]
        self.rng.shuffle(items)
        found = await asyncio.gather(*(self.remote(item).look() for item in items))
        return [
            item
            for item, seen in zip(items, found, strict=True)
            if seen and (seen.listing.state, seen.listing.step) == ("running", step)
        ]

    async def stop(self, item, how):
        """Signal an operation, and wait until the cluster knows. False if its run had just ended."""
        remote = self.remote(item)
        try:
            await remote.handle.signal(how)
        except RPCError:
            return False

        async def is_recorded():
            records = await self.store.of_instance("running", "failed")
            return any(
                one.attempt.item == remote.item
                and (one.needs_retry or one.suspended or one.state == "failed")
                for one in records
            )

        return await eventually(is_recorded, PATIENCE)

    # What people and the cluster do.

    async def drain_hosts(self):
        await self.hosts.open(items := (await self.at(WAIT))[:3])
        return items

    async def bring_hosts_back(self):
        await self.hosts.open(items := [f"{item}-back" for item in (await self.at(BACK))[:2]])
        return items

    async def stop_a_host(self):
        # After a restore, a host whose gate is open can show as waiting although it has been rebooted.
        for item in [one for one in await self.at(WAIT) if not self.hosts.is_open(one)][:1]:
            if await self.stop(item, how := self.rng.choice(("abort", "abort", "suspend"))):
                self.stopped.add(item)
                await self.hosts.open(item)
                return how, item
        return None

    async def reorder_hosts(self):
        """A key that has forgotten its operations would now begin with other hosts."""
        for key, items in HOSTS.items():
            await self.hosts.want(self.rng.sample(items, len(items)), REBOOTS, key=key, limit=LIMIT)

    async def suspend_a_key(self):
        if self.suspended_key:
            return None
        key = self.rng.choice(list(HOSTS))
        waiting = await self.at(WAIT, HOSTS[key])
        done = await self.processes.run("suspend", "tests.support.procedures:controller", self.hosts.key(key))
        assert done.returncode == 0, done.stderr

        async def is_recorded():
            return (await self.store.read_instance())[0].suspended_keys

        await eventually(is_recorded, PATIENCE)
        await asyncio.sleep(suspensions.LEASE)
        # A host whose gate was open may be in its reboot already.
        self.suspended_key = key
        self.stopped |= {item for item in waiting if not self.hosts.is_open(item)}
        await self.hosts.open(waiting)
        return key

    async def terminate_a_key(self):
        key = self.rng.choice([self.suspended_key or "a", *HOSTS])
        with suppress(RPCError):
            await self.hosts.key_handle(key).terminate()
        return key

    async def free_a_node(self):
        for node in (await self.at(HELD, self.fleet.names))[:1]:
            await self.free(node)
            return node
        return None

    async def abort_a_node(self):
        guarded = [node for node in self.fleet.names if self.fleet.pod(f"guard-{node}")]
        for node in (await self.at(HELD, guarded))[: not self.stopped_nodes] if guarded else ():
            if await self.stop(node, "abort"):
                self.stopped_nodes.add(node)
                await self.free(node)
                return node
        return None

    async def free(self, node):
        await self.fleet.kube.delete(POD, f"guard-{node}", self.fleet.apps, grace_period=0)
        await self.fleet.until(lambda: not self.fleet.pod(f"guard-{node}"))

    async def do_some_things(self):
        rare = [self.suspend_a_key, self.terminate_a_key, self.free_a_node, self.abort_a_node]
        things = [self.drain_hosts, self.bring_hosts_back, self.stop_a_host, self.reorder_hosts]
        things += self.rng.sample(rare, 2)
        for thing in self.rng.sample(things, len(things)):
            await self.happen(thing)

    async def happen(self, event):
        await asyncio.sleep(self.rng.random())
        print(time.strftime("%X"), event.__name__, await event() or "")

    # Disasters.

    async def wipe(self):
        return await self.replace_data(None)

    async def restore(self):
        await temporal_data.copy(self.fleet.stack, self.folder)
        known = await self.check_promises()
        await self.do_some_things()
        forgotten = await self.check_promises() - known
        how = await self.replace_data(self.folder)

        async def no_run_is_behind():
            for item in forgotten:
                seen = await self.remote(item).look()
                assert not seen or seen.listing.state != "running", f"{item} runs on, behind its record"
            return True

        await eventually(no_run_is_behind, PATIENCE)
        return how

    async def replace_data(self, folder):
        stops_workers = self.rng.random() < 0.4
        for process in self.workers if stops_workers else ():
            await process.kill()
        await temporal_data.restore(self.fleet.stack, folder)
        if stops_workers:
            await self.start()
        if not folder:
            await eventually(self.has_an_operation, PATIENCE)
        return "with the workers " + ("stopped" if stops_workers else "running")

    async def has_an_operation(self):
        return (
            await self.client.count_workflows(f"WorkflowId STARTS_WITH '{self.instance}~Procedure'")
        ).count

    async def freeze(self):
        victim = self.workers[1].child
        victim.send_signal(signal.SIGSTOP)
        # Its open polls take the first few steps, whichever those are.
        for event in self.rng.sample([self.add_hosts, self.drain_hosts], 2):
            await self.happen(event)
        await self.happen(self.free_a_node)
        await asyncio.sleep(self.rng.uniform(12, 24))
        before = [await self.hosts.steps(item) for item in CAUGHT]
        victim.send_signal(signal.SIGCONT)
        await asyncio.sleep(5)
        assert [await self.hosts.steps(item) for item in CAUGHT] == before, "a step wrote after its time"
        await self.hosts.remove("caught")

    async def add_hosts(self):
        await self.hosts.want(CAUGHT, REBOOTS, key="caught")
        for item in CAUGHT:
            await self.hosts.state(item, "running", step=WAIT, timeout=PATIENCE)

    async def second_temporal(self):
        """It must do nothing at all, so everything is suspended on the first meanwhile."""
        env = {"TEMPORAL_ADDRESS": f"127.0.0.1:{self.second_port}"}
        await suspensions.record_change(self.client, self.instance, "suspend", "", "")
        await asyncio.sleep(suspensions.LEASE + 2)
        before = await self.hosts.records()
        await self.happen(self.drain_hosts)
        second = self.processes.spawn(
            "run", *self.flags, f"--embedded-temporal={self.folder / 'second'}", env=env
        )
        await second.logs("ready", PATIENCE)
        await asyncio.sleep(self.rng.uniform(3, 8))
        await second.kill()
        assert await self.hosts.records() == before
        assert second.lines("this worker starts no step")
        done = await self.processes.run("resume", "--all")
        assert done.returncode == 0, done.stderr

    # The end.

    async def check_promises(self):
        out, reboots = set(), set()
        for record in await self.hosts.records():
            item, step = record["item"], record["step"]
            if step == "reboot":
                assert item not in reboots, f"{item} was rebooted twice"
                assert item not in self.stopped, f"{item} was rebooted after it was stopped"
                assert item in out, f"{item} was rebooted while it was in service"
                reboots.add(item)
            elif step != "note":
                (out.add if step == "begin" else out.discard)(item)
            assert all(len(out & set(items)) <= LIMIT for items in HOSTS.values()), f"{out} passed a limit"
        for node in self.fleet.names:
            assert await self.fleet.nodes.reboots(node) <= (node not in self.stopped_nodes), node
        assert self.rollout.most_at_once() <= BUDGET
        return reboots

    async def states(self, key):
        status = await self.hosts.status(key)
        assert status
        assert status["details"]
        return status["details"]

    async def has_come_to_rest(self):
        """Whatever is not done is failed, stopped, or waiting behind those."""
        for key in set(HOSTS) - {self.suspended_key}:
            states = await self.states(key)
            assert set(states["running"]) <= self.stopped, (key, states)
            assert not states["waiting"] or len(states["failed"]) + len(states["running"]) >= LIMIT, states
        for node in self.fleet.names:
            seen = await self.remote(node).look()
            assert not seen or seen.listing.state in ("done", "cancelled", "failed"), seen
        return True

    async def resume_the_key(self):
        """A run that a restore has set back is replaced, and stays suspended if it was resumed just then."""
        status = await self.hosts.status(self.suspended_key)
        if status and status["state"] == "suspended":
            with suppress(RPCError):
                await self.hosts.key_handle(self.suspended_key).signal("resume")

    async def carry_on_as_a_person(self):
        """Retry what has failed, and repeat a reboot only if the host shows none."""
        reboots, unfinished = await self.check_promises(), []
        if self.suspended_key:
            await self.resume_the_key()
        for key, items in HOSTS.items():
            states = await self.states(key)
            unfinished += [item for item in items if item not in states["done"]]
        unfinished += [
            node for node in self.fleet.names if self.rollout.annotation(node, "status") != "complete"
        ]
        for item in list(unfinished):
            remote = self.remote(item)
            seen = await remote.look()
            with suppress(RPCError):
                if seen and "cannot be skipped" in seen.listing.error:
                    # Its reboot lost its result, so it stays failed.
                    await remote.tell_key(seen.listing, "released")
                    unfinished.remove(item)
                elif seen and seen.listing.state == "failed":
                    await remote.handle.signal("retry", "skip" if item in reboots else "repeat")
                elif seen and seen.listing.state == "suspended":
                    await remote.handle.signal("resume")
        await asyncio.sleep(1)
        return not unfinished


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=pytest.mark.slow if seed <= 2 else pytest.mark.soak) for seed in seeds("1-42")],
)
@pytest.mark.promise(name="stopped-stays-stopped")
async def test_stopped_work_stays_stopped_and_the_rest_finishes(
    stack,
    kube,
    nodes,
    harness,
    namespace,
    processes,
    tmp_path,
    embedded_port,
    seed,
):
    # A rollout needs all namespaces, where earlier tests' keys would take items of the same names.
    for left in await kube.list(CONFIG_MAP, labels=WANTS):
        await kube.delete(CONFIG_MAP, left["metadata"]["name"], left["metadata"]["namespace"])
    rng, hosts = Random(seed), Procedures(kube, namespace, harness)
    async with Fleet(stack, kube, nodes, harness, namespace, SKYHOOK if seed % 2 else NODEWRIGHT) as fleet:
        for key in HOSTS:
            fleet.cleanup.push_async_callback(hosts.remove, key)
        world = World(fleet, hosts, processes, rng, tmp_path, embedded_port)
        await world.begin()
        for disaster in rng.sample([world.wipe, world.restore, world.freeze, world.second_temporal], 4):
            await world.do_some_things()
            await world.happen(disaster)
            await world.check_promises()

        await hosts.open([f"{item}{gate}" for item in "".join(HOSTS.values()) for gate in ("", "-back")])
        for node in fleet.names:
            await world.free(node)
        await eventually(world.has_come_to_rest, PATIENCE)
        await world.check_promises()

        world.stopped, world.stopped_nodes = set(), set()
        await eventually(world.carry_on_as_a_person, PATIENCE)
        assert await world.check_promises() == set("".join(HOSTS.values()))
        assert [await nodes.reboots(node) for node in fleet.names] == [1] * NODES
