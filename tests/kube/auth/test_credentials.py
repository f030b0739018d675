import asyncio
import base64
import json
import os
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from longwatch.kube import CONFIG_MAP, ConfigError, Forbidden, Kube, Unauthorized, Unreachable, shared_reads
from longwatch.kube.auth import credentials, exec_plugin
from longwatch.kube.informer import Interrupted
from longwatch.testing import eventually
from tests.kube.objects import config_maps, following, kubeconfig
from tests.support.certificates import self_signed
from tests.support.proxy import Proxy

VERSION = "client.authentication.k8s.io/v1"


class Plugin:
    """An exec plugin that prints whatever the test last issued, and counts its runs."""

    def __init__(self, folder):
        self.folder = folder
        self.user = {
            "exec": {
                "apiVersion": VERSION,
                "command": "./plugin",
                "env": [{"name": "HERE", "value": str(folder)}],
            }
        }
        self.does('cat "$HERE/answer"')

    def does(self, script):
        (self.folder / "plugin").write_text(
            f'#!/bin/sh\necho "$KUBERNETES_EXEC_INFO" >> "$HERE/runs"\n{script}\n'
        )
        (self.folder / "plugin").chmod(0o700)

    def issues(self, **status):
        (self.folder / "answer").write_text(
            json.dumps({"apiVersion": VERSION, "kind": "ExecCredential", "status": status})
        )

    @property
    def runs(self):
        return [json.loads(line) for line in (self.folder / "runs").read_text().splitlines()]


@pytest.fixture
def plugin(tmp_path):
    return Plugin(tmp_path)


@pytest.fixture
async def connect(stack, tmp_path):
    """Connects as a user, through a proxy if one is given."""
    async with AsyncExitStack() as clients:

        async def connect(user, proxy=None):
            cluster = {}
            if proxy:
                authority = base64.b64encode(proxy.certificate).decode()
                cluster = {
                    "server": f"https://127.0.0.1:{proxy.port}",
                    "certificate_authority_data": authority,
                }
            return await clients.enter_async_context(
                await Kube.connect(kubeconfig(tmp_path, stack, user, **cluster))
            )

        yield connect


def read(kube):
    return kube.get(CONFIG_MAP, "a", "default")


def many_reads(kube):
    return asyncio.gather(*(read(kube) for _ in range(10)), return_exceptions=True)


async def test_a_refused_token_file_is_read_again_at_once(stack, tmp_path, connect, proxy, namespace):
    (tmp_path / "token").write_text("expired")
    kube = await connect({"tokenFile": "token"}, proxy)
    proxy.call(lambda _: (tmp_path / "token").write_text(stack.token))
    await config_maps(kube, namespace, "a")
    assert [request.status for request in proxy.writes] == [401, 201]


async def test_a_read_with_a_renewed_token_does_not_share_the_refusal_of_the_old_one(
    stack, tmp_path, connect, proxy, monkeypatch
):
    monkeypatch.setattr(shared_reads, "LONGEST_WAIT", 3600)
    (tmp_path / "token").write_text("expired")
    kube = await connect({"tokenFile": "token"}, proxy)
    refused = proxy.hold(after=True, verb="get")
    abandoned = proxy.hold(skip=1, where=lambda request: request.headers["Authorization"] == "Bearer expired")
    first, second, third = (asyncio.create_task(read(kube)) for _ in range(3))
    await refused.reached()
    (tmp_path / "token").write_text(stack.token)
    refused.release()
    await abandoned.reached()
    # The third now sends the old token, after the first has asked again with the new one.
    second.cancel()
    assert await asyncio.gather(first, third) == [None, None]


@pytest.mark.promise(name="credentials")
async def test_a_rotated_token_file_is_used_before_the_old_token_fails(
    stack, tmp_path, connect, proxy, monkeypatch
):
    monkeypatch.setattr(credentials, "REREAD_FILES", 0)
    monkeypatch.setattr(credentials, "_PAUSE", 0)
    (tmp_path / "token").write_text(stack.token)
    kube = await connect({"tokenFile": "token"}, proxy)
    (tmp_path / "token").write_text("")
    assert await read(kube) is None
    (tmp_path / "token").write_text("next")
    with pytest.raises(Unauthorized, match="log in again") as caught:
        await read(kube)
    assert [request.headers["Authorization"] for request in proxy.reads] == [
        f"Bearer {stack.token}",
        "Bearer next",
    ]
    assert "next" not in str(caught.value)


@pytest.mark.promise(name="credentials")
async def test_a_plugin_runs_once_for_each_expiry(stack, plugin, connect):
    expiry = datetime.now(UTC) + timedelta(seconds=1.5)
    plugin.issues(token=stack.token, expirationTimestamp=expiry.isoformat())
    plugin.user["exec"]["provideClusterInfo"] = True
    kube = await connect(plugin.user)
    assert await many_reads(kube) == [None] * 10
    plugin.issues(token=stack.token, expirationTimestamp="2999-01-01T00:00:00Z")
    while datetime.now(UTC) < expiry or len(plugin.runs) < 2:
        assert await many_reads(kube) == [None] * 10
        await asyncio.sleep(0.2)
    assert await many_reads(kube) == [None] * 10
    assert [run["spec"]["cluster"]["server"] for run in plugin.runs] == [stack.server] * 2


@pytest.mark.promise(name="credentials")
async def test_a_401_on_several_watches_causes_one_refresh(stack, kube, plugin, connect, proxy, namespace):
    plugin.issues(token=stack.token)
    client = await connect(plugin.user, proxy)
    async with AsyncExitStack() as watches:
        followers = [await watches.enter_async_context(following(client, namespace)) for _ in range(4)]
        for follower in followers:
            await follower.watching()
        # The server cannot revoke a static token, so the proxy refuses it, and the successor is another's.
        rights = [{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["watch"]}]
        successor = yaml.safe_load(stack.kubeconfig_for(rights).read_text())["users"][0]["user"]["token"]
        plugin.issues(token=successor)
        together = proxy.hold(verb="watch", times=4)
        refused = proxy.fail(401, times=None, where=lambda r: stack.token in r.headers["Authorization"])
        proxy.cut_watches()
        await together.reached(4)
        together.release()
        await config_maps(kube, namespace, "a")
        for follower in followers:
            await follower.holds("a")
    assert (len(refused.hits), len(plugin.runs)) == (4, 2)
    assert [type(event.error) for follower in followers for event in follower.of(Interrupted)] == [
        Unreachable
    ] * 4


async def test_credentials_that_stay_refused_do_not_run_the_plugin_for_each_request(
    plugin, connect, monkeypatch
):
    monkeypatch.setattr(credentials, "_PAUSE", 60)
    plugin.issues(token="revoked")
    kube = await connect(plugin.user)
    for _ in range(3):
        assert {type(error) for error in await many_reads(kube)} == {Unauthorized}
    assert len(plugin.runs) == 2


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo 'session expired, token=hunter2hunter2' >&2; exit 3", "exited with status 3: session expired"),
        (
            "echo 'bad: eyJhbGciOiJSUzI1NiJ9.hunter2hunter2.c2lnbmF0dXJl' >&2; exit 1",
            "status 1: bad: [hidden]",
        ),
        ("echo hunter2", "printed no valid ExecCredential"),
        (
            'echo \'{"status": {"token": "hunter2", "expirationTimestamp": "soon"}}\'',
            "no valid ExecCredential",
        ),
    ],
)
@pytest.mark.promise(name="credentials")
async def test_a_failing_plugin_is_reported_and_tried_again(
    stack, plugin, connect, monkeypatch, script, expected
):
    plugin.does(script)
    kube = await connect(plugin.user)
    for error in await many_reads(kube):
        assert isinstance(error, ConfigError)
        assert expected in str(error)
        assert "hunter2" not in str(error)
    assert len(plugin.runs) == 1
    monkeypatch.setattr(credentials, "_PAUSE", 0)
    plugin.does('cat "$HERE/answer"')
    plugin.issues(token=stack.token)
    assert await read(kube) is None


async def test_a_plugin_that_hangs_is_ended_with_its_children(tmp_path, plugin, connect, monkeypatch):
    monkeypatch.setattr(exec_plugin, "TIMEOUT", 0.5)
    os.mkfifo(tmp_path / "alive")
    alive = os.open(tmp_path / "alive", os.O_RDONLY | os.O_NONBLOCK)
    plugin.does('sleep 600 3> "$HERE/alive" & wait')
    with pytest.raises(ConfigError, match=r"did not finish in 0\.5 s"):
        await read(await connect(plugin.user))

    def child_has_gone():
        try:
            return os.read(alive, 1) == b""
        except BlockingIOError:
            return False

    await eventually(child_has_gone)
    os.close(alive)


async def test_a_plugin_may_leave_a_tunnel_running(stack, tmp_path, plugin, connect):
    os.mkfifo(tmp_path / "go")
    go = os.open(tmp_path / "go", os.O_RDWR)
    plugin.issues(token=stack.token)
    plugin.does(
        '(read -r _ < "$HERE/go"; echo up >&2 && touch "$HERE/alive") > /dev/null &\ncat "$HERE/answer"'
    )
    try:
        kube = await connect(plugin.user)
        assert await read(kube) is None
        await kube.close()
    finally:
        os.write(go, b"\n")
    await eventually((tmp_path / "alive").exists)
    os.close(go)


async def test_a_user_with_a_client_certificate_never_runs_the_plugin(stack, tmp_path, plugin, connect):
    certificate, key = self_signed("static")
    (tmp_path / "pair.pem").write_bytes(certificate + key)
    async with Proxy(stack.kubeconfig, client_authority=certificate) as proxy:
        kube = await connect(
            plugin.user | {"client-certificate": "pair.pem", "client-key": "pair.pem"}, proxy
        )
        with pytest.raises(Forbidden, match="anonymous"):  # The proxy cannot pass a certificate on.
            await read(kube)
    assert proxy.requests[0].client_name == "static"
    assert not (tmp_path / "runs").exists()


async def test_a_plugin_that_is_not_installed_gets_its_hint(connect):
    kube = await connect(
        {"exec": {"apiVersion": VERSION, "command": "./absent", "installHint": "Install\nit."}}
    )
    with pytest.raises(ConfigError, match=r"absent: No such file or directory; Install it\."):
        await read(kube)


async def test_client_certificates_come_from_the_kubeconfig_or_a_plugin_and_rotate(
    stack, tmp_path, plugin, connect, monkeypatch
):
    monkeypatch.setattr(credentials, "_PAUSE", 0)
    pairs = {name: self_signed(name) for name in ("static", "first", "second")}
    async with Proxy(
        stack.kubeconfig, client_authority=b"".join(pair[0] for pair in pairs.values())
    ) as proxy:
        (tmp_path / "key.pem").write_bytes(pairs["static"][1])
        user = {"token": stack.token, "client-key": "key.pem"}
        await read(
            await connect(
                user | {"client-certificate-data": base64.b64encode(pairs["static"][0]).decode()}, proxy
            )
        )
        with pytest.raises(ConfigError, match="not a matching"):
            await read(
                await connect(
                    user | {"client-certificate-data": base64.b64encode(pairs["first"][0]).decode()}, proxy
                )
            )
        kube = await connect(plugin.user, proxy)
        for name in ("first", "second"):
            chain, key = (part.decode() for part in pairs[name])
            past = "2000-01-01T00:00:00Z"
            plugin.issues(
                token=stack.token, clientCertificateData=chain, clientKeyData=key, expirationTimestamp=past
            )
            await read(kube)
    assert [request.client_name for request in proxy.requests] == list(pairs)
