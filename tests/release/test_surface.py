import ast
import inspect
from importlib import import_module

import pytest

from longwatch import controllers
from tests.release.surface import (
    MODULES,
    PINNED,
    describe,
    extends,
    models_without_their_last_optional_fields,
    public_names,
)
from tests.support.processes import ROOT


def test_every_released_name_signature_flag_signal_and_status_field_still_stands():
    """A pinned line that changes or goes would break users' programs."""
    pinned, current = PINNED.read_text().splitlines(), describe().splitlines()
    current += models_without_their_last_optional_fields()
    assert pinned
    assert [line for line in pinned if not any(extends(new, line) for new in current)] == []


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("f(a, b=1, *, c=(1, 2)) async", True),
        ("f(a, b=1, d=None, *, e='x', c=(1, 2)) async", True),
        ("f(a=0, b=1, *more, c=(1, 2)) async", True),
        ("f(a, *more, b=1, c=(1, 2)) async", False),
        ("f(a, b, *, c=(1, 2)) async", False),
        ("f(a, d=None, b=1, *, c=(1, 2)) async", False),
        ("f(a, b=1, *, c=(1, 2), required) async", False),
        ("f(a, b=2, *, c=(1, 2)) async", False),
        ("f(a, b=1) async", False),
        ("f(a, b=1, *, c=(1, 2))", False),
        ("g(a, b=1, *, c=(1, 2)) async", False),
    ],
)
def test_a_signature_may_gain_optional_arguments_and_nothing_else(new, is_compatible):
    assert extends(new, "f(a, b=1, *, c=(1, 2)) async") == is_compatible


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


def _modules(*patterns):
    """Raises if a pattern matches nothing, so that moving files cannot leave a test with no cases."""
    found = [sorted(ROOT.glob(pattern)) for pattern in patterns]
    assert all(found), patterns
    return [pytest.param(path, id=str(path.relative_to(ROOT))) for paths in found for path in paths]


def _imported_names(path):
    """Each (module, name) that the file imports from Longwatch. The name is None for `import module`."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((a.name, None) for a in node.names if a.name.partition(".")[0] == "longwatch")
        elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "longwatch":
            yield from ((node.module, alias.name) for alias in node.names)


@pytest.mark.parametrize(
    "path",
    _modules(*(f"longwatch/controllers/{name}/**/*.py" for name in controllers.__all__), "examples/**/*.py"),
)
def test_built_ins_and_examples_import_only_public_names(path):
    """import-linter checks modules. This checks the names that are taken from them."""
    is_built_in = path.is_relative_to(ROOT / "longwatch")
    for module, name in _imported_names(path):
        public = module in MODULES and name in (None, *import_module(module).__all__)
        assert public or (is_built_in and module.startswith("longwatch.controllers.")), (module, name)


@pytest.mark.parametrize(
    "path", _modules("longwatch/controllers/*/rules.py", "longwatch/controllers/*/rules/*.py")
)
def test_rules_import_no_name_that_reaches_the_cluster_or_temporal(path):
    does_io = {"Kube", "Context", "KeyWorkflow", "Operation", "add_finalizer", "remove_finalizer"}
    assert [name for _, name in _imported_names(path) if name in does_io] == []
