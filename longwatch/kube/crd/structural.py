"""Converts JSON Schema to the structural schema of a CRD, which has no references and almost no unions."""

import re
from typing import Any

from longwatch.kube.crd.defaults import storable
from longwatch.kube.crd.describing import HIDDEN_CHECK, NO_SCHEMA
from longwatch.kube.kinds import Json
from longwatch.kube.markers import COLUMNS, LIST_KEYS, RULES

_ANYTHING = "x-kubernetes-preserve-unknown-fields"
_SCALARS = ("string", "integer", "number", "boolean")
# These keywords mean the same in a CRD, as do those that start with x-kubernetes-.
_KEPT = {"description", "type", "enum", "required", "nullable", "pattern", "minimum", "maximum", "multipleOf"}
_KEPT |= {limit + unit for limit in ("min", "max") for unit in ("Length", "Items", "Properties")}
_ONLY_FOR_READERS = {"title", "examples", "deprecated", "readOnly", "writeOnly"}
# The formats for which the API server accepts no more than pydantic does, given _UUID.
_CHECKED_FORMATS = {"date", "date-time", "uuid", "uuid3", "uuid4", "uuid5", "ipv4", "ipv6", "int32", "int64"}
# The API server lets each hyphen be left out by itself, and pydantic wants all of them or none.
_UUID = "^([0-9a-fA-F]{32}|[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12})$"
# Lookaround and backreferences, after an even number of backslashes.
_NOT_IN_GO = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?(?:[=!>]|<[=!]|P=)|\\[1-9Z])")


class Inexpressible(ValueError):
    """A CRD cannot say what the model says about a field."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field.lstrip('.') or 'the model'}: {problem}")


class Converter:
    """Converts the schemas of one model, and collects its printer columns on the way."""

    def __init__(self, definitions: Json) -> None:
        self.columns: list[Json] = []
        self._definitions = definitions

    def resolve(self, schema: Json) -> Json:
        """The schema with its own `$ref` replaced by what that refers to."""
        while "$ref" in schema:
            rest = {key: value for key, value in schema.items() if key != "$ref"}
            schema = _merged(self._definitions[schema["$ref"].rpartition("/")[2]], rest)
        return schema

    def convert(self, schema: Json, path: str, parents: tuple[str, ...] = ()) -> Json:
        """`path` is the field's JSONPath, and `parents` has the references that lead to it."""
        if (reference := schema.get("$ref")) in parents:
            raise Inexpressible(path, "a CRD cannot describe a type that contains itself")
        if reference:
            return self.convert(self.resolve(schema), path, (*parents, reference))
        if "anyOf" in schema or "oneOf" in schema:
            return self.convert(self._without_union(schema, path), path, parents)

        rest = {key: value for key, value in schema.items() if key not in _ONLY_FOR_READERS}
        rest.pop(LIST_KEYS, None)
        _check(rest, path)
        self._add_columns(rest.pop(COLUMNS, ()), rest, path)
        default = rest.pop("default", None)
        converted = _limits(rest, path) | self._children(rest, path, parents)
        if unknown := sorted(key for key in rest.keys() - _KEPT if not key.startswith("x-kubernetes-")):
            raise Inexpressible(path, f"a CRD's schema has no keyword {unknown[0]}")
        result = {key: value for key, value in rest.items() if value is not None and value != []} | converted
        if "type" not in result and "x-kubernetes-int-or-string" not in result:
            result[_ANYTHING] = True
        if (default := storable(default, result)) is not None:
            result["default"] = default
        return dict(sorted(result.items(), key=lambda item: (item[0] != "description", item[0] != "type")))

    def _without_union(self, schema: Json, path: str) -> Json:
        outer = {key: value for key, value in schema.items() if key not in ("anyOf", "oneOf")}
        options = schema.get("anyOf") or schema["oneOf"]
        choices = [option for option in options if option != {"type": "null"}]
        # The API server drops a field that is null. In a list or a map it must be told to keep the null.
        if len(choices) < len(options) and path.endswith("[*]"):
            outer["nullable"] = True
        if len(choices) == 1:
            return _merged(choices[0], outer)
        choices = [self.resolve(choice) for choice in choices]
        types = sorted(choice.get("type", "") for choice in choices)
        values = [[choice["const"]] if "const" in choice else choice.get("enum") for choice in choices]
        if len(set(types)) == 1 and all(values):
            return {"type": types[0], "enum": [value for some in values for value in some]} | outer
        if types == ["integer", "number"] and all(len(choice) == 1 for choice in choices):
            return {"type": "number"} | outer
        if types == ["integer", "string"] and not any(values):
            return _merged(_merged(*choices), outer) | {"type": None, "x-kubernetes-int-or-string": True}
        raise Inexpressible(
            path, "a CRD has no unions but `int | str`; use an optional field for each choice"
        )

    def _children(self, schema: Json, path: str, parents: tuple[str, ...]) -> Json:
        """Remove the keywords about nested values from `schema`, and return their converted forms."""
        if schema.get("type") == "array":
            keys = self.resolve(schema.get("items", {})).get(LIST_KEYS)
            items = self.convert(schema.pop("items", {}), f"{path}[*]", parents)
            if not schema.pop("uniqueItems", False):
                as_map = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": list(keys or ())}
                return {"items": items} | (as_map if keys else {})
            if items.get("type") not in _SCALARS:
                raise Inexpressible(
                    path, "a set in a CRD holds only strings, numbers or booleans; use a list"
                )
            return {"items": items, "x-kubernetes-list-type": "set"}
        properties, others = schema.pop("properties", None), schema.pop("additionalProperties", False)
        if properties and isinstance(others, dict):
            raise Inexpressible(path, "an object in a CRD has either named fields or typed extra ones")
        if isinstance(others, dict) and others:
            return {"additionalProperties": self.convert(others, f"{path}[*]", parents)}
        fields = {
            name: self.convert(field, f"{path}.{name}", parents) for name, field in (properties or {}).items()
        }
        # The API server drops unknown fields, which also satisfies a model that forbids them.
        return ({"properties": fields} if fields else {}) | ({_ANYTHING: True} if others is not False else {})

    def _add_columns(self, columns: list[Json], schema: Json, path: str) -> None:
        for column in columns:
            if "[*]" in path:
                raise Inexpressible(
                    path, "a Column cannot be inside a list or map; put it on that, with a path"
                )
            kind = "date" if schema.get("format") == "date-time" else schema.get("type")
            kind = kind if kind in ("date", *_SCALARS) and not column["path"] else "string"
            self.columns.append({"name": column["name"], "type": kind, "jsonPath": path + column["path"]})


def _merged(inner: Json, outer: Json) -> Json:
    both: dict[str, Any] = {
        key: inner[key] + outer[key] for key in {RULES, COLUMNS} & inner.keys() & outer.keys()
    }
    return inner | outer | both


def _check(schema: Json, path: str) -> None:
    """Raise if the API server would let through something that the model refuses."""
    if NO_SCHEMA in schema or schema.get("type") == "null":
        raise Inexpressible(path, "its type has no equivalent in a CRD")
    if "prefixItems" in schema:
        raise Inexpressible(path, "a CRD has no tuples of fixed length; use a list or a model")
    if (check := schema.pop(HIDDEN_CHECK, None)) and RULES not in schema:
        raise Inexpressible(path, f"the API server cannot apply {check}; add a Rule that does the same")
    if "enum" in schema and "type" not in schema:
        raise Inexpressible(path, "the choices must all have one type")
    if _NOT_IN_GO.search(schema.get("pattern", "")):
        raise Inexpressible(
            path, "the API server's patterns have no lookaround or backreferences; use a Rule"
        )


def _limits(schema: Json, path: str) -> Json:
    """Remove the limits that a CRD writes differently from `schema`, and return them in that form."""
    limits: Json = {}
    if "const" in schema:
        limits["enum"] = [schema.pop("const")]
    for exclusive, bound, stricter in (
        ("exclusiveMinimum", "minimum", max),
        ("exclusiveMaximum", "maximum", min),
    ):
        if exclusive in schema:
            value = schema.pop(exclusive)
            if bound not in schema or stricter(value, schema[bound]) == value:
                limits |= {bound: value, exclusive: True}
    if (name := schema.pop("format", None)) in _CHECKED_FORMATS:
        limits["format"] = name
        if name.startswith("uuid"):
            limits |= {"allOf": [{"pattern": _UUID}]} if "pattern" in schema else {"pattern": _UUID}
    elif name and RULES not in schema:
        raise Inexpressible(
            path, f"the API server cannot check the format {name}; use a pattern or add a Rule"
        )
    return limits
