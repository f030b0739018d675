"""`ctx.cluster`, against a second API server."""

import base64
import json
import sys

import pytest
import yaml

from longwatch.core.keys import workflow_id
from longwatch.kube import CLUSTER_PROFILE, CONFIG_MAP, SECRET, ConfigError
from longwatch.kube.members import Members
from longwatch.local.members import inline, registration
from longwatch.testing import eventually
from tests.clusters.reaching import LABEL, AwaitAnswer, asker, copier
from tests.support.proxy import Proxy

pytestmark = pytest.mark.slow
CONFIG_MAPS = [{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "create", "patch"]}]


class Hub:
    def __init__(self, kube, namespace, harness):
        self.kube, self.namespace, self.harness = kube, namespace, harness

    async def start(self, controller=copier):
        await self.harness.start(controller, namespaces=[self.namespace], cluster_namespaces=[self.namespace])

    async def put(self, name, cluster, **data):
        metadata = {"name": name, "namespace": self.namespace, "labels": {LABEL: ""}}
        await self.kube.apply(CONFIG_MAP, {"metadata": metadata, "data": {"cluster": cluster, **data}})
        return f"{self.namespace}/{name}"

    async def register(self, name, kubeconfig):
        for kind, obj in registration(self.namespace, name, {}, kubeconfig).items():
            await self.kube.apply(kind, obj)
        return f"{self.namespace}/{name}"

    async def last_pass(self, key):
        return (await self.harness.reconcile(copier, key, 60))["recent"][0]

    async def copy_on(self, member, name):
        found = await member.kube.get(CONFIG_MAP, f"{self.namespace}-{name}", "default")
        return found and found["data"]


@pytest.fixture
def hub(kube, namespace, harness):
    return Hub(kube, namespace, harness)


async def test_a_write_reaches_the_member_and_its_record_names_the_cluster(hub, members):
    east = await members.add("east")
    await hub.start()
    key = await hub.put("a", east.name, colour="red")

    async def writes():
        status = await hub.harness.status(copier, key)
        return status and [write for each in status["recent"] for write in each["writes"]]

    assert await eventually(writes) == [f"apply ConfigMap default/{hub.namespace}-a in cluster {east.name}"]
    assert (await hub.copy_on(east, "a"))["colour"] == "red"
    assert not await hub.kube.get(CONFIG_MAP, f"{hub.namespace}-a", "default")


async def test_plan_holds_a_members_write_back_and_prints_it(hub, members, processes):
    east = await members.add("east")
    command = ("plan", "tests.clusters.reaching:copier", await hub.put("a", east.name, colour="red"))
    planned = await processes.run(*command, "--cluster-namespaces", hub.namespace)
    assert f"Would apply ConfigMap default/{hub.namespace}-a in cluster {east.name}" in planned.stdout
    assert "colour: red" in planned.stdout
    assert not await hub.copy_on(east, "a")
    refused = await processes.run(*command)
    assert refused.returncode == 1
    assert f"add the namespace {hub.namespace} to --cluster-namespaces" in refused.stderr


async def test_clusters_join_rotate_and_leave_with_no_restart(hub, members):
    member = await members.add("unused")
    await hub.start()
    key = await hub.put("a", f"{hub.namespace}/east")
    assert f"cluster {hub.namespace}/east: it has no ClusterProfile" in (await hub.last_pass(key))["message"]

    await hub.register("east", member.stack.kubeconfig_for([]))
    assert "forbidden" in (await hub.last_pass(key))["message"].lower()

    granted = member.stack.kubeconfig_for(CONFIG_MAPS)
    await hub.register("east", granted)
    assert (await hub.last_pass(key))["outcome"] == "done"
    assert await hub.copy_on(member, "a")

    await hub.kube.delete(SECRET, "east-kubeconfig", hub.namespace)
    assert f"there is no Secret {hub.namespace}/east-kubeconfig" in (await hub.last_pass(key))["message"]
    assert not await hub.kube.get(CONFIG_MAP, f"{hub.namespace}-a", "default")

    handle = hub.harness.client.get_workflow_handle(workflow_id(hub.harness.instance, "copier", key))
    history = b"".join(event.SerializeToString() for event in (await handle.fetch_history()).events)
    assert b"east-kubeconfig" in history
    assert yaml.safe_load(granted.read_text())["users"][0]["user"]["token"][-40:].encode() not in history


async def test_a_secret_runs_no_program(hub, members, tmp_path):
    east = await members.add("east")
    config = yaml.safe_load(inline(east.stack.kubeconfig))
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "touch",
        "args": [f"{tmp_path}/ran"],
    }
    config["users"][0]["user"] = {"exec": plugin}
    await hub.kube.patch(
        SECRET, "east-kubeconfig", hub.namespace, {"stringData": {"value": json.dumps(config)}}
    )
    await hub.start()
    assert "has `exec`" in (await hub.last_pass(await hub.put("a", east.name)))["message"]
    assert not (tmp_path / "ran").exists()


async def test_a_providers_plugin_gets_the_profiles_configuration(hub, members, processes, tmp_path):
    east = await members.add("east")
    await hub.kube.delete(SECRET, "east-kubeconfig", hub.namespace)
    cluster = {
        "server": east.stack.server,
        "certificate-authority-data": base64.b64encode(east.stack.ca_file.read_bytes()).decode(),
        "extensions": [{"name": "client.authentication.k8s.io/exec", "extension": {"clusterName": "east"}}],
    }
    status = {"status": {"accessProviders": [{"name": "files", "cluster": cluster}]}}
    await hub.kube.patch(CLUSTER_PROFILE, "east", hub.namespace, status, subresource="status")
    (tmp_path / "east").write_text(east.stack.token)
    program = (
        "import json, os, sys;"
        "name = json.loads(os.environ['KUBERNETES_EXEC_INFO'])['spec']['cluster']['config'];"
        "print(json.dumps({'status': {'token': open(sys.argv[1] + '/' + name['clusterName']).read()}}))"
    )
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": sys.executable,
        "provideClusterInfo": True,
    }
    provider = {"name": "files", "execConfig": plugin | {"args": ["-c", program, str(tmp_path)]}}
    (file := tmp_path / "providers.json").write_text(json.dumps({"providers": [provider]}))

    flags = [
        "--controllers=tests.clusters.reaching:copier",
        f"--namespaces={hub.namespace}",
        "--log-level=debug",
    ]
    flags += [f"--cluster-namespaces={hub.namespace}", "--clusterprofile-provider-file"]
    refused = await processes.run("run", *flags, tmp_path / "absent.json")
    assert (refused.returncode, "cannot read the provider file" in refused.stderr) == (1, True)
    process = await processes.start("run", *flags, file)
    await hub.put("a", east.name)
    await eventually(lambda: hub.copy_on(east, "a"))
    assert east.stack.token not in process.log_file.read_text()


async def test_a_wait_follows_the_members_object_and_not_its_namesake(hub, members):
    east = await members.add("east")
    async with Proxy(east.stack.kubeconfig) as proxy:
        await hub.start(asker)
        key = await hub.put("a", await hub.register("proxied", proxy.kubeconfig))
        await eventually(lambda: proxy.seen(verb="watch", resource="configmaps"))
        answer = {"metadata": {"name": f"{hub.namespace}-answer", "namespace": "default"}, "data": {"a": "b"}}
        await hub.kube.create(CONFIG_MAP, answer)
        await hub.harness.operation(AwaitAnswer, key, "running")
        await east.kube.create(CONFIG_MAP, answer)
        # Without the watch, it would look again only after 30 s.
        await hub.harness.operation(AwaitAnswer, key, timeout=20)


async def test_a_member_that_hangs_holds_up_no_other(hub, members):
    east = await members.add("east")
    async with Proxy(east.stack.kubeconfig) as proxy:
        held, hung = proxy.hold(times=None), await hub.register("hung", proxy.kubeconfig)
        await hub.start()
        for number in range(70):
            await hub.put(f"hung-{number}", hung)
        await held.reached(70, timeout=60)
        await hub.put("a", east.name)
        # A request's deadline is 30 s, so none of the others has ended yet.
        await eventually(lambda: hub.copy_on(east, "a"), 20)
        held.release()


async def test_what_the_hub_lacks_is_never_taken_for_the_members_answer(kube, namespace):
    async with Members(kube, [namespace]) as known:
        with pytest.raises(ConfigError, match="it has no ClusterProfile"):
            await known.client(f"{namespace}/absent").get(CONFIG_MAP, "a", "default")
