import json

import pytest

from longwatch.kube import NAMESPACE, POD, POD_DISRUPTION_BUDGET, Forbidden, is_terminating
from longwatch.kube.reading import Read
from longwatch.testing import eventually
from tests.kube.objects import POD_SPEC, named, observed

PDB = POD_DISRUPTION_BUDGET


async def ready_pod(kube, namespace, name="web-1", **metadata):
    body = named(name, namespace, {"app": "web"}, spec=POD_SPEC)
    body["metadata"] |= metadata
    await kube.create(POD, body)
    status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    return await kube.patch(POD, name, namespace, {"status": status}, subresource="status")


async def budget(kube, namespace, name, min_available, app="web"):
    spec = {"minAvailable": min_available, "selector": {"matchLabels": {"app": app}}}
    await kube.apply(PDB, named(name, namespace, spec=spec))

    async def counted():
        found = await kube.get(PDB, name, namespace)
        return found["status"].get("observedGeneration") == found["metadata"]["generation"] and (
            found["status"]["currentHealthy"] == (app == "web")
        )

    await eventually(counted)


@pytest.mark.promise(name="honest-status")
async def test_a_budget_says_not_yet_until_it_allows_the_eviction(kube, namespace):
    pod = await ready_pod(kube, namespace)
    await budget(kube, namespace, "web", 1)
    view, writes, reads = observed(kube)

    assert await view.evict("web-1", namespace, uid=pod["metadata"]["uid"]) == (
        f"pod {namespace}/web-1 cannot be evicted yet: "
        "the disruption budget web needs 1 healthy pods and has 1 currently"
    )
    assert (writes, reads) == ([], [Read.of_object(PDB, "web", namespace)])
    assert await view.evict("web-1", namespace, uid="of-an-earlier-pod") is None

    await budget(kube, namespace, "web", 0)
    assert await view.evict("web-1", namespace, uid=pod["metadata"]["uid"], grace_period=0) is None
    assert await kube.get(POD, "web-1", namespace) is None
    assert await view.evict("web-1", namespace) is None
    assert [str(write) for write in writes] == [f"create Pod/eviction {namespace}/web-1"]


@pytest.mark.promise(name="fresh-writes")
async def test_neither_a_dry_run_nor_an_old_uid_evicts_a_pod(kube, namespace):
    await ready_pod(kube, namespace)
    dry, writes, _ = observed(kube, send=False)
    assert await dry.evict("web-1", namespace) is None
    assert len(writes) == 1
    assert await kube.evict("web-1", namespace, uid="of-an-earlier-pod") is None
    assert not is_terminating(await kube.get(POD, "web-1", namespace))


@pytest.mark.promise(name="honest-status")
async def test_two_budgets_on_one_pod_are_both_named(kube, namespace):
    await ready_pod(kube, namespace)
    for name, app in (("one", "web"), ("other", "db"), ("two", "web")):
        await budget(kube, namespace, name, 0, app)
    view, writes, reads = observed(kube)
    assert "more than one disruption budget selects it (one, two)" in await view.evict("web-1", namespace)
    assert (writes, set(reads)) == ([], {Read(PDB, namespace)})


async def test_a_pod_in_a_terminating_namespace_is_waited_for(kube, namespace):
    await ready_pod(kube, namespace, finalizers=["longwatch.test/hold"])
    await kube.delete(NAMESPACE, namespace)
    assert "namespace is being deleted" in await eventually(lambda: kube.evict("web-1", namespace))
    await kube.patch(POD, "web-1", namespace, {"metadata": {"finalizers": None}})


@pytest.mark.promise(name="honest-status")
async def test_only_an_overloaded_server_is_asked_again(proxy, proxied, namespace):
    cause = {"reason": "DisruptionBudget", "message": "The disruption budget web is still being processed."}
    unprocessed = json.dumps({"kind": "Status", "code": 429, "details": {"causes": [cause]}}).encode()
    proxy.fail(429, body=b"Too many requests", headers={"Retry-After": "0"})
    proxy.fail(429, body=unprocessed, headers={"Retry-After": "10"}, skip=1)
    assert "budget web is still being processed" in await proxied.evict("web-1", namespace)
    assert len(proxy.writes) == 2

    proxy.fail(429)  # As an admission webhook does.
    assert "injected by the proxy" in await proxied.evict("web-1", namespace)
    proxy.fail(403)
    with pytest.raises(Forbidden):
        await proxied.evict("web-1", namespace)
