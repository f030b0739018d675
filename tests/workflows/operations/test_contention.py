"""Holds under contention, with workers that are killed and operations that are terminated."""

import json
import random
from contextlib import suppress

import pytest
from temporalio.service import RPCError

from longwatch.core.wire.operations import operation_id
from longwatch.kube import CONFIG_MAP, annotations_of
from longwatch.testing import Harness, eventually
from tests.workflows.operations.contenders import CLASH, KINDS, PLAN, east

OBJECTS = [f"object-{number}" for number in range(20)]
EACH = 100


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.promise(name="limits-and-holds")
async def test_200_operations_in_two_instances_never_share_an_object(
    stack, kube, namespace, harness, processes
):
    chance = random.Random(1)
    sides = {"east": harness, "west": Harness(stack, harness.client)}

    def start(side):
        flags = ["--controllers", f"tests.workflows.operations.contenders:{side}", "--namespaces", namespace]
        return processes.start("run", *flags, env={"LONGWATCH_INSTANCE": sides[side].instance})

    async def once_ended(side, count):
        async def reached():
            status = await sides[side].status(east, f"{namespace}/{side}")
            details = status and status["details"]
            assert details
            assert len(details["done"]) + len(details["failed"]) >= count, details
            return details

        return await eventually(reached, 400)

    for name in OBJECTS:
        await kube.create(CONFIG_MAP, {"metadata": {"name": name, "namespace": namespace}})
    for side in sides:
        plan = {kind.__name__: {} for kind in KINDS}
        for number in range(EACH):
            # Those that take two objects, in any order, can wait for each other.
            names = chance.sample(OBJECTS, chance.choice([1, 1, 2]))
            plan[chance.choice(list(plan))][f"{side}-{number}"] = names
        metadata = {"name": side, "namespace": namespace, "labels": {PLAN: side}}
        await kube.create(CONFIG_MAP, {"metadata": metadata, "data": {"plan": json.dumps(plan)}})
    workers = {side: await start(side) for side in sides}

    for side, count in [("east", 10), ("west", 30), ("east", 50)]:
        for kind, item in (await once_ended(side, count))["running"][::4]:
            with suppress(RPCError):
                await harness.client.get_workflow_handle(
                    operation_id(sides[side].instance, kind, item)
                ).terminate()
        await workers[side].kill()
        workers[side] = await start(side)

    ends = [await once_ended(side, EACH) for side in sides]
    errors = [error for end in ends for error in end["failed"].values()]
    print(f"{sum(len(end['done']) for end in ends)} done", *errors, sep="\n")
    assert any("terminated" in error for error in errors)
    assert [error for error in errors if "terminated" not in error and "deadlock" not in error] == []
    assert await kube.list(CONFIG_MAP, namespace, labels=CLASH) == []
    assert [annotations_of(await kube.get(CONFIG_MAP, name, namespace)) for name in OBJECTS] == [{}] * 20
