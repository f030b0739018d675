"""`list[Condition]` in a model, with the helpers and on a real API server."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

import pytest
from pydantic import ValidationError

from longwatch.cli.common.output import manifest_yaml
from longwatch.kube import (
    Column,
    Condition,
    Invalid,
    Kind,
    Model,
    Resource,
    find_condition,
    is_condition_true,
    set_condition,
)
from longwatch.kube.crd import definition

LAMP = Kind("conditions.longwatch.test/v1", "Lamp", "lamps")
NOW = datetime(2030, 1, 2, 3, 4, 5, 678, UTC)
LATER = NOW + timedelta(hours=1)
(READY,) = set_condition(None, "Ready", True, "Lit", now=NOW, observed_generation=1)


class Status(Model):
    conditions: Annotated[list[Condition], Column("Ready", '[?(@.type=="Ready")].status')] = []  # noqa: RUF012


class Lamp(Resource):
    status: Status = Status()


@pytest.fixture(scope="module")
def installed(stack):
    text = manifest_yaml([definition(LAMP, Lamp)])
    assert stack.kubectl("apply", "--validate=strict", "-f", "-", input=text).stderr == ""
    stack.kubectl("wait", "--for=condition=Established", "-f", "-", input=text)
    yield
    stack.kubectl("delete", "--wait=false", "-f", "-", input=text)


@pytest.fixture
async def write(installed, kube, namespace):
    await kube.create(LAMP, {"metadata": {"name": "a", "namespace": namespace}})

    async def write(conditions):
        await kube.patch(LAMP, "a", namespace, {"status": {"conditions": conditions}}, subresource="status")
        return await kube.get(LAMP, "a", namespace, model=Lamp)

    return write


def test_a_condition_equals_its_json_and_can_be_hashed():
    one, other = Condition(**READY), Condition(**READY | {"reason": "Other"})
    assert one == READY
    assert [READY] == [one]  # noqa: SIM300
    assert other != READY
    assert other != one
    assert len({one, Condition(**READY), other}) == 2


def test_the_helpers_read_models():
    lamp = Lamp(metadata={}, status=Status(conditions=set_condition([READY], "Hot", False, "Led", now=NOW)))
    assert find_condition(lamp.status.conditions, "Hot").reason == "Led"
    assert find_condition(lamp.status.conditions, "Absent") is None
    assert [is_condition_true(lamp, type) for type in ("Ready", "Hot", "Absent")] == [True, False, False]
    assert not is_condition_true(Resource(metadata={}), "Ready")


async def test_a_condition_round_trips_and_is_then_no_change(write, stack, namespace):
    old = (await write([READY])).status.conditions
    assert old[0].last_transition_time == NOW.replace(microsecond=0)
    assert set_condition(old, "Ready", True, "Lit", now=LATER, observed_generation=1) == old
    assert stack.kubectl("get", "lamps", "-n", namespace, "--no-headers").stdout.split()[:2] == ["a", "True"]

    new = set_condition(old, "example.com/Hot", "Unknown", "NoSensor", "é" * 20000, now=LATER)
    assert new != old
    both = (await write(new)).status.conditions
    assert both == new

    lamp = await write(set_condition(both, "Ready", False, "Broken", now=LATER))
    assert not is_condition_true(lamp, "Ready")
    assert lamp.status.conditions[0].last_transition_time == LATER.replace(microsecond=0)
    assert lamp.status.conditions[1] == both[1]


async def test_the_server_refuses_what_the_model_refuses(write):
    mistakes = {
        "status": ["Yes", True, None],
        "type": ["", "not ready", None],
        "reason": ["", "two words", None],
        "message": ["x" * 32769],
        "lastTransitionTime": ["yesterday", "2030-01-02T03:04:05", None],
        "observedGeneration": [-1],
    }
    for field, values in mistakes.items():
        for value in values:
            with pytest.raises(ValidationError):
                Condition.model_validate(READY | {field: value})
            with pytest.raises(Invalid, match=field):
                await write([READY | {field: value}])


async def test_the_list_is_keyed_by_type(write, kube, namespace):
    with pytest.raises(Invalid, match="Duplicate"):
        await write([READY, READY | {"status": "False"}])
    await write([READY])
    hot = Status(conditions=set_condition(None, "Hot", False, "Led", now=NOW))
    await kube.apply(
        LAMP, Lamp(metadata={"name": "a", "namespace": namespace}, status=hot), subresource="status"
    )
    lamp = await kube.get(LAMP, "a", namespace, model=Lamp)
    assert {condition.type for condition in lamp.status.conditions} == {"Ready", "Hot"}
