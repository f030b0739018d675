"""The two forms of NVIDIA's API, and the names that each gives to keys and objects."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from longwatch.kube import JOB, POD, Finalizer, Json, Kind

# The prefix of the annotations that NVIDIA's operator does not know.
OWN_PREFIX = "rollout.longwatch/"
OUT_PREFIX, REBOOT_PREFIX = f"{OWN_PREFIX}out_", f"{OWN_PREFIX}reboot_"
# A node that is out of service is held, as by `Operation.holding`. All rollout objects share that hold.
HELD_BY, HOLDER = "operation.longwatch/held-by", "rollout"
# On an object: the nodes that were deleted during their reboot. A person removes it to go on.
VANISHED = f"{OWN_PREFIX}vanished"
# With the value "true", this label marks a pod without which the rollout cannot go on.
OWN_POD = f"{OWN_PREFIX}essential"


@dataclass(frozen=True)
class Form:
    """Skyhook or NodeWright. `operator_version` is the release of NVIDIA's operator that we match."""

    name: str
    group: str
    runs_as: Kind
    operator_version: str

    @cached_property
    def kind(self) -> Kind:
        return Kind(f"{self.group}/v1alpha1", self.name, f"{self.name.lower()}s", namespaced=False)

    @cached_property
    def policy_kind(self) -> Kind:
        return Kind(f"{self.group}/v1alpha1", "DeploymentPolicy", "deploymentpolicies", namespaced=False)

    @cached_property
    def finalizer(self) -> Finalizer:
        return Finalizer(self.kind, self.key(self.name.lower()))

    @property
    def uses_jobs(self) -> bool:
        return self.runs_as == JOB

    def key(self, name: str) -> str:
        return f"{self.group}/{name}"


SKYHOOK = Form("Skyhook", "skyhook.nvidia.com", POD, "v0.15.0")
NODEWRIGHT = Form("NodeWright", "nodewright.nvidia.com", JOB, "v0.22.0")
FORMS = {form.name: form for form in (SKYHOOK, NODEWRIGHT)}
CORDON_PREFIXES = tuple(form.key("cordon_") for form in FORMS.values())


class NodeKeys:
    """The annotations, labels and conditions that one rollout object keeps on a node."""

    def __init__(self, form: Form, name: str) -> None:
        self.form, self.name = form, name
        self.state = form.key(f"nodeState_{name}")
        self.status = form.key(f"status_{name}")
        self.version = form.key(f"version_{name}")
        self.cordon = form.key(f"cordon_{name}")
        self.drain_start = form.key(f"drainStart_{name}")
        self.drain_blocked = form.key(f"drainBlocked_{name}")
        self.not_ready = form.key(f"{name}/NotReady")
        self.erroring = form.key(f"{name}/Erroring")
        # The generation under which the current interrupt first ran, or "pending" before it starts.
        self.interrupt = f"{OWN_PREFIX}interrupt_{name}"
        # What holds the node up, as JSON messages by reason. The pass turns it into conditions.
        self.blocked = f"{OWN_PREFIX}blocked_{name}"
        self.admission = f"{OWN_PREFIX}admission_{name}"
        self.soak = f"{OWN_PREFIX}soak_{name}"
        self.out, self.reboot = OUT_PREFIX + name, REBOOT_PREFIX + name
        self.rebooted = f"{OWN_PREFIX}rebooted_{name}"
        self.detaching = f"{OWN_PREFIX}detaching_{name}"
        # This tells the node's holder who waits for it.
        self.awaits = f"awaited-by.operation.longwatch/rollout_{name}"

    @property
    def shared(self) -> tuple[str, ...]:
        """The annotations that a Skyhook and a NodeWright of the same name have in common."""
        reboots = self.reboot, self.rebooted, self.detaching
        return self.admission, self.interrupt, self.blocked, self.soak, self.out, *reboots


def safe_name(longest: int, *parts: str) -> str:
    """The name that NVIDIA's operator gives to an object, which lets either operator adopt it."""
    text = "-".join(parts).replace(".", "-")
    return f"{text[: longest - 9]}-{hashlib.sha256(text.encode()).hexdigest()[:8]}".lower()


def node_label(node: str) -> str:
    return node if len(node) <= 63 else safe_name(63, node)


def revision_of(uid: str, generation: int) -> str:
    """Names one spec of one object."""
    return f"{uid}/{generation}"


def name_of(obj: Json) -> str:
    return str(obj["metadata"]["name"])


def some_of(names: Iterable[str], most: int = 5) -> str:
    """The first few names for a message, and the number of the rest."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
