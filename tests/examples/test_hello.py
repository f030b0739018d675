import asyncio

from examples.hello import controller
from longwatch.core import rbac
from longwatch.kube import CONFIG_MAP
from longwatch.testing import eventually
from tests.support.processes import ROOT


def test_the_whole_file_is_fifteen_lines_or_fewer():
    assert len((ROOT / "examples/hello.py").read_text().splitlines()) <= 15


async def test_it_greets_labelled_config_maps_from_its_folder_with_only_its_declared_rights(
    stack, kube, harness, processes, namespace
):
    rights = rbac.watcher_rights([controller]) + rbac.worker_rights([controller])
    kubeconfig = await asyncio.to_thread(stack.kubeconfig_for, rbac.cluster_rules(rights))
    for name, labels in (("world", {"hello": "yes"}), ("stranger", {})):
        await kube.create(CONFIG_MAP, {"metadata": {"name": name, "namespace": namespace, "labels": labels}})
    flags = ("--controllers", "hello:controller", "--kubeconfig", kubeconfig)
    await processes.start("run", *flags, cwd=ROOT / "examples")

    async def data(name):
        return (await kube.get(CONFIG_MAP, name, namespace)).get("data")

    assert await eventually(lambda: data("world")) == {"greeting": "Hello, world!"}
    await harness.settled(controller, f"{namespace}/world")
    assert (await harness.reconcile(controller, f"{namespace}/stranger"))["recent"][0]["outcome"] == "gone"
    assert not await data("stranger")
    await kube.delete(CONFIG_MAP, "world", namespace)
    await harness.client.get_workflow_handle(f"{harness.instance}/hello/{namespace}/world").result()
