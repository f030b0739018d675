"""A real 0.2.0 is replaced while operations and rollouts are in every state."""

import asyncio
import math

import pytest
from temporalio.client import Client

from longwatch.controllers.rollout.operation import UpdateNode
from longwatch.core.wire.operations import operation_id
from longwatch.kube import CONFIG_MAP, annotations_of
from longwatch.local.kubelet.nodes import REBOOT as REBOOTING
from longwatch.testing import eventually
from tests.controllers.rollout import reboots
from tests.controllers.rollout.fleet import PATIENCE, REBOOT, Fleet, hold, package
from tests.controllers.rollout.history import NODEWRIGHT, SKYHOOK
from tests.release.installing import source_of_0_2_0
from tests.support.procedures import CUT_SHORT, WANTS, WHOLE

pytestmark = [pytest.mark.install, pytest.mark.timeout(900), pytest.mark.promise(name="upgrades")]
# What an old worker cannot run is retried, with backoff, until the new one happens to take it.
OVERLAP_PATIENCE = 400


class Operations:
    """The items, by their letters.

    `v` and `w` wait. `p` is suspended, and so is the key of `s`. `a` is aborted. `e` has failed before its
    once step and `f` after it. `c` is past its once step and still running, and `d` is done.
    """

    def __init__(self, fleet):
        self.fleet = fleet

    async def begin(self):
        fleet = self.fleet
        await fleet.trouble("e", "begin", "fatal")
        await fleet.trouble("f", "finish", "fatal")
        await fleet.trouble("c", "finish", "error")
        await fleet.open("fcd")
        await fleet.want("vwpaefcd")
        await fleet.want("s", key="suspended")
        await fleet.waits("vwpas")
        await fleet.handle("a").signal("abort")
        await fleet.handle("p").signal("suspend")
        await fleet.key_handle("suspended").signal("suspend")
        await fleet.key_sees(failed="aef", done="d")
        await fleet.state("c", "running", step="Finish")
        for item in "ps":
            await fleet.state(item, "suspended")

    async def move_on(self):
        """Take away every obstacle but that of `w`, so that whatever is stopped could run."""
        await self.fleet.trouble("e", "begin", "")
        for item in "fc":
            await self.fleet.trouble(item, "finish", "")
        await self.fleet.open("vpaes")
        await self.fleet.ran("v", WHOLE, OVERLAP_PATIENCE)

    async def end(self, processes):
        fleet = self.fleet
        await fleet.open("w")
        await fleet.key_sees(failed="aef", done="vwcd", timeout=120)
        await fleet.stays_quiet()
        assert {item: await fleet.steps(item) for item in "vwdfaeps"} == {
            **dict.fromkeys("vwdf", WHOLE),
            "a": CUT_SHORT,
            **{item: ["begin"] for item in "eps"},
        }
        assert (await fleet.steps("c")).count("act") == 1

        await fleet.key_handle("suspended").signal("resume")
        await succeed(processes, "resume Procedure p", "retry Procedure e")
        for item, steps in {"p": WHOLE, "s": WHOLE, "e": ["begin", *WHOLE]}.items():
            await fleet.ran(item, steps, PATIENCE)

        async def has_every_record():
            assert await fleet.leases() == dict.fromkeys("vwpsecd", "done") | dict.fromkeys("af", "failed")
            return True

        await eventually(has_every_record, PATIENCE)


class Rollouts:
    """`kernel` is in mid-reboot, `gated` awaits approval, and the only node of `aborted` is aborted."""

    def __init__(self, fleet):
        self.fleet = fleet

    async def begin(self):
        kernel = {"kernel": package(interrupt=REBOOT)}
        self.kernel, self.rebooting = await self._create(
            "kernel", 2, {"reboot_seconds": math.inf}, packages=kernel
        )
        approval = {"rollout.longwatch/approval": "first-batch"}
        self.gated, (_, self.unapproved) = await self._create("gated", 2, {}, annotations=approval)
        self.aborted, [self.stopped] = await self._create("aborted", 1, {}, hold("apply"))

        await self.aborted.starts(self.stopped, "apply")
        harness, item = self.fleet.harness, f"aborted/{self.stopped}"
        await harness.client.get_workflow_handle(operation_id(harness.instance, "UpdateNode", item)).signal(
            "abort"
        )
        await self.aborted.reports("OperationFailed")
        await self.gated.reports("AwaitingApproval")
        await self._goes_down(self.rebooting[0])

    async def move_on(self):
        """The first reboot ends, and the second begins."""
        first, second = self.rebooting
        await self.fleet.release()
        assert (self.fleet.cordoned(first), self.kernel.runs(second)) == (True, [])
        await self.fleet.nodes.set_reboot_seconds(first, 0)
        await self._goes_down(second)

    async def end(self, processes):
        fleet, second = self.fleet, self.rebooting[1]
        await fleet.give_it_time()
        assert fleet.cordoned(second)
        await fleet.nodes.set_reboot_seconds(second, 0)
        await self.kernel.completes()
        for node in self.rebooting:
            reboots.check_one_reboot(fleet, self.kernel, node)
            assert (self.kernel.stages(node), await fleet.nodes.reboots(node)) == (reboots.WHOLE, 1)
        assert self.kernel.most_at_once() == 1

        await self.gated.reports("AwaitingApproval")
        await fleet.harness.operation(UpdateNode, f"aborted/{self.stopped}", "failed")
        assert (self.gated.stages(self.unapproved), self.aborted.stages(self.stopped)) == ([], ["apply"])
        await succeed(processes, "rollout approve gated", f"retry UpdateNode aborted/{self.stopped}")
        for rollout, node in ((self.gated, self.unapproved), (self.aborted, self.stopped)):
            await rollout.completes()
            assert rollout.stages(node) == ["apply", "config"]

    async def _create(self, name, count, host, *rules, **spec):
        labels = {"rollout": f"{self.fleet.namespace}-{name}"}
        nodes = await self.fleet.add_nodes(count, *rules, labels=labels, **host)
        spec |= {"nodeSelectors": {"matchLabels": labels}, "interruptionBudget": {"count": 1}}
        return await self.fleet.create(name, **spec), nodes

    async def _goes_down(self, node):
        def is_down():
            return annotations_of(self.fleet.node(node)).get(REBOOTING, "").startswith("down")

        await self.fleet.until(is_down, OVERLAP_PATIENCE)


async def succeed(processes, *commands):
    for result in await asyncio.gather(*(processes.run(*each.split()) for each in commands)):
        assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("is_rolling", "form"),
    [(False, NODEWRIGHT), (True, SKYHOOK)],
    ids=["at once, on an embedded Temporal's folder", "as a rolling update"],
)
async def test_all_work_carries_on_and_nothing_that_was_stopped_starts(
    stack, kube, nodes, harness, namespace, processes, fleet, embedded_port, tmp_path, is_rolling, form
):
    # `rollout` cannot be kept to a namespace, so the other controller would serve what other tests left.
    for left in await kube.list(CONFIG_MAP, labels=WANTS):
        await kube.delete(CONFIG_MAP, left["metadata"]["name"], left["metadata"]["namespace"])
    async with Fleet(stack, kube, nodes, harness, namespace, form) as cluster:
        command = [
            *cluster.command(stack.kubeconfig),
            "--controllers=rollout,tests.support.procedures:controller",
        ]
        if not is_rolling:
            command += ["--embedded-temporal", tmp_path / "temporal"]
            processes.env["TEMPORAL_ADDRESS"] = f"127.0.0.1:{embedded_port}"
        old_source = source_of_0_2_0(tmp_path)
        old = await processes.start(*command, cwd=old_source)
        client = await Client.connect(processes.env["TEMPORAL_ADDRESS"])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(harness, "client", client)
            work = Operations(fleet), Rollouts(cluster)
            await asyncio.gather(*(each.begin() for each in work))
            assert await fleet.leases() == {}, "0.2.0 keeps no records, so this is not 0.2.0"

            if not is_rolling:
                assert await old.terminate() == 0
            new = await processes.start(*command)
            if is_rolling:
                # A workflow stays with the worker that has it in memory. Now each goes to either release.
                first, old = old, await processes.start(*command, cwd=old_source)
                assert await first.terminate() == 0
            await asyncio.gather(*(each.move_on() for each in work))
            if is_rolling:
                assert await old.terminate() == 0
            await asyncio.gather(*(each.end(processes) for each in work))
            assert await new.terminate() == 0
