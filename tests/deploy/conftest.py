import os

import pytest

from longwatch.kube import NODE
from tests.deploy.helpers import protect_a_pod


@pytest.fixture
async def node(kube, namespace):
    """A node, named as `namespace` is, with a pod `web-1` there that a cordon will mark."""
    await kube.create(NODE, {"metadata": {"name": namespace}})
    await protect_a_pod(kube, namespace, namespace)
    yield namespace
    await kube.delete(NODE, namespace)


@pytest.fixture
def stack_environment(stack, monkeypatch):
    """Point this process at the local stack, as `processes` points its children."""
    environment = stack.env()
    for name in {*os.environ, *environment}:
        if name.startswith(("TEMPORAL_", "LONGWATCH_", "KUBECONFIG", "AWS_")):
            monkeypatch.delenv(name, raising=False)
            if name in environment:
                monkeypatch.setenv(name, environment[name])
