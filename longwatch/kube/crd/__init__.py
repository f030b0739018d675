"""Makes a CustomResourceDefinition from a pydantic model."""

import re

from pydantic import BaseModel

from longwatch.kube.crd.describing import describe
from longwatch.kube.crd.structural import Converter, Inexpressible
from longwatch.kube.kinds import Json, Kind
from longwatch.kube.resources import Metadata

__all__ = ["Inexpressible", "definition"]

_LABEL = r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?"
_GROUP = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)+"
_AGE = {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}


def definition(kind: Kind, model: type[BaseModel]) -> Json:
    """The CRD under which the API server stores only objects that `model` accepts.

    Raises Inexpressible, which names the field, if the model has a type or a check that a CRD cannot have.
    """
    _check_names(kind)
    described = describe(model)
    converter = Converter(described.pop("$defs", {}))
    root = converter.resolve(described)
    # The API server has its own schema for these three, and a CRD may restrict only the name.
    declared = root.get("properties", {})
    standard = {"apiVersion": {"type": "string"}, "kind": {"type": "string"}}
    standard["metadata"] = _metadata(model, converter.resolve(declared.get("metadata", {})))
    own = {name: field for name, field in declared.items() if name not in standard}
    required = [name for name in root.get("required", ()) if name not in standard]
    if "status" in required:
        raise Inexpressible("status", "a new object has no status, so give the field a default")
    schema = converter.convert(root | {"properties": standard | own, "required": required}, "")

    version: Json = {"name": kind.version, "served": True, "storage": True}
    if "status" in own:
        # With a default, an object that no controller has seen would seem to have a reported status.
        schema["properties"]["status"].pop("default", None)
        version["subresources"] = {"status": {}}
    if columns := converter.columns:
        # kubectl shows its own Age column only for a CRD that has no columns.
        has_age = any(column["name"].lower() == "age" for column in columns)
        version["additionalPrinterColumns"] = columns if has_age else [*columns, _AGE]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{kind.group}"},
        "spec": {
            "group": kind.group,
            "scope": "Namespaced" if kind.namespaced else "Cluster",
            "names": {"kind": kind.name, "plural": kind.plural, "singular": kind.name.lower()},
            "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
        },
    }


def _check_names(kind: Kind) -> None:
    if not re.fullmatch(_GROUP, kind.group) or not re.fullmatch(_LABEL, kind.version):
        raise Inexpressible("Kind.api_version", "a CRD needs a domain and a version, as in example.com/v1")
    for part, value in (("name", kind.name.lower()), ("plural", kind.plural)):
        if not re.fullmatch(_LABEL, value):
            raise Inexpressible(f"Kind.{part}", "use up to 63 letters and digits, in lower case for a plural")


def _metadata(model: type[BaseModel], schema: Json) -> Json:
    """The part of the model's `metadata` that a CRD can keep, which is only what it says about the name."""
    field = model.model_fields.get("metadata")
    if not field or field.annotation is Metadata:
        return {"type": "object"}
    declared, usual = schema.get("properties", {}), describe(Metadata)["properties"]
    for name in declared.keys() - {"name"}:
        if declared[name] != usual.get(name):
            raise Inexpressible(f"metadata.{name}", "a CRD can restrict nothing in metadata but the name")
    name_rules = {key: value for key, value in declared.get("name", {}).items() if key != "default"}
    return schema | {
        "description": None,
        "required": [],
        "properties": {"name": name_rules} if name_rules else {},
    }
