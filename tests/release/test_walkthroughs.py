"""`make test-install`: the manual's commands for a new user, as written, under `longwatch dev`."""

import asyncio
import os
import re
import sys
from pathlib import Path

import pytest

from longwatch.process.children import Child, run
from longwatch.testing import eventually
from tests.support.processes import ROOT

pytestmark = [pytest.mark.install, pytest.mark.timeout(600)]

# A user with the environment active, and none of the test run's settings.
ENV = {name: value for name, value in os.environ.items() if not name.startswith(("LONGWATCH_", "PYTEST_"))}
ENV["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{ENV['PATH']}"


def blocks(page, heading=None):
    text = (ROOT / page).read_text()
    if heading:
        text = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", text, re.S)


async def follow(folder, dev, commands, log):
    """Run `dev` in one terminal and `commands` in another, and return what those printed."""
    with (
        log.open("w") as output,
        Child(["/bin/sh", "-c", f"exec {dev}"], cwd=folder, env=ENV, stdout=output, stderr=output) as first,
    ):
        await eventually(lambda: '"ready"' in log.read_text() or first.poll() is not None, 180)
        assert first.poll() is None, log.read_text()
        enter = re.search(r"run `(.*?)` or paste", log.read_text())[1]
        script = "\n".join(['cd "$1"', enter, *commands])
        second = ["/bin/sh", "-exc", script, "sh", folder]
        result = await asyncio.to_thread(run, second, env=ENV, timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr
    print(result.stdout)
    return result.stdout


async def test_the_readmes_commands_work(tmp_path):
    dev, *commands = blocks("README.md", "Try it")
    printed = await follow(ROOT, dev.removeprefix(".venv/bin/"), commands, tmp_path / "log")
    assert re.search(r"^cordon +node-1 ", printed, re.M)
    assert "patch Pod/status cordon-sample/web-" in printed
    assert "stalled" not in printed


async def test_the_tutorials_commands_work(tmp_path):
    dev, *commands = blocks("docs/start/tutorial.md")
    printed = await follow(ROOT / "examples", dev, commands, tmp_path / "log")
    wanted = [
        "Hello, world!",
        "Would apply Deployment default/blog",
        " passed in ",
        "start Promote default/web",
    ]
    assert [text for text in wanted if text not in printed] == []


async def test_the_commands_of_the_controllers_pages_work(tmp_path):
    # Not intent's, whose planner runs until it is interrupted.
    pages = [f"docs/controllers/{name}.md" for name in ("skyhook", "clusterprofile", "surge", "cordon")]
    commands = [block for page in pages for block in blocks(page, "Try it")]
    commands += blocks("docs/run/troubleshooting.md") + blocks("docs/reference/local-stack.md")
    printed = await follow(ROOT, "longwatch dev --cooldown 10s", commands, tmp_path / "log")
    wanted = ["NodesMatched", "create ClusterProfile fleet/", " drained", "Surged", "node-1 is resumed"]
    assert [text for text in wanted if text not in printed] == []
