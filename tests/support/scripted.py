"""Small controllers over ConfigMaps, and ways to look at their workflows, for the engine's tests."""

import time
import uuid
from dataclasses import dataclass
from datetime import timedelta

from temporalio.api.enums.v1 import EventType
from temporalio.service import RPCError, RPCStatusCode

from longwatch import Controller, Right, Watch
from longwatch.core.keys import workflow_id
from longwatch.kube import CONFIG_MAP, EVENT
from longwatch.testing import eventually
from tests.support.copier import COPY_OF, SOURCE, copier

RIGHTS = [Right(CONFIG_MAP, "get list create patch delete"), Right(EVENT, "create patch")]


@dataclass
class Seen:
    key: str
    data: dict | None
    at: float


class Script:
    """A controller of the ConfigMaps that it makes itself. Each pass is noted, then runs `self.action`."""

    def __init__(self, kube, namespace, harness):
        self.kube, self.namespace, self.harness = kube, namespace, harness
        self.label = f"t{uuid.uuid4().hex[:8]}"
        self.passes, self.action = [], None
        self.controller = self.declare()

    def watch(self, **options):
        return Watch(CONFIG_MAP, **({"fields": ["data"], "label_selector": self.label} | options))

    def declare(self, name="script", **options):
        async def reconcile(ctx):
            found = await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace)
            self.passes.append(Seen(ctx.key, found and found.get("data", {}), time.time()))
            return await self.action(ctx) if self.action else None

        form = {} if "workflow" in options else {"reconcile": reconcile}
        defaults = {"watches": [self.watch()], "rights": RIGHTS, "window": timedelta()}
        self.controller = Controller(name, **(defaults | form | options))
        return self.controller

    async def start(self, **options):
        await self.harness.start(self.controller, **options)

    def key(self, name="a"):
        return f"{self.namespace}/{name}"

    async def put(self, name="a", metadata=None, **data):
        metadata = {"name": name, "namespace": self.namespace, "labels": {self.label: ""}} | (metadata or {})
        await self.kube.apply(
            CONFIG_MAP, {"metadata": metadata, "data": {k: str(v) for k, v in data.items()}}
        )

    async def remove(self, name="a"):
        await self.kube.delete(CONFIG_MAP, name, self.namespace)

    async def names(self):
        return {found["metadata"]["name"] for found in await self.kube.list(CONFIG_MAP, self.namespace)}

    def seen(self, name="a"):
        return [seen.data for seen in self.passes if seen.key == self.key(name)]

    async def saw(self, data, name="a", timeout=30):
        await eventually(lambda: self.seen(name)[-1:] == [data], timeout)

    def handle(self, name="a"):
        return self.harness.client.get_workflow_handle(
            workflow_id(self.harness.instance, self.controller.name, self.key(name))
        )

    async def status(self, name="a", timeout=30, **wanted):
        """The key's status, once it has these values. `passes` is a least number."""
        least = wanted.pop("passes", 1)

        async def reached():
            status = await self.harness.status(self.controller, self.key(name))
            assert status
            assert status["passes"] >= least, status
            assert {field: status[field] for field in wanted} == wanted, status
            return status

        return await eventually(reached, timeout)

    async def events(self, kind, name="a"):
        """The events of one type, such as "timer_started", in the key's current run."""
        try:
            history = await self.handle(name).fetch_history()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return []
        return [e for e in history.events if e.event_type == EventType.Value(f"EVENT_TYPE_{kind.upper()}")]

    async def timers(self, name="a"):
        """Without the timer beside a local activity, which a query in mid-step puts into the history."""
        started = await self.events("timer_started", name)
        return [e for e in started if b"A step is still running" not in e.user_metadata.summary.data]

    async def runs(self):
        """The histories of the instance's closed runs, newest first."""
        query = f"TaskQueue = '{self.harness.instance}' AND ExecutionStatus != 'Running'"
        return [history async for history in self.harness.client.list_workflows(query).map_histories()]

    async def signals(self, name="a"):
        return await self.events("workflow_execution_signaled", name)


class Copies:
    """A test's side of the copier, in one namespace."""

    def __init__(self, script):
        self.script = script
        script.controller, script.label = copier, SOURCE
        self.flags = ("--controllers", "tests.support.copier:copier", "--namespaces", script.namespace)

    async def want(self, copies, text, name="a"):
        await self.script.put(name, copies=copies, text=text)

    async def texts(self, name="a"):
        found = await self.script.kube.list(CONFIG_MAP, self.script.namespace, labels=f"{COPY_OF}={name}")
        return [copy["data"]["text"] for copy in found]

    async def become(self, copies, text, name="a", timeout=60):
        async def reached():
            assert await self.texts(name) == [text] * copies
            return True

        await eventually(reached, timeout)


def kinds(record):
    return [cause["kind"] for cause in record["causes"]]


def seconds(event):
    return event.event_time.ToMilliseconds() / 1000
