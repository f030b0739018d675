"""One change through each of the other controllers."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime

from temporalio import activity
from temporalio.worker import Worker

from longwatch.controllers.clusterprofile.rules import BINDING, PROFILE
from longwatch.kube import NODE, POD, Json, set_condition
from longwatch.local.demo.stage import PLANNER_QUEUE, Stage
from longwatch.local.playground import call_cloud_map


@asynccontextmanager
async def planner(stage: Stage) -> AsyncIterator[list[Json]]:
    """A user's planner, which only collects the records that it is given."""
    records: list[Json] = []

    @activity.defn
    async def plan_intent(record: Json) -> None:
        records.append(record)

    async with Worker(stage.client, task_queue=PLANNER_QUEUE, activities=[plan_intent]):
        yield records


async def cluster_profiles(stage: Stage) -> None:
    stage.heading("6. clusterprofile: a cluster that joins a bound set gets a ClusterProfile")
    await stage.apply("fleet")
    # On a real hub, Open Cluster Management sets this.
    bound = {"conditions": set_condition([], "Bound", True, "ClusterSetBound", now=datetime.now(UTC))}
    await stage.kube.patch(BINDING, "gpu", "fleet", {"status": bound}, subresource="status")

    async def profiles() -> list[str]:
        return [profile["metadata"]["name"] for profile in await stage.kube.list(PROFILE, "fleet")]

    await stage.claim_soon("the namespace fleet has a profile of east alone", profiles, ["east"])
    await stage.idle("clusterprofile", "fleet")
    await stage.kubectl("label", "managedcluster", "west", "accelerator=gpu")
    await stage.claim_soon("now it has east and west", profiles, ["east", "west"])
    await stage.explain("clusterprofile", "fleet")


async def skyhooks(stage: Stage) -> None:
    stage.heading("7. skyhook: nodes that come to match a Skyhook are labelled")
    await stage.apply("tuning")
    await stage.kubectl("label", "nodes", "node-1", "node-2", "accelerator=gpu")

    async def selected() -> list[str]:
        nodes = await stage.kube.list(NODE, labels="skyhook.longwatch/tuning=selected", metadata_only=True)
        return [node["metadata"]["name"] for node in nodes]

    await stage.claim_soon("the Skyhook tuning selects node-1 and node-2", selected, ["node-1", "node-2"])
    await stage.explain("skyhook", "all")


async def intents(stage: Stage, records: list[Json]) -> None:
    stage.heading("8. intent: a changed Intent reaches your planner, a Temporal activity")
    await stage.apply("checkout")

    async def latency() -> object:
        return records[-1]["objectives"]["default/p95latency"] if records else None

    await stage.claim_soon("the planner was told to keep latency at 40", latency, 40)
    patch = [{"op": "replace", "path": "/spec/objectives/0/value", "value": 25}]
    await stage.kubectl("patch", "intent", "checkout", "--type=json", "-p", json.dumps(patch))
    await stage.claim_soon("and now at 25", latency, 25)
    await stage.explain("intent", "default/checkout")


async def cloud_map(stage: Stage) -> None:
    stage.heading("9. cloudmap: a new pod is registered in AWS Cloud Map (here, moto)")
    await stage.apply("catalog")

    def registered() -> set[str]:
        services = call_cloud_map(stage.stack, "ListServices", {"MaxResults": 10})["Services"]
        answers = [
            call_cloud_map(stage.stack, "ListInstances", {"ServiceId": each["Id"]}) for each in services
        ]
        return {each["Attributes"]["AWS_INSTANCE_IPV4"] for answer in answers for each in answer["Instances"]}

    async def in_step() -> object:
        addresses = {pod["status"].get("podIP") for pod in await stage.kube.list(POD, "mesh")}
        instances = await asyncio.to_thread(registered)
        return len(addresses) if addresses == instances else (addresses, instances)

    await stage.claim_soon("the service catalog lists its one pod's address", in_step, 1)
    await stage.idle("cloudmap", "mesh/catalog")
    await stage.kubectl("scale", "--namespace=mesh", "deployment/catalog", "--replicas=2")
    await stage.claim_soon("now it lists both pods' addresses", in_step, 2)
    await stage.explain("cloudmap", "mesh/catalog")
