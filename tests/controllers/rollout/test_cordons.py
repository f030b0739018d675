"""How a person keeps a cordon that a rollout made."""

import pytest

from tests.controllers.rollout.fleet import NOOP, hold, package, skyhook_only


@pytest.mark.slow
@skyhook_only
async def test_a_cordon_whose_annotation_is_removed_stays(fleet):
    [node] = await fleet.add_nodes(1, hold("apply"))
    demo = await fleet.create(packages={"tuning": package(interrupt=NOOP)})
    await fleet.start()
    await demo.starts(node, "apply")
    assert demo.annotation(node, "cordon") == "true"
    await fleet.annotate(node, {demo.key("cordon"): None})
    await fleet.release()
    await demo.completes()
    await demo.delete()
    await demo.goes()
    await fleet.now()
    assert fleet.cordoned(node)
    assert demo.stages(node) == ["apply", "config", "interrupt", "post-interrupt"]
