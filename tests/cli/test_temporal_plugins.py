"""`--temporal-plugin`, and what the commands say when they lack the workers' codec."""

import asyncio
import json

import click
import pytest
from temporalio.client import Client
from temporalio.worker import Replayer, Worker

from longwatch.cli import longwatch
from longwatch.cli.common.plugins import load_plugin, replayer_options
from longwatch.kube import CONFIG_MAP
from longwatch.testing import eventually
from tests.cli import temporal_plugins
from tests.cli.changing import Changing
from tests.cli.obedient import PUPPET, error_line, listed_as, puppet, put
from tests.cli.temporal_plugins import CODEC

MODULE = temporal_plugins.__name__


@pytest.fixture
async def failing_key(stack, kube, namespace, harness):
    """A failing key of an instance whose payloads are encrypted."""
    harness.client = await Client.connect(stack.temporal_address, plugins=[load_plugin(CODEC)])
    await harness.start(puppet, watcher=False)
    key = await put(kube, namespace, "a", fail="a private matter")
    await harness.reconcile(puppet, key)
    await listed_as(harness, "failing")
    return key


async def test_with_the_codec_the_commands_read_an_encrypted_instance(failing_key, processes):
    listed, described, replayed = await asyncio.gather(
        processes.run("get", "--state", "failing", "-o", "json", "--temporal-plugin", CODEC),
        processes.run(
            "describe", "puppet", failing_key, "-o", "json", env={"LONGWATCH_TEMPORAL_PLUGIN": CODEC}
        ),
        processes.run(
            "replay",
            "--controllers",
            PUPPET,
            f"--temporal-plugin={CODEC}",
            f"--temporal-plugin={MODULE}:Audit",
        ),
    )
    assert [key["error"] for key in json.loads(listed.stdout)] == ["a private matter"]
    assert json.loads(described.stdout)["recent"][0]["message"] == "a private matter"
    assert error_line(replayed, 0) == "Replayed 1 workflow, and none would get stuck."


@pytest.mark.slow
@pytest.mark.promise(name="honest-status")
async def test_without_the_codec_a_key_is_unknown_and_no_command_gives_an_all_clear(
    failing_key, harness, processes
):
    handle = harness.client.get_workflow_handle(f"{harness.instance}/puppet/{failing_key}")
    first_run = (await handle.describe()).raw_info.first_run_id
    wrong_key = f"--temporal-plugin={MODULE}:codec_with_another_key"

    everything, *refused = await asyncio.gather(
        processes.run("get"),
        processes.run("get", "--state", "failing", "-o", "json"),
        processes.run("describe", "puppet", failing_key, "-o", "json", wrong_key),
        processes.run("replay", "--controllers", PUPPET),
        processes.run("reconcile", "--restart", "puppet", failing_key),
    )

    failing, described, replayed, _ = refused
    assert everything.stdout.splitlines()[1].split()[:4] == ["puppet", failing_key, "unknown", "-"]
    assert error_line(everything, 0).startswith(
        "Warning: cannot read the state of 1 key; if the workers use a"
    )
    assert all("pass it with --temporal-plugin" in error_line(result) for result in refused)
    assert [key["state"] for key in json.loads(failing.stdout)] == ["unknown"]
    assert json.loads(described.stdout)["state"] == "unknown"
    assert replayed.stdout.startswith(f"unknown: {handle.id}: ")
    assert (await handle.describe()).raw_info.first_run_id == first_run


@pytest.mark.promise(name="honest-status")
async def test_each_wake_up_has_one_trace_that_reaches_its_write_and_payloads_are_encrypted(
    kube, namespace, harness, processes, tmp_path
):
    spans_file = tmp_path / "spans.jsonl"
    flags = ("--controllers", PUPPET, "--namespaces", namespace)
    plugins = ("--temporal-plugin", CODEC, "--temporal-plugin", f"{MODULE}:tracing")
    await processes.start("run", *flags, *plugins, env={"TEST_SPANS": str(spans_file)})

    def path_to_write(name):
        """The span of the request that wrote this ConfigMap, and its ancestors."""
        spans = [json.loads(line) for line in spans_file.read_text().split("\n")[:-1]]
        by_id = {span["context"]["span_id"]: span for span in spans}
        path = [span for span in spans if span["name"] == "PATCH" and f"/{name}?" in json.dumps(span)][:1]
        while path and path[-1]["parent_id"]:
            assert path[-1]["parent_id"] in by_id, path
            path.append(by_id[path[-1]["parent_id"]])
        return path

    traces = set()
    # The first event starts the workflow, and the second finds it open.
    for name in ("first-copy", "second-copy"):
        metadata = {"name": "a", "namespace": namespace, "labels": {"oncall.test/watched": ""}}
        await kube.apply(CONFIG_MAP, {"metadata": metadata, "data": {"write": name}})
        path = await eventually(lambda name=name: path_to_write(name))
        assert [span["name"].partition(":")[0] for span in reversed(path)] == [
            "SignalWithStartWorkflow",
            "HandleSignal",
            "StartActivity",
            "RunActivity",
            "PATCH",
        ]
        traces |= {span["context"]["trace_id"] for span in path}
    assert len(traces) == 2

    history = await harness.client.get_workflow_handle(
        f"{harness.instance}/puppet/{namespace}/a"
    ).fetch_history()
    stored = b"".join(event.SerializeToString() for event in history.events)
    assert b"binary/encrypted" in stored
    assert b"first-copy" not in stored


async def test_a_plugin_for_only_clients_or_only_workers_reaches_the_worker_and_the_replayer(stack, harness):
    plugins = [load_plugin(f"{MODULE}:{name}") for name in ("OnlyForClients", "OnlyForWorkers")]
    client = await Client.connect(stack.temporal_address, plugins=plugins)
    async with Worker(client, task_queue=harness.instance, workflows=[Changing]) as worker:
        assert worker.config(active_config=True)["identity"] == "set by the plugin"
        await eventually(lambda: temporal_plugins.OnlyForWorkers.ran)
    config = Replayer(workflows=[Changing], **replayer_options(plugins)).config(active_config=True)
    assert config["identity"] == "set by the plugin"
    assert [type(one) for one in config["interceptors"]] == [temporal_plugins.Audit]


def commands(group, context=None):
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield from commands(command) if isinstance(command, click.Group) else [command]


def test_every_command_that_talks_to_an_instance_takes_the_flag():
    flags = {
        command.name: {parameter.name for parameter in command.params} for command in commands(longwatch)
    }
    # `rbac` and `rollout status` use the instance only as a name, in a manifest and in links.
    talking = {name for name in flags if "instance" in flags[name]} - {"rbac", "status"}
    assert {"run", "worker", "watcher", "get", "replay"} <= talking
    assert [name for name in talking if "temporal_plugin" not in flags[name]] == []


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("", "it is empty"),
        ("codec.py", "must be module:name"),
        ("no_such_module:plugin", "cannot import no_such_module"),
        (f"{MODULE}:codek", "has nothing named 'codek'"),
        (f"{MODULE}:KEY", "is a str, and not a Temporal plugin"),
        (f"{MODULE}:Encryption", "with no arguments failed: TypeError"),
    ],
)
def test_a_plugin_that_cannot_be_loaded_is_refused_with_the_cause(path, cause):
    with pytest.raises(click.BadParameter, match=cause):
        longwatch.get_command(None, "get").make_context("get", ["--temporal-plugin", path])
