"""These tests stop servers, so they share a stack of their own, in a home that it must not touch."""

import json
import os
import socket
import stat
import subprocess
import sys
from pathlib import Path

import boto3
import pytest

from longwatch.kube import CONFIG_MAP, NODE, POD, Forbidden, Kube
from longwatch.local.definitions import OWN_CRDS, read_crds
from longwatch.local.errors import StackError
from longwatch.local.kubelet import node
from longwatch.local.stack import Stack
from longwatch.process.binaries import find_binary, user_cache
from longwatch.testing import eventually

pytestmark = pytest.mark.slow

USER_FILES = (
    ".kube/config",
    ".aws/config",
    ".config/temporalio/temporal.toml",
    ".config/temporalio/temporal.yaml",
)
UNREADABLE = "[{ no program can parse this"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    for name in USER_FILES:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(UNREADABLE)
    return home


@pytest.fixture(scope="module")
def stack(home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(user_cache()))
        patch.setenv("HOME", str(home))
        patch.setenv("XDG_CONFIG_HOME", str(home / ".config"))
        patch.setenv("KUBECONFIG", str(home / ".kube/config"))
        for name in ("TEMPORAL_NAMESPACE", "TEMPORAL_PROFILE", "AWS_PROFILE", "LONGWATCH_INSTANCE"):
            patch.setenv(name, "users-own")
        with Stack(OWN_CRDS, aws=True) as started:
            yield started


def test_the_server_accepts_our_crds(stack):
    installed = json.loads(stack.kubectl("get", "crd", "--output=json").stdout)["items"]
    assert {crd["metadata"]["name"] for crd in installed} == {
        c["metadata"]["name"] for c in read_crds(OWN_CRDS)
    }
    for crd in installed:
        assert {c["type"] for c in crd["status"]["conditions"]} == {"NamesAccepted", "Established"}


def test_the_users_configuration_is_neither_read_nor_written(stack, home):
    stack.kubectl("get", "namespaces")
    stack.temporal("workflow", "list")
    script = "import boto3; print(boto3.client('servicediscovery').list_namespaces()['Namespaces'])"
    assert subprocess.check_output([sys.executable, "-c", script], env=stack.env(), text=True) == "[]\n"
    files = {str(path.relative_to(home)): path.read_text() for path in home.rglob("*") if path.is_file()}
    assert files == dict.fromkeys(USER_FILES, UNREADABLE)
    assert "users-own" not in stack.env().values()


def test_only_its_owner_can_read_the_token(stack):
    assert stat.S_IMODE(stack.kubeconfig.stat().st_mode) == 0o600
    assert stat.S_IMODE(stack.directory.stat().st_mode) == 0o700
    assert not [log for log in stack.directory.glob("*.log") if stack.token in log.read_text()]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_every_server_listens_on_loopback_only(stack):
    rows = [row.split() for t in Path("/proc/net").glob("tcp*") for row in t.read_text().splitlines()[1:]]
    listening = {f"socket:[{row[9]}]": row[1].partition(":")[0] for row in rows if row[3] == "0A"}
    hosts = {}
    for name, server in stack._servers.items():
        opened = {
            os.path.basename(os.path.realpath(fd)) for fd in Path(f"/proc/{server.process.pid}/fd").iterdir()
        }
        hosts[name] = {listening[link] for link in opened & listening.keys()}
    assert hosts == {name: {"0100007F"} for name in hosts}


def test_moto_serves_cloud_map(stack, monkeypatch):
    monkeypatch.setattr(os, "environ", stack.env())
    cloud_map = boto3.Session().client("servicediscovery", endpoint_url=stack.aws_endpoint)
    cloud_map.create_http_namespace(Name="shop")
    [created] = cloud_map.list_namespaces()["Namespaces"]
    cloud_map.delete_namespace(Id=created["Id"])
    assert created["Name"] == "shop"


async def test_an_identity_holds_exactly_its_rules(stack):
    rules = [{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list"]}]
    async with await Kube.connect(stack.kubeconfig_for(rules)) as limited:
        assert await limited.list(CONFIG_MAP, "kube-public") == []
        with pytest.raises(Forbidden):
            await limited.get(CONFIG_MAP, "settings", "default")
        with pytest.raises(Forbidden):
            await limited.list(POD)
    async with await Kube.connect(stack.kubeconfig_for([], {"default": rules})) as local:
        assert await local.list(CONFIG_MAP, "default") == []
        with pytest.raises(Forbidden):
            await local.list(CONFIG_MAP, "kube-public")
    async with await Kube.connect(stack.kubeconfig_for([])) as powerless:
        with pytest.raises(Forbidden):
            await powerless.list(CONFIG_MAP, "kube-public")


async def test_the_garbage_collector_knows_the_crds_from_the_start(stack):
    manifest = {"apiVersion": "skyhook.nvidia.com/v1alpha1", "kind": "Skyhook", "metadata": {"name": "owner"}}
    stack.kubectl("create", "--filename=-", input=json.dumps(manifest))
    # A foreground deletion is finished by the garbage collector, which looks for new kinds every 30 s.
    stack.kubectl("delete", "skyhook/owner", "--cascade=foreground", "--timeout=15s")
    assert stack.kubectl("get", "skyhooks", "--output=name").stdout == ""


def test_a_list_continued_across_a_compaction_has_expired(stack):
    page = json.loads(stack.kubectl("get", "--raw=/api/v1/namespaces?limit=1").stdout)
    stack.compact()
    rest = f"--raw=/api/v1/namespaces?limit=1&continue={page['metadata']['continue']}"
    assert "Expired" in stack.kubectl("get", rest, check=False).stderr


def test_temporal_keeps_its_workflows_and_its_port_across_a_kill(stack):
    stack.temporal("workflow", "start", "--type=Idle", "--task-queue=nobody", "--workflow-id=kept")
    stack.stop("temporal", kill=True)
    host, port = stack.temporal_address.split(":")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((host, int(port)))
    stack.start_again("temporal")
    assert "RUNNING" in stack.temporal("workflow", "describe", "--workflow-id=kept", "--output=json").stdout


async def test_the_cluster_keeps_its_objects_and_its_kubelet_across_a_restart(stack, kube):
    await kube.create(NODE, node("kept"))
    for server in ("kube-apiserver", "etcd"):
        stack.stop(server)
    for server in ("etcd", "kube-apiserver"):
        stack.start_again(server)
    stack.kubectl("run", "after", "--image=example.invalid/web")

    async def running():
        return (await kube.get(POD, "after", "default"))["status"]["phase"] == "Running"

    await eventually(running, timeout=90)


def test_a_second_stack_cannot_take_over_a_running_ones_directory(stack):
    with pytest.raises(StackError, match="Another local stack is running"):
        Stack(directory=stack.directory).start()
    assert stack.token in stack.kubeconfig.read_text()


def test_an_unknown_server_is_refused_with_the_choices(stack):
    with pytest.raises(StackError, match=r"no server 'apiserver'.*kube-apiserver"):
        stack.stop("apiserver")


@pytest.mark.server
def test_a_server_that_fails_is_named_with_its_log_and_nothing_is_left(tmp_path, monkeypatch):
    for name in ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "temporal"):
        (tmp_path / name).symlink_to(find_binary(name))
    (tmp_path / "etcd").write_text(
        '#!/bin/sh\n[ "$1" = --version ] && echo 3.5.0 && exit\necho disk full; exit 3'
    )
    (tmp_path / "etcd").chmod(0o755)
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(tmp_path))
    broken = Stack()
    with pytest.raises(StackError, match=r"etcd did not start. It exited with code 3.*\n  disk full"):
        broken.start()
    assert not broken.directory.exists()
    assert str(broken.directory) not in subprocess.check_output(["ps", "-eww", "-o", "args"], text=True)


def test_a_missing_folder_of_crds_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGWATCH_CRDS", str(tmp_path / "absent"))
    with pytest.raises(StackError, match="absent, does not exist"):
        Stack().start()
