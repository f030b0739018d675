"""The pages for authors of controllers stay in step with the code."""

import dataclasses
import inspect
import re

import pytest

from longwatch import Cache, Context, Controller, KeyWorkflow, LongwatchPlugin, Watch
from longwatch.testing import Harness
from longwatch.worker import WORKER_OPTIONS
from tests.support.processes import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text()


def unmentioned(names, text):
    code = " ".join(re.findall(r"`([^`\n]+)`", text))
    return [name for name in names if not name.startswith("_") and not re.search(rf"\b{name}\b", code)]


@pytest.mark.parametrize(
    "name", ["start/tutorial.md", "write/passes.md", "write/steps.md", "write/plugin.md", "write/postgres.md"]
)
def test_every_python_block_is_taken_from_an_example(name):
    sources = [path.read_text() for path in (ROOT / "examples").rglob("*.py")]
    blocks = re.findall(r"```python\n(.*?)```", page(name), re.S)
    assert blocks
    assert [block for block in blocks if not any(block in source for source in sources)] == []


def test_the_tutorial_shows_the_whole_of_hello():
    assert (ROOT / "examples/hello.py").read_text() in page("start/tutorial.md")


@pytest.mark.parametrize(
    ("public", "name"),
    [
        (Controller, "write/passes.md"),
        (Context, "write/passes.md"),
        (Watch, "write/watches.md"),
        (Cache, "write/watches.md"),
        (KeyWorkflow, "write/steps.md"),
        (Harness, "write/testing.md"),
    ],
)
def test_the_guide_names_every_public_member(public, name):
    fields = dataclasses.fields(public) if dataclasses.is_dataclass(public) else ()
    assert unmentioned([*vars(public), *(f.name for f in fields)], page(name)) == []


def test_the_plugins_page_names_every_argument_and_worker_option():
    names = [*inspect.signature(LongwatchPlugin).parameters, *WORKER_OPTIONS]
    assert unmentioned(names, page("write/plugin.md")) == []
