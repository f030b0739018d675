"""Random edits for all controllers under random kills and cuts, followed by a check of the final state.

SOAK_SEEDS chooses the seeds, as in `7`, `1-20` or `3,40-45`. A seed fixes the edits and the faults, but not
how they interleave with the controllers, so a failure may take a few repeats to show again.
SOAK_PATIENCE is how many seconds the controllers get to converge, 120 by default.
"""

import asyncio
import os
import time
from contextlib import suppress
from random import Random

import pytest

from longwatch.kube import NAMESPACE, NotFound
from longwatch.testing import eventually
from tests.controllers.cloudmap.aws_proxy import Refusal
from tests.controllers.cloudmap.objects import world  # noqa: F401
from tests.controllers.intent.objects import Planner
from tests.soak import kinds
from tests.soak.chaos import ROLES, Chaos
from tests.soak.edits import Users
from tests.soak.oracle import Snapshot, departures
from tests.soak.seeds import seeds

ROUNDS, EDITS_PER_ROUND = 3, 30
# Longer than a cooldown and than a debounce window, so that a late pass would show.
STEADY = 3


class Soak:
    def __init__(self, cloud, planner):
        self.cloud, self.planner, self.kube = cloud, planner, cloud.kube
        self.diary, self.users = [], Users(cloud.kube, cloud.namespace, self.note)

    def note(self, line):
        self.diary.append(f"{time.time() % 3600:8.2f} {line}")

    async def objects(self, kind):
        found = {
            (obj["metadata"].get("namespace"), obj["metadata"]["name"]): obj
            for obj in await self.kube.list(kind)
        }
        return {key: obj for key, obj in found.items() if key[0] in (None, *self.users.namespaces)}

    async def snapshot(self):
        moto, services = self.cloud.aws.moto, {}
        for service in (await moto("ListServices"))["Services"]:
            with suppress(Refusal):  # It was deleted meanwhile.
                listed = (await moto("ListInstances", ServiceId=service["Id"]))["Instances"]
                instances = {each["Id"]: each["Attributes"] for each in listed}
                services[service["Name"]] = {"arn": service["Arn"], "instances": instances}
        records = sorted(self.planner.records, key=lambda record: record["sequence"])
        return Snapshot(
            {kind.name: await self.objects(kind) for kind in kinds.ALL},
            services,
            {record["key"]: record for record in records},
            await self.kube.cluster_uid(),
            self.users.replicas,
            self.users.ever_cordoned,
        )

    async def converges(self, seconds):
        """Nothing here wakes a key: only the watcher and the workflows' own timers can."""
        right_since = None

        async def steady():
            nonlocal right_since
            await asyncio.sleep(0.5)
            wrong = departures(await self.snapshot())
            right_since = None if wrong else right_since or time.monotonic()
            assert not wrong, "\n".join(wrong)
            return time.monotonic() - right_since >= seconds

        await eventually(steady, float(os.environ.get("SOAK_PATIENCE", 120)))

    async def move_out(self):
        for kind in (kind for kind in kinds.ALL if kind != NAMESPACE):
            for (namespace, name), obj in (await self.objects(kind)).items():
                if obj["metadata"].get("finalizers"):
                    with suppress(NotFound):
                        await self.kube.patch(kind, name, namespace, {"metadata": {"finalizers": None}})
                await self.kube.delete(kind, name, namespace, grace_period=0)


@pytest.fixture
async def soak(world, harness):  # noqa: F811
    planner = Planner(harness.client, f"{harness.instance}-planner")
    await planner.start()
    made = Soak(world, planner)
    yield made
    await planner.stop()
    await made.move_out()


async def play_round(rng, users, chaos):
    victims = rng.choice((ROLES, ROLES[:1], ROLES[1:], ROLES[1:]))
    moments = {role: rng.randrange(EDITS_PER_ROUND) for role in victims}
    await chaos.ready()
    async with asyncio.TaskGroup() as kills:
        for moment in range(EDITS_PER_ROUND):
            for role in victims:
                if moments[role] == moment:
                    kills.create_task(chaos.kill(role))
            if rng.random() < 0.2:
                await chaos.disturb(rng)
            await users.edit(rng)
            await asyncio.sleep(rng.choice((0, 0, 0.1, 0.3)))


@pytest.mark.soak
@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", seeds("1-20"))
@pytest.mark.promise(name="crash-safety")
async def test_all_controllers_converge_after_random_edits_kills_and_cuts(seed, soak, api, processes):
    rng, users = Random(seed), soak.users
    flags = (
        "--controllers=all",
        f"--namespaces={','.join(users.namespaces)}",
        f"--planner-task-queue={soak.planner.task_queue}",
        "--cooldown=2s",
        "--cloudmap-poll-interval=1s",
        "--cloudmap-gate-delay=1s",
    )
    try:
        chaos = Chaos(processes, api, soak.cloud.aws, flags, soak.note)
        await users.move_in(rng)
        for _ in range(ROUNDS):
            await play_round(rng, users, chaos)
        await users.drain(rng)
        chaos.relent()
        soak.note("quiet")
        await soak.converges(STEADY)
        # The surges that are still open must also return to their original replicas.
        await users.keep_cordoned([])
        await soak.converges(0)
        assert not chaos.died_unaided()
    except Exception as error:
        error.add_note(
            f"Seed {seed} failed. Repeat it with: SOAK_SEEDS={seed} .venv/bin/pytest -m soak tests/soak"
        )
        raise
    finally:
        soak.note(
            f"end: {len(api.writes)} writes, {sum(len(fault.hits) for fault in api.faults)} requests struck"
        )
        print(*soak.diary, sep="\n")
