"""A pod's logs, through the real API server, from a loopback server that stands in for the kubelet."""

import ssl

import pytest
from aiohttp import web

from longwatch.kube import NODE, POD, Invalid, NotFound
from tests.kube.objects import POD_SPEC, named, observed
from tests.support.certificates import self_signed

LOGS = {
    "short": [b"one\n", b"two \xff\n", b"three\n"],
    "wide": [b"x" * 10_000 + b" %d\n" % number for number in range(100)],
    "one-line": [b"x" * 1_000_000],
}


async def serve_log(request):
    pod, query = request.match_info["pod"], request.query
    if pod == "waiting":
        return web.Response(status=400, text='container "a" in pod "waiting" is waiting to start: Creating')
    lines = [b"earlier\n"] if query.get("previous") == "true" else LOGS[pod]
    return web.Response(body=b"".join(lines[-int(query["tailLines"]) :])[: int(query["limitBytes"])])


@pytest.fixture
async def node(kube, namespace, tmp_path):
    (tmp_path / "pair.pem").write_bytes(b"".join(self_signed("kubelet")))
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(tmp_path / "pair.pem")
    app = web.Application()
    app.router.add_get("/containerLogs/{namespace}/{pod}/a", serve_log)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    status = {
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": runner.addresses[0][1]}},
    }
    await kube.create(NODE, {"metadata": {"name": namespace}, "status": status})
    yield namespace
    await kube.delete(NODE, namespace)
    await runner.cleanup()


async def test_logs_are_the_last_lines_that_fit(kube, namespace, node):
    for name in (*LOGS, "waiting"):
        await kube.create(POD, named(name, namespace, spec=POD_SPEC | {"nodeName": node}))
    dry, _, _ = observed(kube, send=False)

    assert await dry.logs("short", namespace, container="a", tail_lines=2) == "two \ufffd\nthree\n"
    assert await kube.logs("short", namespace, previous=True) == "earlier\n"
    assert await kube.logs("waiting", namespace) == ""
    wide = await kube.logs("wide", namespace)
    assert 100_000 < len(wide) <= 256 * 1024
    assert wide.endswith(" 99\n")
    assert len(await kube.logs("one-line", namespace)) == 256 * 1024
    with pytest.raises(NotFound):
        await kube.logs("absent", namespace)
    with pytest.raises(Invalid, match="container b is not valid"):
        await kube.logs("short", namespace, container="b")
