import pytest
from structlog.testing import capture_logs

from longwatch.kube import EVENT, NAMESPACE, Kube
from tests.kube.objects import config_maps


async def test_repeats_from_any_process_make_one_series(stack, kube, namespace):
    [obj] = await config_maps(kube, namespace, "a")
    least = stack.kubeconfig_for(
        [{"apiGroups": ["events.k8s.io"], "resources": ["events"], "verbs": ["create", "patch"]}]
    )
    writes = []
    for _ in range(3):
        async with await Kube.connect(least) as process:
            await process._intercepted(lambda _: None, writes.append).post_event(
                obj, "Stuck", "why", warning=True
            )
    await kube.post_event(obj, "Stuck", "another note")
    events = {event["note"]: event for event in await kube.list(EVENT, namespace)}
    assert (events["why"]["type"], events["why"]["series"]["count"]) == ("Warning", 3)
    assert (events["another note"]["type"], events["another note"].get("series")) == ("Normal", None)
    assert [write.verb for write in writes] == ["create", "patch", "patch"]
    assert "why" in stack.kubectl("describe", "configmap", "a", "-n", namespace).stdout


async def test_long_texts_and_odd_names_are_made_to_fit(kube, namespace):
    [obj] = await config_maps(kube, namespace, "a")
    obj["metadata"]["name"] = "System:" + "x" * 246
    await kube.post_event(obj, "R" * 500, "€" * 5000)
    [event] = await kube.list(EVENT, namespace)
    assert (event["reason"], event["note"]) == ("R" * 128, "€" * 341)


@pytest.mark.parametrize("scoped", [False, True])
async def test_an_event_about_a_cluster_scoped_object_stays_in_scope(stack, kube, namespace, scoped):
    obj = await kube.get(NAMESPACE, namespace)
    async with await Kube.connect(stack.kubeconfig, namespaces=[namespace] if scoped else []) as client:
        await client.post_event(obj, "Seen", "note")
    [event] = await kube.list(EVENT, fields={"regarding.uid": obj["metadata"]["uid"]})
    assert event["metadata"]["namespace"] == (namespace if scoped else "default")


async def test_an_event_that_cannot_be_posted_is_only_logged(kube, proxy, proxied, namespace):
    [obj] = await config_maps(kube, namespace, "a")
    proxy.fail(500)
    with capture_logs() as logs:
        await proxied.post_event(obj, "Seen", "note")
    assert [(log["log_level"], "HTTP 500" in log["error"]) for log in logs] == [("warning", True)]
