import asyncio
import json
import os
import re
import socket
import subprocess
import sys
from dataclasses import replace
from datetime import timedelta

import pytest
from temporalio import workflow

from longwatch import KeyWorkflow
from longwatch.cli.common.output import age, say_table
from longwatch.client.signals import signal_with_start
from longwatch.testing import eventually
from tests.cli.obedient import (
    HOSTILE,
    HOSTILE_AS_SHOWN,
    error_line,
    listed_as,
    publisher,
    puppet,
    put,
    steady,
)


@pytest.mark.slow
async def test_keys_are_listed_and_filtered_with_no_worker(kube, namespace, harness, processes):
    await harness.start(puppet, watcher=False)
    await harness.reconcile(puppet, await put(kube, namespace, "fine"))
    await harness.reconcile(puppet, await put(kube, namespace, "typo", fault=HOSTILE))
    await harness.reconcile(puppet, f"{namespace}/deleted")
    await signal_with_start(harness.client, harness.instance, puppet, "other/paused", "suspend", "")
    await listed_as(harness, "idle", "stalled", "suspended")
    await harness.stop()

    table, filtered, as_json, nothing = await asyncio.gather(
        processes.run("get"),
        processes.run("get", "puppet", "-n", namespace, "--state", "idle,suspended", "--no-header"),
        processes.run("get", "--state", "stalled", "-o", "json"),
        processes.run("get", "cordon"),
    )

    def lines(result):
        output = steady(result.stdout, the_namespace=namespace)
        return re.sub(r"(?<= )\d+s ago *", "AGE ", output).splitlines()

    error = f"ConfigMap the_namespace/typo: {HOSTILE_AS_SHOWN}"
    assert lines(table) == [
        "CONTROLLER   KEY                  STATE       PASSES   LAST PASS   ERROR",
        "puppet       other/paused         suspended   0        -",
        "puppet       the_namespace/fine   idle        1        AGE ",
        f"puppet       the_namespace/typo   stalled     1        AGE {error}",
    ]
    assert lines(filtered) == ["puppet   the_namespace/fine   idle   1   AGE "]
    assert json.loads(steady(as_json.stdout, the_namespace=namespace, INSTANCE=harness.instance)) == [
        {
            "controller": "puppet",
            "key": "the_namespace/typo",
            "state": "stalled",
            "passes": 1,
            "last_pass": "TIME",
            "error": error,
            "workflow_id": "INSTANCE/puppet/the_namespace/typo",
        }
    ]
    assert (nothing.returncode, nothing.stdout) == (0, "")
    assert f"No keys in instance {harness.instance}." in nothing.stderr


@workflow.defn(sandboxed=False)
class Soaking(KeyWorkflow):
    async def reconcile(self):
        await self.sleep(timedelta(hours=1))


@pytest.mark.promise(name="honest-status")
async def test_a_long_pass_is_shown_as_running_and_since_when(harness, processes):
    controller = replace(publisher, workflow=Soaking)
    await harness.start(controller, watcher=False)
    await signal_with_start(harness.client, harness.instance, controller, "a/b", "reconcile", "")
    await listed_as(harness, "running")

    table, as_json, described = await asyncio.gather(
        processes.run("get", "--state", "running", "--no-header"),
        processes.run("get", "-o", "json"),
        processes.run("describe", "publisher", "a/b"),
    )

    since = (await harness.status(controller, "a/b"))["running_since"]
    assert re.fullmatch(r"publisher +a/b +running +0 +started \d+s ago\n", table.stdout)
    assert [key["running_since"] for key in json.loads(as_json.stdout)] == [since]
    assert f"This pass:   started at {since}, woken by manual\n" in described.stdout


async def test_all_instances_are_listed_together_without_other_workflows(stack, harness, processes):
    client, instances = harness.client, [harness.instance, f"{harness.instance}-b"]
    controller = replace(puppet, name=harness.instance)
    handles = [await signal_with_start(client, one, controller, "a/b", "reconcile", "") for one in instances]
    foreign = f"{harness.instance}-c/{controller.name}/order-1"
    handles.append(await client.start_workflow("Checkout", id=foreign, task_queue=f"{harness.instance}-c"))

    async def all_are_listed():
        query = f"WorkflowId STARTS_WITH '{harness.instance}'"
        return (await client.count_workflows(query)).count == 3

    await eventually(all_are_listed)
    table, as_json = await asyncio.gather(
        processes.run("get", controller.name, "--all-instances"),
        processes.run("get", "--all-instances", "-o", "json"),
    )
    for handle in handles:
        await handle.terminate()

    assert [line.split()[:4] for line in table.stdout.splitlines()] == [
        ["INSTANCE", "CONTROLLER", "KEY", "STATE"],
        *([instance, controller.name, "a/b", "pending"] for instance in instances),
    ]
    ours = [key for key in json.loads(as_json.stdout) if key["controller"] == controller.name]
    assert [key["instance"] for key in ours] == instances
    assert all(f"no worker is polling task queue {instance} " in table.stderr for instance in instances)


@pytest.mark.soak
async def test_keys_past_the_first_page_are_listed(harness, processes):
    keys = sorted(f"a/key-{number}" for number in range(1100))
    for key in keys:
        await signal_with_start(harness.client, harness.instance, puppet, key, "reconcile", "")
    await listed_as(harness, *["pending"] * len(keys))
    listed = await processes.run("get", "-o", "json")
    assert [each["key"] for each in json.loads(listed.stdout)] == keys


async def test_a_closed_pipe_is_quiet_and_a_missing_worker_is_a_warning(harness, processes):
    await signal_with_start(harness.client, harness.instance, puppet, "a/b", "reconcile", "")
    await listed_as(harness, "pending")
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "longwatch", "get"]
    piped, whole = await asyncio.gather(
        asyncio.to_thread(subprocess.run, command, env=processes.env, stdout=writing, stderr=subprocess.PIPE),
        processes.run("get"),
    )
    os.close(writing)
    assert piped.stderr == b""
    assert error_line(whole, 0).startswith(f"Warning: no worker is polling task queue {harness.instance} ")


@pytest.mark.slow
async def test_a_mistake_or_an_unreachable_temporal_ends_in_one_line(processes):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        down, misspelt, quoted, state = await asyncio.gather(
            processes.run("get", env={"TEMPORAL_ADDRESS": address}),
            processes.run("get", "cordn"),
            processes.run("get", "x' OR '1'='1"),
            processes.run("get", "--state", "broken"),
        )
    assert f"Temporal at {address} is not answering (connection refused)" in error_line(down)
    assert "unknown controller 'cordn'" in error_line(misspelt)
    assert "unknown controller" in error_line(quoted, 2)
    assert "'broken' is not one of pending, idle" in error_line(state, 2)


def test_on_a_terminal_a_row_stays_on_one_line(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    say_table([("KEY", "ERROR"), ("名前", "x\n" + "y" * 100)])
    assert capsys.readouterr().out == "KEY    ERROR\n名前   x " + "y" * 30 + "…\n"


@pytest.mark.parametrize(
    ("seconds", "shown"), [(-3, "0s"), (119.9, "119s"), (120, "2m"), (7200, "2h"), (86400 * 9, "9d")]
)
def test_an_age_is_one_short_word(seconds, shown):
    assert age(seconds) == shown
