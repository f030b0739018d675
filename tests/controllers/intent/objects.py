"""Intents, and a planner that keeps the records it is given."""

from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import timedelta

import pytest
from temporalio import activity
from temporalio.worker import Worker

from longwatch.controllers.intent import intent as stock_intent
from longwatch.controllers.intent.rules import INTENT
from longwatch.testing import eventually

LATENCY = {"name": "fast", "measuredBy": "default/p95", "value": 40}


def intent_body(namespace, name="web", **spec):
    return {
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"targetRef": {"name": f"{namespace}/web"}, "objectives": [LATENCY]} | spec,
    }


class Planner:
    """`answer`, if set, is awaited with each record after that is stored."""

    def __init__(self, client, task_queue):
        self.client, self.task_queue = client, task_queue
        self.records, self.answer = [], None
        self._running = AsyncExitStack()

    async def start(self):
        worker = Worker(self.client, task_queue=self.task_queue, activities=[self._plan])
        await self._running.enter_async_context(worker)

    async def stop(self):
        await self._running.aclose()

    async def received(self, count):
        await eventually(lambda: len(self.records) >= count)
        return self.records

    @activity.defn(name="plan_intent")
    async def _plan(self, record):
        self.records.append(record)
        if self.answer:
            await self.answer(record)


class Scene:
    """One Intent named web, the controller, and its planner."""

    def __init__(self, kube, harness, namespace):
        self.kube, self.harness, self.namespace = kube, harness, namespace
        self.key = f"{namespace}/web"
        self.planner = Planner(harness.client, f"{harness.instance}-planner")
        self.handle = harness.client.get_workflow_handle(f"{harness.instance}/intent/{self.key}")
        self.controller = replace(stock_intent, window=timedelta()).configured(
            planner_task_queue=self.planner.task_queue
        )

    async def start(self, options=None, **settings):
        await self.harness.stop()
        controller = self.controller.configured(**settings)
        await self.harness.start(controller, namespaces=[self.namespace], **(options or {}))

    async def create(self, name="web", **spec):
        return (await self.kube.create(INTENT, intent_body(self.namespace, name, **spec)))["metadata"]["uid"]

    async def edit(self, **spec):
        await self.kube.patch(INTENT, "web", self.namespace, {"spec": spec})

    async def delete(self):
        await self.kube.delete(INTENT, "web", self.namespace)

    async def status(self, check):
        """The status, once it passes `check`."""

        async def passing():
            status = await self.harness.status(self.controller, self.key)
            assert status
            assert check(status), status
            return status

        return await eventually(passing)

    async def rested(self, passes):
        return await self.status(lambda status: status["passes"] >= passes and not status["running"])

    async def woken_by(self, cause):
        return await self.status(
            lambda status: any(c["kind"] == cause for one in status["recent"][:1] for c in one["causes"])
        )


@pytest.fixture
async def scene(kube, harness, namespace):
    made = Scene(kube, harness, namespace)
    await made.planner.start()
    yield made
    await made.planner.stop()
    for left in await kube.list(INTENT, namespace):
        await kube.delete(INTENT, left["metadata"]["name"], namespace)
