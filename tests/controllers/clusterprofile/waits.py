"""Fixtures and waits that the clusterprofile controller's tests share."""

import asyncio
from dataclasses import replace
from datetime import timedelta

import pytest

from longwatch.controllers.clusterprofile import clusterprofile as stock
from longwatch.testing import eventually
from tests.controllers.clusterprofile.hub import Hub

clusterprofile = replace(stock, window=timedelta())


@pytest.fixture
async def hub(kube, harness, namespace):
    made = Hub(kube, namespace)
    yield made
    await harness.stop()
    await made.clear()


async def holds(hub, *names, namespace=None):
    async def check():
        assert await hub.names(namespace) == sorted(names)
        return True

    await eventually(check)


async def profile_when(hub, name, check, namespace=None):
    async def reached():
        found = await hub.profile(name, namespace)
        return found and "status" in found and check(found) and found

    return await eventually(reached)


async def quiet(harness, namespace):
    """Wait until the controller's own writes have stopped waking it, and return the number of passes."""

    async def passes_if_unchanged():
        before = await harness.status(clusterprofile, namespace)
        # Longer than the watcher holds a signal back.
        await asyncio.sleep(0.6)
        after = await harness.status(clusterprofile, namespace)
        return before == after and after["state"] in ("idle", "stalled") and after["passes"]

    return await eventually(passes_if_unchanged)
