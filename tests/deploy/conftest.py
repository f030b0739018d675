import itertools
import os
import socket
from contextlib import closing

import pytest

from longwatch.kube import NODE
from longwatch.local.ports import Ports
from tests.deploy.helpers import protect_a_pod


@pytest.fixture
async def node(kube, namespace):
    """A node, named as `namespace` is, with a pod `web-1` there that a cordon will mark."""
    await kube.create(NODE, {"metadata": {"name": namespace}})
    await protect_a_pod(kube, namespace, namespace)
    yield namespace
    await kube.delete(NODE, namespace)


@pytest.fixture
def ports():
    with closing(Ports()) as reserved:
        yield reserved


@pytest.fixture
def embedded_port(ports):
    """A reserved port for an embedded Temporal. The one 1000 above it is reserved too, for the Web UI."""
    for attempt in itertools.count():
        port = ports[f"embedded-{attempt}"]
        with socket.socket() as ui:
            try:
                ui.bind(("127.0.0.1", port + 1000))
            except (OSError, OverflowError):
                continue
            # Set after binding, so that the bind fails on a port that another test has reserved.
            ui.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            yield port
            return


@pytest.fixture
def stack_environment(stack, monkeypatch):
    """Point this process at the local stack, as `processes` points its children."""
    environment = stack.env()
    for name in {*os.environ, *environment}:
        if name.startswith(("TEMPORAL_", "LONGWATCH_", "KUBECONFIG", "AWS_")):
            monkeypatch.delenv(name, raising=False)
            if name in environment:
                monkeypatch.setenv(name, environment[name])
