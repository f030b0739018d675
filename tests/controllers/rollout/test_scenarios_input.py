"""Invalid objects, unreadable state, awkward text, and NVIDIA's own operator."""

from contextlib import suppress
from datetime import UTC, datetime

import pytest

from longwatch.kube import DEPLOYMENT, LEASE, Invalid, annotations_of
from tests.controllers.rollout.fleet import REBOOT, hold, nodewright_only, package
from tests.controllers.rollout.history import NODEWRIGHT, SKYHOOK

pytestmark = pytest.mark.slow

BAD_SELECTOR = {"matchExpressions": [{"key": "pool", "operator": "Resembles", "values": ["gpu"]}]}
RESOURCES = {"cpuRequest": "1", "cpuLimit": "1", "memoryRequest": "1Gi", "memoryLimit": "1Gi"}
FIXED = {"budget": {"count": 1}, "strategy": {"fixed": {}}}


def tuning(**fields):
    return {"packages": {"tuning": package(**fields)}}


def named(name, **fields):
    return {"name": name, "selector": {"matchLabels": {"pool": name}}, "budget": {"count": 1}} | fields


# By the object's name: its spec, and a word that the condition's message must have.
INVALID = {
    "two-budgets": ({"interruptionBudget": {"count": 1, "percent": 10}}, "percent"),
    "budget-and-policy": (
        {"interruptionBudget": {"count": 1}, "deploymentPolicy": "fine"},
        "deploymentPolicy",
    ),
    "no-such-policy": ({"deploymentPolicy": "absent"}, "absent"),
    "node-selector": ({"nodeSelectors": BAD_SELECTOR}, "Resembles"),
    "pod-selector": ({"podNonInterruptLabels": BAD_SELECTOR}, "Resembles"),
    "negative-duration": (tuning(gracefulShutdown="-5s"), "gracefulShutdown"),
    "package-name": ({"packages": {"x;reboot": package()}}, "x;reboot"),
    "inner-name": (tuning(name="other"), "other"),
    "version": (tuning(version="latest"), "latest"),
    "version-label": (tuning(version="1.0.0+build"), "1.0.0+build"),
    "image-space": (tuning(image="example.invalid/a b"), "image"),
    "config-interrupt": (tuning(configMap={"a": "1"}, configInterrupts={"b.conf": REBOOT}), "b.conf"),
    "some-resources": (tuning(resources={"cpuRequest": "1"}), "resources"),
    "low-limit": (tuning(resources=RESOURCES | {"cpuLimit": "500m"}), "cpu"),
    "uninstall": (tuning(uninstall={"enabled": False, "apply": True}), "uninstall"),
    "missing-dependency": (tuning(dependsOn={"ghost": "1.0.0"}), "ghost"),
    "dependency-version": (
        {"packages": {"aa": package(), "bb": package(dependsOn={"aa": "2.0.0"})}},
        "2.0.0",
    ),
    "cycle": (
        {"packages": {a: package(dependsOn={b: "1.0.0"}) for a, b in (("aa", "bb"), ("bb", "aa"))}},
        "aa",
    ),
    "n" * 51: ({}, "50"),
}
INVALID_POLICIES = {
    "both-fields": {"default": FIXED | {"budget": {"count": 1, "percent": 10}}},
    "two-strategies": {"default": FIXED | {"strategy": {"fixed": {}, "linear": {}}}},
    "same-name": {"default": FIXED, "compartments": [named("a"), named("b") | {"name": "a"}]},
    "reserved-name": {"default": FIXED, "compartments": [named("a") | {"name": "__default__"}]},
    "same-selector": {"default": FIXED, "compartments": [named("a"), named("a") | {"name": "b"}]},
    "bad-selector": {"default": FIXED, "compartments": [named("a", selector=BAD_SELECTOR)]},
}


def complaints(rollout):
    types = ("SpecInvalid", "DependencyGraphInvalid", "DeploymentPolicyNotFound")
    return " ".join(c["message"] for c in map(rollout.condition, types) if c and c["status"] == "True")


async def test_each_broken_rule_is_reported_starts_nothing_and_can_be_deleted(fleet, form):
    [node] = await fleet.add_nodes(1)
    await fleet.create_policy("fine", default=FIXED)
    cases = dict(INVALID)
    if form == NODEWRIGHT:
        cases["image-tag"] = (tuning(image="example.invalid/package:1.0.0"), "image")
        cases["drain-timeout"] = ({"drainConfig": {"timeout": "-1m"}}, "timeout")
    bad = {}
    for name, spec in INVALID_POLICIES.items():
        with suppress(Invalid):  # The upstream CRDs refuse some of these themselves.
            cases[name] = ({"deploymentPolicy": await fleet.create_policy(name, **spec)}, name)
    for name, (spec, word) in cases.items():
        with suppress(Invalid):
            bad[await fleet.create(name, priority=2, **spec)] = word
    assert len(bad) > 20
    earlier, later = await fleet.create("earlier", priority=1), await fleet.create("later", priority=3)
    await fleet.start()

    await earlier.completes()
    await later.nodes_read("waiting", node)
    await fleet.until(lambda: all(map(complaints, bad)))
    assert {each.name: complaints(each) for each, word in bad.items() if word not in complaints(each)} == {}
    for rollout in bad:
        await fleet.until(lambda rollout=rollout: rollout.events(type="Warning"))
    await fleet.give_it_time()
    assert {run.rollout for run in fleet.history.runs.values()} == {"earlier"}

    for rollout in bad:
        await rollout.delete()
    await later.completes()
    await fleet.until(lambda: not any(rollout.object for rollout in bad))


async def test_a_removable_package_cannot_be_dropped_while_a_node_holds_it(fleet):
    await fleet.add_nodes(1)
    removable = package(uninstall={"enabled": True, "apply": False})
    demo = await fleet.create(packages={"tuning": removable})
    await fleet.start()
    installed = await demo.completes()
    await demo.edit(packages={"tuning": None, "other": package()})
    await fleet.until(lambda: "tuning" in complaints(demo))
    await fleet.give_it_time()
    assert demo.runs(since=installed) == []
    await demo.edit(packages={"tuning": removable})
    await demo.completes()
    assert not complaints(demo)


@pytest.mark.parametrize("text", ["{not-json", '{"tuning|1.0.0": 7}'])
async def test_unreadable_state_stops_only_its_node_until_it_is_repaired(fleet, text):
    broken, healthy = await fleet.add_nodes(2)
    demo, doomed = await fleet.create(), await fleet.create("later", priority=300)
    await fleet.annotate(broken, {demo.key("nodeState"): text, doomed.key("nodeState"): text})
    await fleet.start()
    malformed = await demo.reports("NodeStateMalformed", "ParseError")
    assert "nodeState annotation cannot be parsed on 1 node(s)" in malformed["message"]
    await doomed.nodes_read("complete", healthy)
    await fleet.until(lambda: demo.events(type="Warning"))
    await doomed.delete()
    await doomed.goes()
    assert (demo.runs(broken), demo.annotation(broken, "nodeState")) == ([], text)

    await demo.set_state(broken, None)
    await demo.completes()
    assert not demo.condition("NodeStateMalformed")


async def test_names_files_and_variables_never_become_shell_text(fleet):
    [node] = await fleet.add_nodes(1, hold("apply"))
    text = "$(touch marked); `touch marked` '\" marked"
    fields = {"env": [{"name": "NOTE", "value": text}], "configMap": {"marked.sh": text}}
    demo = await fleet.create("marked", packages={"marked": package(**fields)})
    await fleet.start()
    run = await demo.starts(node, "apply")
    for container in run.pod["initContainers"] + run.pod["containers"]:
        if "command" in container:
            assert "marked" not in " ".join(container["command"] + container.get("args", []))
    assert run.variable("NOTE") == text
    assert (await demo.files("marked"))["data"] == {"marked.sh": text}


@nodewright_only
async def test_a_skyhook_with_a_nodewright_of_the_same_name_is_not_driven(fleet):
    [node] = await fleet.add_nodes(1)
    demo = await fleet.create()
    await fleet.kube.create(
        SKYHOOK.kind, {"metadata": {"name": "demo"}, "spec": {"nodeSelectors": fleet.selector, **tuning()}}
    )
    await fleet.start()
    await demo.completes()
    assert SKYHOOK.key("nodeState_demo") not in annotations_of(fleet.node(node))


async def hold_the_lease(fleet):
    now = datetime.now(UTC).isoformat(timespec="microseconds")
    spec = {"holderIdentity": "operator-0", "leaseDurationSeconds": 3600, "renewTime": now}
    await fleet.kube.create(
        LEASE, {"metadata": {"name": "3c22c1ae.nvidia.com", "namespace": fleet.apps}, "spec": spec}
    )
    return LEASE, "3c22c1ae.nvidia.com"


async def run_the_deployment(fleet):
    [node] = await fleet.add_nodes(1, labels={"fleet": "control-plane"})
    labels = {"control-plane": "controller-manager"}
    pod = {
        "nodeName": node,
        "containers": [{"name": "manager", "image": "example.invalid/skyhook/operator:1"}],
    }
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    metadata = {"name": "operator", "namespace": fleet.apps, "labels": labels}
    await fleet.kube.create(DEPLOYMENT, {"metadata": metadata, "spec": spec})

    async def ready():
        return (await fleet.kube.get(DEPLOYMENT, "operator", fleet.apps))["status"].get("readyReplicas")

    await fleet.until(ready)
    return DEPLOYMENT, "operator"


@pytest.mark.parametrize("sign", [hold_the_lease, run_the_deployment])
async def test_nothing_is_written_while_nvidias_operator_runs(fleet, sign):
    await fleet.add_nodes(1)
    demo, proxy = await fleet.create(), await fleet.proxy()
    kind, name = await sign(fleet)
    fleet.cleanup.push_async_callback(fleet.kube.delete, kind, name, fleet.apps)
    await fleet.harness.start(fleet.controller, kubeconfig=proxy.kubeconfig)
    await fleet.give_it_time()
    assert proxy.writes == []
    assert "NVIDIA" in str(await fleet.harness.status(fleet.controller, "all"))

    await fleet.kube.delete(kind, name, fleet.apps)
    await fleet.harness.reconcile(fleet.controller, "all")
    await demo.completes()
