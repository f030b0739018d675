"""A planner for the intent controller. It keeps a table of Intents and prints what it would aim for.

Start it with `python planner.py`, and give Longwatch `--planner-task-queue planner`.
"""

import asyncio
import sys
from contextlib import suppress
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.worker import Worker


class Planner:
    def __init__(self) -> None:
        # A deletion stays in the table, so that a late attempt cannot bring its Intent back.
        self.latest: dict[str, dict[str, Any]] = {}

    @activity.defn(name="plan_intent")
    async def plan_intent(self, record: dict[str, Any]) -> None:
        """Returning acknowledges the record. If this raises, Longwatch tries again."""
        key = record["key"]
        if key in self.latest and record["sequence"] <= self.latest[key]["sequence"]:
            return
        self.latest[key] = record
        if record["deleted"]:
            print(f"{key}: deleted", flush=True)
        else:
            verb = "steer" if record["actively_managed"] else "observe"
            target = f"{record['target_kind']} {record['target_key']}"
            print(f"{key}: {verb} {target} towards {record['objectives']}", flush=True)
            # These fields are there only if Longwatch runs with --intent-observe.
            if "pods" in record:
                ready = sum(pod["ready"] for pod in record["pods"].values())
                print(f"{key}: {ready} pods are ready; profiles: {list(record['profiles'])}", flush=True)


async def main(task_queue: str = "planner") -> None:
    config = ClientConfig.load_client_connect_config()
    config.setdefault("target_host", "localhost:7233")
    client = await Client.connect(**config)
    await Worker(client, task_queue=task_queue, activities=[Planner().plan_intent]).run()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(*sys.argv[1:]))
