import asyncio

import pytest
import yaml

from longwatch.controllers.cordon import cordon
from longwatch.kube import NODE
from longwatch.testing import eventually
from tests.controllers.cordon.objects import (
    create_autoscaler,
    create_budget,
    create_pod,
    disruption_target,
    set_cordon,
)


@pytest.fixture
async def node(kube, namespace):
    await kube.create(NODE, {"metadata": {"name": namespace}})
    await create_pod(kube, namespace, "web-1", namespace)
    await create_budget(kube, namespace)
    await create_autoscaler(kube, namespace)
    yield namespace
    await kube.delete(NODE, namespace)


@pytest.mark.slow
@pytest.mark.promise(name="crash-safety")
async def test_a_worker_killed_during_the_cooldown_is_replaced_by_one_that_runs_the_pass_unprompted(
    kube, harness, processes, namespace, node
):
    flags = ("--controllers", "cordon", "--cooldown", "3s")
    watcher, first = await asyncio.gather(
        processes.start(*flags, module="longwatch.watcher"),
        processes.start(*flags, module="longwatch.worker"),
    )
    await set_cordon(kube, node)
    await first.logs("pass finished")
    # A query is answered only once the pass, and so its timer, is in the history.
    await harness.status(cordon, node)
    await first.kill()
    assert await watcher.terminate() == 0
    await create_pod(kube, namespace, "web-2", node)

    second = await processes.start("worker", *flags)
    await eventually(lambda: disruption_target(kube, namespace, "web-2"))
    line = (await second.logs("pass finished"))[0]
    assert line["causes"] == ["timer"]
    assert line["number"] > 1, "the first pass was logged again on replay"
    assert (line["controller"], line["key"]) == ("cordon", node)
    assert line["workflow_id"] == f"{harness.instance}/cordon/{node}"
    assert await second.terminate() == 0
    assert second.lines()[-1]["event"] == "stopped"


@pytest.mark.parametrize(
    ("arguments", "env", "says"),
    [
        ("run", {}, "Missing option '--controllers'"),
        ("run --controllers cordon --colldown 1s", {}, "--cooldown"),
        ("run --controllers cordon", {"LONGWATCH_COOLDOWN": "60"}, "write it like 500ms"),
        ("run --controllers cordn", {}, "unknown controller 'cordn'; choose "),
        ("run --controllers nowhere:hello", {}, "cannot import nowhere"),
        ("run --controllers cordon --namespaces=", {}, "is not the name of a namespace"),
        ("run --controllers cordon", {"LONGWATCH_NAMESPACES": ""}, "is not the name of a namespace"),
        ("run --controllers cordon --kubeconfig /no/such/file", {}, "/no/such/file"),
        ("run --controllers cordon", {"TEMPORAL_NAMESPACE": "absent"}, "has no namespace 'absent'"),
    ],
)
async def test_a_mistake_ends_in_one_line_that_names_it(processes, arguments, env, says):
    result = await processes.run(*arguments.split(), env=env)
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert says in line


async def test_refused_credentials_end_in_one_line_without_the_token(stack, processes, tmp_path):
    config = yaml.safe_load(stack.kubeconfig.read_text())
    config["users"][0]["user"] = {"token": "not-the-token"}
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    result = await processes.run("run", "--controllers", "cordon", "--kubeconfig", tmp_path / "config")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "credentials" in line
    assert "not-the-token" not in line


@pytest.mark.parametrize("server", ["temporal", "kube-apiserver"])
async def test_a_server_that_is_not_up_yet_is_named_and_waited_for(stack, processes, server):
    await asyncio.to_thread(stack.stop, server, kill=True)
    try:
        process = processes.spawn("run", "--controllers", "cordon")
        (line,) = await process.logs("waiting for a server")
    finally:
        await asyncio.to_thread(stack.start_again, server)
    named = (
        f"Temporal at {stack.temporal_address}" if server == "temporal" else f"API server at {stack.server}"
    )
    assert named in line["reason"]
    await process.logs("ready")
