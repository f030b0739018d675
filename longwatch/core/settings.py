"""The base class of a controller's settings."""

from datetime import timedelta
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

from longwatch.kube import parse_duration


class Settings(BaseModel):
    """A controller's settings. Every field needs a default.

    On the command line a field `some_name` is the flag `--some-name` and the variable
    `LONGWATCH_SOME_NAME`, with the field's description as its help. Controllers that declare the same
    name share the flag. A `timedelta` field reads `500ms`, `30s` or `1m`, and a tuple field reads `a,b`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    @field_validator("*", mode="before")
    @classmethod
    def _read_text(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, str) and info.field_name:
            annotation = cls.model_fields[info.field_name].annotation
            if timedelta in (annotation, *get_args(annotation)):
                return parse_duration(value)
            if get_origin(annotation) is tuple:
                return tuple(item.strip() for item in value.split(",") if item.strip())
        return value


SettingsType = TypeVar("SettingsType", bound=Settings)


def as_model(settings: Settings, model: type[SettingsType]) -> SettingsType:
    if not isinstance(settings, model):
        raise TypeError(f"declare the controller with settings={model.__name__}()")
    return settings
