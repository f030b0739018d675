"""Longwatch in a pod of its own chart, on the node that it updates."""

import asyncio

import pytest

from longwatch.kube import POD, Kind, is_condition_true
from tests.controllers.rollout.fleet import AGENT_IMAGE, REBOOT, nodewright_only, package
from tests.deploy.helpers import CHART, helm, new_namespace
from tests.nodes.fleet import on_machines
from tests.nodes.longwatch_image import REPOSITORY, install_image, longwatch_image

pytestmark = [*on_machines, nodewright_only]

VOLUME = Kind("v1", "PersistentVolume", "persistentvolumes", namespaced=False)


@pytest.fixture
async def image(cluster, fleet, tmp_path):
    cluster.registry.add("longwatch", await asyncio.to_thread(longwatch_image, tmp_path))
    await install_image(cluster.machines[fleet.names[0]])
    return REPOSITORY


async def add_local_volume(fleet, node):
    """A volume that only this node has, which leaves the pod that claims it no other place."""
    path = f"/var/lib/{fleet.namespace}"
    await fleet.nodes.run(node, f"mkdir {path}")
    here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
    spec = {
        "capacity": {"storage": "10Gi"},
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": path},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
    }
    await fleet.kube.create(VOLUME, {"metadata": {"name": fleet.namespace}, "spec": spec})


async def ready_pod(fleet, home):
    async def found():
        return [pod for pod in await fleet.kube.list(POD, home) if is_condition_true(pod, "Ready")]

    [pod] = await fleet.until(found)
    return pod


@pytest.fixture
async def home(image, fleet):
    """The namespace of a release that has only the values without which it could not run `rollout`."""
    await add_local_volume(fleet, fleet.names[0])
    name = await new_namespace(fleet.kube, **{"pod-security.kubernetes.io/enforce": "restricted"})
    values = {
        "controllers": ["rollout"],
        "image": {"repository": image},
        "flags": {"rollout-namespace": fleet.namespace, "rollout-agent-image": AGENT_IMAGE},
    }
    installed = await asyncio.to_thread(helm, fleet.stack, "install", "own", CHART, "-n", name, values=values)
    assert installed.returncode == 0, installed.stderr
    yield name
    # pytest shows these only for a test that failed.
    for arguments in (["get", "events"], ["logs", "deployment/own-longwatch", "--tail=60"]):
        print(fleet.stack.kubectl(*arguments, "-n", name, check=False).stdout)
    removed = await asyncio.to_thread(helm, fleet.stack, "uninstall", "own", "-n", name)
    assert removed.returncode == 0, removed.stderr


async def test_with_an_embedded_temporal_it_updates_and_reboots_its_own_node(fleet, home):
    node = await fleet.keep_one_node()
    before = await ready_pod(fleet, home)
    name = before["metadata"]["name"]
    assert before["spec"]["nodeName"] == node
    assert (await fleet.kube.exec(name, home, ["sh", "-c", "id -u; id -g"])).stdout.split() == ["65532"] * 2

    demo = await fleet.create(packages={"tuning": package(interrupt=REBOOT)})
    await demo.starts(node, "interrupt")
    await demo.completes()

    stages = [(stage, boot) for _, _, stage, boot in await fleet.stages_on_host(demo, node)]
    assert stages == [("apply", 0), ("config", 0), ("post-interrupt", 1)]
    assert (await fleet.nodes.reboots(node), fleet.cordoned(node)) == (1, False)
    assert "erroring" not in demo.statuses_seen(node)
    assert (await ready_pod(fleet, home))["metadata"]["uid"] == before["metadata"]["uid"]
