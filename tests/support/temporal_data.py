"""Copies, restores and wipes the data of a stack's Temporal."""

import asyncio
import shutil
from contextlib import asynccontextmanager


@asynccontextmanager
async def stopped(stack, *servers):
    for server in servers:
        await asyncio.to_thread(stack.stop, server, kill=True)
    try:
        yield
    finally:
        for server in reversed(servers):
            await asyncio.to_thread(stack.start_again, server)


def replace_database(source, target):
    for file in target.glob("temporal.db*"):
        file.unlink()
    for file in source.glob("temporal.db*") if source else ():
        shutil.copy(file, target)


async def copy(stack, folder):
    async with stopped(stack, "temporal"):
        replace_database(stack.directory, folder)


async def restore(stack, folder):
    async with stopped(stack, "temporal"):
        replace_database(folder, stack.directory)


async def wipe(stack):
    await restore(stack, None)
