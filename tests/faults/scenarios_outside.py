"""Scripted scenarios, from creation to deletion, for the built-ins that write outside the cluster."""

import json

import pytest

from longwatch.controllers.cloudmap import cloudmap
from longwatch.controllers.cloudmap.rules.objects import GATE, RECORD, SERVICE_ARN, VIRTUAL_NODE
from longwatch.controllers.intent import intent
from longwatch.controllers.intent.rules import INTENT
from longwatch.kube import POD
from tests.controllers.cloudmap.aws_proxy import Refusal
from tests.controllers.cloudmap.objects import World, pod_status
from tests.controllers.intent.objects import LATENCY, Planner, intent_body
from tests.faults.crashing import Bench, Scenario

_HEALTH = "UpdateInstanceCustomHealthStatus"
_WRITES = {"CreateService", "DeleteService", "RegisterInstance", "DeregisterInstance", _HEALTH}


class WiredCloud:
    """Passes each Cloud Map write through the recorder of the run that its service is named after."""

    def __init__(self, world):
        self.world, self.wires, self.services = world, {}, {}
        self._answer, world.aws._answer = world.aws._answer, self._answer_over_wire

    async def _answer_over_wire(self, action, request):
        if action not in _WRITES:
            return await self._answer(action, request)
        service = request.get("Name") or self.services[request.get("ServiceId") or request["Id"]]
        wire = self.wires[service.rpartition("-")[0]]
        try:
            async with wire.turn():
                answer = await self._answer(action, request)
                if action == "CreateService":
                    self.services[answer["Service"]["Id"]] = service
                await wire.landed(f"{action} {service}", request, lasting=action != _HEALTH)
                return answer
        except ConnectionResetError:
            raise Refusal("WorkerIsDead") from None


@pytest.fixture
def bench(stack, kube, harness, tmp_path):
    return Bench(stack, kube, harness.client, tmp_path)


@pytest.fixture
def cloud_bench(bench, world):
    bench.cloud, bench.env = WiredCloud(world), {"AWS_ENDPOINT_URL": world.aws.url}
    return bench


class CloudMapScenario(Scenario):
    controller, length = cloudmap, 4
    settings = {  # noqa: RUF012
        "cloudmap_poll_interval": "200ms",
        "cloudmap_gate_delay": "0s",
        "cloudmap_rate": 1000,
        "enable_custom_health_check": True,
    }
    kinds = (VIRTUAL_NODE, POD)

    async def stages(self):
        self.cloud = cloud = self.bench.cloud
        cloud.wires[self.name] = self.wire
        self.world = world = World(self.kube, self.harness, self.name, cloud.world.aws)
        await world.pod("web-1", "10.0.0.1", gated=True)
        await world.pod("web-2", "10.0.0.2")
        await self.add_virtual_node()
        yield {"RUN-old": {"10.0.0.1": "HEALTHY", "10.0.0.2": "HEALTHY"}}, ["RUN-old"], ["web-1"]
        await world.set_status("web-2", pod_status("10.0.0.2", ready=False))
        yield {"RUN-old": {"10.0.0.1": "HEALTHY", "10.0.0.2": "UNHEALTHY"}}, ["RUN-old"], ["web-1"]
        await world.move(serviceName=f"{self.name}-new")
        yield {"RUN-new": {"10.0.0.1": "HEALTHY"}}, ["RUN-new"], ["web-1"]
        await self.delete(VIRTUAL_NODE, "web")
        yield {}, [], ["web-1"]

    async def add_virtual_node(self, **spec):
        await self.world.node(service=f"{self.name}-old", cloud=self.cloud.world.namespace, **spec)

    async def state(self):
        moto, state = self.world.aws.moto, await super().state() | {"services": {}}
        nodes = state["VirtualNode"].values()
        noted = [node["metadata"].get("annotations", {}).get(SERVICE_ARN) for node in nodes]
        for service in (await moto("ListServices"))["Services"]:
            if service["Name"].startswith(self.name):
                try:
                    instances = (await moto("ListInstances", ServiceId=service["Id"]))["Instances"]
                    health = await moto("GetInstancesHealthStatus", ServiceId=service["Id"])
                except Refusal as refusal:
                    raise AssertionError(f"{service['Name']} changed while it was read") from refusal
                state["services"][service["Name"]] = {
                    "noted": service["Arn"] in noted,
                    "health": health["Status"],
                    "instances": {each["Id"]: each["Attributes"] for each in instances},
                }
        return state

    def summary(self, state):
        """The instances' health, the services that the VirtualNode has recorded, and the open gates."""
        annotations = [node["metadata"].get("annotations", {}) for node in state["VirtualNode"].values()]
        records = [json.loads(each.get(RECORD, "{}")) for each in annotations]
        return (
            {name: service["health"] for name, service in state["services"].items()},
            [
                each["service"]
                for record in records
                for each in record.get("registrations", [{"service": ""}])
            ],
            [
                name
                for name, pod in state["Pod"].items()
                if any((c["type"], c["status"]) == (GATE, "True") for c in pod["status"]["conditions"])
            ],
        )


class IntentScenario(Scenario):
    """The stopped worker's delivery is taken, and its acknowledgement is lost."""

    controller, length, repeats = intent, 4, True
    kinds = (INTENT,)

    async def stages(self):
        self.table, self.settings = {}, {"planner_task_queue": f"{self.name}-planner"}
        planner = Planner(self.harness.client, self.settings["planner_task_queue"])
        planner.answer = self._take
        await planner.start()
        self.cleanup.push_async_callback(planner.stop)
        await self.kube.create(INTENT, intent_body(self.name, priority=0.1, objectives=[LATENCY] * 2))
        yield [(0.1, True)]
        await self.patch(INTENT, "web", {"spec": {"priority": 0.2}})
        yield [(0.2, True)]
        await self.delete(INTENT, "web")
        await self.kube.create(INTENT, intent_body(self.name, priority=0.2))
        yield [(0.2, True)]
        await self.delete(INTENT, "web")
        yield []

    async def _take(self, record):
        async with self.wire.turn():
            assert record["sequence"] > self.table.get(record["key"], {"sequence": 0})["sequence"]
            self.table[record["key"]] = record
            # A workflow that has forgotten the Intent sends its deletion without a uid.
            await self.wire.landed("plan_intent", record | {"uid": ""}, lasting=True)

    async def state(self):
        uids = [obj["metadata"]["uid"] for obj in (await self.objects(INTENT)).values()]
        records = [record for record in self.table.values() if not record["deleted"]]
        return {"planned": [record | {"uid": record["uid"] in uids} for record in records]}

    def summary(self, state):
        """Each planned record's priority, and whether it is of the Intent that exists now."""
        return [(record["priority"], record["uid"]) for record in state["planned"]]
