"""What holds a node up. An operation notes it on the node, and the pass makes conditions and Events of it.

The first line of a note names the cause. Any further lines are a container's output, which may hold secrets
and so stays out of Longwatch's log and Temporal's histories.
"""

import json
from collections.abc import Mapping

from longwatch.controllers.rollout.rules.spec.kinds import NodeKeys

# The drain notes these.
PROTECTED = "NonInterruptPodsRunning"
BUDGET, UNMANAGED, EMPTY_DIR, NOT_ENDING = (
    "PodDisruptionBudget",
    "UnmanagedPod",
    "EmptyDirData",
    "PodNotEnding",
)
OF_THE_DRAIN = (BUDGET, UNMANAGED, EMPTY_DIR, NOT_ENDING)
# The stage machine notes these, and each is a condition of its own.
PULL_FAILED, NOT_STARTED, STAGE_FAILED = "ImagePullFailed", "StageNotStarted", "StageFailed"
NODE_LATE, VOLUMES, GATE = "NodeLate", "VolumesAttached", "NodeAtGate"
OF_THE_STAGES = (PULL_FAILED, NOT_STARTED, STAGE_FAILED, NODE_LATE, VOLUMES, GATE)
# The API server has refused to create a stage's Pod or Job.
NOT_CREATED = "StageNotCreated"
# No holdup by itself. It keeps how an interrupt's container last failed, since its Job deletes the pod.
LAST_EXIT = "LastExit"


def read_holdups(annotations: Mapping[str, str], keys: NodeKeys) -> dict[str, str]:
    """The notes, by reason."""
    try:
        return {reason: str(text) for reason, text in json.loads(annotations.get(keys.blocked, "{}")).items()}
    except (ValueError, AttributeError):
        return {}


def causes(holdups: Mapping[str, str]) -> list[str]:
    return [text.partition("\n")[0] for reason, text in holdups.items() if reason != LAST_EXIT]


def output(holdups: Mapping[str, str]) -> list[str]:
    """The last lines of the container that failed."""
    return max((text.splitlines()[1:] for text in holdups.values()), key=len, default=[])
