"""A Temporal program that also runs a controller. Set PAYLOAD_KEY to a Fernet key, then `python main.py`."""

import asyncio
import os
import sys
from contextlib import suppress
from datetime import timedelta

from activities import write_invoice
from encryption import encrypting
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.envconfig import ClientConfig
from temporalio.worker import Worker
from workflows import Checkout

from longwatch import LongwatchPlugin
from longwatch.controllers import cordon


async def main(task_queue: str = "shop") -> None:
    converter = encrypting(pydantic_data_converter, os.environ["PAYLOAD_KEY"])
    config = ClientConfig.load_client_connect_config()
    config.setdefault("target_host", "localhost:7233")
    client = await Client.connect(**config, data_converter=converter)
    worker = Worker(
        client,
        task_queue=task_queue,
        workflows=[Checkout],
        activities=[write_invoice],
        plugins=[LongwatchPlugin([cordon.configured(cooldown="30s")])],
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        graceful_shutdown_timeout=timedelta(seconds=20),
    )
    await worker.run()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(*sys.argv[1:]))
