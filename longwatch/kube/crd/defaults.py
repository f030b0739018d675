"""Turns a model's default into one that the API server accepts in a CRD."""

import re
from typing import Any

from longwatch.kube.kinds import Json

_TYPES: dict[str, Any] = {
    "string": str,
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "array": list,
    "object": dict,
}
_SIZE_LIMITS = {"string": "Length", "array": "Items", "object": "Properties"}


def storable(value: Any, schema: Json) -> Any:
    """The default, with the defaults of its own fields filled in. None if it does not fit `schema`.

    pydantic lets a default break its field's limits, as in `Field("", min_length=1)`, but the API server
    would refuse the whole CRD. Such a default is left out, and the model supplies it when it reads.
    """
    if value is None or not _fits(value, schema):
        return None
    if "items" in schema:
        items = [storable(item, schema["items"]) for item in value]
        return None if None in items else items
    if "additionalProperties" in schema:
        entries = {key: storable(item, schema["additionalProperties"]) for key, item in value.items()}
        return None if None in entries.values() else entries
    if properties := schema.get("properties"):
        given = {
            key: storable(item, properties[key]) if key in properties else None
            for key, item in value.items()
            if item is not None
        }
        filled = {key: field["default"] for key, field in properties.items() if "default" in field} | given
        return (
            filled
            if None not in filled.values() and filled.keys() >= set(schema.get("required", ()))
            else None
        )
    return value


def _fits(value: Any, schema: Json) -> bool:
    has_type = isinstance(value, _TYPES.get(schema.get("type", ""), object))
    if not has_type or value not in schema.get("enum", [value]):
        return False
    if unit := _SIZE_LIMITS.get(schema.get("type", "")):
        matches = "pattern" not in schema or _matches(schema["pattern"], value)
        return matches and bool(
            schema.get(f"min{unit}", 0) <= len(value) <= schema.get(f"max{unit}", len(value))
        )
    if not isinstance(value, int | float):
        return True
    low, high = schema.get("minimum", value), schema.get("maximum", value)
    on_edge = (schema.get("exclusiveMinimum") and value == low) or (
        schema.get("exclusiveMaximum") and value == high
    )
    return (
        low <= value <= high and not on_edge and not ("multipleOf" in schema and value % schema["multipleOf"])
    )


def _matches(pattern: str, text: str) -> bool:
    try:
        return bool(re.search(pattern, text))
    except re.error:
        # Python lacks some of Go's syntax, such as \p{L}. Leaving the default out is always safe.
        return False
