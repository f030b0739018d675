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
    try:
        return model.model_validate(obj)
    except pydantic.ValidationError as error:
        faults = error.errors(include_input=False, include_url=False)
    # Raised out here so that the ValidationError, which holds the input, is not attached as context.
    described = (
        f"{'.'.join(map(str, fault['loc'])) or 'the object'}: {fault['msg']}" for fault in faults[:3]
    )
    raise Unreadable(f"cannot read {_identify(obj) or model.__name__}: {'; '.join(described)}")


def _identify(obj: object) -> str:
    if not isinstance(obj, dict) or not isinstance(metadata := obj.get("metadata"), dict):
        return ""
    name = "/".join(str(metadata[part]) for part in ("namespace", "name") if metadata.get(part))
    return f"{obj.get('kind') or 'object'} {name}"
