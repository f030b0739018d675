import asyncio
import socket
from contextlib import AsyncExitStack

import pytest

from longwatch.kube import CONFIG_MAP, ApiError, Kube, Unreachable, transport
from longwatch.testing import eventually
from tests.kube.objects import config_maps, following, kubeconfig, names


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
    await config_maps(proxied, namespace, "a")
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
