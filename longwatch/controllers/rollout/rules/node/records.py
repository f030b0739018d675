"""What the controller notes about a node, as JSON in the node's annotations."""

from collections.abc import Mapping
from typing import Self

from pydantic import AwareDatetime, ValidationError

from longwatch.controllers.rollout.rules.spec.kinds import CORDON_PREFIXES, OUT_PREFIX, REBOOT_PREFIX
from longwatch.kube import Json, Model, annotations_of


class NodeRecord(Model):
    @classmethod
    def read(cls, annotations: Mapping[str, str], key: str) -> Self | None:
        """None if there is no record, or if it cannot be read."""
        try:
            return cls.model_validate_json(annotations[key]) if key in annotations else None
        except ValidationError:
            return None

    def stored(self) -> str:
        return self.model_dump_json(by_alias=True, exclude_defaults=True)


class OutOfService(NodeRecord):
    """That an object has taken a node out of service, under its own cordon or a person's.

    Attributes:
        added: The labels and annotations that rollouts have put on the node, and must take off again.
        has_begun: The node is past its first eviction, so no gate stops it.
    """

    since: AwareDatetime
    added: tuple[str, ...] = ()
    has_begun: bool = False


class Detaching(NodeRecord):
    """That a reboot waits for volumes to detach, and how long at most."""

    until: AwareDatetime


def holder_of(node: Json) -> str | None:
    """The name of an object that has the node out of service, if any has."""
    keys = (key for key in annotations_of(node) if key.startswith((*CORDON_PREFIXES, OUT_PREFIX)))
    return next((key.partition("_")[2] for key in keys), None)


def is_rebooting(node: Json) -> bool:
    """A deleted object leaves its record for a new one of that name, but no longer has the node."""
    return holder_of(node) is not None and any(key.startswith(REBOOT_PREFIX) for key in annotations_of(node))
