"""The chart on the local API server, with this file in the place of the kubelet and the container runtime."""

import asyncio
import base64
import json

import pytest

from longwatch.kube import POD, SECRET, Forbidden, Kube
from longwatch.testing import eventually
from tests.controllers.cordon.objects import disruption_target, last_eviction, set_cordon
from tests.deploy.gateway import SERVER_NAME, Authority, Gateway
from tests.deploy.helpers import CHART, fetch, helm, kubeconfig_of, new_namespace

API_KEY = "societiessit0012"


async def create_secret(kube, namespace, name, data):
    await kube.create(SECRET, {"metadata": {"name": name, "namespace": namespace}, "stringData": data})


async def read_secret(kube, namespace, name):
    secret = await kube.get(SECRET, name, namespace)
    return {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}


async def environment_of(kube, pod, root):
    """The container's variables, with its Secrets mounted under `root` instead of /."""
    namespace, (container,) = pod["metadata"]["namespace"], pod["spec"]["containers"]
    secrets = {volume["name"]: volume["secret"] for volume in pod["spec"]["volumes"] if "secret" in volume}
    for mount in container["volumeMounts"]:
        if source := secrets.get(mount["name"]):
            folder = root / mount["mountPath"].lstrip("/")
            folder.mkdir(parents=True)
            data = await read_secret(kube, namespace, source["secretName"])
            for item in source.get("items") or [{"key": key, "path": key} for key in data]:
                (folder / item["path"]).write_text(data[item["key"]])
    environment = {}
    for variable in container["env"]:
        if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
            value = (await read_secret(kube, namespace, reference["name"]))[reference["key"]]
        else:
            value = variable["value"]
        environment[variable["name"]] = f"{root}{value}" if value.startswith("/") else value
    return environment


@pytest.fixture
async def gateway(stack, tmp_path):
    authority = Authority(tmp_path, "authority")
    async with Gateway(stack.temporal_address, authority, mutual=True, api_key=API_KEY) as started:
        started.authority = authority
        yield started


@pytest.fixture
async def release(stack, kube, harness, gateway, namespace):
    """The namespace, which enforces the restricted profile, of a release that is limited to `namespace`."""
    home = await new_namespace(kube, **{"pod-security.kubernetes.io/enforce": "restricted"})
    certificate, key = gateway.authority.issue("longwatch")
    ca = gateway.authority.pem.decode()
    await create_secret(
        kube, home, "temporal", {"address": gateway.address, "api-key": API_KEY, "ca.crt": ca}
    )
    await create_secret(
        kube, home, "client", {"tls.crt": certificate.read_text(), "tls.key": key.read_text()}
    )
    secret = {"name": "temporal"}
    unscheduled = {"nodeSelector": {"no": "node"}, "podLabels": {"team": "ops"}}
    values = {
        "controllers": ["cordon"],
        "instance": harness.instance,
        "namespaces": [namespace],
        "flags": {"cooldown": "45s"},
        "image": {"repository": "longwatch"},
        "temporal": {
            "addressSecret": secret,
            "apiKeySecret": secret,
            "tls": {"serverName": SERVER_NAME, "caSecret": secret, "clientSecret": {"name": "client"}},
        },
        "networkPolicy": {"enabled": True, "metricsFrom": [{"podSelector": {}}]},
        "watcher": unscheduled,
        "worker": unscheduled,
    }
    installed = await asyncio.to_thread(helm, stack, "install", "longwatch", CHART, "-n", home, values=values)
    assert (installed.returncode, installed.stderr) == (0, "")
    yield home
    removed = await asyncio.to_thread(helm, stack, "uninstall", "longwatch", "-n", home)
    assert removed.returncode == 0, removed.stderr
    assert home not in stack.kubectl("get", "clusterroles,clusterrolebindings", "-o", "name").stdout


@pytest.mark.slow
async def test_the_pods_are_admitted_and_their_commands_handle_a_cordon_with_their_accounts_and_secrets(
    stack, kube, harness, processes, release, namespace, node, ports, tmp_path
):
    async def four_pods():
        pods = await kube.list(POD, release)
        return len(pods) == 4 and pods

    pods = {pod["spec"]["containers"][0]["name"]: pod for pod in await eventually(four_pods, 60)}
    assert API_KEY not in json.dumps(pods)
    # Nothing but the pod may tell the process its instance or where Temporal is.
    del processes.env["LONGWATCH_INSTANCE"], processes.env["TEMPORAL_ADDRESS"]

    async def run(half):
        pod, (container,) = pods[half], pods[half]["spec"]["containers"]
        account = pod["spec"]["serviceAccountName"]
        kubeconfig = await asyncio.to_thread(kubeconfig_of, stack, release, account, tmp_path)
        env = await environment_of(kube, pod, tmp_path / half) | {"KUBECONFIG": str(kubeconfig)}
        program, *arguments = container["command"] + container["args"]
        # The pods share this machine, so each of their ports becomes a loopback port of its own.
        local = {port["containerPort"]: ports[f"{half}-{port['name']}"] for port in container["ports"]}
        for inside, outside in local.items():
            arguments = [argument.replace(f"=:{inside}", f"=127.0.0.1:{outside}") for argument in arguments]
        process = await processes.start(*arguments, module=program, env=env)
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            request = container[probe]["httpGet"]
            assert await fetch(local[request["port"]], request["path"]) == (200, "ok\n")
        assert "\nlongwatch_ready 1" in (await fetch(ports[f"{half}-metrics"], "/metrics"))[1]
        return process, kubeconfig

    (watcher, watchers_account), (worker, _) = await asyncio.gather(run("watcher"), run("worker"))
    await set_cordon(kube, node)
    await eventually(lambda: disruption_target(kube, namespace, "web-1"))
    await eventually(lambda: last_eviction(kube, namespace))
    passes = await worker.logs("pass finished")
    assert passes[0]["workflow_id"].startswith(f"{harness.instance}/cordon/")
    async with await Kube.connect(watchers_account) as reader:
        with pytest.raises(Forbidden):
            await reader.patch(POD, "web-1", namespace, {}, subresource="status")
    assert await asyncio.gather(watcher.terminate(), worker.terminate()) == [0, 0]
    assert API_KEY not in watcher.log_file.read_text() + worker.log_file.read_text()
