"""What a person did on a member stands when Temporal loses the cluster's operation."""

import pytest

from longwatch.controllers.fleet.workflow import UpdateCluster
from tests.controllers.fleet.hub import PATIENCE, wave
from tests.support.temporal_data import wipe

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.promise(name="careful-fleets")]


async def test_an_edit_and_a_deletion_on_members_outlive_a_wipe(hub, stack):
    a = await hub.add("a", "prod", rollout=False)
    b = await hub.add("b", "prod", rollout=False)
    await hub.start()
    await hub.create(wave("prod", maxConcurrent=2))
    for name in "ab":
        await hub.harness.operation(
            UpdateCluster, hub.item(name), "running", step="Roll out", timeout=PATIENCE
        )
    await hub.harness.stop()

    edited = await a.kube.patch(hub.form.kind, "kernel", None, {"spec": hub.template("0.9.0")["spec"]})
    await b.kube.delete(hub.form.kind, "kernel")
    await wipe(stack)
    await hub.start()

    status = await hub.reaches("halted", a="failed", b="failed")
    assert await hub.object_on("a") == edited
    assert not await hub.object_on("b")
    assert not status["deliveries"]
