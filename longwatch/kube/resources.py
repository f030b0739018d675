"""Typed, read-only views of objects. A model declares only the fields that its controller reads."""

from datetime import datetime
from typing import Any, TypeVar

import pydantic
from pydantic.alias_generators import to_camel

from longwatch.kube.errors import Unreadable
from longwatch.kube.kinds import Json

M = TypeVar("M", bound=pydantic.BaseModel)


class Model(pydantic.BaseModel):
    """A frozen part of an object: camelCase on the wire, unknown fields ignored, null the same as absent."""

    model_config = pydantic.ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        validate_by_alias=True,
        frozen=True,
        hide_input_in_errors=True,
        defer_build=True,
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict) and None in data.values():
            return {key: value for key, value in data.items() if value is not None}
        return data


class OwnerReference(Model):
    """One entry of `metadata.ownerReferences`."""

    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False
    block_owner_deletion: bool = False


class Metadata(Model):
    """An object's `metadata`. Absent maps and lists read as empty."""

    name: str = ""
    namespace: str | None = None
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    labels: dict[str, str] = pydantic.Field(default_factory=dict)
    annotations: dict[str, str] = pydantic.Field(default_factory=dict)
    finalizers: list[str] = pydantic.Field(default_factory=list)
    owner_references: list[OwnerReference] = pydantic.Field(default_factory=list)
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None


class Resource(Model):
    """A whole object. Subclasses add `spec` and `status`."""

    api_version: str = ""
    kind: str = ""
    metadata: Metadata


def parse(model: type[M], obj: Json) -> M:
    """Read `obj` as `model`. Raises Unreadable, which names the object and the field but not the value."""
    # The library's models refuse a field that they do not know, and a newer server has such fields.
    is_the_librarys = any(base.__module__.startswith("kubernetes.") for base in model.__mro__)
    try:
        return model.model_validate(obj, extra="ignore" if is_the_librarys else None)
    except pydantic.ValidationError as error:
        faults = error.errors(include_input=False, include_url=False)
    # Raised out here so that the ValidationError, which holds the input, is not attached as context.
    described = (
        f"{'.'.join(map(str, fault['loc'])) or 'the object'}: {fault['msg']}" for fault in faults[:3]
    )
    raise Unreadable(f"cannot read {_identify(obj) or model.__name__}: {'; '.join(described)}")


def as_json(body: Json | pydantic.BaseModel) -> Json:
    """A model as the body of a write. Fields that are None are left out, as is empty metadata."""
    if not isinstance(body, pydantic.BaseModel):
        return body
    _refuse_hidden_values(body.model_dump())
    plain = _without_empty_metadata(body.model_dump(mode="json", by_alias=True, exclude_none=True))
    return {name: value for name, value in plain.items() if value or name not in ("apiVersion", "kind")}


def _refuse_hidden_values(value: Any) -> None:
    if isinstance(value, pydantic.SecretStr | pydantic.SecretBytes | pydantic.Secret):
        raise TypeError(
            "a model's secret field would be written as asterisks; pass its get_secret_value() in JSON"
        )
    if isinstance(value, dict | list | tuple | set):
        for part in value.values() if isinstance(value, dict) else value:
            _refuse_hidden_values(part)


def _without_empty_metadata(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_empty_metadata, value))
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("metadata"), dict):
        value = value | {"metadata": {name: part for name, part in value["metadata"].items() if part}}
    return {name: _without_empty_metadata(part) for name, part in value.items()}


def _identify(obj: object) -> str:
    if not isinstance(obj, dict) or not isinstance(metadata := obj.get("metadata"), dict):
        return ""
    name = "/".join(str(metadata[part]) for part in ("namespace", "name") if metadata.get(part))
    return f"{obj.get('kind') or 'object'} {name}"
