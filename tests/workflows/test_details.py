"""What a workflow remembers between passes."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel, Field

from longwatch.core.step_types import signature_of
from longwatch.kube import Model
from longwatch.workflows.key.details import from_details, to_details


class Target(Model):
    host_name: str


@dataclass
class Rollout:
    target: Target
    deadline: datetime
    pause: timedelta
    notes: dict = field(default_factory=dict)


ROLLOUT = Rollout(Target(host_name="é"), datetime(2030, 1, 1, tzinfo=UTC), timedelta(seconds=90), {"a": [1]})


def test_a_remembered_value_comes_back_whole_and_as_a_copy():
    details = to_details(ROLLOUT)
    assert from_details(Rollout, details) == ROLLOUT
    from_details(Rollout, details).notes["a"].append(object())
    assert from_details(Rollout, details) == ROLLOUT


class Picky(BaseModel, strict=True):
    at: datetime
    shown: int = Field(0, serialization_alias="Shown")
    read: int = Field(0, validation_alias="Read")


def test_strict_models_and_one_way_aliases_come_back_whole_from_memory_and_from_a_step():
    async def step(ctx, plan: Picky) -> Picky: ...

    picky, signature = Picky(at=ROLLOUT.deadline, shown=1, Read=2), signature_of(step)
    assert from_details(Picky, to_details(picky)) == picky
    assert signature.decode_arguments(signature.encode_arguments([picky])) == [picky]
    assert signature.decode_result(signature.encode_result(picky)) == picky


def test_nothing_and_an_empty_dict_are_recalled_as_none():
    assert from_details(Rollout, to_details({})) is None


def test_another_versions_fields_are_ignored_or_take_their_defaults():
    details = to_details(ROLLOUT) | {"since_removed": 1}
    del details["notes"]
    assert from_details(Rollout, details).notes == {}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    "value",
    [None, [1], "text", {"a": object()}, {"a": float("nan")}, {"a": "\ud800"}, nested(220), nested(400)],
    ids=type,
)
def test_what_continue_as_new_could_not_carry_is_refused(value):
    with pytest.raises(ValueError, match="only what JSON can"):
        to_details(value)


def test_the_limit_counts_bytes():
    assert to_details({"a": "é" * 32_000})
    with pytest.raises(ValueError, match="66009 bytes, over the limit of 64 KiB"):
        to_details({"a": "é" * 33_000})
