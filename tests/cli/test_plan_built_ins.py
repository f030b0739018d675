"""Each built-in has work to do, plans it with a read-only identity, and sends no write."""

import asyncio
import json

import pytest
import yaml

from longwatch.cli.common.controllers import built_ins
from longwatch.kube import CLUSTER_PROFILE, NODE
from tests.cli.obedient import NO_TEMPORAL, read_only
from tests.controllers.cloudmap.objects import world  # noqa: F401
from tests.controllers.cordon.objects import create_autoscaler, create_budget, create_pod, set_cordon
from tests.support.processes import ROOT


@pytest.fixture
async def sample(stack, namespace):
    """Applies a sample manifest with its namespace replaced by this test's."""
    cluster_scoped = []

    async def kubectl(*arguments, objects):
        await asyncio.to_thread(stack.kubectl, *arguments, "-f", "-", input=yaml.safe_dump_all(objects))

    async def apply(name):
        objects = list(yaml.safe_load_all((ROOT / f"examples/manifests/{name}.yaml").read_text()))
        for obj in objects:
            if obj["kind"] == "Namespace":
                obj["metadata"]["name"] = namespace
            elif "namespace" in obj["metadata"]:
                obj["metadata"]["namespace"] = namespace
            else:
                cluster_scoped.append(obj)
        await kubectl("apply", objects=objects)

    yield apply
    if cluster_scoped:
        await kubectl("delete", objects=cluster_scoped)


@pytest.fixture
async def node(kube, namespace):
    await kube.create(NODE, {"metadata": {"name": namespace, "labels": {"kubernetes.io/hostname": "node-1"}}})
    yield namespace
    await kube.delete(NODE, namespace)


@pytest.fixture
def plan(api, stack, processes):
    async def run(*arguments, env=None):
        flags = ("-o", "json", "--kubeconfig", await read_only(stack, api))
        result = await processes.run("plan", *arguments, *flags, env=NO_TEMPORAL | (env or {}))
        assert result.returncode == 0, result.stderr
        assert api.reads
        assert not api.writes
        return [skipped["description"] for skipped in json.loads(result.stdout)["skipped"]]

    return run


def test_every_built_in_has_a_test_here():
    assert {f"test_{name}_only_plans" for name in built_ins()} <= set(globals())


async def test_cordon_only_plans(plan, kube, namespace, node):
    await create_pod(kube, namespace, "web-1", node)
    await create_budget(kube, namespace)
    await create_autoscaler(kube, namespace)
    await set_cordon(kube, node)
    assert await plan("cordon", node) == [
        f"patch Pod/status {namespace}/web-1",
        f"patch EvictionAutoScaler {namespace}/web",
    ]


async def test_surge_only_plans(plan, sample, namespace):
    await sample("surge")
    assert f"create EvictionAutoScaler {namespace}/web" in await plan("surge", f"{namespace}/web")


async def test_fleet_only_plans(plan, sample, kube, namespace):
    await sample("fleet")
    profile = {"name": "east", "namespace": namespace, "labels": {"env": "staging"}}
    await kube.create(CLUSTER_PROFILE, {"metadata": profile, "spec": {"clusterManager": {"name": "test"}}})
    planned = await plan("fleet", f"{namespace}/kernel", "--cluster-namespaces", namespace)
    assert planned[:2] == [
        f"patch FleetRollout/status {namespace}/kernel",
        f"UpdateCluster {namespace}.kernel/east",
    ]


async def test_skyhook_only_plans(plan, sample, node):
    await sample("skyhook")
    assert f"patch Node {node}" in await plan("skyhook", "all")


async def test_intent_only_plans(plan, sample, namespace):
    await sample("intent")
    planned = await plan("intent", f"{namespace}/checkout", "--planner-task-queue", "planner")
    assert planned == ["plan_intent on task queue planner"]


async def test_clusterprofile_only_plans(plan, sample, stack, namespace):
    await sample("clusterprofile")
    bound = {"type": "Bound", "status": "True", "reason": "Bound", "message": ""}
    patch = {"status": {"conditions": [bound | {"lastTransitionTime": "2026-01-01T00:00:00Z"}]}}
    command = f"-n {namespace} patch managedclustersetbinding prod --subresource=status --type=merge -p"
    await asyncio.to_thread(stack.kubectl, *command.split(), json.dumps(patch))
    assert any(f"ClusterProfile {namespace}/east" in one for one in await plan("clusterprofile", namespace))


@pytest.mark.slow
async def test_cloudmap_only_plans(plan, world, namespace):  # noqa: F811
    await world.node()
    await world.pod("web-1", "10.0.0.1")
    world.aws.calls.clear()
    planned = await plan("cloudmap", f"{namespace}/web", env={"AWS_ENDPOINT_URL": world.aws.url})
    assert any("10.0.0.1" in one for one in planned)
    assert world.aws.calls
    assert all(action.startswith(("List", "Get")) for action, *_ in world.aws.calls)


async def test_rollout_only_plans(plan, sample, namespace, node):
    await sample("rollout")
    flags = ("--rollout-namespace", namespace, "--rollout-agent-image", "agent:1")
    planned = await plan("rollout", "all", *flags)
    assert {"patch NodeWright/status kernel-update", f"patch Node/status {node}"} <= set(planned)
