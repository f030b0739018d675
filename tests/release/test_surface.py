import ast
import inspect
from importlib import import_module

import pytest

from longwatch import controllers
from tests.release.surface import MODULES, PINNED, describe, public_names
from tests.support.processes import ROOT


def test_the_public_names_signatures_flags_signals_and_status_fields_are_the_pinned_ones():
    """A line may be added to surface.txt. One that changes or goes breaks users' programs."""
    assert describe().splitlines() == PINNED.read_text().splitlines()


def test_every_public_function_class_and_member_has_a_docstring_of_its_own():
    def documented(value):
        text = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
        return text and not text.startswith(f"{getattr(value, '__name__', '')}(")

    assert [name for name, value in public_names() if not documented(value) and _takes_docstring(value)] == []


def _takes_docstring(value):
    return (
        inspect.isfunction(value)
        or isinstance(value, property)
        or (inspect.isclass(value) and not hasattr(value, "__origin__"))
    )


def _users_of_the_public_names():
    for name in (*controllers.__all__, "eviction"):
        yield from sorted(ROOT.glob(f"longwatch/*/{name}*.py"))
    yield from sorted(ROOT.glob("examples/**/*.py"))


@pytest.mark.parametrize(
    "path", list(_users_of_the_public_names()), ids=lambda path: str(path.relative_to(ROOT))
)
def test_built_ins_and_examples_import_only_public_names(path):
    own = (*controllers.__all__, "eviction") if path.is_relative_to(ROOT / "longwatch") else ()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            assert all(alias.name in MODULES for alias in node.names if alias.name.startswith("longwatch"))
        elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "longwatch":
            for alias in node.names:
                public = node.module in MODULES and alias.name in import_module(node.module).__all__
                assert public or f"{node.module}.{alias.name}".split(".")[2].startswith(own), alias.name
