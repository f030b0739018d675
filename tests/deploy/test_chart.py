"""What the chart renders. test_chart_installed.py runs it."""

import asyncio
import re
import tomllib

import pytest
import yaml

from longwatch.cli.common.controllers import built_ins
from longwatch.worker import WORKER_OPTIONS
from tests.deploy.helpers import CHART, SERVICE_ACCOUNT, documents, grants, helm, new_namespace, rbac
from tests.deploy.test_rbac import NARROW, OWN
from tests.support.processes import ROOT

LEAST = {
    "controllers": ["cordon"],
    "image": {"repository": "longwatch"},
    "temporal": {"address": "temporal:7233"},
}
REGENERATE = "longwatch rbac --controllers all,rollout,fleet --helm-values > deploy/chart/files/rights.yaml"


def render(stack, **values):
    result = helm(stack, "template", "longwatch", CHART, values=LEAST | values)
    assert result.returncode == 0, result.stderr
    return documents(result.stdout)


def of_kind(manifests, kind):
    return [manifest for manifest in manifests if manifest["kind"] == kind]


@pytest.mark.parametrize("values", [{}, LEAST])
def test_the_chart_passes_helm_lint(stack, values):
    result = helm(stack, "lint", "--strict", CHART, values=values)
    assert result.returncode == 0, result.stdout


def test_the_charts_rights_are_those_that_the_controllers_declare():
    written = (CHART / "files" / "rights.yaml").read_text()
    assert written == rbac("--controllers", "all,rollout,fleet", "--helm-values"), f"run: {REGENERATE}"
    assert REGENERATE in (ROOT / "docs/run/install.md").read_text()


def test_the_chart_has_the_version_of_the_package():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


@pytest.mark.parametrize("namespaces", [[], ["shop", "123"]])
@pytest.mark.parametrize("controllers", [["all"], ["intent"], [OWN, "cordon"], [NARROW]], ids=",".join)
def test_each_account_gets_what_longwatch_rbac_prints(stack, controllers, namespaces):
    declared = yaml.safe_load(rbac("--controllers", f"{OWN},{NARROW}", "--helm-values"))
    manifests = render(stack, controllers=controllers, namespaces=namespaces, **declared)
    flags = [
        "--controllers",
        ",".join(controllers),
        *(["--namespaces", ",".join(namespaces)] * bool(namespaces)),
    ]
    identity = {(None, "", "namespaces", "kube-system", "get")}
    for half in ("watcher", "worker"):
        own = [m for m in manifests if m["metadata"]["labels"].get("app.kubernetes.io/component") == half]
        assert grants(own) == grants(documents(rbac(*flags, "--process", half))) | identity
        assert half == "worker" or {grant[-1] for grant in grants(own)} <= {"get", "list", "watch"}


@pytest.mark.parametrize("flags", [{}, {"rollout-namespace": 123, "state-namespace": "records"}])
def test_rollouts_role_is_in_the_namespace_that_its_flag_names(stack, flags):
    manifests = render(stack, controllers=["rollout"], flags=flags | {"rollout-agent-image": "agent:1"})
    printed = rbac("--controllers", "rollout", *(f"--{name}={value}" for name, value in flags.items()))
    assert grants(manifests) == grants(documents(printed))
    assert {role["metadata"]["namespace"] for role in of_kind(manifests, "Role")} == {
        str(flags.get("rollout-namespace", "nodewright")),
        flags.get("state-namespace", "default"),
    }


@pytest.mark.parametrize("given", [["east", 123], "east, 123"])
def test_only_the_worker_reads_secrets_and_only_in_the_cluster_namespaces(stack, given):
    manifests = render(stack, controllers=["fleet"], flags={"cluster-namespaces": given})
    assert grants(manifests) == grants(
        documents(rbac("--controllers=fleet", "--cluster-namespaces=east,123"))
    )
    own = [m for m in manifests if m["metadata"]["labels"].get("app.kubernetes.io/component") == "worker"]
    on_secrets = {(namespace, "", "secrets", None, "get") for namespace in ("east", "123")}
    assert {grant for grant in grants(manifests) if "secrets" in grant} == on_secrets
    assert not on_secrets & grants([m for m in manifests if m not in own])


def test_the_replay_hook_runs_like_a_worker_and_no_service_selects_it(stack):
    assert not of_kind(render(stack), "Job")
    temporal = {"address": "temporal:7233", "plugins": ["a:b", "c.d:e"], "tls": {"caSecret": {"name": "ca"}}}
    manifests = render(stack, replayBeforeUpgrade={"enabled": True}, temporal=temporal)
    [job], [service] = of_kind(manifests, "Job"), of_kind(manifests, "Service")
    hook, worker = (each["spec"]["template"] for each in (job, of_kind(manifests, "Deployment")[1]))
    [container] = hook["spec"]["containers"]
    assert job["metadata"]["annotations"]["helm.sh/hook"] == "pre-upgrade"
    assert container["args"] == ["--controllers=cordon", "--instance=longwatch", "--timeout=5m"]
    assert {"name": "LONGWATCH_TEMPORAL_PLUGIN", "value": "a:b,c.d:e"} in container["env"]
    for field in ("image", "env", "volumeMounts", "securityContext"):
        assert container[field] == worker["spec"]["containers"][0][field]
    assert hook["spec"]["volumes"] == worker["spec"]["volumes"]
    assert not service["spec"]["selector"].items() <= hook["metadata"]["labels"].items()


@pytest.mark.parametrize(("timeout", "deadline"), [("5m", 600), ("1h30m10s500ms", 5711)])
def test_the_replay_hook_has_a_deadline_and_an_account_before_the_first_sync(stack, timeout, deadline):
    manifests = render(stack, replayBeforeUpgrade={"enabled": True, "timeout": timeout})
    [job] = of_kind(manifests, "Job")
    assert job["spec"]["activeDeadlineSeconds"] == deadline
    accounts = {each["metadata"]["name"]: each["metadata"] for each in of_kind(manifests, "ServiceAccount")}
    annotations = accounts[job["spec"]["template"]["spec"]["serviceAccountName"]]["annotations"]
    assert annotations["helm.sh/hook"] == job["metadata"]["annotations"]["helm.sh/hook"]
    assert int(annotations["helm.sh/hook-weight"]) < 0


@pytest.mark.parametrize(
    "values",
    [
        {"temporal": {"address": "a:1", "plugins": ["a:b"]}},
        {"worker": {"serviceAccount": {"create": False, "name": "longwatch-worker"}}},
        {"worker": {"volumes": [{"name": "keys", "csi": {"driver": "secrets-store.csi.k8s.io"}}]}},
    ],
)
def test_the_replay_hook_keeps_the_workers_account_where_it_may_need_that_identity(stack, values):
    manifests = render(stack, replayBeforeUpgrade={"enabled": True}, **values)
    [job] = of_kind(manifests, "Job")
    assert job["spec"]["template"]["spec"]["serviceAccountName"] == "longwatch-worker"
    assert "longwatch-replay" not in [
        each["metadata"]["name"] for each in of_kind(manifests, "ServiceAccount")
    ]


@pytest.mark.slow
async def test_an_upgrade_runs_the_replay_hook_and_can_run_it_again(stack, kube, nodes):
    await nodes.add()
    home = await new_namespace(kube, **{"pod-security.kubernetes.io/enforce": "restricted"})
    values = LEAST | {half: {"replicas": 0} for half in ("watcher", "worker")}
    values["replayBeforeUpgrade"] = {"enabled": True}
    for verb in ("install", "upgrade", "upgrade"):
        result = await asyncio.to_thread(helm, stack, verb, "longwatch", CHART, "-n", home, values=values)
        assert result.returncode == 0, result.stderr
    assert await kube.get(SERVICE_ACCOUNT, "longwatch-replay", home)
    removed = await asyncio.to_thread(helm, stack, "uninstall", "longwatch", "-n", home)
    assert removed.returncode == 0, removed.stderr


def test_no_pod_keeps_the_cluster_autoscaler_from_removing_its_node(stack):
    key = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"

    def annotations(**values):
        manifests = render(stack, **values)
        owners = of_kind(manifests, "Deployment") + of_kind(manifests, "Job")
        return [each["spec"]["template"]["metadata"].get("annotations") for each in owners]

    assert annotations(temporal={}) == [{key: "tmp"}]
    own = {"watcher": {"podAnnotations": {key: "tmp,cache"}}, "worker": {"podAnnotations": {"a": "b"}}}
    assert annotations(replayBeforeUpgrade={"enabled": True}, **own) == [
        {key: "tmp,cache"},
        *[{key: "tmp", "a": "b"}] * 2,
    ]


@pytest.mark.parametrize(("version", "policy"), [("1.25.16-eks-1", None), ("1.26.0-gke.1", "AlwaysAllow")])
def test_a_budget_has_only_the_fields_that_the_server_knows(stack, version, policy):
    result = helm(stack, "template", "longwatch", CHART, f"--kube-version={version}", values=LEAST)
    budgets = of_kind(documents(result.stdout), "PodDisruptionBudget")
    assert [each["spec"].get("unhealthyPodEvictionPolicy") for each in budgets] == [policy] * 2


def test_each_half_has_two_replicas_probes_and_time_to_stop(stack):
    deployments = of_kind(render(stack), "Deployment")
    assert [deployment["spec"]["replicas"] for deployment in deployments] == [2, 2]
    pods = [deployment["spec"]["template"]["spec"] for deployment in deployments]
    assert [pod["serviceAccountName"] for pod in pods] == ["longwatch-watcher", "longwatch-worker"]
    for pod in pods:
        assert pod["terminationGracePeriodSeconds"] >= WORKER_OPTIONS["graceful_shutdown_timeout"].seconds + 5
        assert pod["enableServiceLinks"] is False
        assert pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
        assert pod["containers"][0]["livenessProbe"]["httpGet"]["path"] == "/healthz"


def test_flags_reach_both_halves_as_they_were_written(stack):
    flags = {"count": 1000000, "on": False, "list": ["a", 2], "text": 'a: "b" $(HOME) #c'}
    for deployment in of_kind(render(stack, flags=flags), "Deployment"):
        arguments = deployment["spec"]["template"]["spec"]["containers"][0]["args"]
        assert arguments[-4:] == ["--count=1000000", "--list=a,2", "--on=false", '--text=a: "b" $$(HOME) #c']


def test_rights_and_accounts_can_be_left_to_the_user(stack):
    accounts = {half: {"serviceAccount": {"create": False, "name": half}} for half in ("watcher", "worker")}
    manifests = render(stack, controllers=["mine:own"], rbac={"create": False}, **accounts)
    assert {manifest["kind"] for manifest in manifests} == {"Deployment", "PodDisruptionBudget", "Service"}


def test_the_service_monitor_finds_the_service_and_a_network_policy_with_no_peers_admits_no_one(stack):
    manifests = render(stack, metrics={"serviceMonitor": {"enabled": True}}, networkPolicy={"enabled": True})
    (monitor,), (service,) = of_kind(manifests, "ServiceMonitor"), of_kind(manifests, "Service")
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["spec"]["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
    assert "ingress" not in of_kind(manifests, "NetworkPolicy")[0]["spec"]


@pytest.mark.parametrize(
    ("values", "says"),
    [
        ({"controllers": []}, "set controllers"),
        ({"controllers": ["cordn"]}, f'unknown controller "cordn"; choose {", ".join(sorted(built_ins()))}'),
        ({"controllers": ["mine:own"]}, "longwatch rbac --controllers mine:own --helm-values"),
        ({"controllers": ["rollout"]}, "flags.rollout-agent-image"),
        (
            {"controllers": ["rollout"], "flags": {"rollout-agent-image": "a:1"}, "namespaces": ["a"]},
            "a drain must see every pod",
        ),
        ({"controllers": ["fleet"]}, "flags.cluster-namespaces"),
        ({"image": {}}, "set image.repository"),
        ({"temporal": {"embedded": {"enabled": False}}}, "set temporal.address"),
        ({"temporal": {"address": "a:1", "addressSecret": {"name": "a"}}}, "not both"),
        ({"worker": {"serviceAccount": {"create": False}}}, "set worker.serviceAccount.name"),
    ],
)
def test_what_is_missing_is_named(stack, values, says):
    result = helm(stack, "template", "longwatch", CHART, values=LEAST | values)
    assert result.returncode != 0
    assert says in result.stderr


def test_the_schema_refuses_each_bad_value(stack):
    values = {
        "controllers": "cordon",
        "instance": "a/b",
        "namespaces": ["Shop"],
        "flags": {"namespaces": "elsewhere", "log-level": "loud", "--cooldown": "1s"},
        "temporal": {"address": "https://temporal:7233", "apiKey": "in-the-clear"},
        "worker": {"replicas": -1, "terminationGracePeriodSeconds": 10},
        "metrics": {"port": 80},
        "replicaCount": 3,
    }
    result = helm(stack, "template", "longwatch", CHART, values=values)
    assert "don't meet the specifications of the schema" in result.stderr
    for name, value in values.items():
        for field in value if isinstance(value, dict) else [name]:
            assert field in result.stderr


def test_the_image_copies_only_what_its_context_holds_and_runs_as_a_numeric_user():
    dockerfile = (ROOT / "deploy" / "Dockerfile").read_text()
    copied = {
        name for line in re.findall(r"^COPY (?!--)(.*) \S+$", dockerfile, re.M) for name in line.split()
    }
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / name).exists() for name in copied)
    assert int(re.findall(r"^USER (\d+)", dockerfile, re.M)[-1]) > 0
