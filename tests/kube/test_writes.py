import base64
import traceback

import pytest

from longwatch.kube import (
    CONFIG_MAP,
    DEPLOYMENT,
    POD,
    SECRET,
    AlreadyExists,
    ApiError,
    Conflict,
    Invalid,
    NotFound,
)
from tests.kube.objects import POD_SPEC, config_maps, named

DEPLOYMENT_SPEC = {
    "replicas": 0,
    "paused": True,
    "selector": {"matchLabels": {"a": "b"}},
    "template": {"metadata": {"labels": {"a": "b"}}, "spec": POD_SPEC},
}
CHANGES = {
    None: ("metadata", "annotations", {"a": "b"}),
    "status": ("status", "observedGeneration", 1),
    "scale": ("spec", "replicas", 1),
}


async def test_writes_say_who_made_them(proxy, proxied, namespace):
    [made] = await config_maps(proxied, namespace, "a")
    await proxied.patch(CONFIG_MAP, "a", namespace, {"data": {"a": "b"}})
    assert made["kind"] == "ConfigMap"
    assert [request.query["fieldManager"] for request in proxy.writes] == ["longwatch"] * 2
    assert proxy.writes[0].headers["User-Agent"].startswith("longwatch/")


async def test_refusals_have_their_own_types(kube, namespace):
    await config_maps(kube, namespace, "a")
    with pytest.raises(AlreadyExists, match=f"create configmaps {namespace}/a"):
        await config_maps(kube, namespace, "a")
    with pytest.raises(Invalid, match=r"metadata\.name"):
        await config_maps(kube, namespace, "A_")
    with pytest.raises(NotFound, match='namespaces "absent"'):
        await config_maps(kube, "absent", "a")
    with pytest.raises(NotFound):
        await kube.patch(CONFIG_MAP, "b", namespace, {})


async def test_each_patch_type_has_its_own_meaning(kube, namespace):
    await kube.create(DEPLOYMENT, named("a", namespace, spec=DEPLOYMENT_SPEC))

    async def containers(patch, type):
        patched = await kube.patch(DEPLOYMENT, "a", namespace, patch, type=type)
        return [container["name"] for container in patched["spec"]["template"]["spec"]["containers"]]

    patch = {"spec": {"template": {"spec": {"containers": [{"name": "b", "image": "b"}]}}}}
    assert await containers(patch, "strategic") == ["b", "a"]
    assert await containers(patch, "merge") == ["b"]
    rename = [{"op": "replace", "path": "/spec/template/spec/containers/0/name", "value": "c"}]
    assert await containers(rename, "json") == ["c"]
    with pytest.raises(ValueError, match="a list with type 'json'"):
        await containers(patch, "json")


async def test_apply_owns_only_its_fields(kube, namespace):
    text = 'é😀\u2028\x7f\x85 "on": \\/'
    await kube.create(CONFIG_MAP, named("a", namespace, data={"theirs": "1"}))
    await kube.apply(CONFIG_MAP, named("a", namespace, data={"old": "1"}))
    applied = await kube.apply(CONFIG_MAP, named("a", namespace, data={"new": text}))
    assert applied["data"] == {"theirs": "1", "new": text}
    taken_over = await kube.apply(CONFIG_MAP, named("a", namespace, data={"theirs": "2"}))
    assert taken_over["data"] == {"theirs": "2"}


@pytest.mark.parametrize(
    ("kind", "subresource"),
    [(POD, None), (POD, "status"), *((kind, sub) for kind in (DEPLOYMENT, "custom") for sub in CHANGES)],
    ids=lambda value: getattr(value, "name", value),
)
async def test_a_failed_precondition_is_a_conflict_for_every_patch(
    kube, namespace, widgets, kind, subresource
):
    types = ["merge", "json"] if kind == "custom" else ["merge", "json", "strategic"]
    kind = widgets if kind == "custom" else kind
    body = named("a", namespace, spec=POD_SPEC if kind == POD else DEPLOYMENT_SPEC)
    old = (await kube.create(kind, body))["metadata"]
    await kube.delete(kind, "a", namespace)
    new = (await kube.create(kind, body))["metadata"]
    part, field, value = CHANGES[subresource]

    async def patch(type, **preconditions):
        operation = {"op": "add", "path": f"/{part}/{field}", "value": value}
        if subresource:
            operation = {"op": "add", "path": f"/{part}", "value": {field: value}}
        change = [operation] if type == "json" else {part: {field: value}}
        return await kube.patch(
            kind, "a", namespace, change, type=type, subresource=subresource, **preconditions
        )

    for type in types:
        for stale in ({"uid": old["uid"]}, {"resource_version": old["resourceVersion"]}):
            with pytest.raises(Conflict):
                await patch(type, **stale)
    for type in types:
        assert (await patch(type, uid=new["uid"]))[part][field] == value


async def test_delete_honours_preconditions_and_says_whether_there_was_anything(kube, namespace):
    [made] = await config_maps(kube, namespace, "a")
    for stale in ({"uid": "another"}, {"resource_version": "1"}):
        with pytest.raises(Conflict):
            await kube.delete(CONFIG_MAP, "a", namespace, **stale)
    with pytest.raises(ValueError, match="empty"):
        await kube.delete(CONFIG_MAP, "a", namespace, uid="")
    assert await kube.delete(CONFIG_MAP, "a", namespace, uid=made["metadata"]["uid"]) is True
    assert await kube.delete(CONFIG_MAP, "a", namespace) is False


async def test_a_refused_write_to_a_secret_does_not_show_its_data(proxy, proxied, namespace):
    plain = "correct-horse"
    encoded = base64.b64encode(plain.encode()).decode()
    await proxied.create(SECRET, named("a", namespace, data={"key": encoded}))
    with pytest.raises(AlreadyExists, match="already exists"):
        await proxied.create(SECRET, named("a", namespace))
    proxy.fail(403, body=b'{"kind": "Status", "message": "a webhook dislikes correct-horse"}')
    for call in (
        proxied.create(SECRET, named("b", namespace, stringData={"key": plain})),
        proxied.patch(SECRET, "a", namespace, {"type": 5}),
        proxied.patch(SECRET, "a", namespace, {"data": [encoded]}, type="strategic"),
        proxied.apply(SECRET, named("a", namespace, stringData={"key": [plain]})),
    ):
        with pytest.raises(ApiError, match="withheld") as caught:
            await call
        shown = "".join(traceback.format_exception(caught.value)) + caught.value.message
        assert plain not in shown
        assert encoded not in shown


async def test_a_bad_patch_is_explained_without_quoting_the_object(kube, namespace):
    await kube.create(CONFIG_MAP, named("a", namespace, data={"dsn": "private"}))
    with pytest.raises(Invalid, match="cannot unmarshal number") as caught:
        await kube.patch(CONFIG_MAP, "a", namespace, {"data": {"n": 5}})
    assert "private" not in str(caught.value)


async def test_hooks_see_every_attempt_and_only_real_successes(proxy, proxied, namespace):
    calls = []
    view = proxied._intercepted(lambda w: calls.append(f"before {w}"), lambda w: calls.append(f"after {w}"))
    proxy.fail(429, headers={"Retry-After": "0"})
    await config_maps(view, namespace, "a")
    await view.get(CONFIG_MAP, "a", namespace)
    await view.delete(CONFIG_MAP, "b", namespace)
    create = f"create ConfigMap {namespace}/a"
    assert calls == [f"before {create}"] * 2 + [f"after {create}", f"before delete ConfigMap {namespace}/b"]


@pytest.mark.parametrize("error", [RuntimeError, TimeoutError])
async def test_a_hook_that_raises_stops_the_write(proxy, proxied, namespace, error):
    def refuse(write):
        raise error("stale")

    view = proxied._intercepted(refuse, print)
    for call in (config_maps(view, namespace, "a"), view.post_event(named("a", namespace), "Why", "note")):
        with pytest.raises(error, match=r"^stale$"):
            await call
    assert proxy.requests == []


async def test_a_dry_run_reports_its_writes_and_sends_none(proxy, proxied, namespace):
    writes = []
    view = proxied._intercepted(lambda _: None, writes.append, send=False)
    patched = await view.patch(POD, "web-1", namespace, [], type="json", subresource="status", uid="u")
    assert (patched["metadata"]["name"], patched["metadata"]["namespace"]) == ("web-1", namespace)
    assert (await view.create(SECRET, named("a", namespace, stringData={"a": "private"})))["kind"] == "Secret"
    assert await view.delete(POD, "web-1", namespace)
    assert str(writes[0]) == f"patch Pod/status {namespace}/web-1"
    assert [write.verb for write in writes] == ["patch", "create", "delete"]
    assert "private" not in repr(writes)
    assert {request.method for request in proxy.requests} == {"GET"}
