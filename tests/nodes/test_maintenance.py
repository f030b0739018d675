"""examples/maintenance, as its user would run it."""

import importlib

from longwatch.kube import annotations_of
from tests.controllers.rollout.fleet import skyhook_only
from tests.nodes.fleet import PATIENCE, on_machines
from tests.support.processes import ROOT

pytestmark = [*on_machines, skyhook_only]

EXAMPLE = ROOT / "examples" / "maintenance"


async def test_an_approved_node_is_drained_patched_and_rebooted_and_the_next_one_waits(fleet, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    example = importlib.import_module("maintenance")
    fleet.stack.kubectl("apply", "-f", EXAMPLE / "crd.yaml")
    fleet.stack.kubectl("wait", "--for=condition=Established", "crd/maintenances.example.com")
    first, second = fleet.names
    await fleet.add_pod("web", first)

    name, spec = fleet.namespace, {"selector": fleet.selector, "image": "example.invalid/patch:1"}
    await fleet.kube.create(example.MAINTENANCE, {"metadata": {"name": name}, "spec": spec})
    fleet.cleanup.push_async_callback(fleet.kube.delete, example.MAINTENANCE, name)
    await fleet.harness.start(example.controller)
    await fleet.harness.operation(example.Maintain, first, timeout=PATIENCE)
    await fleet.harness.operation(example.Maintain, second, "running", step="Wait for approval")
    await fleet.now()

    old_boot, new_boot = fleet.boot_ids(first)
    assert (await fleet.nodes.run(first, "tail -n 1 /var/log/maintenance")).split() == ["patched", old_boot]
    done = next(node for node in fleet.versions(first) if f"{example.DONE}-{name}" in annotations_of(node))
    assert (done["status"]["nodeInfo"]["bootID"], done["spec"].get("unschedulable")) == (new_boot, True)
    assert fleet.pod("web") is None
    assert [await fleet.nodes.reboots(node) for node in fleet.names] == [1, 0]
    assert not any(map(fleet.cordoned, fleet.names))
