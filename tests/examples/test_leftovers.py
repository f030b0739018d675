"""`longwatch uninstall` finds what the examples leave behind."""

import asyncio

import pytest

from examples.maintenance import maintenance
from examples.website import website
from longwatch.cli.uninstall.survey import leftovers_of
from longwatch.kube import NODE, Kube
from tests.support.processes import ROOT

pytestmark = pytest.mark.slow


async def test_a_website_loses_its_finalizer(stack, kube, namespace):
    crd = ROOT / "examples/website/crd.yaml"
    await asyncio.to_thread(stack.kubectl, "apply", "-f", crd)
    await asyncio.to_thread(stack.kubectl, "wait", "--for=condition=Established", "-f", crd)
    metadata = {"name": "blog", "namespace": namespace, "finalizers": [website.FINALIZER.name]}
    await kube.create(website.WEBSITE, {"metadata": metadata, "spec": {"image": "nginx"}})

    async with await Kube.connect(stack.kubeconfig, namespaces=[namespace]) as scoped:
        [leftover] = await leftovers_of(website.controller, scoped)
        assert leftover.description == f"Website {namespace}/blog: remove the finalizer"
        await leftover.undo()
    assert not website.FINALIZER.is_on(await kube.get(website.WEBSITE, "blog", namespace))


async def test_a_node_that_maintenance_left_cordoned_is_named_and_stays_so(kube, nodes):
    ours, theirs = await nodes.add(), await nodes.add()
    await kube.patch(NODE, ours, None, {"metadata": {"annotations": {maintenance.CORDONED: "a"}}})
    await kube.patch(NODE, theirs, None, {"spec": {"unschedulable": True}})

    found = await leftovers_of(maintenance.controller, kube)
    assert [each.undo for each in found if f"node {ours};" in each.description] == [None]
    assert not [each for each in found if f"node {theirs};" in each.description]
