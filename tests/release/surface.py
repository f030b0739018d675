"""Describes the public surface as text. `python -m tests.release.surface` rewrites surface.txt."""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import click
import pydantic
from temporalio import workflow

import longwatch.controllers
from longwatch import Controller
from longwatch.cli import longwatch as command_line
from longwatch.declaration import key_shape, workflow_class
from longwatch.wire import Cause, Fault, KeyState, PassRecord, Progress
from longwatch.workflows import report

PINNED = Path(__file__).with_name("surface.txt")
MODULES = ("longwatch", "longwatch.kube", "longwatch.controllers", "longwatch.testing")


def public_names():
    """Each public name with its value, then each public member that Longwatch's own classes add."""
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            if inspect.isclass(value) and not hasattr(value, "__origin__"):
                ours = [base for base in reversed(value.__mro__) if base.__module__.startswith("longwatch")]
                for base in (
                    base for base in ours if "__init__" in vars(base) and not dataclasses.is_dataclass(base)
                ):
                    for key in re.findall(
                        r"self\.([a-z]\w*)(?=,.* = |:.* = | = )", inspect.getsource(base.__init__)
                    ):
                        yield f"{module.__name__}.{name}.{key}", None
                members = {key: member for base in ours for key, member in vars(base).items()}
                for key, member in members.items():
                    member = getattr(member, "__func__", member)
                    # `run_worker` is a hook of Temporal's, and its signature is theirs.
                    if not key.startswith(("_", "run_worker")) and (
                        inspect.isfunction(member) or isinstance(member, property)
                    ):
                        yield f"{module.__name__}.{name}.{key}", member


def describe():
    lines = [f"{name}{_shape(value)}" for name, value in public_names()]
    lines += [*_commands(), *_messages(), *(f"status {path}" for path in _paths(_full_status()))]
    return "\n".join(lines) + "\n"


def _shape(value):
    if isinstance(value, Controller):
        settings = ", ".join(f"{name}={setting!r}" for name, setting in value.settings)
        kind = workflow._Definition.must_from_class(workflow_class(value)).name
        return f": {kind}, keyed by {value.sentinel or key_shape(value)}, settings({settings})"
    if inspect.isclass(value) and issubclass(value, pydantic.BaseModel):
        return f"({', '.join(value.model_fields)})"
    if inspect.isclass(value) and issubclass(value, BaseException):
        return f" < {value.__base__.__name__}"
    if dataclasses.is_dataclass(value) and not inspect.isclass(value):
        return f" = {value!r}"
    # Longwatch makes these itself, so their constructors are private.
    made_for_you = getattr(value, "__name__", "") in ("Cache", "Context", "Harness", "Kube", "Selector")
    if not made_for_you and (
        inspect.isfunction(value) or (inspect.isclass(value) and not hasattr(value, "__origin__"))
    ):
        bare = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
        text = re.sub(r" at 0x\w+", "", str(inspect.Signature(bare)))
        return text + (" async" if inspect.iscoroutinefunction(value) else "")
    return ""


def _commands():
    for name in command_line.list_commands(None):
        command = command_line.get_command(None, name)
        # Parsing adds the controllers' own flags.
        command.make_context(name, [], resilient_parsing=True)
        for parameter in command.params:
            names = (
                " ".join(parameter.opts) if isinstance(parameter, click.Option) else parameter.name.upper()
            )
            default = parameter.to_info_dict()["default"]
            parts = (names, parameter.envvar, None if default is None else f"default={default}")
            yield f"longwatch {name} {' '.join(filter(None, parts))}"


def _messages():
    definition = workflow._Definition.must_from_class(workflow_class(longwatch.controllers.cordon))
    yield from (f"signal {name}" for name in sorted(filter(None, definition.signals)))
    yield from (f"query {name}" for name in sorted(definition.queries))


def _full_status():
    causes = [Cause("event")]
    state = KeyState(pending=causes, faults=[Fault("", "", "")], recent=[PassRecord(1, 0, 0, causes, "done")])
    state.running = Progress(causes)
    return report.status("", "", state, None)


def _paths(value, prefix=""):
    if isinstance(value, list) and value:
        yield from _paths(value[0], f"{prefix}[]")
    elif isinstance(value, dict) and value:
        for key, child in value.items():
            yield from _paths(child, f"{prefix}.{key}")
    else:
        yield prefix


if __name__ == "__main__":
    PINNED.write_text(describe())
