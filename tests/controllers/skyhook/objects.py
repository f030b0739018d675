"""Skyhooks, and a fixture that makes and removes them and their nodes."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import pytest

from longwatch.controllers.skyhook import skyhook as stock
from longwatch.controllers.skyhook.rules import NODEWRIGHT, SKYHOOK, label_for
from longwatch.kube import EVENT, NODE, KindMissing
from longwatch.testing import eventually

skyhook = replace(stock, window=timedelta())

GPU = {"test.longwatch/gpu": "yes"}
GPUS = {"matchLabels": GPU}
MISTYPED = {"matchExpressions": [{"key": "pool", "operator": "in", "values": ["gpu"]}]}


def skyhook_object(name, selector, **metadata):
    return {"metadata": {"name": name, **metadata}, "spec": {"nodeSelectors": selector}}


class Fleet:
    def __init__(self, kube):
        self.kube, self.nodes = kube, []

    async def add_node(self, name, labels=None):
        await self.kube.create(NODE, {"metadata": {"name": name, "labels": labels}})
        self.nodes.append(name)

    async def add_skyhook(self, name, selector, kind=SKYHOOK):
        await self.kube.create(kind, skyhook_object(name, selector))

    async def relabel(self, node, labels):
        await self.kube.patch(NODE, node, None, {"metadata": {"labels": labels}})

    async def shows(self, name, expected):
        """Wait until exactly these nodes carry the Skyhook's label, with these values."""
        label = label_for(name)

        async def check():
            nodes = await self.kube.list(NODE, labels=label, metadata_only=True)
            assert {n["metadata"]["name"]: n["metadata"]["labels"][label] for n in nodes} == expected
            return True

        await eventually(check)

    async def notes(self, name, kind=SKYHOOK):
        uid = (await self.kube.get(kind, name))["metadata"]["uid"]
        return [event["note"] for event in await self.kube.list(EVENT, fields={"regarding.uid": uid})]

    async def has_event(self, name, note):
        assert note in await self.notes(name)
        return True


@pytest.fixture
async def fleet(kube, harness):
    made = Fleet(kube)
    yield made
    await harness.stop()
    for kind in (SKYHOOK, NODEWRIGHT):
        with suppress(KindMissing):
            for found in await kube.list(kind, metadata_only=True):
                await kube.delete(kind, found["metadata"]["name"])
    await asyncio.gather(*(kube.delete(NODE, name) for name in made.nodes))
