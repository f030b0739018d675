"""One test's VirtualNodes and pods, with a Cloud Map namespace of the same name as its Kubernetes one."""

import asyncio
import os
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import pytest

from longwatch.controllers.cloudmap import cloudmap as stock
from longwatch.controllers.cloudmap.rules.objects import GATE, VIRTUAL_NODE, Pod
from longwatch.kube import EVENT, POD, NotFound, find_condition, parse
from longwatch.testing import eventually
from tests.controllers.cloudmap.aws_proxy import CloudMapProxy

ADDRESS = "10.0.0.1"
cloudmap = replace(stock, window=timedelta()).configured(cloudmap_poll_interval="200ms", cloudmap_rate=1000)


def virtual_node(name="web", namespace="shop", *, service="web", attributes=None, cloud=None, **spec):
    names = {"namespaceName": cloud or namespace, "serviceName": service}
    if attributes:
        names["attributes"] = [{"key": key, "value": value} for key, value in attributes.items()]
    usual = {
        "podSelector": {"matchLabels": {"app": name}},
        "listeners": [{"portMapping": {"port": 8080, "protocol": "http"}}],
        "serviceDiscovery": {"awsCloudMap": names},
    }
    spec = {key: value for key, value in (usual | spec).items() if value is not None}
    return {"metadata": {"name": name, "namespace": namespace}, "spec": spec}


def pod_status(address, ready=True):
    return {
        "phase": "Running",
        **({"podIP": address, "podIPs": [{"ip": address}]} if address else {}),
        "conditions": [{"type": "ContainersReady", "status": str(ready)}],
    }


def pod(address=ADDRESS, ready=True, *, name="web-1", gated=False, status=None, **metadata):
    spec = {"nodeName": "node", "readinessGates": [{"conditionType": GATE}] if gated else []}
    metadata = {"name": name, "namespace": "shop", "uid": name, **metadata}
    status = pod_status(address, ready) | (status or {})
    return parse(Pod, {"metadata": metadata, "spec": spec, "status": status})


class World:
    def __init__(self, kube, harness, namespace, aws):
        self.kube, self.harness, self.namespace, self.aws = kube, harness, namespace, aws

    async def start(self, *, watcher=True, rights=(), **settings):
        controller = replace(cloudmap.configured(**settings), rights=[*cloudmap.rights, *rights])
        await self.harness.start(controller, namespaces=[self.namespace], watcher=watcher)

    async def cloud_namespace(self, name, action="CreateHttpNamespace", **request):
        await self.aws.moto(action, Name=name, **request)
        found = (await self.aws.moto("ListNamespaces"))["Namespaces"]
        return [each["Id"] for each in found if each["Name"] == name][-1]

    async def node(self, name="web", *, metadata=None, **spec):
        body = virtual_node(name, self.namespace, **spec)
        body["metadata"] |= metadata or {}
        return await self.kube.create(VIRTUAL_NODE, body)

    async def get(self, name="web"):
        return await self.kube.get(VIRTUAL_NODE, name, self.namespace)

    async def change(self, name="web", **spec):
        await self.kube.patch(VIRTUAL_NODE, name, self.namespace, {"spec": spec})

    async def annotate(self, name, annotations):
        await self.kube.patch(VIRTUAL_NODE, name, self.namespace, {"metadata": {"annotations": annotations}})

    async def move(self, **names):
        await self.change(serviceDiscovery={"awsCloudMap": names})

    async def delete(self, name="web", *, wait=True):
        await self.kube.delete(VIRTUAL_NODE, name, self.namespace)

        async def gone():
            return not await self.get(name)

        if wait:
            await eventually(gone)

    async def pod(self, name, address, *, ready=True, labels=None, node="nowhere", gated=False):
        """No kubelet serves its node, so its status is the test's to write."""
        spec = {"nodeName": node, "containers": [{"name": "app", "image": "app"}]}
        spec["readinessGates"] = [{"conditionType": GATE}] if gated else []
        metadata = {"name": name, "namespace": self.namespace, "labels": labels or {"app": "web"}}
        await self.kube.create(POD, {"metadata": metadata, "spec": spec})
        await self.set_status(name, pod_status(address, ready))

    async def set_status(self, name, status):
        await self.kube.patch(POD, name, self.namespace, {"status": status}, subresource="status")

    async def relabel(self, name, **labels):
        await self.kube.patch(POD, name, self.namespace, {"metadata": {"labels": labels}})

    async def remove_pod(self, name):
        await self.kube.delete(POD, name, self.namespace, grace_period=0)

    async def gate(self, name):
        pod = await self.kube.get(POD, name, self.namespace)
        return (find_condition(pod["status"]["conditions"], GATE) or {}).get("status")

    async def service(self, name="web", namespace_id=None):
        for summary in (await self.aws.moto("ListServices"))["Services"]:
            if summary["Name"] == name:
                found = (await self.aws.moto("GetService", Id=summary["Id"]))["Service"]
                if found["NamespaceId"] == (namespace_id or self.cloud_id):
                    return found
        return None

    async def add_service(self, name="web", instances=None, **request):
        made = await self.aws.moto("CreateService", Name=name, **{"NamespaceId": self.cloud_id} | request)
        for address, attributes in (instances or {}).items():
            target = {"ServiceId": made["Service"]["Id"], "InstanceId": address}
            await self.aws.moto("RegisterInstance", **target, Attributes=attributes)
        return made["Service"]

    async def instances(self, *service):
        found = await self.service(*service)
        listed = (await self.aws.moto("ListInstances", ServiceId=found["Id"]))["Instances"] if found else []
        return {each["Id"]: each["Attributes"] for each in listed}

    async def holds(self, *addresses, service="web", namespace_id=None):
        """Wait until the service has exactly these instances, and return them."""
        found = {}

        async def reached():
            nonlocal found
            found = await self.instances(service, namespace_id)
            assert set(found) == set(addresses)
            return True

        await eventually(reached)
        return found

    async def status(self, name="web"):
        return await self.harness.status(cloudmap, f"{self.namespace}/{name}")

    async def until(self, check, name="web"):
        """Wait, with no manual pass, for a status that `check` accepts."""

        async def reached():
            status = await self.status(name)
            assert status
            assert check(status), status
            return status

        return await eventually(reached)

    async def at_rest(self, name="web"):
        return await self.until(
            lambda status: status["state"] == "idle" and not status["next_deadline"], name
        )

    async def begin_a_registration(self):
        """Run one pass over a VirtualNode with one pod, whose registration Cloud Map then leaves pending."""
        await self.node()
        await self.pod("web-1", "10.0.0.1")
        self.aws.holding = True
        await self.start(watcher=False)
        await self.run()

    async def run(self, name="web"):
        """One manual pass, and its record."""
        return (await self.harness.reconcile(cloudmap, f"{self.namespace}/{name}"))["recent"][0]

    async def settled(self, name="web"):
        return await self.harness.settled(cloudmap, f"{self.namespace}/{name}")

    async def warnings(self):
        events = await self.kube.list(EVENT, self.namespace)
        return {e["reason"]: e["note"] for e in events if e["regarding"]["kind"] == "VirtualNode"}


@pytest.fixture
async def world(stack, kube, harness, namespace, monkeypatch):
    async with CloudMapProxy(await asyncio.to_thread(lambda: stack.aws_endpoint)) as aws:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in (stack.env() | {"AWS_ENDPOINT_URL": aws.url}).items():
            if name.startswith(("AWS_", "BOTO_")) or name.lower() == "no_proxy":
                monkeypatch.setenv(name, value)
        made = World(kube, harness, namespace, aws)
        made.cloud_id = await made.cloud_namespace(namespace)
        before = await _service_ids(aws)
        yield made
        await harness.stop()
        for node in await kube.list(VIRTUAL_NODE, namespace):
            with suppress(NotFound):
                name = node["metadata"]["name"]
                await kube.delete(VIRTUAL_NODE, name, namespace)
                await kube.patch(VIRTUAL_NODE, name, namespace, {"metadata": {"finalizers": None}})
        for id in await _service_ids(aws) - before:
            await aws.moto("DeleteService", Id=id)
    assert not aws.violations


async def _service_ids(aws):
    return {service["Id"] for service in (await aws.moto("ListServices"))["Services"]}
