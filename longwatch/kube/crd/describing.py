"""A model's JSON Schema, with a note wherever the model checks something that JSON Schema leaves out."""

from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, NoDefault

from longwatch.kube.kinds import Json
from longwatch.kube.markers import CLASS_RULES, RULES
from longwatch.kube.resources import Model

# Names a check that the schema lacks. A Rule in the same place stands in for it.
HIDDEN_CHECK = "x-longwatch-hidden-check"
# Says why the type has no schema at all.
NO_SCHEMA = "x-longwatch-no-schema"

_TIME_LIMITS = {"gt", "ge", "lt", "le", "now_op"}


def describe(model: type[BaseModel]) -> Json:
    return model.model_json_schema(by_alias=True, schema_generator=_Generator)


def _noted(schema: Json, check: str, present: object = True) -> Json:
    return schema | {HIDDEN_CHECK: check} if present else schema


def _with_validator(described: Json, core: Any) -> Json:
    function = core["function"]["function"]
    # Every Model has this one, and the API server drops nulls in the same way.
    harmless = getattr(function, "__func__", None) is vars(Model)["_drop_nulls"].__func__
    return _noted(described, f"the validator {getattr(function, '__name__', function)}", not harmless)


def _with_class(described: Json, core: Any) -> Json:
    cls = core["cls"]
    if rules := getattr(cls, CLASS_RULES, ()):
        described = described | {RULES: [*described.get(RULES, ()), *rules]}
    config = core.get("config", {})
    limits = sorted(config.keys() & {"str_min_length", "str_max_length", "str_strip_whitespace"})
    described = _noted(described, f"the setting {', '.join(limits)}", limits)
    # pydantic also gives a post-init hook to every model that has private attributes.
    hook = getattr(
        cls, core.get("post_init") if isinstance(core.get("post_init"), str) else "__post_init__", None
    )
    return _noted(described, "the post-init method", hook and not hook.__module__.startswith("pydantic"))


class _Generator(GenerateJsonSchema):
    def function_before_schema(self, schema: Any) -> Json:
        return _with_validator(super().function_before_schema(schema), schema)

    def function_after_schema(self, schema: Any) -> Json:
        return _with_validator(super().function_after_schema(schema), schema)

    def function_wrap_schema(self, schema: Any) -> Json:
        return _with_validator(super().function_wrap_schema(schema), schema)

    def function_plain_schema(self, schema: Any) -> Json:
        return _with_validator(super().function_plain_schema(schema), schema)

    def model_schema(self, schema: Any) -> Json:
        return _with_class(super().model_schema(schema), schema)

    def dataclass_schema(self, schema: Any) -> Json:
        return _with_class(super().dataclass_schema(schema), schema)

    def str_schema(self, schema: Any) -> Json:
        limited = schema.get("strip_whitespace") and schema.keys() & {"min_length", "pattern"}
        return _noted(super().str_schema(schema), "a limit that applies after strip_whitespace", limited)

    def date_schema(self, schema: Any) -> Json:
        return _noted(super().date_schema(schema), "a limit on the date", schema.keys() & _TIME_LIMITS)

    def datetime_schema(self, schema: Any) -> Json:
        limited = schema.keys() & _TIME_LIMITS or schema.get("tz_constraint", "aware") != "aware"
        return _noted(super().datetime_schema(schema), "a limit on the time", limited)

    def dict_schema(self, schema: Any) -> Json:
        keys = self.generate_inner(schema["keys_schema"]) if "keys_schema" in schema else {}
        described = super().dict_schema(schema)
        described.pop("propertyNames", None)
        if patterns := described.pop("patternProperties", None):
            described["additionalProperties"] = next(iter(patterns.values()))
        return _noted(described, "the type of the keys", keys not in ({}, {"type": "string"}))

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Json:
        return {NO_SCHEMA: error_info}

    def get_default_value(self, schema: Any) -> Any:
        """Use a default factory only for a model or an empty collection. Another could differ each time."""
        if "default_factory" not in schema or schema.get("default_factory_takes_data"):
            return super().get_default_value(schema)
        value = schema["default_factory"]()
        return value if isinstance(value, BaseModel) or value in ([], {}, (), set()) else NoDefault

    def encode_default(self, dft: Any) -> Any:
        # The fields that a model leaves unset get their own defaults later.
        return TypeAdapter(Any).dump_python(dft, mode="json", by_alias=True, exclude_unset=True)
