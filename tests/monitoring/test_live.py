"""Every query of the alerts and the dashboard, on a real Prometheus that scrapes a watcher and a worker."""

import re

import pytest

from longwatch.kube import CLUSTER_PROFILE, CONFIG_MAP
from longwatch.testing import eventually
from tests.controllers.fleet.hub import Hub, wave
from tests.controllers.rollout.fleet import Fleet, fail
from tests.controllers.rollout.history import NODEWRIGHT, SKYHOOK
from tests.deploy.test_chart import of_kind, render
from tests.monitoring.monitored import LABEL, Chore, wish
from tests.monitoring.prometheus import DASHBOARD, TARGETS, grouping_labels, running_prometheus, selectors_in

pytestmark = pytest.mark.slow

HALT_AT_ONCE = {"budget": {"percent": 100}, "strategy": {"fixed": {"failureThreshold": 1, "safetyLimit": 50}}}
PATIENCE = 90


@pytest.fixture
async def fleet(stack, kube, nodes, harness, namespace):
    # The rollout controller cannot be limited to a namespace, so it would meet the keys of earlier tests.
    for left in await kube.list(CONFIG_MAP, labels=LABEL):
        await kube.delete(CONFIG_MAP, left["metadata"]["name"], left["metadata"]["namespace"])
    async with Fleet(stack, kube, nodes, harness, namespace, SKYHOOK) as made:
        yield made


@pytest.mark.promise(name="honest-status")
async def test_every_query_finds_its_series_and_real_trouble_raises_its_alerts(
    stack, kube, namespace, harness, fleet, processes, ports, tmp_path
):
    await fleet.add_nodes(3, fail("apply"))
    halting = await fleet.create("halting", deploymentPolicy=await fleet.create_policy(default=HALT_AT_ONCE))
    await add_a_nodewright(kube, fleet)
    await wish(kube, namespace, a="idle", b="failing", c="stalled", d="operating")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in fleet.settings.items()]
    flags += [
        "--controllers=rollout,fleet,tests.monitoring.monitored:moods",
        f"--cluster-namespaces={namespace}",
    ]
    await add_a_cluster_with_no_credentials(kube, namespace)
    watcher, worker = (
        processes.spawn(half, *flags, f"--metrics-bind-address=127.0.0.1:{ports[half]}")
        for half in ("watcher", "worker")
    )
    await watcher.logs("ready", PATIENCE)
    await fleet.until(lambda: halting.batch_state().get("shouldStop"), PATIENCE)
    await harness.operation(Chore, "failed", "failed")
    await wish(kube, namespace, e="idle")

    # The Prometheus Operator would give the series these labels, and load the rules as they are rendered.
    on = {"enabled": True}
    manifests = render(stack, fullnameOverride="lw", metrics={"serviceMonitor": on, "prometheusRule": on})
    (service,), (rules,) = of_kind(manifests, "Service"), of_kind(manifests, "PrometheusRule")
    variables = {"job": service["metadata"]["name"], "namespace": service["metadata"]["namespace"]}
    async with running_prometheus(
        tmp_path,
        ports["prometheus"],
        groups=rules["spec"]["groups"],
        job=variables["job"],
        labels={"namespace": variables["namespace"]},
        scraped_ports=[ports["watcher"], ports["worker"]],
    ) as prometheus:
        trouble = {"KeysFailing", "KeysStalled", "OperationsFailed", "RolloutHalted", "RolloutNodesErroring"}
        trouble.add("ClusterUnreachable")
        await eventually(lambda: raises_only(prometheus, trouble), PATIENCE)
        await eventually(lambda: check_rules(prometheus, rules["spec"]["groups"][0]["rules"]))
        await eventually(lambda: check_dashboard(prometheus, variables))
        for mistaken in ("longwatch_key{}", 'longwatch_keys{state="failed"}', "max by (kind) (up{})"):
            with pytest.raises(AssertionError):
                await check_series_exist(prometheus, mistaken, [])

        await worker.kill()
        trouble = trouble - {"RolloutHalted", "RolloutNodesErroring"} | {"NoWorker"}
        await eventually(lambda: raises_only(prometheus, trouble))
        await watcher.kill()
        # A rate stays above zero for the length of its window.
        await eventually(lambda: raises_only(prometheus, {"NoWorker", "NoWatcher", "ClusterUnreachable"}))


async def add_a_cluster_with_no_credentials(kube, namespace):
    metadata = {"name": "east", "namespace": namespace, "labels": {"env": "prod"}}
    await kube.create(CLUSTER_PROFILE, {"metadata": metadata, "spec": {"clusterManager": {"name": "test"}}})
    await Hub(kube, namespace, None, None).create(wave("prod"))


async def add_a_nodewright(kube, fleet):
    """Each kind of rollout has series of its own."""
    await fleet.add_nodes(1, labels={"fleet": "other"})
    policy = {"metadata": {"name": "policy"}, "spec": {"default": HALT_AT_ONCE}}
    spec = {
        "nodeSelectors": {"matchLabels": {"fleet": "other"}},
        "packages": {"tuning": {"version": "1.0.0", "image": "example.invalid/package"}},
        "deploymentPolicy": "policy",
    }
    await kube.create(NODEWRIGHT.policy, policy)
    await kube.create(NODEWRIGHT.kind, {"metadata": {"name": "other"}, "spec": spec})


async def raises_only(prometheus, names):
    """Whether just these alerts are pending or firing. The unit tests cover how long they wait."""
    (group,) = (await prometheus.get("rules"))["groups"]
    assert [rule for rule in group["rules"] if rule["health"] != "ok"] == []
    assert {rule["name"].removeprefix("Longwatch") for rule in group["rules"] if rule["alerts"]} == names
    return True


async def check_series_exist(prometheus, query, shown_labels):
    """PromQL takes a metric or a label that does not exist for an empty one, so ask for each."""
    labels = set()
    for selector in selectors_in(query):
        found = await prometheus.series(selector)
        assert found, f"no series matches {selector}"
        labels.update(*found)
    # Prometheus drops empty labels. `scope` is empty for a watch of the whole cluster.
    assert grouping_labels(query) | set(shown_labels) <= labels | {"scope"}, query


async def check_rules(prometheus, rules):
    for rule in rules:
        shown = re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))
        await check_series_exist(prometheus, rule["expr"], shown)
    return True


async def check_dashboard(prometheus, variables):
    def filled_in(query):
        return re.sub(r"\$(\w+)", lambda found: (variables | {"__rate_interval": "1m"})[found[1]], query)

    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            offered = await prometheus.get(f"label/{label}/values", **{"match[]": filled_in(selector)})
            assert offered == [variables[variable["name"]]]
    for target in TARGETS:
        query, legend = filled_in(target["expr"]), re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))
        await check_series_exist(prometheus, query, legend)
        found = await prometheus.series(query)
        assert found, f"{query} draws nothing"
        assert all(set(legend) <= labels.keys() for labels in found), query
    return True
