from examples.restarter import CONFIG, DIGEST, controller
from longwatch.kube import CONFIG_MAP, DEPLOYMENT, annotations_of
from longwatch.testing import eventually


async def test_a_changed_config_map_restarts_only_the_deployments_that_name_it(kube, harness, namespace):
    async def digest(name):
        return annotations_of((await kube.get(DEPLOYMENT, name, namespace))["spec"]["template"]).get(DIGEST)

    def metadata(name, config):
        return {"name": name, "namespace": namespace, "labels": {CONFIG: config}}

    pod = {"metadata": {"labels": {"app": "x"}}, "spec": {"containers": [{"name": "x", "image": "x"}]}}
    spec = {"replicas": 0, "selector": {"matchLabels": {"app": "x"}}, "template": pod}
    for name, config in (("web", "settings"), ("other", "elsewhere")):
        await kube.create(DEPLOYMENT, {"metadata": metadata(name, config), "spec": spec})
    await kube.create(CONFIG_MAP, {"metadata": metadata("settings", ""), "data": {"level": "1"}})
    await harness.start(controller, namespaces=[namespace])
    first = await eventually(lambda: digest("web"))

    async def changed():
        return await digest("web") != first

    await kube.patch(CONFIG_MAP, "settings", namespace, {"data": {"level": "2"}})
    await eventually(changed)
    await harness.settled(controller, f"{namespace}/settings")
    assert not await digest("other")
