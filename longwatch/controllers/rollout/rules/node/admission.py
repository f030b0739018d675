"""A node's copy of what its steps need from the object's status, which grows with the fleet."""

from dataclasses import replace

from longwatch.controllers.rollout.rules.node.records import NodeRecord
from longwatch.controllers.rollout.rules.spec.kinds import name_of
from longwatch.controllers.rollout.rules.spec.objects import Rollout
from longwatch.kube import Json, annotations_of


class Admission(NodeRecord):
    """`revision` is the uid and the generation of the object whose status it was taken from."""

    revision: str
    picked_at: str
    order: int
    config_updates: dict[str, list[str]] = {}  # noqa: RUF012


def admission_of(rollout: Rollout, node: Json) -> Admission | None:
    """What the status says of a node. It keeps its order, which in the status moves as later nodes finish."""
    if not (picked_at := rollout.members.get(name_of(node))):
        return None
    stored = Admission.read(annotations_of(node), rollout.keys.admission)
    is_same_place = stored and (stored.revision, stored.picked_at) == (rollout.revision, picked_at)
    order = stored.order if stored and is_same_place else rollout.node_order(name_of(node))
    return Admission(
        revision=rollout.revision, picked_at=picked_at, order=order, config_updates=rollout.config_updates
    )


def as_admitted(rollout: Rollout, node: Json) -> Rollout | None:
    """The object with the status that the node's admission gives, or None if it has none of this revision."""
    admission = Admission.read(annotations_of(node), rollout.keys.admission)
    if not admission or admission.revision != rollout.revision:
        return None
    status = {
        "nodePriority": {name_of(node): admission.picked_at},
        "nodeOrderOffset": admission.order,
        "configUpdates": admission.config_updates,
    }
    return replace(rollout, obj=rollout.obj | {"status": status})
