"""Commands in a pod, through the real API server, answered by the simulated kubelet."""

import asyncio
import logging
from datetime import timedelta

import pytest

from longwatch import Right
from longwatch.activities.runner import StepRunner
from longwatch.core.rbac import rules
from longwatch.core.wire.keys import StepRequest
from longwatch.kube import (
    POD,
    ApiError,
    CommandFailed,
    CommandResult,
    Forbidden,
    Invalid,
    Kube,
    NotFound,
    Unreachable,
    Unreadable,
)
from longwatch.testing import PodRule, eventually
from tests.kube.objects import POD_SPEC, named, observed
from tests.support.scripted import RIGHTS

COMMANDS = {
    "psql -c select 'a&b=c' é": {"stdout": "one row é\n", "stderr": "a notice\n"},
    "login *": {"stderr": "hunter2 is wrong", "exit_code": 3},
    "hang": {"seconds": 600},
}


@pytest.fixture
async def pod(kube, nodes, namespace):
    node = await nodes.add(rules=[PodRule(commands=COMMANDS)])
    await kube.create(POD, named("db", namespace, spec=POD_SPEC | {"nodeName": node}))

    async def runs():
        return (await kube.get(POD, "db", namespace))["status"]["phase"] == "Running"

    await eventually(runs)
    return "db", namespace


async def test_a_command_gives_its_output_and_its_exit_code_and_counts_as_a_write(kube, pod, caplog):
    caplog.set_level(logging.DEBUG, "longwatch.kube")
    step, writes, _ = observed(kube)
    assert await step.exec(*pod, ["psql", "-c", "select 'a&b=c' é"]) == CommandResult(
        0, "one row é\n", "a notice\n"
    )
    assert (await step.exec(*pod, ["login", "hunter2"], container="a", check=False)).exit_code == 3
    with pytest.raises(CommandFailed, match="login exited with code 3") as failure:
        await step.exec(*pod, ["login", "hunter2"])
    assert failure.value.result.stderr == "hunter2 is wrong"
    assert list(map(str, writes)) == [f"exec Pod {pod[1]}/db"] * 3
    logged = [vars(record) for record in caplog.records if getattr(record, "verb", "") == "exec"]
    assert len(logged) == 3
    assert "hunter2" not in f"{failure.value} {failure.value.result} {logged}"

    dry, planned, _ = observed(kube, send=False)
    assert await dry.exec(*pod, ["login", "me"]) == CommandResult(0, "", "")
    assert planned[0].body == {"command": ["login", "me"]}


async def test_a_command_that_cannot_run_or_does_not_end_names_the_cause(kube, pod, monkeypatch):
    with pytest.raises(NotFound):
        await kube.exec("absent", pod[1], ["hang"])
    with pytest.raises(Invalid, match="container b is not valid"):
        await kube.exec(*pod, ["hang"], container="b")
    with pytest.raises(ApiError, match="no rule has the command 'ls'"):
        await kube.exec(*pod, ["ls"])
    with pytest.raises(TypeError, match="list of words"):
        await kube.exec(*pod, "ls -l")
    with pytest.raises(Unreachable, match=r"did not answer in 0\.3 s"):
        await kube.exec(*pod, ["hang"], timeout=timedelta(seconds=0.3))
    monkeypatch.setattr("longwatch.kube.commands._LARGEST_OUTPUT", 5)
    with pytest.raises(Unreadable, match="exited with code 3, but printed over"):
        await kube.exec(*pod, ["login", "me"])


async def test_it_needs_only_the_documented_right_and_names_it_when_that_is_missing(stack, pod):
    async def login(right):
        async with await Kube.connect(await asyncio.to_thread(stack.kubeconfig_for, rules([right]))) as kube:
            return await kube.exec(*pod, ["login", "me"], check=False)

    assert (await login(Right(POD, "get create", subresource="exec"))).exit_code == 3
    with pytest.raises(Forbidden, match="grant get and create on pods/exec"):
        await login(Right(POD, "get"))


async def test_a_read_step_may_not_run_a_command(script, pod):
    async def action(ctx):
        await ctx.kube.exec(*pod, ["login", "me"], check=False)

    script.declare(rights=[*RIGHTS, Right(POD, "get create", subresource="exec")])
    script.action = action
    runner = StepRunner(script.kube)
    refused = await runner.run(script.controller, "reconcile", StepRequest(script.key()))
    assert "a read step tried to exec Pod" in refused.error
    done = await runner.run(script.controller, "reconcile", StepRequest(script.key(), may_write=True))
    assert (done.error, done.effects.writes) == ("", [f"exec Pod {pod[1]}/db"])
