import asyncio
import logging
import socket
from contextlib import AsyncExitStack

import pytest
from structlog.testing import capture_logs

from longwatch.kube import CONFIG_MAP, SECRET, ApiError, Kube, Unreachable, transport
from longwatch.testing import eventually
from tests.kube.objects import config_maps, following, kubeconfig, named, names


async def test_a_throttled_write_waits_as_long_as_it_is_told(proxy, proxied, namespace):
    proxy.fail(429, headers={"Retry-After": "1"})
    assert names(await config_maps(proxied, namespace, "a")) == ["a"]
    refused, accepted = proxy.writes
    assert accepted.time - refused.time >= 1


@pytest.mark.parametrize(
    ("status", "headers", "attempts"),
    [
        (429, {"Retry-After": "0"}, transport.ATTEMPTS),
        (429, {"Retry-After": "3600"}, 1),
        (429, {}, 1),
        (504, {"Retry-After": "0"}, 1),
    ],
)
async def test_retries_of_a_write_are_bounded(proxy, proxied, namespace, status, headers, attempts):
    proxy.fail(status, headers=headers, times=None)
    with pytest.raises(ApiError) as caught:
        await config_maps(proxied, namespace, "a")
    assert (caught.value.status, len(proxy.writes)) == (status, attempts)


@pytest.mark.parametrize("how", [{}, {"at": 20}])
async def test_a_read_survives_a_dropped_connection(proxy, proxied, namespace, how):
    await config_maps(proxied, namespace, "a")
    proxy.cut(**how)
    assert names(await proxied.list(CONFIG_MAP, namespace)) == ["a"]
    assert len(proxy.reads) == 2


async def test_a_write_whose_answer_is_lost_is_reported_and_not_repeated(kube, proxy, proxied, namespace):
    [made] = await config_maps(proxied, namespace, "a")
    proxy.cut(after=True, verb="update")
    with pytest.raises(Unreachable, match="dropped the connection"):
        await proxied.replace(CONFIG_MAP, made)
    assert len(proxy.seen(verb="update")) == 1
    await proxied.list(CONFIG_MAP, namespace)  # aiohttp would resend on a connection that it had used before.
    proxy.cut(after=True)
    with pytest.raises(Unreachable, match="dropped the connection"):
        await proxied.delete(CONFIG_MAP, "a", namespace)
    assert len(proxy.seen(verb="delete")) == 1
    assert await kube.get(CONFIG_MAP, "a", namespace) is None


@pytest.mark.parametrize("fault", ["hold", "silence"])
async def test_a_request_has_a_deadline(proxy, proxied, namespace, monkeypatch, fault):
    monkeypatch.setattr(transport, "TIMEOUT", 0.3)
    getattr(proxy, fault)()
    with pytest.raises(Unreachable, match=r"did not answer in 0\.3 s"):
        await proxied.get(CONFIG_MAP, "a", namespace)


async def test_a_server_that_is_down_is_named(stack, tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        server = f"https://127.0.0.1:{reserved.getsockname()[1]}"
        async with await Kube.connect(kubeconfig(tmp_path, stack, server=server)) as kube:
            with pytest.raises(Unreachable, match=f"{server} cannot be reached: Connection refused"):
                await kube.cluster_uid()


async def test_requests_queue_for_a_slot_that_no_watch_takes(kube, proxy, namespace, monkeypatch):
    monkeypatch.setattr(transport, "CONNECTIONS", 1)
    async with await Kube.connect(proxy.kubeconfig) as narrow, AsyncExitStack() as watches:
        for _ in range(3):
            await (await watches.enter_async_context(following(narrow, namespace))).watching()
        begun = []
        held = proxy.hold(verb="create")
        writes = asyncio.create_task(
            config_maps(narrow._intercepted(begun.append, lambda _: None), namespace, "a", "b")
        )
        await held.reached()
        assert [write.name for write in begun] == ["a"]
        held.release()
        assert names(await writes) == ["a", "b"]


async def test_a_write_on_its_way_lands_after_its_sender_has_gone(kube, proxy, proxied, namespace):
    held = proxy.hold(verb="write", resource="configmaps")
    sender = asyncio.create_task(config_maps(proxied, namespace, "a"))
    await held.reached()
    sender.cancel()
    await proxied.close()
    assert await kube.get(CONFIG_MAP, "a", namespace) is None
    held.release()
    await eventually(lambda: kube.get(CONFIG_MAP, "a", namespace))
    with pytest.raises(Unreachable, match="closed"):
        await proxied.cluster_uid()


@pytest.mark.promise(name="credentials")
async def test_each_warning_from_the_server_is_logged_once(kube, proxy, proxied, namespace):
    with capture_logs() as logs:
        for name in "ab":
            await proxied._on_behalf_of("c", name).create(CONFIG_MAP, named(name, namespace, typo=1, slip=2))
        await proxied.create(SECRET, named("a", namespace, hunter2=1))
        proxy.fail(200, body=b"", headers={"Warning": '299 - "old, \\"API\\"", 110 - "stale"'}, verb="watch")
        async with following(proxied, namespace):
            await eventually(lambda: any(log.get("verb") == "watch" for log in logs))
    assert sorted((log["verb"], log["resource"], log["text"]) for log in logs if "text" in log) == [
        ("create", "configmaps", 'unknown field "slip"'),
        ("create", "configmaps", 'unknown field "typo"'),
        ("create", "secrets", "its text is withheld, as it may quote the Secret"),
        ("watch", "configmaps", 'old, "API"'),
    ]


@pytest.mark.promise(name="credentials")
async def test_the_debug_log_shows_each_attempt_and_no_secret(stack, proxy, proxied, namespace, caplog):
    caplog.set_level(logging.DEBUG, "longwatch.kube")
    proxy.cut(verb="get")
    await proxied.create(SECRET, named("a", namespace, stringData={"key": "hunter2"}))
    await proxied.get(SECRET, "b", namespace)
    path = f"/api/v1/namespaces/{namespace}/secrets"
    records = [record for record in caplog.records if record.name == "longwatch.kube"]
    assert [(record.verb, record.path, record.code) for record in records] == [
        ("create", f"{path}?fieldManager=longwatch", 201),
        ("get", f"{path}/b", "error"),
        ("get", f"{path}/b", 404),
    ]
    assert not any(secret in str(vars(record)) for record in records for secret in ("hunter2", stack.token))
