"""Every built-in controller, with its worker stopped after each of its writes in turn.

After each stage the objects equal an undisturbed run's, and so does what was created, deleted and scaled.
The sets below name the kinds of write after which a worker was stopped.
"""

import pytest

from tests.support.cloudmap import world  # noqa: F401
from tests.support.lives import ClusterProfileLife, CordonLife, SkyhookLife, SurgeLife
from tests.support.lives_outside import CloudMapLife, IntentLife, bench, cloud_bench  # noqa: F401
from tests.support.mortal_workers import cut_off, killed

pytestmark = pytest.mark.parametrize(
    "worker",
    [
        pytest.param(cut_off, id="cut-off"),
        pytest.param(killed, id="sigkill", marks=[pytest.mark.soak, pytest.mark.timeout(900)]),
    ],
)


async def crash_points(on, life, worker):
    writes = await on.crash_after_each_write(life, worker)
    print(f"stopped after {len(writes)} writes:", *writes, sep="\n")
    return {write.what.rsplit(" ", 1)[0] for write in writes}


@pytest.mark.slow
async def test_cordon_survives_a_crash_after_each_write(bench, worker):  # noqa: F811
    assert await crash_points(bench, CordonLife, worker) == {"patch pods/status", "patch evictionautoscalers"}


@pytest.mark.slow
async def test_surge_survives_a_crash_after_each_write(bench, worker):  # noqa: F811
    assert await crash_points(bench, SurgeLife, worker) == {
        *(f"{verb} evictionautoscalers" for verb in ("create", "patch", "delete")),
        "patch evictionautoscalers/status",
        "patch deployments",
        "patch horizontalpodautoscalers",
        "create events",
    }


@pytest.mark.slow
async def test_skyhook_survives_a_crash_after_each_write(bench, worker):  # noqa: F811
    assert await crash_points(bench, SkyhookLife, worker) == {"patch nodes", "create events"}


@pytest.mark.slow
async def test_cloudmap_survives_a_crash_after_each_write(cloud_bench, worker):  # noqa: F811
    assert await crash_points(cloud_bench, CloudMapLife, worker) == {
        "patch virtualnodes",
        "patch pods/status",
        "CreateService",
        "RegisterInstance",
        "UpdateInstanceCustomHealthStatus",
        "DeregisterInstance",
        "DeleteService",
    }


@pytest.mark.slow
async def test_intent_survives_a_crash_after_each_delivery(bench, worker):  # noqa: F811
    assert await crash_points(bench, IntentLife, worker) == {"plan_intent", "create events"}


@pytest.mark.slow
async def test_clusterprofile_survives_a_crash_after_each_write(bench, worker):  # noqa: F811
    assert await crash_points(bench, ClusterProfileLife, worker) == {
        *(f"{verb} clusterprofiles" for verb in ("create", "patch", "delete")),
        "patch clusterprofiles/status",
    }
