"""Random edits, node losses, reboots, kills and wipes of Temporal: no budget is passed, and it converges.

SOAK_SEEDS chooses the seeds, as in `7` or `1-20`. Odd seeds use Skyhooks and even ones NodeWrights. A seed
fixes the events, but not how they interleave with the controller, so a failure may take a few repeats.
"""

import asyncio
import math
import time
from random import Random

import pytest

from longwatch.controllers.rollout.rules.spec.kinds import VANISHED
from longwatch.kube import NODE, annotations_of
from longwatch.local.kubelet import PodRule
from longwatch.local.kubelet.nodes import REBOOT as REBOOTING
from longwatch.local.kubelet.nodes import REBOOT_KINDS
from tests.controllers.rollout.fleet import NOOP, REBOOT, Fleet, during, package
from tests.controllers.rollout.history import NODEWRIGHT, SKYHOOK
from tests.soak.seeds import seeds
from tests.support.temporal_data import wipe

NODES, EVENTS = 5, 30


class Events:
    """A fleet under two rollouts, and the things that can happen to it. Each returns what it chose."""

    def __init__(self, fleet, processes, rng):
        self._fleet, self._processes, self._rng = fleet, processes, rng
        self.budgets, self.cordoned_by_people, self.rebooted_by_people = {}, set(), set()
        self._serial = 0
        self._lost = set()

    async def begin(self):
        for _ in range(NODES):
            await self.add_a_node()
        for name, priority, interrupt in (("first", 1, REBOOT), ("second", 2, NOOP)):
            packages = {
                f"{name}-base": package(interrupt=interrupt, configMap={"a.conf": "0"}),
                f"{name}-extra": package(
                    configMap={"a.conf": "0", "motd": "0"}, configInterrupts={"a.conf": NOOP}
                ),
            }
            count = self._rng.randint(2, 3)
            spec = {
                "packages": packages,
                "interruptionBudget": {"count": count},
                "serial": self._rng.random() < 0.3,
            }
            self.budgets[await self._fleet.create(name, priority=priority, **spec)] = count
        self._command = self._fleet.command((await self._fleet.proxy()).kubeconfig)
        self._process = await self._processes.start(*self._command)

    def nodes(self):
        return [name for name in self._fleet.names if self._fleet.node(name)]

    def _package(self):
        rollout = self._rng.choice(list(self.budgets))
        self._serial += 1
        return rollout, self._rng.choice(sorted(rollout.object["spec"]["packages"]))

    async def add_a_node(self):
        rules = [during("apply", seconds=self._rng.random()), PodRule(pod="web-*", stop_seconds=1)]
        if self._rng.random() < 0.3:
            rules.append(during("config", exit_codes=[1, 0]))
        reboots = {"reboot_seconds": 1, "reboot_kind": self._rng.choice(REBOOT_KINDS)}
        reboots["notice_seconds"] = self._rng.choice((0.5, 50))
        # Not selected at first, so that a person's cordon is certain to come before ours.
        [node] = await self._fleet.add_nodes(1, *rules, labels={"fleet": "none"}, **reboots)
        await self._fleet.add_pod(f"web-{node}", node)
        if self._rng.random() < 0.25:
            await self._fleet.set_spec(node, unschedulable=True)
            self.cordoned_by_people.add(node)
        await self._fleet.label(node, {"fleet": self._fleet.namespace})
        return node

    async def lose_a_node(self):
        await self.add_a_node()
        node = self._rng.choice(self.nodes())
        await self._fleet.kube.delete(NODE, node)
        await self._fleet.until(lambda: not self._fleet.node(node))
        self._lost.add(node)
        return node

    async def acknowledge_lost_nodes(self):
        """A node that is lost in its reboot halts a rollout until a person lets it go on."""
        for rollout in self.budgets:
            if vanished := annotations_of(rollout.object).get(VANISHED):
                assert set(vanished.split(",")) <= self._lost
                patch = {"metadata": {"annotations": {VANISHED: None}}}
                await self._fleet.patch(self._fleet.form.kind, rollout.name, patch)
                print(f"{time.strftime('%X')} acknowledged that {rollout.name} lost {vanished}")

    async def reboot_a_node(self):
        await self._fleet.nodes.reboot(node := self._rng.choice(self.nodes()))
        self.rebooted_by_people.add(node)
        return node

    async def reset_a_node(self):
        rollout, node = self._package()[0], self._rng.choice(self.nodes())
        await rollout.set_state(node, None)
        return rollout.name, node

    async def raise_a_version(self):
        rollout, name = self._package()
        await rollout.edit_package(name, version=f"1.{self._serial}.0")
        return name, self._serial

    async def edit_a_file(self):
        (rollout, name), key = self._package(), self._rng.choice(("a.conf", "motd"))
        await rollout.edit_package(name, configMap={key: str(self._serial)})
        return name, key

    async def edit_a_variable(self):
        rollout, name = self._package()
        await rollout.edit_package(name, env=[{"name": "SERIAL", "value": str(self._serial)}])
        return name

    async def pause_for_a_moment(self):
        rollout = self._package()[0]
        await rollout.switch("pause", True)
        await asyncio.sleep(2 * self._rng.random())
        await rollout.switch("pause", False)
        return rollout.name

    async def kill_the_process(self):
        await self._process.kill()
        self._process = await self._processes.start(*self._command)

    async def wipe_temporal(self):
        await wipe(self._fleet.stack)


def check_no_reboot_in_service(fleet, node, rebooted_by_people):
    if node not in rebooted_by_people:
        rebooting = (
            each for each in fleet.versions(node) if " since " in annotations_of(each).get(REBOOTING, "")
        )
        assert all(each["spec"].get("unschedulable") for each in rebooting), f"{node} rebooted in service"


async def converged(fleet, events):
    await events.acknowledge_lost_nodes()
    nodes = events.nodes()
    for rollout in events.budgets:
        assert rollout.status.get("status") == "complete", (rollout.name, rollout.status.get("conditions"))
        assert rollout.status["observedGeneration"] == rollout.object["metadata"]["generation"]
        assert rollout.status["nodeStatus"] == dict.fromkeys(nodes, "complete")
        for name, wanted in rollout.object["spec"]["packages"].items():
            assert (await rollout.files(name, wanted["version"]))["data"] == wanted["configMap"]
            for node in nodes:
                found = rollout.entries(node).get(f"{name}|{wanted['version']}")
                assert found in ("config/complete", "post-interrupt/complete"), (node, name, found)
        unfinished = [run for run in rollout.runs() if run.ended == math.inf]
        assert not unfinished, unfinished
    for node in nodes:
        assert fleet.cordoned(node) == (node in events.cordoned_by_people), node
        assert not [
            key for key in annotations_of(fleet.node(node)) if "/cordon_" in key or "/drainStart_" in key
        ]
    return True


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=pytest.mark.slow if seed == 1 else pytest.mark.soak) for seed in seeds("1-6")],
)
async def test_a_rollout_keeps_its_budget_and_converges(
    stack, kube, nodes, harness, namespace, processes, seed
):
    rng = Random(seed)
    async with Fleet(stack, kube, nodes, harness, namespace, SKYHOOK if seed % 2 else NODEWRIGHT) as fleet:
        events = Events(fleet, processes, rng)
        await events.begin()
        rare = [events.kill_the_process, events.kill_the_process, events.wipe_temporal, events.add_a_node]
        common = [
            *(events.lose_a_node, events.reboot_a_node, events.reset_a_node, events.pause_for_a_moment),
            *(events.raise_a_version, events.edit_a_file, events.edit_a_variable),
        ]
        script = rare + rng.choices(common, k=EVENTS - len(rare))
        rng.shuffle(script)
        for event in script:
            await asyncio.sleep(3 * rng.random())
            print(f"{time.strftime('%X')} after {await fleet.now()}: {event.__name__}", await event() or "")

        await fleet.until(lambda: converged(fleet, events), 500)
        settled = await fleet.give_it_time()
        await fleet.give_it_time()
        await converged(fleet, events)
        for rollout, budget in events.budgets.items():
            assert rollout.runs(since=settled) == []
            assert 0 < rollout.most_at_once() <= budget
            rollout.check_runs()
        for node in fleet.names:
            check_no_reboot_in_service(fleet, node, events.rebooted_by_people)
