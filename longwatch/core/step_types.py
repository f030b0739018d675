"""A step's argument and result as JSON, guided by its type annotations."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any, TypeGuard, get_type_hints

from pydantic import TypeAdapter
from pydantic_core import CoreConfig, SchemaValidator, to_json

from longwatch.core.context import Context

Step = Callable[..., Awaitable[Any]]


@dataclass(frozen=True)
class Signature:
    parameters: list[TypeAdapter[Any]]
    result: TypeAdapter[Any]

    def encode_arguments(self, values: Sequence[Any]) -> list[Any]:
        if len(values) > len(self.parameters):
            raise TypeError(
                f"the step takes {len(self.parameters)} arguments after its Context, not {len(values)}"
            )
        return [to_plain(adapter, value) for adapter, value in zip(self.parameters, values, strict=False)]

    def decode_arguments(self, values: Sequence[Any]) -> list[Any]:
        return [from_plain(adapter, value) for adapter, value in zip(self.parameters, values, strict=False)]

    def encode_result(self, value: Any) -> Any:
        return to_plain(self.result, value)

    def decode_result(self, value: Any) -> Any:
        return self._result_parser.validate_json(to_json(value), by_alias=False, by_name=True)

    @cached_property
    def _result_parser(self) -> SchemaValidator:
        """Makes new strings, which pydantic would share among results. A plan is dated by its objects."""
        self.result.rebuild()
        config = CoreConfig(title=self.result.validator.title, cache_strings=False, hide_input_in_errors=True)
        return SchemaValidator(self.result.core_schema, config)


def to_plain(adapter: TypeAdapter[Any], value: Any) -> Any:
    """Encode by field name, since an alias may work one way only. Warnings would print the value."""
    return adapter.dump_python(value, mode="json", by_alias=False, warnings=False)


def from_plain(adapter: TypeAdapter[Any], value: Any) -> Any:
    """Decode a copy. It is parsed as JSON, because only then does a strict model accept a time as text."""
    return adapter.validate_json(to_json(value), by_alias=False, by_name=True)


# Bounded, because Temporal's sandbox makes new functions for every workflow run.
@lru_cache(maxsize=256)
def signature_of(step: Step) -> Signature:
    hints = get_type_hints(step, include_extras=True)
    _context, *names = inspect.signature(step).parameters
    return Signature(
        [TypeAdapter(hints.get(name, Any)) for name in names], TypeAdapter(hints.get("return", Any))
    )


def default_summary(step: str) -> str:
    return step.replace("_", " ").capitalize()


def steps_named_by(classes: Iterable[type]) -> list[Step]:
    """The steps that these classes' methods name, directly or through other functions of their modules."""
    pending = [one for cls in classes for base in cls.__mro__ for one in vars(base).values()]
    seen: set[Any] = set()
    steps: set[Step] = set()
    while pending:
        function = pending.pop()
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        names = set(_names_in(function.__code__))
        found = [function.__globals__.get(name) for name in names]
        # As in `steps.drain`, where `steps` is a module.
        found += [vars(module).get(name) for module in filter(inspect.ismodule, found) for name in names]
        for named in found:
            if _is_step(named):
                steps.add(named)
            elif getattr(named, "__module__", None) == function.__module__:
                pending.append(named)
    return sorted(steps, key=lambda step: step.__name__)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for nested in filter(inspect.iscode, code.co_consts):
        yield from _names_in(nested)


def _is_step(value: object) -> TypeGuard[Step]:
    if not inspect.iscoroutinefunction(value):
        return False
    first = next(iter(inspect.signature(value).parameters.values()), None)
    return first is not None and first.annotation in (Context, "Context")
