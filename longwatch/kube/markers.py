"""Annotations on a model that `longwatch crd` turns into parts of its CustomResourceDefinition."""

from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import GetJsonSchemaHandler

from longwatch.kube.kinds import Json

# Where the markers put themselves in pydantic's JSON Schema, and on a decorated class.
RULES, COLUMNS, CLASS_RULES = "x-kubernetes-validations", "x-longwatch-columns", "__longwatch_rules__"
# On a model's schema, the fields that identify it in a list.
LIST_KEYS = "x-longwatch-list-keys"

Class = TypeVar("Class", bound=type)


@dataclass(frozen=True)
class Column:
    """Shows a field in `kubectl get`, as in `replicas: Annotated[int, Column("Replicas")]`.

    Attributes:
        name: The column's heading.
        path: JSONPath to append to the field's own, for a value inside it. On a list of conditions,
            `[?(@.type=="Ready")].status` picks one status.
    """

    name: str
    path: str = ""

    def __get_pydantic_json_schema__(self, core: Any, handler: GetJsonSchemaHandler) -> Json:
        return _with(handler(core), COLUMNS, {"name": self.name, "path": self.path})


@dataclass(frozen=True)
class Rule:
    """A validation rule in CEL, which the API server enforces. The model itself does not check it.

    Put it on a field, as in `Annotated[str, Rule("self == oldSelf", "cannot be changed")]`, or use it as
    a decorator on a model's class for a rule about several fields. A field or class with a Python validator
    needs a rule that does the same, because the API server cannot run Python.

    Attributes:
        expression: True for a valid value, which it calls `self`. Fields have their camelCase names.
        message: What the user is told when it is false.
    """

    expression: str
    message: str

    def __call__(self, model: Class) -> Class:
        setattr(model, CLASS_RULES, (_entry(self), *getattr(model, CLASS_RULES, ())))
        return model

    def __get_pydantic_json_schema__(self, core: Any, handler: GetJsonSchemaHandler) -> Json:
        return _with(handler(core), RULES, _entry(self))


def _entry(rule: Rule) -> Json:
    return {"rule": rule.expression, "message": rule.message}


def _with(schema: Json, key: str, entry: Json) -> Json:
    return schema | {key: [*schema.get(key, ()), entry]}
