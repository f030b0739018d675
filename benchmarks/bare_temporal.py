"""The least that a program on Temporal can do for the cordon and the mirror scenarios.

It has no debouncing, no record of its passes and no handling of errors, so it shows what Temporal costs.
"""

import asyncio
import json
import os
import sys
from datetime import timedelta

import orjson
import uvloop
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

from benchmarks import bare_cordon
from benchmarks.bare import Api, Json

_LIMIT = timedelta(seconds=10)
_CORDONS = "/api/v1/nodes?watch=true&resourceVersion=0&fieldSelector=spec.unschedulable=true"


@workflow.defn(sandboxed=False)
class Cordon:
    @workflow.run
    async def run(self, node: str) -> None:
        await workflow.execute_local_activity("mark", node, start_to_close_timeout=_LIMIT)


@workflow.defn(name="benchmarks.mirror", sandboxed=False)
class Mirror:
    """Takes the signals of Longwatch's watcher, and runs the same two steps."""

    woken = False

    @workflow.signal
    def reconcile(self, _: Json) -> None:
        self.woken = True

    @workflow.run
    async def run(self, start: Json) -> None:
        while True:
            await workflow.wait_condition(lambda: self.woken)
            self.woken, path = False, "/api/v1/namespaces/{}/configmaps/{}".format(*start["key"].split("/"))
            if value := await workflow.execute_local_activity("compare", path, start_to_close_timeout=_LIMIT):
                await workflow.execute_local_activity("copy", [path, value], start_to_close_timeout=_LIMIT)


async def main(scenario: str, queue: str) -> None:
    api, client = Api(os.environ["KUBECONFIG"]), await Client.connect(os.environ["TEMPORAL_ADDRESS"])
    reads: dict[str, asyncio.Task[list[bare_cordon.Match]]] = {}

    @activity.defn
    async def mark(node: str) -> None:
        await bare_cordon.write(api, await reads[node])

    @activity.defn
    async def compare(path: str) -> str:
        data = (await api.get(path))["data"]
        return "" if data["wanted"] == data.get("seen") else data["wanted"]

    @activity.defn
    async def copy(plan: list[str]) -> None:
        await api.patch(plan[0], {"data": {"seen": plan[1]}})

    async with (
        Worker(client, task_queue=queue, workflows=[Cordon, Mirror], activities=[mark, compare, copy]),
        api.session.get(_CORDONS) as stream,
        asyncio.TaskGroup() as starts,
    ):
        print(json.dumps({"event": "ready"}), flush=True)
        async for line in stream.content:
            node = orjson.loads(line)["object"]["metadata"]["name"]
            if scenario == "cordon" and node not in reads:
                # The reads go out beside the start, and an eager start skips the task queue.
                reads[node] = asyncio.create_task(bare_cordon.read(api, node))
                where = {"id": f"{queue}/{node}", "task_queue": queue}
                starts.create_task(client.start_workflow(Cordon.run, node, request_eager_start=True, **where))


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
