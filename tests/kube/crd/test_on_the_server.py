"""A real API server accepts a generated CRD, and then refuses the objects that the model refuses."""

import asyncio
import enum
import json
from datetime import date, datetime
from ipaddress import IPv4Address
from typing import Annotated, Any, Literal
from uuid import UUID

import pytest
from pydantic import UUID4, ConfigDict, Field, ValidationError, field_validator, model_validator

from longwatch.cli.common.output import manifest_yaml
from longwatch.kube import Column, Invalid, Json, Kind, Metadata, Model, Resource, Rule
from longwatch.kube.crd import definition

WIDGET = Kind("crd.longwatch.test/v1", "Widget", "widgets")
ID = "5b1f0c0e-7d0a-4c57-9a39-0f6f6f1f2a11"


class Colour(enum.Enum):
    RED = "red"
    YES = "y"


class Port(Model):
    number: int = Field(80, gt=0, lt=65536)
    protocol: Literal["TCP"] | Literal["UDP"] = "TCP"


@Rule("self.low <= self.high", "low must not be above high")
class Range(Model):
    low: int = 1
    high: int = 10

    @model_validator(mode="after")
    def ordered(self):
        if self.low > self.high:
            raise ValueError("low must not be above high")
        return self


class Open(Model):
    model_config = ConfigDict(extra="allow")
    known: bool = False


class Spec(Model):
    image: Annotated[str, Column("Image")] = Field(min_length=1, max_length=20, description="What to run.")
    replica_count: Annotated[int, Column("Replicas")] = Field(1, ge=0, le=5)
    ratio: float = Field(0.5, gt=0, le=1)
    step: int = Field(2, multiple_of=2)
    tag: str = Field("", pattern=r"^v\d+$")
    colour: Colour = Colour.YES
    version: Literal[2] = 2
    title: str | None = None
    surge: Annotated[int, Field(ge=0)] | Annotated[str, Field(pattern=r"^\d+%$")] = "25%"
    ports: list[Port] = Field([Port()], min_length=1, max_length=2)
    zones: frozenset[str] = frozenset()
    holes: tuple[int | None, ...] = ()
    limits: dict[str, Annotated[int, Field(ge=0)]] = Field(default_factory=dict, max_length=2)
    range: Range = Field(default_factory=Range)
    narrow: Range = Range(high=2)
    open: Open | None = None
    raw: Json | None = None
    anything: Any = None
    at: datetime | None = None
    day: date | None = None
    id: UUID | None = None
    random_id: UUID4 | None = None
    address: IPv4Address | None = None
    owner: Annotated[str | None, Rule("self != 'root'", "root may not own it")] = None
    storage_class: Annotated[str, Rule("self == oldSelf", "cannot be changed")] = "fast"

    @field_validator("owner")
    @classmethod
    def not_root(cls, value):
        if value == "root":
            raise ValueError("root may not own it")
        return value


class Status(Model):
    conditions: Annotated[list[Json], Column("Ready", '[?(@.type=="Ready")].status')] = []  # noqa: RUF012


class ShortName(Metadata):
    name: str = Field("", max_length=12)


class Widget(Resource):
    """A thing to test with."""

    metadata: ShortName
    spec: Spec
    status: Status = Status()


# For each field of the spec: values that the model accepts, and values that it refuses.
VALUES = {
    "image": (["x" * 20], ["", "x" * 21, 7, None]),
    "replicaCount": ([0, 5, None], [-1, 6, 1.5, "many"]),
    "ratio": ([1, 0.01], [0, 1.01]),
    "step": ([4], [3]),
    "tag": (["v1"], ["", "1"]),
    "colour": (["red", "y"], ["blue", True]),
    "version": ([2], [1]),
    "title": (["a", None], [1]),
    "surge": ([0, "10%"], [-1, "ten", []]),
    "ports": ([[{}, {"protocol": "UDP"}]], [[], [{}] * 3, [{"number": 0}], [{"protocol": "tcp"}], [None]]),
    "zones": ([["a", "b"]], [[1], "a"]),
    "holes": ([[1, None]], [["a"]]),
    "limits": ([{"cpu": 1}], [{"cpu": -1}, {"a": 1, "b": 1, "c": 1}]),
    "range": ([{"low": 10}], [{"low": 11}, []]),
    "open": ([{"more": [1]}], [{"known": "maybe"}]),
    "raw": ([{"a": {"b": [1]}}], [[1]]),
    "anything": ([1, {"a": [1]}], []),
    "at": (["2026-01-01T00:00:00Z"], ["yesterday"]),
    "day": (["2026-01-01"], ["2026-13-01"]),
    "id": ([ID, ID.upper(), ID.replace("-", "")], ["5b1f", ID.replace("-", "", 1)]),
    "randomId": ([ID], [ID.replace("-", "", 3), ID.replace("-4", "-1")]),
    "address": (["10.0.0.1"], ["10.0.0.256", "::1"]),
    "owner": (["me"], ["root"]),
}


@pytest.fixture(scope="module", autouse=True)
def installed(stack):
    text = manifest_yaml([definition(WIDGET, Widget)])
    assert stack.kubectl("apply", "--validate=strict", "-f", "-", input=text).stderr == ""
    stack.kubectl("wait", "--for=condition=Established", "-f", "-", input=text)
    yield
    stack.kubectl("delete", "--wait=false", "-f", "-", input=text)


def widget(namespace, name="w", **spec):
    return {"metadata": {"name": name, "namespace": namespace}, "spec": {"image": "app"} | spec}


@pytest.mark.promise(name="bad-input")
async def test_the_server_and_the_model_agree_on_every_value(kube, namespace):
    async def verdicts(body):
        try:
            expected = Widget.model_validate(body).spec
        except ValidationError:
            expected = None
        try:
            stored = Widget.model_validate(await kube.create(WIDGET, body)).spec
        except Invalid:
            stored = None
        return expected, stored

    cases = [
        (field, value, value_is_good)
        for field, both in VALUES.items()
        for value_is_good, values in zip((True, False), both, strict=True)
        for value in values
    ]
    for number, (field, value, good) in enumerate(cases):
        expected, stored = await verdicts(widget(namespace, f"w{number}", **{field: value}))
        assert (expected is not None, stored) == (good, expected), (field, value)
    assert await verdicts(widget(namespace, "n" * 13)) == (None, None)
    assert await verdicts({"metadata": {"name": "no-spec", "namespace": namespace}}) == (None, None)


async def test_defaults_status_columns_descriptions_and_transition_rules_work(stack, kube, namespace):
    created = await kube.create(WIDGET, widget(namespace) | {"status": {"conditions": [{"type": "Mine"}]}})
    assert "status" not in created
    # The default of `tag` breaks its own pattern, so only the model has it.
    defaults = Spec(image="app").model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"tag"})
    assert created["spec"] == defaults

    ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    await kube.patch(WIDGET, "w", namespace, ready, subresource="status")
    table = await asyncio.to_thread(stack.kubectl, "get", f"widgets.{WIDGET.group}", "-n", namespace)
    heading, row = map(str.split, table.stdout.splitlines())
    assert (heading, row[:-1]) == (["NAME", "IMAGE", "REPLICAS", "READY", "AGE"], ["w", "app", "1", "True"])

    with pytest.raises(Invalid, match="cannot be changed"):
        await kube.patch(WIDGET, "w", namespace, {"spec": {"storageClass": "slow"}})
    stored = await asyncio.to_thread(stack.kubectl, "get", "crd", f"widgets.{WIDGET.group}", "-o", "json")
    schema = json.loads(stored.stdout)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    assert schema["description"] == "A thing to test with."
    assert schema["properties"]["spec"]["properties"]["image"]["description"] == "What to run."
