import asyncio
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from longwatch.cli import rbac, serve
from longwatch.kube import DEPLOYMENT, NAMESPACE
from longwatch.process import children
from tests.support.processes import ROOT

INSTALLING = (ROOT / "docs/run/install.md").read_text()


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


@pytest.mark.slow
async def test_the_pages_commands_install_it(kube, follow):
    await follow(INSTALLING)
    try:
        assert len(await kube.list(DEPLOYMENT, "longwatch")) == 2
    finally:
        await follow("```sh\nhelm uninstall longwatch -n longwatch\n```")
        await kube.delete(NAMESPACE, "longwatch")
