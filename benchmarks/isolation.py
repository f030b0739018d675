"""What hundreds of hung keys in one controller cost the others."""

import asyncio
import socket
import time

from benchmarks.bare import each
from benchmarks.bench import Bench
from benchmarks.cordon import add_teams, cordoning
from benchmarks.hanger import HANGS
from benchmarks.observing import watching
from benchmarks.results import Figure
from benchmarks.seeding import create, create_namespaces, path
from longwatch.client.visibility import open_keys
from longwatch.kube import CONFIG_MAP, Kind

_WEBHOOK = Kind(
    "admissionregistration.k8s.io/v1",
    "ValidatingWebhookConfiguration",
    "validatingwebhookconfigurations",
    False,
)
# One a second, for long enough that hung requests time out and are sent again.
_SAMPLES = 75


async def hung_steps(bench: Bench) -> list[Figure]:
    return await _beside_hung_keys(bench, "step")


async def hung_requests(bench: Bench) -> list[Figure]:
    # The kernel accepts the API server's connections, and nothing ever answers them.
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as silent:
        webhook = {
            "name": "silent.benchmark.longwatch",
            "clientConfig": {"url": f"https://127.0.0.1:{silent.getsockname()[1]}"},
            "rules": [
                {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["secrets"]}
            ],
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 25,
        }
        await create(bench, _WEBHOOK, {"metadata": {"name": "silent"}, "webhooks": [webhook]})
        return await _beside_hung_keys(bench, "requests")


async def _beside_hung_keys(bench: Bench, how: str) -> list[Figure]:
    count, instance = bench.scaled(500), bench.unique("hung")

    async def add_key(name: str, hangs: str) -> None:
        await create(
            bench, CONFIG_MAP, {"metadata": {"name": name, "namespace": instance, "labels": {HANGS: hangs}}}
        )

    await bench.once(add_teams)
    await create_namespaces(bench, instance)
    async with cordoning(bench, _SAMPLES) as cordon:
        await (await bench.longwatch("run", "cordon,benchmarks.hanger:controller", instance)).ready()
        await each(range(count), lambda number: add_key(f"hung-{number}", how))
        while await _begun(bench, instance) < count:  # noqa: ASYNC110
            await asyncio.sleep(1)
        cordons, healthy = [], []
        async with watching(bench.api, path(CONFIG_MAP, instance)) as seen:
            for number in range(_SAMPLES):
                cordons.append(await cordon([number]))
                started = time.perf_counter()
                await add_key(f"healthy-{number}", "")
                healthy.append(await seen.last_of([f"{instance}/served-healthy-{number}"]) - started)
                await asyncio.sleep(1)
    beside = f"beside {count} keys with hung {'steps' if how == 'step' else how}"
    return [
        Figure(f"A cordon {beside}", "s", cordons, 2),
        Figure(f"A healthy key {beside}", "s", healthy, 15),
    ]


async def _begun(bench: Bench, instance: str) -> int:
    return sum(
        [listing.state != "pending" async for _, listing in open_keys(bench.temporal, instance, "hanger")]
    )
