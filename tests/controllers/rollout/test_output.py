"""What a failed stage was given stays out of the places to which its output is copied."""

import json

import pytest

from longwatch.kube import SECRET, annotations_of
from tests.controllers.rollout.fleet import fail, nodewright_only, package, skyhook_only

pytestmark = pytest.mark.slow


async def copies(fleet, demo, node):
    """The node's annotations over time, the object's status and its Events, once they name the failure."""

    async def announced():
        events = await demo.events("StageFailed", "Warning")
        return any("exited with 1" in event["note"] for event in events)

    await demo.nodes_read("erroring", node)
    await fleet.until(announced)
    await fleet.until(lambda: "exited with 1" in (demo.condition("StageFailed") or {}).get("message", ""))
    await fleet.now()
    # The simulator's own annotation holds the output that it is to fake.
    notes = [
        value
        for version in fleet.versions(node)
        for key, value in annotations_of(version).items()
        if not key.startswith("local.longwatch/")
    ]
    return [json.dumps(each) for each in (notes, demo.status, await demo.events())]


@skyhook_only
async def test_the_packages_env_and_files_are_hidden(fleet):
    log = "+ register --key k3y+(of)-env\nsigning=from-a-file\nretried 3 times"
    [node] = await fleet.add_nodes(1, fail("apply", log=log))
    env = [{"name": "KEY", "value": "k3y+(of)-env"}, {"name": "TRIES", "value": "3"}, {"name": "EMPTY"}]
    files = {"settings.ini": "[main]\n  signing=from-a-file\n"}
    demo = await fleet.create(packages={"tuning": package(env=env, configMap=files)})
    await fleet.start()
    for text in await copies(fleet, demo, node):
        assert "of)-env" not in text
        assert "from-a-file" not in text
        assert "+ register --key (hidden)" in text
        assert "retried 3 times" in text


@nodewright_only
async def test_the_output_of_a_package_that_uses_a_secret_is_only_in_its_log(fleet, processes):
    [node] = await fleet.add_nodes(1, fail("apply", log="+ register --key from-a-secret"))
    named = {"name": "licence", "namespace": fleet.namespace}
    await fleet.kube.create(SECRET, {"metadata": named, "stringData": {"key": "from-a-secret"}})
    env = [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "licence", "key": "key"}}}]
    demo = await fleet.create(packages={"tuning": package(env=env)})
    await fleet.start(rollout_job_backoff_limit=0)
    for text in await copies(fleet, demo, node):
        assert "from-a-secret" not in text
        assert "only in its log" in text
    assert "from-a-secret" in (await processes.run("rollout", "status", "demo")).stdout
