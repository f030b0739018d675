"""Describes the public surface as text. `python -m tests.release.surface` adds new lines to surface.txt."""

import dataclasses
import inspect
import re
import types
import typing
from importlib import import_module
from pathlib import Path

import click
import pydantic
import yaml
from temporalio import workflow

import longwatch.controllers
from longwatch import Controller
from longwatch.cli import longwatch as command_line
from longwatch.cli.get import _as_json as key_as_json
from longwatch.client.listing import ListedKey
from longwatch.client.operations import Seen
from longwatch.client.replay import Replayed
from longwatch.controllers.rollout.rules.status.preview import Preview
from longwatch.controllers.rollout.rules.status.progress import Progress as RolloutProgress
from longwatch.core.declaration import key_shape
from longwatch.core.wire.keys import Cause, Fault, KeyState, Listing, PassProgress, PassRecord
from longwatch.core.wire.operations import OPERATION_STATES, OperationListing
from longwatch.dry_run.engine import DryRun
from longwatch.workflows.key import status as report
from longwatch.workflows.key.workflow import workflow_class
from longwatch.workflows.operation import status as operation_report
from tests.support.processes import ROOT

PINNED = Path(__file__).with_name("surface.txt")
MODULES = ("longwatch", "longwatch.kube", "longwatch.controllers", "longwatch.testing")
# Longwatch makes these itself, so their constructors are private.
MADE_FOR_YOU = ("Cache", "Context", "Harness", "Kube", "Nodes", "Selector")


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
    lines += [*_commands(command_line, "longwatch"), *_messages(workflow_class(longwatch.controllers.cordon))]
    lines += _operations()
    lines += [f"{title} {path}" for title, sample in _documents().items() for path in _paths(sample)]
    return "\n".join(lines) + "\n"


def models_without_their_last_optional_fields():
    """A model's line shows no defaults, so `extends` cannot tell that a new field is optional."""
    for name, value in public_names():
        if inspect.isclass(value) and issubclass(value, pydantic.BaseModel):
            fields = dict(value.model_fields)
            while fields and not fields.popitem()[1].is_required():
                yield f"{name}({', '.join(fields)})"


def extends(new, pinned):
    """Whether the line `new` is `pinned`, or `pinned` with more arguments that are optional."""
    old_parts, new_parts = (re.fullmatch(r"([^(]*)\((.*)\)( async|)", line) for line in (pinned, new))
    if not old_parts or not new_parts or old_parts.group(1, 3) != new_parts.group(1, 3):
        return new == pinned
    # Commas inside a default's own parentheses separate nothing.
    old, now = (re.findall(r"(?:[^, (]|\([^)]*\))+", parts[2]) for parts in (old_parts, new_parts))
    # An argument may gain a default, and `*more` may take the place of a bare star.
    now = [part.partition("=")[0] if part.partition("=")[0] in old else part for part in now]
    now = ["*" if re.fullmatch(r"\*\w+", part) and "*" in old else part for part in now]
    # A controller's settings are passed by name.
    positional = [] if old_parts[1].endswith("settings") else old[: [*old, "*"].index("*")]
    added = set(now) - set(old) - {"*"}
    return now[: len(positional)] == positional and set(old) <= set(now) and all("=" in a for a in added)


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
    if getattr(value, "__name__", "") not in MADE_FOR_YOU and (
        inspect.isfunction(value) or (inspect.isclass(value) and not hasattr(value, "__origin__"))
    ):
        bare = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
        text = re.sub(r" at 0x\w+", "", str(inspect.Signature(bare)))
        return text + (" async" if inspect.iscoroutinefunction(value) else "")
    return ""


def _commands(group, path):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        # Parsing --help adds the flags of every built-in.
        command.make_context(name, ["--help"], resilient_parsing=True)
        for parameter in command.params:
            names = (
                " ".join(parameter.opts) if isinstance(parameter, click.Option) else parameter.name.upper()
            )
            default = parameter.to_info_dict()["default"]
            parts = (names, parameter.envvar, None if default is None else f"default={default}")
            yield f"{path} {name} {' '.join(filter(None, parts))}"
        if isinstance(command, click.Group):
            yield from _commands(command, f"{path} {name}")


def _messages(cls):
    definition = workflow._Definition.must_from_class(cls)
    for title, names in (("signal", definition.signals), ("query", definition.queries)):
        # Those that begin with `longwatch.` are internal.
        yield from (f"{title} {n}" for n in sorted(filter(None, names)) if not n.startswith("longwatch."))


def _operations():
    """A built-in operation's class name stands in workflow ids and in commands."""
    for name in longwatch.controllers.__all__:
        for operation in getattr(longwatch.controllers, name).operations:
            yield f"operation {operation.__name__}: {workflow._Definition.must_from_class(operation).name}"
            yield from (f"operation {line}" for line in _messages(operation))
    yield from (f"operation state {state}" for state in OPERATION_STATES)


def _documents():
    """A sample, with every field, of each document that users' programs read or write."""
    operation = OperationListing("", "", "", "")
    key = ListedKey("instance", "", "", Listing("", running_since=1), "remedy")
    return {
        "status": _full_status(),
        "operation status": operation_report.status_of(operation, [_sample(operation_report.FinishedStep)]),
        "json of get": key_as_json(key, True),
        "json of operations": Seen("", operation, True, 0, "run").as_json(),
        "json of plan": dataclasses.asdict(_sample(DryRun)),
        "json of replay": dataclasses.asdict(_sample(Replayed)),
        "json of rollout preview": dataclasses.asdict(_sample(Preview)),
        "json of rollout status": dataclasses.asdict(_sample(RolloutProgress)),
        "chart value": yaml.safe_load((ROOT / "deploy/chart/values.yaml").read_text()),
    }


def _sample(hint):
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if dataclasses.is_dataclass(hint):
        return hint(**{name: _sample(each) for name, each in typing.get_type_hints(hint).items()})
    if origin is list:
        return [_sample(arguments[0])]
    if origin is dict:
        return {"*": _sample(arguments[1])}
    return _sample(arguments[0]) if origin is types.UnionType else 0


def _full_status():
    causes = [Cause("event")]
    state = KeyState(pending=causes, faults=[Fault("", "", "")], recent=[PassRecord(1, 0, 0, causes, "done")])
    state.running = PassProgress(causes)
    return report.status_of("", "", state, None)


def _paths(value, prefix=""):
    if isinstance(value, list) and value:
        yield from _paths(value[0], f"{prefix}[]")
    elif isinstance(value, dict) and value:
        for key, child in value.items():
            yield from _paths(child, f"{prefix}.{key}")
    else:
        yield prefix


if __name__ == "__main__":
    pinned = PINNED.read_text().splitlines()
    PINNED.write_text("\n".join(dict.fromkeys([*pinned, *describe().splitlines()])) + "\n")
