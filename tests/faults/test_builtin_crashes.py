"""Every built-in controller, with its worker stopped after each of its writes in turn.

After each stage the objects equal an undisturbed run's, and so does what was created, deleted and scaled.
The sets below name the kinds of write after which a worker was stopped.
"""

import pytest

from tests.controllers.cloudmap.objects import world  # noqa: F401
from tests.faults.mortal_workers import cut_off, killed
from tests.faults.scenarios import ClusterProfileScenario, CordonScenario, SkyhookScenario, SurgeScenario
from tests.faults.scenarios_outside import (
    CloudMapScenario,
    IntentScenario,
    bench,  # noqa: F401
    cloud_bench,  # noqa: F401
)

pytestmark = pytest.mark.parametrize(
    "worker",
    [
        pytest.param(cut_off, id="cut-off"),
        pytest.param(killed, id="sigkill", marks=[pytest.mark.soak, pytest.mark.timeout(900)]),
    ],
)


async def crash_points(on, scenario, worker):
    writes = await on.crash_after_each_write(scenario, worker)
    print(f"stopped after {len(writes)} writes:", *writes, sep="\n")
    return {write.what.rsplit(" ", 1)[0] for write in writes}


@pytest.mark.slow
@pytest.mark.promise(name="crash-safety")
async def test_cordon_survives_a_crash_after_each_write(bench, worker):  # noqa: F811
    assert await crash_points(bench, CordonScenario, worker) == {
        "patch pods/status",
        "patch evictionautoscalers",
    }


@pytest.mark.slow
@pytest.mark.promise(name="crash-safety")
async def test_surge_survives_a_crash_after_each_write(bench, worker):  # noqa: F811
    assert await crash_points(bench, SurgeScenario, worker) == {
        *(f"{verb} evictionautoscalers" for verb in ("create", "patch", "delete")),
        "patch evictionautoscalers/status",
        "patch deployments",
        "patch horizontalpodautoscalers",
        "create events",
    }


@pytest.mark.slow
@pytest.mark.promise(name="crash-safety")
async def test_skyhook_survives_a_crash_after_each_write(bench, worker):  # noqa: F811
    assert await crash_points(bench, SkyhookScenario, worker) == {"patch nodes", "create events"}


@pytest.mark.slow
@pytest.mark.promise(name="crash-safety")
async def test_cloudmap_survives_a_crash_after_each_write(cloud_bench, worker):  # noqa: F811
    assert await crash_points(cloud_bench, CloudMapScenario, worker) == {
        "patch virtualnodes",
        "patch pods/status",
        "CreateService",
        "RegisterInstance",
        "UpdateInstanceCustomHealthStatus",
        "DeregisterInstance",
        "DeleteService",
    }


@pytest.mark.slow
@pytest.mark.promise(name="crash-safety")
async def test_intent_survives_a_crash_after_each_delivery(bench, worker):  # noqa: F811
    assert await crash_points(bench, IntentScenario, worker) == {"plan_intent", "create events"}


@pytest.mark.slow
@pytest.mark.promise(name="crash-safety")
async def test_clusterprofile_survives_a_crash_after_each_write(bench, worker):  # noqa: F811
    assert await crash_points(bench, ClusterProfileScenario, worker) == {
        *(f"{verb} clusterprofiles" for verb in ("create", "patch", "delete")),
        "patch clusterprofiles/status",
    }
