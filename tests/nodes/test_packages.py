"""The life of packages that need no reboot."""

import json
from datetime import datetime, timedelta

from longwatch.kube import annotations_of
from tests.controllers.rollout.fleet import package, skyhook_only
from tests.nodes.fleet import on_machines

pytestmark = on_machines

SOAK = timedelta(seconds=10)


async def test_two_packages_install_in_order_and_are_then_upgraded_and_uninstalled(fleet):
    node = await fleet.keep_one_node()
    # By their names alone, `app` would go first.
    packages = {
        "app": package(dependsOn={"base": "1.0.0"}, uninstall={"enabled": True, "apply": False}),
        "base": package(configMap={"limits.conf": "files=4096"}),
    }
    demo = await fleet.create(packages=packages)
    await fleet.start()
    await demo.completes()
    assert await fleet.stages_on_host(demo, node) == [
        (name, "1.0.0", stage, 0) for name in ("base", "app") for stage in ("apply", "config")
    ]
    copied = await fleet.nodes.run(
        node, f"cat /var/lib/skyhook/demo/base-*{demo.uid}*/configmaps/limits.conf"
    )
    assert "files=4096" in copied

    await demo.edit_package("app", version="1.1.0")
    await demo.completes()
    assert demo.entries(node) == {"app|1.1.0": "config/complete", "base|1.0.0": "config/complete"}

    await demo.edit_package("app", uninstall={"apply": True})
    await fleet.until(lambda: demo.entries(node) == {"base|1.0.0": "config/complete"})
    await demo.completes()
    assert (await fleet.stages_on_host(demo, node))[4:] == [
        ("app", "1.1.0", stage, 0) for stage in ("upgrade", "config", "uninstall")
    ]


@skyhook_only
async def test_a_soak_holds_the_next_node_back(fleet):
    annotations = {
        "rollout.longwatch/soak": f"{SOAK.seconds}s",
        "rollout.longwatch/soak-conditions": "MemoryPressure=False,DiskPressure=False",
    }
    demo = await fleet.create(annotations=annotations, interruptionBudget={"count": 1})
    await fleet.start()
    await demo.completes()
    [first], [second] = demo.batches()
    key = "rollout.longwatch/soak_demo"
    records = [json.loads(annotations_of(node).get(key, "{}")) for node in fleet.versions(first)]
    [began] = {record["since"] for record in records if record.get("phase") == "soaking"}
    next_stage = demo.runs(second)[0].first["metadata"]["creationTimestamp"]
    assert datetime.fromisoformat(next_stage) >= datetime.fromisoformat(began).replace(microsecond=0) + SOAK
    for name in fleet.names:
        assert [stage for _, _, stage, _ in await fleet.stages_on_host(demo, name)] == ["apply", "config"]
        assert "erroring" not in demo.statuses_seen(name)
