import re

import pytest

from longwatch.cli import rbac, serve
from tests.support.processes import ROOT

DEPLOYING = (ROOT / "docs" / "deploying.md").read_text()


@pytest.mark.parametrize(
    "command", [serve.run, serve.watcher, serve.worker], ids=lambda command: command.name
)
def test_the_reference_has_every_flag_with_its_variable_and_default(command):
    page = (ROOT / "docs" / "flags.md").read_text()
    rows = re.findall(r"^\| `(--[\w-]+)` \| `(\w+)` \| (?:`(.*?)` \|)?", page, re.MULTILINE)
    rows = [row for row in rows if command is serve.run or row[0] != "--embedded-temporal"]
    # The controllers' own flags never reach the command's function.
    flags = [flag for flag in command.params if flag.expose_value]
    assert rows == [(f.opts[0], f.envvar, str(f.default) if f.show_default else "") for f in flags]


def test_every_flag_of_rbac_is_documented():
    rows = "".join(re.findall(r"^\| `--.*?\|", DEPLOYING, re.MULTILINE))
    assert set(re.findall(r"--[\w-]+", rows)) == {f.opts[0] for f in rbac.rbac.params if f.expose_value}
