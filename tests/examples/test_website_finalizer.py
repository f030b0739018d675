import pytest

from examples.website import website
from longwatch.testing import eventually
from tests.support.processes import ROOT


@pytest.mark.slow
async def test_a_website_that_no_longer_fits_the_model_can_be_deleted(
    stack, kube, harness, namespace, monkeypatch
):
    class Stricter(website.Website):
        owner: str

    crd, key = ROOT / "examples/website/crd.yaml", f"{namespace}/blog"
    stack.kubectl("apply", "-f", crd)
    stack.kubectl("wait", "--for=condition=Established", "-f", crd)
    metadata = {"name": "blog", "namespace": namespace}
    await kube.create(website.WEBSITE, {"metadata": metadata, "spec": {"image": "nginx", "replicas": 0}})
    await harness.start(website.controller, namespaces=[namespace])
    await harness.settled(website.controller, key)

    monkeypatch.setattr(website, "Website", Stricter)
    assert (await harness.reconcile(website.controller, key))["recent"][0]["outcome"] == "failed"
    await kube.delete(website.WEBSITE, "blog", namespace)

    async def is_gone():
        return not await kube.get(website.WEBSITE, "blog", namespace)

    await eventually(is_gone, 15)
