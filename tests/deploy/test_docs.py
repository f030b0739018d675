import asyncio
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from temporalio.client import WorkflowExecutionStatus

from longwatch.cli import rbac, serve
from longwatch.client.signals import signal_with_start
from longwatch.client.suspensions import record_change, record_id
from longwatch.client.visibility import open_keys
from longwatch.controllers.cloudmap.rules import objects as cloudmap
from longwatch.controllers.eviction import EVICTION_AUTOSCALER
from longwatch.controllers.skyhook import rules as skyhook
from longwatch.controllers.surge import surge
from longwatch.controllers.surge.rules import marks as surge_marks
from longwatch.controllers.surge.rules import objects as surge_objects
from longwatch.core.wire import RECONCILE, SUSPEND
from longwatch.core.wire.operations import operation_id
from longwatch.kube import DEPLOYMENT, NAMESPACE, NODE
from longwatch.process import children
from longwatch.testing import eventually
from tests.controllers.surge.objects import deployment
from tests.support.processes import ROOT

INSTALLING = (ROOT / "docs/run/install.md").read_text()
UNINSTALLING = (ROOT / "docs/run/uninstall.md").read_text()
THEIRS = "example.com/theirs"


@pytest.mark.parametrize(
    "command", [serve.run, serve.watcher, serve.worker], ids=lambda command: command.name
)
def test_the_reference_has_every_flag_with_its_variable_and_default(command):
    page = (ROOT / "docs/reference/flags.md").read_text()
    rows = re.findall(r"^\| `(--[\w-]+)` \| `(\w+)` \| (?:`(.*?)` \|)?", page, re.MULTILINE)
    rows = [row for row in rows if command is serve.run or row[0] != "--embedded-temporal"]
    # The controllers' own flags never reach the command's function.
    flags = [flag for flag in command.params if flag.expose_value]
    assert rows == [(f.opts[0], f.envvar, str(f.default) if f.show_default else "") for f in flags]


def test_every_flag_of_rbac_is_documented():
    rows = "".join(re.findall(r"^\| `--.*?\|", INSTALLING, re.MULTILINE))
    assert set(re.findall(r"--[\w-]+", rows)) == {f.opts[0] for f in rbac.rbac.params if f.expose_value}


@pytest.fixture
def follow(stack, tmp_path):
    """Runs the shell blocks of some text in a copy of deploy/, and returns their output."""
    shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    folders = [stack.binary(name).parent for name in ("helm", "kubectl", "temporal")]
    path = os.pathsep.join(map(str, [*folders, Path(sys.executable).parent, os.environ["PATH"]]))

    async def run(text):
        script = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
        options = {"env": stack.env() | {"PATH": path}, "input": "", "timeout": 200}
        result = await asyncio.to_thread(children.run, ["sh", "-ec", f"cd '{tmp_path}'\n{script}"], **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.fixture
async def leftovers(kube, namespace):
    """What Longwatch leaves if it is removed in mid-drain, each beside something of another owner's."""
    web = await kube.create(DEPLOYMENT, deployment(replicas=2, namespace=namespace))
    surged = surge_marks.Surge(2, 2, 3, frozenset({"web"}))
    for change in surge_marks.hold(surge_marks.Workload(web), surged):
        await kube.patch(DEPLOYMENT, "web", namespace, change.body)
    held = {
        EVICTION_AUTOSCALER: (surge_objects.FINALIZER, {"targetKind": "deployment", "targetName": "web"}),
        cloudmap.VIRTUAL_NODE: (cloudmap.FINALIZER, {}),
    }
    for kind, (finalizer, spec) in held.items():
        metadata = {"name": "web", "namespace": namespace, "finalizers": [THEIRS, finalizer]}
        await kube.create(kind, {"metadata": metadata, "spec": spec})
    labels = {f"{skyhook.PREFIX}a": "selected", f"{skyhook.PREFIX}b": "ignored", THEIRS: "kept"}
    await kube.create(NODE, {"metadata": {"name": namespace, "labels": labels}})
    yield list(held)
    for kind in held:
        await kube.patch(kind, "web", namespace, {"metadata": {"finalizers": None}})
    await kube.delete(DEPLOYMENT, "web", namespace)
    await kube.delete(NODE, namespace)
    await kube.delete(NAMESPACE, "longwatch")


@pytest.mark.slow
async def test_the_pages_commands_install_it_and_then_leave_nothing_of_ours_in_the_way(
    kube, harness, follow, leftovers, namespace
):
    async def keys_of(instance):
        return [listing.key async for _, listing in open_keys(harness.client, instance)]

    for instance in ("longwatch", harness.instance):
        await signal_with_start(harness.client, instance, surge, f"{namespace}/web", RECONCILE, None)
        await eventually(lambda instance=instance: keys_of(instance))
    operation = operation_id("longwatch", "UpdateNode", "kernel/node-1")
    await harness.client.start_workflow("longwatch.rollout.UpdateNode", id=operation, task_queue="longwatch")
    await record_change(harness.client, "longwatch", SUSPEND, "surge", "")
    await follow(INSTALLING)
    assert len(await kube.list(DEPLOYMENT, "longwatch")) == 2

    said = (await follow(UNINSTALLING)).splitlines()
    assert f"Deployment {namespace}/web was 2" in said
    assert not await kube.list(DEPLOYMENT, "longwatch")
    for kind in leftovers:
        assert (await kube.get(kind, "web", namespace))["metadata"]["finalizers"] == [THEIRS]
    assert (await kube.get(NODE, namespace))["metadata"]["labels"] == {THEIRS: "kept"}

    async def all_ended():
        others = [harness.client.get_workflow_handle(name) for name in (operation, record_id("longwatch"))]
        states = {(await handle.describe()).status for handle in others}
        return states == {WorkflowExecutionStatus.TERMINATED} and not await keys_of("longwatch")

    await eventually(all_ended)
    assert await keys_of(harness.instance)
