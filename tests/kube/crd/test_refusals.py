"""What a CRD cannot express is an error that names the field."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from annotated_types import Predicate
from pydantic import (
    AfterValidator,
    AnyUrl,
    BaseModel,
    BeforeValidator,
    Field,
    FutureDatetime,
    PastDate,
    PlainValidator,
    StringConstraints,
    create_model,
    model_validator,
)

from longwatch.kube import Column, Kind, Metadata, Model, Resource, Rule
from longwatch.kube.crd import Inexpressible, definition

KIND = Kind("example.com/v1", "Thing", "things")


class Tree(Model):
    children: tuple["Tree", ...] = ()


class Checked(Model):
    @model_validator(mode="after")
    def check(self):
        return self


class Terse(Model, str_max_length=3):
    text: str


@dataclass
class Initialised:
    def __post_init__(self):
        pass


def thing(annotation):
    return create_model(
        "Thing", __base__=Resource, spec=create_model("Spec", __base__=Model, my_field=annotation)
    )


def schema_of(model, kind=KIND):
    return definition(kind, model)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (Tree, ".children[*]: a CRD cannot describe a type that contains itself"),
        (Tree | Checked, ": a CRD has no unions"),
        (list[bool | str], "[*]: a CRD has no unions"),
        (Decimal, ": a CRD has no unions"),
        (Literal[1, "a"], ": the choices must all have one type"),
        (tuple[int, str], ": a CRD has no tuples"),
        (frozenset[tuple[int, ...]], ": a set in a CRD holds only"),
        (Callable, ": its type has no equivalent"),
        (
            Annotated[str, Field(pattern=re.compile("(?!a)"))],
            ": the API server's patterns have no lookaround",
        ),
        (Annotated[str, Field(json_schema_extra={"if": {}})], ": a CRD's schema has no keyword if"),
        (list[Annotated[str, Column("A")]], "[*]: a Column cannot be inside a list"),
    ],
)
def test_a_type_that_no_crd_can_have_is_refused(annotation, message):
    with pytest.raises(Inexpressible, match=re.escape(f"spec.myField{message}")):
        schema_of(thing(annotation))


@pytest.mark.parametrize(
    ("annotation", "check"),
    [
        (Annotated[str, AfterValidator(str.lower)], "the validator lower"),
        (Annotated[int | None, BeforeValidator(abs)], "the validator abs"),
        (Annotated[str, Predicate(str.islower)], "the validator"),
        (Annotated[str, PlainValidator(abs)], "the validator abs"),
        (Checked, "the validator check"),
        (Checked | None, "the validator check"),
        (Terse, "str_max_length"),
        (Initialised, "post-init"),
        (dict[int, str], "the type of the keys"),
        (dict[Annotated[str, Field(pattern="a")], str], "the type of the keys"),
        (Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)], "strip_whitespace"),
        (PastDate, "a limit on the date"),
        (FutureDatetime, "a limit on the time"),
        (timedelta, "the format duration"),
        (AnyUrl, "the format uri"),
    ],
)
def test_a_check_that_only_python_makes_is_refused_until_a_rule_stands_in_for_it(annotation, check):
    with pytest.raises(Inexpressible, match=rf"^spec\.myField: .*{check}.* Rule"):
        schema_of(thing(annotation))
    field = schema_of(thing(Annotated[annotation, Rule("true", "no")]))["properties"]["spec"]["properties"][
        "myField"
    ]
    assert field["x-kubernetes-validations"] == [{"rule": "true", "message": "no"}]


def test_a_required_status_and_limits_on_other_metadata_are_refused():
    with pytest.raises(Inexpressible, match=r"^status: .*default"):
        schema_of(create_model("Thing", __base__=Resource, status=Model))
    labelled = create_model("Labelled", __base__=Metadata, labels=(dict[str, str], Field(min_length=1)))
    with pytest.raises(Inexpressible, match=r"^metadata\.labels: "):
        schema_of(create_model("Thing", __base__=Resource, metadata=labelled))


@pytest.mark.parametrize(
    ("kind", "part"),
    [(Kind("v1", "Thing", "things"), "api_version"), (Kind("a.b/v1", "Thing", "Things"), "plural")],
)
def test_a_kind_that_no_crd_can_have_is_refused(kind, part):
    with pytest.raises(Inexpressible, match=rf"^Kind\.{part}: "):
        schema_of(thing(int), kind)


def test_a_plain_model_without_a_status_makes_a_cluster_scoped_crd_without_the_subresource():
    model = create_model("Thing", __base__=BaseModel, size=int)
    spec = definition(Kind("example.com/v1", "Thing", "things", namespaced=False), model)["spec"]
    assert (spec["scope"], spec["versions"][0].keys()) == ("Cluster", {"name", "served", "storage", "schema"})
    assert schema_of(model)["required"] == ["size"]
