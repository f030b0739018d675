"""The chart with no Temporal address."""

import asyncio
import re

import pytest

from longwatch.kube import DEPLOYMENT, POD, Kind
from longwatch.testing import eventually
from tests.controllers.cordon.objects import disruption_target, set_cordon
from tests.deploy.helpers import CHART, documents, fetch, grants, helm, kubeconfig_of, new_namespace, rbac
from tests.deploy.test_chart import LEAST, of_kind, render
from tests.deploy.test_chart_installed import environment_of
from tests.deploy.test_docs import follow  # noqa: F401
from tests.support.processes import ROOT

CLAIM = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
PAGE = (ROOT / "docs/run/embedded-temporal.md").read_text()


def test_one_pod_has_a_volume_and_the_rights_of_run(stack):
    manifests = render(stack, temporal={}, watcher={"serviceAccount": {"create": False}})
    [deployment], [claim], [account] = (
        of_kind(manifests, kind) for kind in ("Deployment", "PersistentVolumeClaim", "ServiceAccount")
    )
    assert (deployment["spec"]["replicas"], deployment["spec"]["strategy"]) == (1, {"type": "Recreate"})
    pod = deployment["spec"]["template"]["spec"]
    assert pod["volumes"][-1]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert f"USER 65532:{pod['securityContext']['fsGroup']}\n" in (ROOT / "deploy/Dockerfile").read_text()
    identity = {(None, "", "namespaces", "kube-system", "get")}
    assert grants(manifests) == grants(documents(rbac("--controllers", "cordon"))) | identity
    bound = {binding["subjects"][0]["name"] for binding in of_kind(manifests, "ClusterRoleBinding")}
    assert bound == {account["metadata"]["name"]} == {pod["serviceAccountName"]}


def test_neither_helm_nor_argo_cd_deletes_the_claim(stack):
    [claim] = of_kind(render(stack, temporal={}), "PersistentVolumeClaim")
    assert claim["metadata"]["annotations"] == {
        "helm.sh/resource-policy": "keep",
        "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
    }


def test_the_pod_takes_the_workers_values_and_can_use_an_existing_claim(stack):
    worker = {"replicas": 0, "args": ["--resync=1h"], "podSecurityContext": {"fsGroup": 1000650000}}
    temporal = {"namespace": "ops", "embedded": {"enabled": True, "existingClaim": "mine"}}
    manifests = render(stack, temporal=temporal, worker=worker)
    [deployment] = of_kind(manifests, "Deployment")
    pod = deployment["spec"]["template"]["spec"]
    assert (deployment["spec"]["replicas"], of_kind(manifests, "PersistentVolumeClaim")) == (0, [])
    assert pod["volumes"][-1]["persistentVolumeClaim"] == {"claimName": "mine"}
    assert repr(pod["securityContext"]["fsGroup"]) == "1000650000"
    assert pod["containers"][0]["args"][-1] == "--resync=1h"
    assert {"name": "TEMPORAL_NAMESPACE", "value": "ops"} in pod["containers"][0]["env"]


def test_values_that_an_earlier_chart_lacked_may_be_missing_as_with_reuse_values(stack):
    temporal = LEAST["temporal"] | {"embedded": None, "plugins": None}
    assert render(stack, temporal=temporal, replayBeforeUpgrade=None) == render(stack)


@pytest.mark.parametrize(
    ("values", "says"),
    [
        ({"temporal": {"apiKeySecret": {"name": "a"}}}, "takes no API key"),
        ({"temporal": {"tls": {"enabled": True}}}, "no TLS"),
        ({"temporal": {"namespace": "platform"}}, "to use temporal.namespace"),
        ({"temporal": {"address": "a:1", "embedded": {"enabled": True}}}, "not both"),
        ({"watcher": {"env": [{"name": "TEMPORAL_ADDRESS", "value": "a:1"}]}}, "not TEMPORAL_ADDRESS in env"),
        ({"replayBeforeUpgrade": {"enabled": True}}, "needs a Temporal service"),
    ],
)
def test_values_that_are_meant_for_a_temporal_service_need_its_address(stack, values, says):
    result = helm(stack, "template", "longwatch", CHART, values=LEAST | {"temporal": {}} | values)
    assert result.returncode != 0
    assert says in result.stderr


@pytest.mark.slow
@pytest.mark.promise(name="crash-safety")
async def test_the_pages_install_gives_working_controllers_and_its_move_keeps_the_volume(
    stack,
    kube,
    processes,
    follow,  # noqa: F811
    namespace,
    node,
    ports,
    embedded_port,
    tmp_path,
):
    home = await new_namespace(kube, **{"pod-security.kubernetes.io/enforce": "restricted"})
    page = PAGE.replace("-n longwatch", f"-n {home}")
    # Earlier tests' namespaces are none of this release's business.
    page = page.replace("--create-namespace", f"--set 'namespaces={{{namespace}}}' --set instance=edge")
    installing, moving = page.split("## Moving to a Temporal service")
    notes = await follow(installing)
    assert f"kubectl exec -n {home} deployment/longwatch -- longwatch get" in notes

    [pod] = await eventually(lambda: kube.list(POD, home), 60)
    [container] = pod["spec"]["containers"]
    account = await asyncio.to_thread(kubeconfig_of, stack, home, pod["spec"]["serviceAccountName"], tmp_path)
    processes.env |= {"LONGWATCH_INSTANCE": "", "KUBECONFIG": str(account)}
    processes.env |= await environment_of(kube, pod, tmp_path)
    # The pod shares this machine, so its ports become free loopback ports, and its volume a folder.
    processes.env["TEMPORAL_ADDRESS"] = processes.env["TEMPORAL_ADDRESS"].replace("7233", str(embedded_port))
    volume = container["volumeMounts"][-1]["mountPath"]
    arguments = [
        re.sub(r"=:(\d+)", lambda port: f"=127.0.0.1:{ports[port[1]]}", each).replace(volume, str(tmp_path))
        for each in container["command"][1:] + container["args"]
    ]
    process = await processes.start(*arguments)
    assert await fetch(ports["8081"], "/readyz") == (200, "ok\n")
    assert (tmp_path / "temporal" / "temporal.db").exists()
    await set_cordon(kube, node)
    await eventually(lambda: disruption_target(kube, namespace, "web-1"), 60)

    async def listed_as_by_kubectl_exec():
        return node in (await processes.run("get", "cordon")).stdout

    await eventually(listed_as_by_kubectl_exec, 60)
    await process.kill()

    async def refusal(change):
        upgrade = ("upgrade", "longwatch", CHART, "-n", home, "--reuse-values", "--set", change)
        result = await asyncio.to_thread(helm, stack, *upgrade)
        assert result.returncode != 0
        return result.stderr

    await follow(moving)
    names = [each["metadata"]["name"] for each in await kube.list(DEPLOYMENT, home)]
    assert names == ["longwatch-watcher", "longwatch-worker"]
    assert "this release uses a Temporal service" in await refusal("temporal.address=")
    removed = await asyncio.to_thread(helm, stack, "uninstall", "longwatch", "-n", home)
    assert removed.returncode == 0, removed.stderr
    assert "deletionTimestamp" not in (await kube.get(CLAIM, "longwatch-data", home))["metadata"]
