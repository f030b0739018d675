"""The control plane, the image server and two machines, started and stopped as one."""

import json
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from longwatch.local.ports import HOST
from tests.nodes.control_plane import ControlPlane
from tests.nodes.disk import base_disk
from tests.nodes.images import small_images
from tests.nodes.longwatch_image import runtime_disk
from tests.nodes.machine import Machine, running_machine
from tests.nodes.registry import Registry, serving_images

NAMES = ("machine-1", "machine-2")


@dataclass(frozen=True)
class Cluster:
    stack: ControlPlane
    registry: Registry
    machines: dict[str, Machine]


@contextmanager
def running_cluster():
    """The machines are powered on, and may not be Ready yet."""
    base, runtime = base_disk(), runtime_disk()
    with ExitStack() as running:
        stack = running.enter_context(ControlPlane())
        registry = running.enter_context(serving_images())
        for repository, image in small_images(stack.directory).items():
            registry.add(repository, image)
        machines = {}
        for name in NAMES:
            stack.kubectl("create", "-f", "-", input=json.dumps(_node(name)))
            machine = running_machine(name, stack.directory / name, base, runtime, stack, registry)
            machines[name] = running.enter_context(machine)
        yield Cluster(stack, registry, machines)


def _node(name):
    # The API server fetches logs from this address, where QEMU forwards the kubelet's port.
    status = {"addresses": [{"type": "Hostname", "address": HOST}]}
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": status}
