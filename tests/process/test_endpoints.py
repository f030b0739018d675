import os
import re
import socket
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from longwatch.controllers.cordon import cordon
from longwatch.kube import NODE
from longwatch.process.connections import ClusterChoice
from longwatch.process.endpoints import BindAddress, Endpoints, parse_bind_address
from longwatch.process.errors import Misconfigured
from longwatch.testing import eventually
from tests.controllers.cordon.objects import set_cordon
from tests.deploy.gateway import Gateway
from tests.deploy.helpers import fetch, readiness, serving
from tests.support.processes import ROOT
from tests.support.proxy import Proxy

MONITORING = ROOT / "docs/run/monitoring.md"
# The metrics of surge, operations and other clusters have tests of their own, since cordon has none of them.
OURS = "longwatch_(?!surge_|cluster_|operation|open_operations)"
# The tests in tests/watching see the last four move.
MAY_STAY_AT_ZERO = {
    "longwatch_worker_blocked",
    "longwatch_wakeups_waiting",
    "longwatch_workflow_losses_total",
    "longwatch_crds_missing",
    "longwatch_workflows_stuck",
    "longwatch_keys",
}


@pytest.mark.parametrize(
    ("text", "address"),
    [
        (":8081", BindAddress("", 8081)),
        ("127.0.0.1:80", BindAddress("127.0.0.1", 80)),
        ("localhost:65535", BindAddress("localhost", 65535)),
        ("[::1]:8081", BindAddress("::1", 8081)),
        ("0", None),
        ("", None),
    ],
)
def test_bind_addresses_read_as_in_controller_runtime(text, address):
    assert parse_bind_address(text) == address
    assert address is None or str(address) == text


@pytest.mark.parametrize("text", ["8081", ":0", ":65536", "::1:8081", "host", ":http", "tcp://10.0.0.1:80"])
def test_what_is_no_bind_address_is_refused_with_examples(text):
    with pytest.raises(ValueError, match="write it like :8081"):
        parse_bind_address(text)


async def nothing_wrong():
    return []


async def test_probes_and_metrics_can_share_a_port_on_every_interface(ports):
    address = parse_bind_address(f":{ports['both']}")
    async with Endpoints(address, address, nothing_wrong).serving():
        for host in ["127.0.0.1", *(["[::1]"] if has_ipv6_loopback() else [])]:
            for path in ("/healthz", "/readyz", "/metrics"):
                assert (await fetch(address.port, path, host))[0] == 200


async def test_a_port_in_use_is_named_with_its_flag():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = BindAddress(*taken.getsockname())
        with pytest.raises(Misconfigured) as refusal:
            async with Endpoints(None, address, nothing_wrong).serving():
                pass
    assert str(refusal.value) == (
        f"cannot listen on {address}: address already in use; choose another --metrics-bind-address"
    )


@pytest.mark.usefixtures("stack_environment")
async def test_a_worker_is_alive_but_not_ready_whenever_temporal_is_away(stack, harness, ports, monkeypatch):
    port = ports["probes"]
    options = {"instance": harness.instance, "health_probe_address": BindAddress("127.0.0.1", port)}
    async with Gateway(stack.temporal_address) as gateway:
        monkeypatch.setenv("TEMPORAL_ADDRESS", gateway.address)
        gateway.cut()
        async with serving([cordon], watcher=False, **options):
            for _ in ("at the start", "later"):
                await readiness(port, 503, f"Temporal at {gateway.address} is not answering")
                assert await fetch(port, "/healthz") == (200, "ok\n")
                gateway.restore()
                await readiness(port, 200)
                gateway.cut()
            gateway.restore()


@pytest.mark.usefixtures("stack_environment")
async def test_a_dead_watch_shows_in_readiness_until_it_is_back(
    stack, harness, namespace, ports, monkeypatch
):
    monkeypatch.setattr("longwatch.watching.outage._TOLERATED", 0)
    address = BindAddress("127.0.0.1", ports["both"])
    async with (
        Proxy(stack.kubeconfig) as proxy,
        serving(
            [cordon],
            worker=False,
            instance=harness.instance,
            cluster=ClusterChoice(proxy.kubeconfig, namespaces=[namespace]),
            health_probe_address=address,
            metrics_address=address,
        ),
    ):
        await readiness(address.port, 200)
        await eventually(lambda: [r for r in proxy.seen(verb="watch", resource="nodes") if r.status])
        outage = proxy.fail(500, resource="nodes", times=None)
        proxy.cut_watches(resource="nodes")
        assert len((await readiness(address.port, 503, "watch on nodes: ")).splitlines()) == 1
        assert "\nlongwatch_ready 0" in (await fetch(address.port, "/metrics"))[1]
        outage.release()
        await readiness(address.port, 200)


@pytest.mark.slow
async def test_every_documented_metric_is_served_moves_and_names_no_object(
    kube, processes, namespace, node, ports
):
    probes, metrics = ports["probes"], ports["metrics"]
    process = await processes.start(
        *("run", "--controllers", "cordon", "--namespaces", namespace),
        *("--health-probe-bind-address", f"127.0.0.1:{probes}"),
        env={"LONGWATCH_METRICS_BIND_ADDRESS": f"127.0.0.1:{metrics}"},
    )
    assert (await fetch(probes, "/metrics"))[0] == (await fetch(metrics, "/readyz"))[0] == 404
    before = await scrape(metrics)
    assert {
        s.value for s in before if s.name == "longwatch_passes_total" and "stalled" in s.labels.values()
    } == {0}

    for cordoned in (True, False) * 3 + (True,):
        await set_cordon(kube, node, cordoned)
    await kube.patch(NODE, node, None, {"metadata": {"labels": {"of": "no-interest"}}})
    page = MONITORING.read_text()
    documented = set(re.findall(rf"\b(?:{OURS}|temporal_|process_)\w+", page))

    async def all_moved():
        samples = await scrape(metrics)
        moved = {name for s in samples if s.value for name in (s.name, s.name.removesuffix("_bucket"))}
        assert documented - moved <= MAY_STAY_AT_ZERO
        return samples

    samples = await eventually(all_moved)
    served = {re.sub("_(bucket|count|sum)$", "", s.name) for s in samples if re.match(OURS, s.name)}
    assert served == set(re.findall(rf"^\| `({OURS}\w+)`", page, re.MULTILINE))
    # The node has the name of the namespace, which is a setting and labels only the watches.
    values = {value for s in samples for name, value in s.labels.items() if name != "scope"}
    assert not [value for value in values if node in value or "web" in value]
    if sys.platform == "linux":
        assert listening_hosts(process.child.pid) == ["0100007F"] * 3, "ours and the SDK's, all on loopback"


async def scrape(port):
    _, text = await fetch(port, "/metrics")
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    series = [(sample.name, *sorted(sample.labels.items())) for sample in samples]
    assert len(set(series)) == len(series)
    return samples


def listening_hosts(pid):
    sockets = {os.path.realpath(link).rpartition("/")[2] for link in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [
        line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()
    ]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True
