"""`require` and `block-on`, the second against a real Prometheus."""

import asyncio
import ssl
import subprocess
from contextlib import asynccontextmanager, closing

import aiohttp
import pytest
from aiohttp import web

from longwatch.controllers.rollout.activities import health
from longwatch.controllers.rollout.rules.spec.options import Options
from longwatch.controllers.rollout.rules.spec.requirements import read_requirements
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import CONFIG_MAP, NODE, POD, SERVICE, is_terminating
from longwatch.local.kubelet import PodRule
from longwatch.local.ports import Ports
from longwatch.process.children import Child
from longwatch.testing import eventually
from tests.controllers.rollout.fleet import NOOP, package, skyhook_only
from tests.deploy.helpers import fetch
from tests.support.certificates import self_signed

TUNING = {"tuning": package(interrupt=NOOP)}
FIRING = 'label_replace(vector(1), "alertname", "CephRebuilding", "", "")'
QUIET = "no_such_metric"


@pytest.fixture(scope="module")
def _prometheus(stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    (folder / "prometheus.yml").write_text("{}")
    with closing(Ports()) as ports:
        command = [stack.binary("prometheus"), f"--web.listen-address=127.0.0.1:{ports['web']}"]
        with Child(command, cwd=folder, env={}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
            yield ports["web"]


@pytest.fixture
async def prometheus(_prometheus):
    async def is_ready():
        return (await fetch(_prometheus, "/-/ready"))[0] == 200

    await eventually(is_ready, 60)
    return f"http://127.0.0.1:{_prometheus}"


@asynccontextmanager
async def guarded(prometheus, folder, port, delay=0):
    """Prometheus checks no token itself, so clusters put such a proxy before it."""

    async def forward(request):
        if request.headers.get("Authorization") != "Bearer opensesame":
            raise web.HTTPUnauthorized
        await asyncio.sleep(delay)
        async with aiohttp.request(
            "POST", prometheus + request.path, data=dict(await request.post())
        ) as answer:
            return web.Response(status=answer.status, body=await answer.read())

    for name, content in zip(("ca.crt", "key"), self_signed("prometheus"), strict=True):
        (folder / name).write_bytes(content)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "ca.crt", folder / "key")
    runner = web.ServerRunner(web.Server(forward), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
    try:
        yield f"https://127.0.0.1:{port}"
    finally:
        await runner.cleanup()


async def why_blocked(query, url, **files):
    given = {f"rollout_prometheus_{name}": str(value) for name, value in {"url": url, **files}.items()}
    return "".join(
        each.waits_for
        for each in await health.closed_gates(None, RolloutSettings(**given), Options(block_on=query))
    )


@pytest.mark.promise(name="fresh-writes")
async def test_a_query_blocks_unless_prometheus_says_that_it_returns_nothing(prometheus, ports):
    assert await why_blocked(QUIET, prometheus) == ""
    assert 'returns {alertname="CephRebuilding"}' in await why_blocked(FIRING, prometheus)
    assert "parse error" in await why_blocked("up{", prometheus)
    assert "must return series" in await why_blocked("1", prometheus)
    assert "HTTP 404" in await why_blocked(QUIET, f"{prometheus}/elsewhere")
    assert "cannot be answered" in await why_blocked(QUIET, ports.url("nothing"))
    assert "--rollout-prometheus-url is not set" in await why_blocked(QUIET, "")


async def test_the_token_and_the_authority_come_from_files(prometheus, tmp_path, ports, monkeypatch):
    files = {"token_file": tmp_path / "token", "ca_file": tmp_path / "ca.crt"}
    async with guarded(prometheus, tmp_path, ports["proxy"]) as url:
        assert "No such file" in await why_blocked(QUIET, url, **files)
        for token, says in (("expired", "HTTP 401"), ("open\nsesame", "must hold one token")):
            files["token_file"].write_text(token)
            assert says in (why := await why_blocked(QUIET, url, **files))
            assert token not in why
        files["token_file"].write_text("opensesame\r\n", "utf-8-sig")
        assert await why_blocked(QUIET, url, **files) == ""
        assert "certificate verify failed" in await why_blocked(QUIET, url, token_file=files["token_file"])
    monkeypatch.setattr(health, "_SECONDS_TO_ANSWER", 0.5)
    async with guarded(prometheus, tmp_path, ports["slow"], delay=60) as url:
        assert "did not answer" in await why_blocked(QUIET, url, **files)


@pytest.mark.parametrize(
    "text",
    [
        "deployments.apps/shop/web Available, clusters.rook.io/rook/ceph status.health=OK",
        "- Deployments.apps/shop/web Available = true\r\n- clusters.rook.io/rook/ceph .status.health==OK",
        '["deployments.apps/shop/web Available", "clusters.rook.io/rook/ceph status.health=OK"]',
    ],
)
def test_requirements_are_read_as_people_write_lists(text):
    assert list(map(str, read_requirements(text))) == [
        "deployments.apps/shop/web Available=True",
        "clusters.rook.io/rook/ceph status.health=OK",
    ]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("", "1 to 20 objects"),
        ("deployments.apps/shop/web", "not an object and a condition"),
        ("Secrets/shop/key data.password=x", "never read"),
        ("nodes/a Ready=maybe", "True or False"),
        ("nodes/a status.phase", "needs '='"),
    ],
)
def test_a_wrong_requirement_says_what_is_wrong(text, says):
    with pytest.raises(ValueError, match=says):
        read_requirements(text)


async def test_what_cannot_be_found_is_not_healthy(kube, nodes, namespace):
    node = await nodes.add()
    await kube.create(
        CONFIG_MAP, {"metadata": {"name": "c", "namespace": namespace}, "data": {"a.b": "private"}}
    )
    for text, says in {
        f"nodes/{node} Ready": "",
        f"configmaps/{namespace}/c data.a.b=private": "",
        f"configmaps/{namespace}/c data.a.b=other": "it has another value",
        f"nodes/{node} Ready=False": "it is True",
        f"nodes/{node} Degraded=False": "it has no such condition",
        f"nodes/{node} status.health=OK": "it has no such field",
        f"deployments.apps/{namespace}/web Available": "it does not exist",
        "deployments.apps/web Available": "a Deployment needs a namespace",
        "deployments/shop/web Available": "give it as plural.group",
        "clusters.example.invalid/main Ready": "give it as plural.group",
    }.items():
        closed = await health.closed_gates(kube, RolloutSettings(), Options(require=read_requirements(text)))
        assert [each.waits_for.endswith(says) for each in closed] == [True] * bool(says), text


async def set_health(fleet, node, status):
    condition = {"type": "StorageHealthy", "status": status}
    patch = {"status": {"conditions": [condition]}}
    await fleet.kube.patch(NODE, node, None, patch, type="strategic", subresource="status")


@pytest.mark.slow
@skyhook_only
async def test_a_gate_holds_the_next_node_through_a_restart_and_none_past_its_first_eviction(
    fleet, processes
):
    first, second = await fleet.add_nodes(2, PodRule(pod="web", stop_seconds=600))
    storage = await fleet.nodes.add()
    await fleet.add_pod("training", first)
    await fleet.add_pod("web", first)
    await set_health(fleet, storage, "True")
    await fleet.add_pod("other", second, metadata={"labels": {"app": "training"}})
    demo = await fleet.create(
        annotations={"rollout.longwatch/require": f"nodes/{storage} StorageHealthy"},
        packages=TUNING,
        interruptionBudget={"count": 1},
        podNonInterruptLabels={"matchLabels": {"app": "training"}},
    )
    await fleet.start()
    await demo.reports("Blocked")
    await set_health(fleet, storage, "False")
    for pod in ("training", "other"):
        await fleet.kube.delete(POD, pod, fleet.apps)
    await demo.reports("NodeAtGate")
    assert not is_terminating(fleet.pod("web"))

    await set_health(fleet, storage, "True")
    await fleet.until(lambda: is_terminating(fleet.pod("web")))
    await set_health(fleet, storage, "False")
    await fleet.release()
    await demo.nodes_read("complete", first)
    message = (await demo.reports("RequirementNotMet"))["message"]
    assert (
        message
        == f"The next batch ({second}) waits for nodes/{storage} StorageHealthy=True, but it is False."
    )
    assert message in (await processes.run("rollout", "status", "demo")).stdout
    await fleet.lose_history()
    await fleet.start()
    await fleet.give_it_time()
    assert not fleet.cordoned(second)
    await set_health(fleet, storage, "True")
    # The gate is checked every 15 s, and the next resync is much later.
    await fleet.until(lambda: demo.runs(second), 40)
    await demo.completes()


@pytest.mark.slow
@skyhook_only
@pytest.mark.promise(name="fresh-writes")
async def test_a_missing_right_and_a_firing_query_close_the_gates(fleet, prometheus, processes, tmp_path):
    await fleet.add_nodes(1)
    required = f"{SERVICE.plural}/default/kubernetes spec.type=ClusterIP"
    demo = await fleet.create(
        annotations={"rollout.longwatch/require": required, "rollout.longwatch/block-on": FIRING}
    )
    await fleet.start(rollout_prometheus_url=prometheus)
    assert (
        "the right to get services in namespace default"
        in (await demo.reports("RequirementNotMet"))["message"]
    )
    await demo.set_option("require", None)
    assert "CephRebuilding" in (await demo.reports("BlockedByQuery"))["message"]
    await fleet.until(lambda: demo.events("BlockedByQuery", "Warning"))
    assert demo.runs() == []

    manifest = tmp_path / "demo.json"
    manifest.write_text(fleet.stack.kubectl("get", "skyhook", "demo", "-o", "json").stdout)
    preview = ("rollout", "preview", "-f", manifest, f"--rollout-prometheus-url={prometheus}")
    plain, strict = await asyncio.gather(processes.run(*preview), processes.run(*preview, "--fail-on-block"))
    assert (plain.returncode, strict.returncode, "CephRebuilding" in plain.stdout) == (0, 1, True)
    manifest.write_text(manifest.read_text().replace("nodeSelectors", "nodeSelector"))
    mistyped = await processes.run(*preview)
    assert (mistyped.returncode, "does not know spec.nodeSelector" in mistyped.stderr) == (1, True)
    await demo.set_option("block-on", QUIET)
    await demo.completes()
