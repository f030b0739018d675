import asyncio
import gc
import subprocess
import sys

import pytest
from prometheus_client import REGISTRY

from longwatch.kube import (
    CONFIG_MAP,
    NAMESPACE,
    NODE,
    SECRET,
    ApiError,
    Forbidden,
    InvalidName,
    Kind,
    KindMissing,
    Kube,
    NotFound,
    OutOfScope,
    Resource,
    Selector,
    Unreadable,
    reading,
)
from tests.kube.objects import config_maps, install, named, names, new_kind


class Settings(Resource):
    data: dict[str, int]


def test_importing_the_package_loads_no_http_client():
    code = "import sys, longwatch.kube.informer; print({'aiohttp', 'kubernetes'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


async def test_objects_carry_their_kind_however_they_are_read(kube, namespace):
    await kube.create(CONFIG_MAP, named("a", namespace, data={"n": "1"}))
    whole = [await kube.get(CONFIG_MAP, "a", namespace), *await kube.list(CONFIG_MAP, namespace)]
    short = [
        await kube.get(CONFIG_MAP, "a", namespace, metadata_only=True),
        *await kube.list(CONFIG_MAP, namespace, metadata_only=True),
    ]
    assert [(obj["apiVersion"], obj["kind"]) for obj in whole + short] == [("v1", "ConfigMap")] * 4
    assert [obj.get("data") for obj in whole + short] == [{"n": "1"}, {"n": "1"}, None, None]
    assert await kube.get(CONFIG_MAP, "b", namespace) is None


async def test_an_object_that_does_not_fit_its_model_is_named_without_its_value(kube, namespace):
    await kube.create(CONFIG_MAP, named("good", namespace, data={"n": "1"}))
    await kube.create(CONFIG_MAP, named("bad", namespace, data={"n": "hunter2"}))
    assert (await kube.get(CONFIG_MAP, "good", namespace, model=Settings)).data == {"n": 1}
    with pytest.raises(Unreadable, match=f"ConfigMap {namespace}/bad: data.n") as caught:
        await kube.list(CONFIG_MAP, namespace, model=Settings)
    assert "hunter2" not in str(caught.value)
    assert caught.value.__context__ is None


async def test_a_missing_kind_is_never_taken_for_a_missing_object(kube, namespace):
    for kind in (new_kind(), Kind("apps/v1", "Widget", "widgets"), Kind("v1", "Widget", "widgets")):
        for call in (kube.get(kind, "a", namespace), kube.list(kind), kube.delete(kind, "a", namespace)):
            with pytest.raises(KindMissing, match="does not serve widgets"):
                await call


async def test_a_missing_subresource_is_never_taken_for_a_missing_object(kube, namespace):
    kind = await install(kube, new_kind(), subresources=False)
    await kube.create(kind, named("a", namespace))
    with pytest.raises(KindMissing, match="/scale"):
        await kube.get(kind, "a", namespace, subresource="scale")
    with pytest.raises(KindMissing, match="/status"):
        await kube.patch(kind, "a", namespace, {"status": {}}, subresource="status")
    assert await kube.get(kind, "b", namespace, subresource="scale") is None


async def test_a_gateways_own_pages_are_never_taken_for_absence(proxy, proxied, namespace):
    proxy.fail(404, body=b"<html>\x1b[31mno such\nsite</html>")
    with pytest.raises(ApiError) as caught:
        await proxied.get(CONFIG_MAP, "a", namespace)
    assert not isinstance(caught.value, NotFound | KindMissing)
    assert str(caught.value).isprintable()
    for body in (b"<html>Sign in</html>", b"{}", b""):
        proxy.fail(200, body=body)
        with pytest.raises(Unreadable):
            await proxied.list(CONFIG_MAP, namespace)
    assert gc.isenabled()


async def test_a_paged_list_shows_one_moment(kube, proxy, proxied, namespace, monkeypatch):
    monkeypatch.setattr(reading, "FIRST_PAGE", 2)
    await config_maps(kube, namespace, *"abcd")
    proxy.call(lambda _: kube.delete(CONFIG_MAP, "d", namespace), skip=1)
    assert names(await proxied.list(CONFIG_MAP, namespace)) == list("abcd")
    first, second = proxy.reads
    assert first.query == {"limit": "2"}
    assert int(second.query["limit"]) > 500


@pytest.mark.parametrize(("counted", "limits"), [(True, ["2", "1", "99"]), (False, ["2", "1", "50", "52"])])
async def test_a_long_list_is_counted_once_so_that_it_takes_few_pages(
    kube, proxy, proxied, namespace, monkeypatch, counted, limits
):
    for name, value in {"FIRST_PAGE": 2, "_COUNT_AFTER_PAGES": 1, "_PAGE_BYTES": 1, "_PAGES": 1}.items():
        monkeypatch.setattr(reading, name, value)
    made = [f"map-{number:02}" for number in range(100)]
    await config_maps(kube, namespace, *made)
    if not counted:
        proxy.fail(403, skip=1)
    assert names(await proxied.list(CONFIG_MAP, namespace, fields="metadata.name!=none")) == made
    assert [request.query["limit"] for request in proxy.reads] == limits


async def test_a_list_whose_snapshot_expires_starts_again(kube, proxy, proxied, namespace, monkeypatch):
    monkeypatch.setattr(reading, "FIRST_PAGE", 2)
    await config_maps(kube, namespace, *"abcd")
    proxy.call(lambda _: kube.delete(CONFIG_MAP, "a", namespace), skip=1)
    proxy.fail(410, skip=1)
    assert names(await proxied.list(CONFIG_MAP, namespace)) == list("bcd")


async def test_only_a_cached_list_lets_the_server_answer_from_its_cache(proxy, proxied, namespace):
    await proxied.list(CONFIG_MAP, namespace, cached=True)
    await proxied.list(CONFIG_MAP, namespace)
    assert [request.query.get("resourceVersion") for request in proxy.reads] == ["0", None]


@pytest.mark.parametrize(
    "text", ["../secrets", "", "a/b", "%2e", ".", "..", "a\nb", "\ud800", "x" * 2000], ids=range(9)
)
async def test_a_name_that_is_no_path_segment_is_refused_before_any_request(proxy, proxied, text):
    for call in (
        proxied.get(CONFIG_MAP, text, "default"),
        proxied.get(CONFIG_MAP, "a", text),
        proxied.list(CONFIG_MAP, text),
        proxied.delete(CONFIG_MAP, text, "default"),
        proxied.patch(NODE, "a", None, {}, subresource=text),
        proxied.get(CONFIG_MAP, "a"),
        proxied.delete(CONFIG_MAP, None, "default"),
    ):
        with pytest.raises(InvalidName):
            await call
    assert proxy.requests == []


async def test_text_stays_text_in_paths_and_field_selectors(kube, namespace):
    roles = Kind("rbac.authorization.k8s.io/v1", "Role", "roles")
    odd = "a?watch=true&b#c d+é,metadata.name!=\\x"
    for name in (odd, "a"):
        await kube.create(roles, named(name, namespace))
    assert (await kube.get(roles, odd, namespace))["metadata"]["name"] == odd
    assert names(await kube.list(roles, namespace, fields={"metadata.name": odd})) == [odd]


async def test_a_scoped_client_keeps_to_its_namespaces(kube, proxy, namespace):
    other = (await kube.create(NAMESPACE, named(f"{namespace}-2", None, {"team": "b"})))["metadata"]["name"]
    await config_maps(kube, namespace, "a")
    await config_maps(kube, other, "b")
    async with await Kube.connect(proxy.kubeconfig, namespaces=[namespace, other, "absent"]) as scoped:
        assert names(await scoped.list(CONFIG_MAP)) == ["a", "b"]
        assert names(await scoped.list(NAMESPACE)) == [namespace, other]
        assert not proxy.seen(verb="list", resource="namespaces")
        assert names(await scoped.list(NAMESPACE, labels=Selector.parse({"matchLabels": {"team": "b"}}))) == [
            other
        ]
        identity = (await kube.get(NAMESPACE, "kube-system"))["metadata"]["uid"]
        assert [await scoped.cluster_uid(), await scoped.cluster_uid()] == [identity] * 2
        assert len(proxy.seen(name="kube-system")) == 1
        proxy.requests.clear()
        for call in (
            scoped.list(SECRET, "default"),
            scoped.create(CONFIG_MAP, named("a", "default")),
            scoped.delete(NAMESPACE, "elsewhere"),
        ):
            with pytest.raises(OutOfScope, match=other):
                await call
    assert proxy.requests == []


async def test_a_missing_right_is_named_and_counted(stack):
    labels = {"verb": "list", "resource": "secrets", "code": "403"}
    before = REGISTRY.get_sample_value("longwatch_kube_requests_total", labels) or 0
    async with await Kube.connect(await asyncio.to_thread(stack.kubeconfig_for, [])) as nobody:
        with pytest.raises(Forbidden, match="grant list on secrets") as caught:
            await nobody.list(SECRET)
    assert (caught.value.status, caught.value.reason) == (403, "Forbidden")
    assert REGISTRY.get_sample_value("longwatch_kube_requests_total", labels) == before + 1
