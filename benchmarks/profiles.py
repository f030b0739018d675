"""The clusterprofile controller on a hub with thousands of clusters."""

from benchmarks.bare import Json, each
from benchmarks.bench import Bench
from benchmarks.objects import SERIAL, condition
from benchmarks.observing import watching
from benchmarks.results import Figure, require
from benchmarks.seeding import copy, create, create_namespaces, path, remove_all
from longwatch.controllers.clusterprofile.rules import (
    BINDING,
    CLUSTER,
    CLUSTER_SET,
    CONDITIONS,
    MEMBER_LABEL,
    PROFILE,
    NewProfile,
    manifest,
)

_BOUND = {"status": {"conditions": [condition("Bound")]}}
# The set "all" selects every cluster, and "first" only one, which so has three profiles.
_BINDINGS = {"fleet": "all", "canary": "first", "staging": "first"}


async def creation(bench: Bench) -> list[Figure]:
    clusters = await bench.once(_add_clusters)
    ours, plain = [], []
    for _ in bench.rounds:
        ours.append(await _create_by_binding(bench, clusters))
        plain.append(await _create_plainly(bench, clusters))
    work = f"{len(clusters):,} profiles in one namespace, until all exist"
    return [Figure(work, "s", ours, None, "plain concurrent creates", plain)]


async def status_change(bench: Bench) -> list[Figure]:
    clusters = await bench.once(_add_clusters)
    copies = [f"{namespace}/{clusters[0]}" for namespace in _BINDINGS]
    await create_namespaces(bench, *_BINDINGS)
    for namespace, cluster_set in _BINDINGS.items():
        await create(bench, BINDING, _binding(namespace, cluster_set) | _BOUND)
    async with watching(bench.api, path(PROFILE), _version) as filled:
        process = await bench.longwatch("run", "clusterprofile", bench.unique("status"))
        await filled.last_of([*copies, *(f"fleet/{name}" for name in clusters)])
    await bench.settled(process)

    async def upgrade(version: str) -> float:
        patch = {"status": {"version": {"kubernetes": version}}}
        async with (
            watching(bench.api, path(PROFILE), lambda profile: _version(profile) == version) as copied,
            bench.turn() as started,
        ):
            await bench.api.patch(path(CLUSTER, None, clusters[0], "status"), patch)
            return await copied.last_of(copies) - started

    seconds, writes = [], []
    for number in bench.rounds:
        before = await bench.writes_to(PROFILE)
        seconds.append(await upgrade(f"v1.35.{number}"))
        await bench.settled(process)
        writes.append((await bench.writes_to(PROFILE) - before) / len(copies))
    require(min(writes) >= 1, "the API server's metrics missed a write")
    work = f"One cluster's status changes, among {len(clusters):,}"
    return [
        Figure(f"{work}: until its {len(copies)} profiles follow", "s", seconds, 2),
        Figure(f"{work}: writes per profile of that cluster", "", writes, 1),
    ]


async def _create_by_binding(bench: Bench, clusters: list[str]) -> float:
    namespace = bench.unique("hub")
    await create_namespaces(bench, namespace)
    await create(bench, BINDING, _binding(namespace, "all"))
    process = await bench.longwatch("run", "clusterprofile", namespace)
    await process.passes_after(0)
    await bench.settled(process)
    async with watching(bench.api, path(PROFILE, namespace)) as created, bench.turn() as started:
        await bench.api.patch(path(BINDING, namespace, "all", "status"), _BOUND)
        seconds = await created.last_of([f"{namespace}/{name}" for name in clusters]) - started
    bench.stop_processes()
    await bench.terminate([f"{namespace}/clusterprofile/{namespace}"])
    await bench.quiet()  # Writes that were under way still land.
    await remove_all(bench, BINDING, PROFILE)
    return seconds


async def _create_plainly(bench: Bench, clusters: list[str]) -> float:
    namespace = bench.unique("hub")
    await create_namespaces(bench, namespace)
    async with watching(bench.api, path(PROFILE, namespace)) as created, bench.turn("plain") as started:
        await each(
            clusters, lambda name: create(bench, PROFILE, manifest(namespace, NewProfile(name, "all")))
        )
        seconds = await created.last_of([f"{namespace}/{name}" for name in clusters]) - started
    await remove_all(bench, PROFILE)
    return seconds


def _version(profile: Json) -> object:
    return profile.get("status", {}).get("version", {}).get("kubernetes")


def _binding(namespace: str, cluster_set: str) -> Json:
    return {"metadata": {"name": cluster_set, "namespace": namespace}, "spec": {"clusterSet": cluster_set}}


async def _add_clusters(bench: Bench) -> list[str]:
    for name, selector in {
        "all": {"selectorType": "ExclusiveClusterSetLabel"},
        "first": {"selectorType": "LabelSelector", "labelSelector": {"matchLabels": {"serial": "000000"}}},
    }.items():
        await create(bench, CLUSTER_SET, {"metadata": {"name": name}, "spec": {"clusterSelector": selector}})
    claims = {"id.k8s.io": SERIAL, "region": "east", "platform": "AWS", "product": "EKS"}
    cluster = {
        "metadata": {"name": f"cluster-{SERIAL}", "labels": {MEMBER_LABEL: "all", "serial": SERIAL}},
        "spec": {"hubAcceptsClient": True},
        "status": {
            "version": {"kubernetes": "v1.34.0"},
            "clusterClaims": [{"name": name, "value": value} for name, value in claims.items()],
            "conditions": list(map(condition, CONDITIONS.values())),
        },
    }
    return await copy(bench, CLUSTER, cluster, range(bench.scaled(2000)), lambda n: {SERIAL: n})
