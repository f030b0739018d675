"""Runs the `temporal` commands of docs/reference/temporal-cli.md, in order, with another instance."""

import asyncio
import json
import re
import shlex
from dataclasses import replace
from datetime import timedelta

from longwatch.client.visibility import open_keys
from longwatch.controllers.cordon import cordon
from longwatch.kube import NODE
from longwatch.testing import eventually
from tests.controllers.cordon.objects import set_cordon
from tests.support.processes import ROOT


async def test_each_command_does_what_the_page_says(stack, kube, harness, namespace):
    page = (ROOT / "docs/reference/temporal-cli.md").read_text()
    commands = re.findall(r"(?:^|`)temporal ([a-z][^`\n]+)", page, re.MULTILINE)
    node = namespace

    async def run(expected):
        command = commands.pop(0)
        assert expected in command
        command = re.sub(r"longwatch(?!\.)", harness.instance, command).replace("node-1", node)
        return (await asyncio.to_thread(stack.temporal, *shlex.split(command))).stdout

    async def passed(number, reason=""):
        async def reached():
            status = await harness.status(cordon, node)
            return status["passes"] == number and status["recent"][0]

        record = await eventually(reached)
        assert record["causes"][0]["reason"] == reason
        return record

    async def listed():
        return [key async for key in open_keys(harness.client, harness.instance)]

    await kube.create(NODE, {"metadata": {"name": node}, "spec": {"unschedulable": True}})
    try:
        controller = replace(cordon, window=timedelta())
        await harness.start(controller, watcher=False)
        await harness.reconcile(controller, node)
        await run("--name reconcile")
        await passed(2)
        await run("a drill")
        await passed(3, "a drill")
        await run("--name suspend")
        assert json.loads(await run("--name status"))["queryResult"][0]["state"] == "suspended"
        await run("--name resume")
        await passed(4)
        assert "WorkflowExecutionSignaled" in await run("workflow show")
        await eventually(listed)
        assert f"{harness.instance}/cordon/{node}" in await run("workflow list")
        assert harness.client.identity in await run("task-queue describe")
        await run("workflow terminate")

        await set_cordon(kube, node, False)
        for expected, reason in [
            ("signal-with-start", ""),
            ("--input", "a drill"),
            ("start", "workflow started"),
        ]:
            await run(expected)
            assert (await passed(1, reason))["outcome"] == "gone"
        assert not commands
    finally:
        await kube.delete(NODE, node)


def test_tctl_is_told_to_list_more_than_its_first_ten():
    page = (ROOT / "docs/reference/temporal-cli.md").read_text()
    assert re.findall(r"`tctl workflow (list\w*) ", page) == ["listall"]
