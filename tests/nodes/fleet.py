"""The two machines as a `Fleet`, so that the rollout's scenarios run on them as on simulated nodes."""

from itertools import groupby

import pytest

from longwatch.kube import NODE, POD, annotations_of, is_condition_true, labels_of
from tests.controllers.rollout.fleet import Fleet

# One emulated reboot has taken four minutes on a busy computer.
PATIENCE = 600
on_machines = [pytest.mark.nodes, pytest.mark.timeout(1800)]

_ROLLOUT_KEYS = ("nvidia.com/", "rollout.longwatch/")


class Machines:
    """Takes the place of the simulator's `Nodes`. It counts reboots from the start of the test."""

    def __init__(self, machines):
        self.machines = machines
        self._boots = {name: max(machine.boots(), 1) for name, machine in machines.items()}

    async def reboots(self, name):
        return self.machines[name].boots() - self._boots[name]

    async def run(self, name, script):
        return await self.machines[name].run(script)

    async def hold(self, name, stage):
        """Keep the package's script for this stage from ending."""
        await self.run(name, f"touch /run/hold-{stage}")

    async def release(self, name):
        await self.run(name, "rm -f /run/hold-*")

    async def delay_reboot(self, name):
        """Take a lock under which `reboot` returns 0, and nothing happens until `allow_reboot`."""
        await self.run(
            name, "systemd-run --unit=delay systemd-inhibit --what=shutdown --mode=delay sleep inf"
        )
        await self.run(name, "until systemd-inhibit --list | grep -q 'sleep inf'; do sleep 1; done")

    async def allow_reboot(self, name):
        # The shutdown that follows could end the shell before it has answered.
        await self.run(name, "systemd-run --on-active=1 --timer-property=AccuracySec=1 systemctl stop delay")

    async def slow_the_shutdown(self, name, seconds=20):
        """Make the kubelet outlive the containers in the next shutdown, so that it reports their exits."""
        unit = f"-p After=kubelet.service -p 'ExecStop=/bin/sleep {seconds}'"
        await self.run(name, f"systemd-run --unit=slow --remain-after-exit {unit} true")


class MachineFleet(Fleet):
    async def __aenter__(self):
        await super().__aenter__()
        self.names = list(self.nodes.machines)
        for name in self.names:
            await self._reset(name)
        await self.until(self._are_idle)
        return self

    async def __aexit__(self, *exception):
        for name, machine in self.nodes.machines.items():
            print(f"--- the console of {name}\n{machine.console()[-1000:]}")
        print(self.stack.kubectl("get", "events", "--namespace", self.namespace).stdout)
        await super().__aexit__(*exception)
        await self._remove_all_workloads()
        for pod in await self.kube.list(POD, metadata_only=True):
            await self.kube.delete(POD, pod["metadata"]["name"], pod["metadata"]["namespace"])
        # A test that failed must not leave a lock or a hold to the next one.
        for name in filter(self.is_ready, self.names):
            await self.nodes.run(name, "rm -f /run/hold-*; systemctl stop --no-block delay slow || true")

    async def until(self, check, timeout=PATIENCE):
        return await super().until(check, max(timeout, PATIENCE))

    async def keep_one_node(self):
        """Take the second node out of the fleet, which halves a test's time, and return the first."""
        await self.label(self.names.pop(), {"fleet": None})
        return self.names[0]

    def is_ready(self, name):
        return is_condition_true(self.node(name), "Ready")

    def boot_ids(self, name):
        """The boot IDs that the node has reported in this test, in order."""
        seen = (node["status"]["nodeInfo"]["bootID"] for node in self.versions(name))
        return [boot_id for boot_id, _ in groupby(filter(None, seen))]

    async def stages_on_host(self, rollout, name):
        """What the packages' scripts wrote on the host, as (package, version, stage, reboots before it)."""
        found = []
        for line in (
            await self.nodes.run(name, f"grep -s {rollout.uid} /var/log/stages || true")
        ).splitlines():
            resource, stage, boot_id = line.split()
            _, package, version = resource.split("_")
            found.append((package, version, stage, self.boot_ids(name).index(boot_id)))
        return found

    async def _reset(self, name):
        """Take off the node what earlier tests' rollouts left, and make it a member of this fleet."""
        node = await self.kube.get(NODE, name)
        labels, annotations = (
            {key: None for key in keys if any(part in key for part in _ROLLOUT_KEYS)}
            for keys in (labels_of(node), annotations_of(node))
        )
        labels |= {"fleet": self.namespace, "member": self.namespace}
        metadata = {"labels": labels, "annotations": annotations}
        await self.patch(NODE, name, {"metadata": metadata, "spec": {"unschedulable": None}})

    async def _are_idle(self):
        for name in self.names:
            await self.nodes.reboots(name)  # It raises if QEMU has ended.
            assert self.is_ready(name), f"{name} is not Ready"
            assert not self.node(name)["spec"].get("taints")
        assert not await self.kube.list(POD, metadata_only=True), "an earlier test's pods are still there"
        return True
