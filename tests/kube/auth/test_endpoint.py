import asyncio
import base64
import json
import ssl
from contextlib import suppress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import rsa
from yarl import URL

from longwatch.kube import ApiError, ConfigError, Kind, Kube, Unreachable
from longwatch.kube.auth.endpoint import environment_proxy
from tests.kube.objects import config, kubeconfig
from tests.support.certificates import self_signed

REVIEW = Kind("authentication.k8s.io/v1", "SelfSubjectReview", "selfsubjectreviews", namespaced=False)


async def whoami(path):
    async with await Kube.connect(path) as kube:
        return (await kube.create(REVIEW, {}))["status"]["userInfo"]


async def pipe(reader, writer):
    with suppress(ConnectionError):
        while data := await reader.read(2**16):
            writer.write(data)
    writer.close()


@pytest.fixture
async def socks(stack):
    """A SOCKS5 proxy to the stack, whose password is `right`, and the hosts that it was asked for."""
    hosts = []

    async def serve(reader, writer):
        async def counted():
            return await reader.readexactly((await reader.readexactly(1))[0])

        await reader.readexactly(1)
        if 2 in await counted():  # The client has a password.
            writer.write(b"\x05\x02")
            await reader.readexactly(1)
            if (await counted(), await counted()) != (b"me", b"right"):
                writer.write(b"\x01\x01")
                return writer.close()
            writer.write(b"\x01\x00")
        else:
            writer.write(b"\x05\x00")
        is_name = (await reader.readexactly(4))[3] == 3
        hosts.append(await counted() if is_name else await reader.readexactly(4))
        await reader.readexactly(2)
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", URL(stack.server).port)
        writer.write(b"\x05\x00\x00\x01" + bytes(6))
        return await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", hosts, server


@pytest.fixture
async def tunnel(stack):
    """An HTTP proxy that leads every CONNECT to the stack, and the requests that it got."""
    heads = []

    async def serve(reader, writer):
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        if "Proxy-Authorization: Basic " + base64.b64encode(b"me:right").decode() not in heads[-1]:
            writer.write(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
            return writer.close()
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", URL(stack.server).port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        return await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", heads


async def test_it_impersonates_as_the_kubeconfig_says(stack, tmp_path):
    extra = {"example.com/team": ["a", "b"]}
    user = {"token": stack.token, "as": "zoë", "as-uid": "7", "as-groups": ["x", "y"], "as-user-extra": extra}
    assert await whoami(kubeconfig(tmp_path, stack, user)) == {
        "username": "zoë",
        "uid": "7",
        "groups": ["x", "y", "system:authenticated"],
        "extra": extra,
    }


async def test_the_servers_certificate_is_checked_unless_the_kubeconfig_says_not_to(stack, tmp_path):
    stranger = base64.b64encode(self_signed("stranger.test")[0]).decode()
    for wrong in ({"certificate_authority_data": stranger}, {"tls_server_name": "wrong.test"}):
        with pytest.raises(ConfigError, match="check the certificate-authority and tls-server-name"):
            await whoami(kubeconfig(tmp_path, stack, **wrong))
    unchecked = kubeconfig(tmp_path, stack, certificate_authority=None, insecure_skip_tls_verify=True)
    assert (await whoami(unchecked))["username"] == "admin"


@pytest.mark.parametrize("setting", ["proxy-url", "HTTPS_PROXY"])
async def test_it_goes_through_a_proxy_which_sees_no_token(stack, tmp_path, monkeypatch, tunnel, setting):
    address, heads = tunnel
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)

    def through(password):
        url = f"http://me:{password}@{address}"
        monkeypatch.setenv("HTTPS_PROXY", url if setting == "HTTPS_PROXY" else "socks5://127.0.0.1:1")
        cluster = {"proxy_url": url} if setting == "proxy-url" else {}
        return kubeconfig(
            tmp_path, stack, server="https://api.localhost:6443", tls_server_name="kubernetes", **cluster
        )

    assert (await whoami(through("right")))["username"] == "admin"
    assert heads[0].startswith("CONNECT api.localhost:6443 ")
    assert stack.token not in heads[0]
    with pytest.raises(Unreachable, match="the proxy answered HTTP 407") as caught:
        await whoami(through("mistyped"))
    assert "mistyped" not in str(caught.value)


async def test_it_goes_through_a_socks_proxy_and_still_checks_the_certificate(stack, tmp_path, socks):
    address, hosts, server = socks

    def through(password, name="kubernetes"):
        url = f"socks5://me:{password}@{address}"
        return kubeconfig(
            tmp_path, stack, server="https://api.localhost:6443", tls_server_name=name, proxy_url=url
        )

    assert (await whoami(kubeconfig(tmp_path, stack, proxy_url=f"socks5://{address}")))["username"] == "admin"
    assert (await whoami(through("right")))["username"] == "admin"
    assert hosts == [bytes([127, 0, 0, 1]), b"api.localhost"]
    with pytest.raises(ConfigError, match="check the certificate-authority and tls-server-name"):
        await whoami(through("right", "wrong.test"))
    with pytest.raises(Unreachable, match="authentication failure") as caught:
        await whoami(through("mistyped"))
    assert "mistyped" not in str(caught.value)
    server.close()
    with pytest.raises(Unreachable, match=f"through the proxy {address}.* cannot be reached"):
        await whoami(through("right"))


def small_key():
    return self_signed("a.test", rsa.generate_private_key(65537, 1024))


def only_for_clients():
    ns_cert_type = x509.UnrecognizedExtension(
        x509.ObjectIdentifier("2.16.840.1.113730.1.1"), b"\x03\x02\x07\x80"
    )
    return self_signed("a.test", extensions=[ns_cert_type])


@pytest.mark.parametrize(
    ("owner", "issue", "cause"),
    [
        ("client", small_key, "key is too small"),
        ("server", small_key, "key too weak.*2048 bits"),
        ("server", only_for_clients, "nsCertType"),
    ],
)
async def test_a_certificate_that_openssl_refuses_gets_the_real_cause(tmp_path, owner, issue, cause):
    for side in ("client", "server"):
        certificate, key = issue() if side == owner else self_signed("a.test")
        (tmp_path / side).write_bytes(certificate + key)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.set_ciphers("DEFAULT:@SECLEVEL=0")
    tls.load_cert_chain(tmp_path / "server")
    async with await asyncio.start_server(
        lambda _, writer: writer.close(), "127.0.0.1", 0, ssl=tls
    ) as server:
        address = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        cluster = {"server": address, "certificate-authority": "server"}
        user = {"client-certificate": "client", "client-key": "client"}
        (tmp_path / "config").write_text(json.dumps(config(cluster, user)))
        with pytest.raises(ConfigError, match=cause) as caught:
            await whoami(tmp_path / "config")
    assert "tls-server-name" not in str(caught.value)


async def test_no_credential_is_sent_without_tls(stack, tmp_path, tunnel):
    address, heads = tunnel
    async with await Kube.connect(kubeconfig(tmp_path, stack, server=f"http://{address}/prefix/")) as kube:
        with pytest.raises(ApiError, match="HTTP 407"):
            await kube.cluster_uid()
    assert heads[0].startswith("GET /prefix/api/v1/namespaces/kube-system ")
    assert stack.token not in heads[0]


@pytest.mark.parametrize(
    ("server", "no_proxy", "direct"),
    [
        ("10.96.0.1", "", False),
        ("127.0.0.1", "", True),
        ("localhost", "", True),
        ("10.96.0.1", "a.test, 10.96.0.0/12", True),
        ("10.200.0.1", "10.96.0.0/12", False),
        ("[fd00::1]", "fd00::/8", True),
        ("[fd00::1]:6443", "[fd00::1]:6443", True),
        ("a.test", "*", True),
        ("api.a.test", "A.TEST", True),
        ("a.test", "a.test", True),
        ("a.test", ".a.test", False),
        ("api.a.test", "*.a.test", True),
        ("nota.test", "a.test", False),
        ("a.test", "a.test:443", True),
        ("a.test:6443", "a.test:443", False),
    ],
)
def test_no_proxy_is_read_as_go_reads_it(server, no_proxy, direct):
    chosen = environment_proxy(URL(f"https://{server}"), {"https_proxy": "proxy.test", "NO_PROXY": no_proxy})
    assert chosen == (None if direct else "proxy.test")
