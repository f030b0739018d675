"""The surge controller in a namespace with hundreds of PodDisruptionBudgets."""

import asyncio
from contextlib import closing

import aiohttp

from benchmarks.bare import each
from benchmarks.bench import Bench
from benchmarks.observing import counts_by, watching
from benchmarks.results import Figure, require
from benchmarks.seeding import create, path
from longwatch.controllers.eviction import ENABLE
from longwatch.kube import DEPLOYMENT, NAMESPACE, NODE, POD, POD_DISRUPTION_BUDGET
from longwatch.local.kubelet import node
from longwatch.local.ports import HOST, Ports

_NAMESPACE, _PODS_PER_NODE = "shop", 5
_BUDGETS = path(POD_DISRUPTION_BUDGET, _NAMESPACE)


async def one_cordon(bench: Bench) -> list[Figure]:
    count = bench.scaled(300, at_least=2 * _PODS_PER_NODE)
    await _add_workloads(bench, count)
    pods = (await bench.api.get(path(POD, _NAMESPACE), fieldSelector="spec.nodeName=node-0"))["items"]
    displaced = [f"{_NAMESPACE}/{pod['metadata']['labels']['app']}" for pod in pods]
    require(displaced, "the scheduler put no pod on the node")
    with closing(Ports()) as ports:
        address = {"LONGWATCH_METRICS_BIND_ADDRESS": f"{HOST}:{ports['metrics']}"}
        process = await bench.longwatch("run", "surge", bench.unique("budgets"), **address)

        async def requests() -> int:
            async with aiohttp.request("GET", f"{ports.url('metrics')}/metrics") as answer:
                return counts_by(await answer.text(), "longwatch_kube_requests_total", "verb").total()

        await process.until("every budget", lambda: len({entry["key"] for entry in process.passes}) == count)
        await bench.settled(process)
        passes, before = len(process.passes), await requests()
        async with watching(bench.api, _BUDGETS, lambda b: b["status"]["disruptionsAllowed"]) as freed:
            await bench.api.patch(path(NODE, None, "node-0"), {"spec": {"unschedulable": True}})
            await freed.last_of(displaced)
        await bench.settled(process)
        caused, sent = [entry["key"] for entry in process.passes[passes:]], await requests() - before
    require(set(caused) >= set(displaced), "a budget was freed with no pass")
    work = f"One cordon, with pods of {len(displaced)} out of {count} budgets"
    return [
        Figure(f"{work}: passes for the other budgets", "", [sum(key not in displaced for key in caused)], 0),
        Figure(f"{work}: passes until all are surged", "", [len(caused)]),
        Figure(f"{work}: API requests", "", [sent]),
    ]


async def _add_workloads(bench: Bench, count: int) -> None:
    """Real Deployments of one replica, each under a budget that allows no eviction."""
    for server in ("kube-controller-manager", "kube-scheduler", "kubelet"):
        await asyncio.to_thread(bench.stack.start_again, server)
    await each(range(count // _PODS_PER_NODE), lambda n: bench.api.create(path(NODE), node(f"node-{n}")))
    await create(bench, NAMESPACE, {"metadata": {"name": _NAMESPACE, "annotations": {ENABLE: "true"}}})

    async def add(name: str) -> None:
        metadata, labels = {"name": name, "namespace": _NAMESPACE}, {"app": name}
        pod = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "app", "image": "app"}]}}
        for kind, spec in ((DEPLOYMENT, {"template": pod}), (POD_DISRUPTION_BUDGET, {"minAvailable": 1})):
            spec["selector"] = {"matchLabels": labels}
            await create(bench, kind, {"metadata": metadata, "spec": spec})

    names = [f"app-{number}" for number in range(count)]
    async with watching(bench.api, _BUDGETS, lambda budget: budget["status"]["currentHealthy"]) as healthy:
        await each(names, add)
        await healthy.last_of([f"{_NAMESPACE}/{name}" for name in names])
