"""Writes the API reference from the public signatures and docstrings: `python -m tests.release.reference`."""

import dataclasses
import inspect
import re
import typing
from importlib import import_module
from pathlib import Path

import pydantic

from longwatch import Controller
from longwatch.kube import Kind
from tests.release.surface import MADE_FOR_YOU, MODULES

PAGE = Path(__file__).parents[2] / "docs/reference/api.md"

_WIDTH = 110
_INTRODUCTION = """# API reference

Every public name. Anything that is not on this page may change. The page is generated from the docstrings by
`python -m tests.release.reference`, so edit those instead.
"""


def render():
    sections = [_INTRODUCTION, *(_module(import_module(name)) for name in MODULES)]
    return "\n".join(sections)


def undocumented():
    """The public classes, functions and members that have no docstring."""
    for module in map(import_module, MODULES):
        for name, value in _definitions(module):
            members = _members(value) if inspect.isclass(value) else {}
            for label, each in {name: value, **{f"{name}.{key}": m for key, m in members.items()}}.items():
                if not _docstring(each):
                    yield f"{module.__name__}.{label}"


def _definitions(module):
    for name in module.__all__:
        value = getattr(module, name)
        # A pytest fixture is an object that wraps its function.
        if (inspect.isclass(value) and not typing.get_origin(value)) or inspect.isfunction(
            inspect.unwrap(value)
        ):
            yield name, value


def _module(module):
    definitions = dict(_definitions(module))
    blocks = [f"## `{module.__name__}`\n", _docstring(module)]
    if constants := [name for name in module.__all__ if name not in definitions]:
        rows = (f"| `{name}` | {_constant(getattr(module, name))} |\n" for name in constants)
        blocks.append("| Name | Value |\n|---|---|\n" + "".join(rows))
    for name, value in definitions.items():
        if inspect.isclass(value):
            blocks += _entry("###", name, _class_signature(value), value)
            for key, member in _members(value).items():
                blocks += _entry("####", f"{name}.{key}", _member_signature(key, member), member)
        else:
            prefix = "" if inspect.isfunction(value) else "@pytest.fixture\n"
            blocks += _entry("###", name, prefix + _function_signature(name, inspect.unwrap(value)), value)
    return "\n".join(filter(None, blocks))


def _entry(level, title, signature, value):
    return [f"{level} `{title}`\n", f"```python\n{signature}\n```\n", _docstring(value)]


def _constant(value):
    if isinstance(value, Controller):
        return f"The `Controller` that [{value.name}](../controllers/{value.name}.md) describes"
    if isinstance(value, Kind):
        return f"The `Kind` of `{value.name}` in `{value.api_version}`"
    return f"`{_type(value)}`".replace("|", r"\|")


def _members(cls):
    """The public methods and properties that the class defines, or inherits from a private base of ours."""
    public = {id(getattr(module, name)) for module in map(import_module, MODULES) for name in module.__all__}
    documented_elsewhere = {up for base in cls.__mro__[1:] if id(base) in public for up in base.__mro__}
    bases = [
        b
        for b in reversed(cls.__mro__)
        if b.__module__.startswith("longwatch") and b not in documented_elsewhere
    ]
    return {
        key: member
        for base in bases
        for key, member in vars(base).items()
        # `run_worker` is a hook that only Temporal calls.
        if not key.startswith(("_", "run_worker"))
        and (inspect.isfunction(member) or isinstance(member, property | classmethod | staticmethod))
    }


def _class_signature(cls):
    bases = [base.__name__ for base in cls.__bases__]
    if issubclass(cls, BaseException):
        return f"class {cls.__name__}({', '.join(bases)})"
    if issubclass(cls, pydantic.BaseModel):
        fields = (f"\n    {name}: {_type(field.annotation)}" for name, field in cls.model_fields.items())
        return f"class {cls.__name__}({', '.join(bases)}){':' * bool(cls.model_fields)}{''.join(fields)}"
    if cls.__name__ in MADE_FOR_YOU or not (dataclasses.is_dataclass(cls) or "__init__" in vars(cls)):
        return f"class {cls.__name__}"
    return _call(
        f"class {cls.__name__}", inspect.signature(cls).replace(return_annotation=inspect.Signature.empty)
    )


def _member_signature(name, member):
    if isinstance(member, property):
        return f"{name}: {_type(inspect.signature(member.fget).return_annotation)}"
    prefix = "" if inspect.isfunction(member) else f"@{type(member).__name__}\n"
    return prefix + _function_signature(name, getattr(member, "__func__", member))


def _function_signature(name, function):
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    return _call(f"{'async ' * is_async}def {name}", inspect.signature(function))


def _call(head, signature):
    parts, keywords_only = [], False
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not keywords_only:
            parts.append("*")
        keywords_only |= parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        text = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(
            parameter.kind, ""
        ) + parameter.name
        if parameter.annotation is not parameter.empty:
            text += f": {_type(parameter.annotation)}"
        if parameter.default is not parameter.empty:
            text += f" = {_default(parameter.default)}"
        parts.append(text)
    returns = (
        "" if signature.return_annotation is signature.empty else f" -> {_type(signature.return_annotation)}"
    )
    line = f"{head}({', '.join(parts)}){returns}"
    return (
        line
        if len(line) <= _WIDTH
        else f"{head}(\n" + "".join(f"    {part},\n" for part in parts) + f"){returns}"
    )


def _default(value):
    return "..." if repr(value).startswith("<") else repr(value).replace("datetime.timedelta", "timedelta")


def _type(annotation):
    """An annotation as it would be written. `repr` will not do, since it differs between Pythons."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(annotation, list):
        return f"[{', '.join(map(_type, annotation))}]"
    if isinstance(annotation, str | typing.ForwardRef):
        return getattr(annotation, "__forward_arg__", annotation)
    if origin is typing.Annotated:
        return _type(arguments[0])
    if origin is typing.Literal:
        # The formatter checks the page's code, and wants double quotes.
        return f"Literal[{', '.join(map(repr, arguments))}]".replace("'", '"')
    if origin in (typing.Union, type(int | str)):
        return " | ".join(map(_type, arguments))
    if origin:
        return f"{_type(origin)}[{', '.join(map(_type, arguments))}]"
    special = {None: "None", type(None): "None", ...: "..."}
    return (
        special.get(annotation)
        or getattr(annotation, "__name__", None)
        or str(annotation).removeprefix("typing.")
    )


def _docstring(value):
    """The docstring as Markdown, in which a section such as `Attributes:` is a list."""
    if isinstance(value, classmethod | staticmethod):
        value = value.__func__
    text = inspect.cleandoc(value.__doc__ or "")
    # A dataclass without a docstring is given its signature as one.
    if not text or text.startswith(f"{getattr(value, '__name__', '')}("):
        return ""

    def as_list(section):
        items = re.sub(r"\n {5,}", " ", section[2])
        return f"{section[1]}\n" + re.sub(r"\n {4}(\S[^:\n]*): ", r"\n- `\1`: ", items)

    return re.sub(r"^((?:Args|Attributes|Raises):)((?:\n {4}.*)+)", as_list, text, flags=re.M) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
