"""VirtualNodes and pods as the cloudmap controller reads them, and the names that it records."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Literal

from pydantic import Field, TypeAdapter

from longwatch import Settings
from longwatch.kube import (
    Finalizer,
    InvalidSelector,
    Json,
    Kind,
    Model,
    Resource,
    Selector,
    find_condition,
    key_of,
)

VIRTUAL_NODE = Kind("appmesh.k8s.aws/v1beta2", "VirtualNode", "virtualnodes")
MESH = Kind("appmesh.k8s.aws/v1beta2", "Mesh", "meshes", namespaced=False)

# These three names are the App Mesh controller's, so that Longwatch can take its VirtualNodes over.
FINALIZER = "finalizers.appmesh.k8s.aws/aws-cloudmap-resources"
SERVICE_ARN = "cloudMapServiceARN"
GATE = "conditions.appmesh.k8s.aws/aws-cloudmap-healthy"
RECORD = "cloudmap.longwatch/registrations"

_FINALIZER = Finalizer(VIRTUAL_NODE, FINALIZER)

ENDED_PHASES = ("Succeeded", "Failed")


class CloudMapSettings(Settings):
    aws_region: str = Field("", description="The region of Cloud Map. By default, the AWS SDK's.")
    cloudmap_dns_ttl: int = Field(
        300, ge=0, le=2**31 - 1, description="The TTL in seconds of a new service's DNS records."
    )
    cloudmap_ip_family: Literal["auto", "ipv4", "ipv6"] = Field(
        "auto", description="Whether a new service gets A or AAAA records. auto follows the cluster."
    )
    enable_custom_health_check: bool = Field(
        False, description="Create services that keep unready pods registered, as unhealthy."
    )
    cloudmap_poll_interval: timedelta = Field(
        timedelta(seconds=3), gt=timedelta(), description="How often to check on what Cloud Map has pending."
    )
    cloudmap_gate_delay: timedelta = Field(
        timedelta(seconds=20),
        ge=timedelta(),
        description="How long an instance must be healthy before its pod's readiness gate opens.",
    )
    cloudmap_rate: float = Field(
        4, gt=0, description="Registrations a second for each worker. Other actions' rates scale with it."
    )


class _Attribute(Model):
    key: str
    value: str


class CloudMapDiscovery(Model):
    namespace_name: str
    service_name: str
    attributes: tuple[_Attribute, ...] = ()


class _Discovery(Model):
    aws_cloud_map: CloudMapDiscovery | None = None


class _PortMapping(Model):
    port: int


class _Listener(Model):
    port_mapping: _PortMapping


class MeshRef(Model):
    name: str
    uid: str


class _VirtualNodeSpec(Model):
    aws_name: str = ""
    mesh_ref: MeshRef | None = None
    pod_selector: Json | None = None
    listeners: tuple[_Listener, ...] = ()
    service_discovery: _Discovery | None = None


class VirtualNode(Resource):
    spec: _VirtualNodeSpec = Field(default_factory=_VirtualNodeSpec)

    @property
    def cloud_map(self) -> CloudMapDiscovery | None:
        return self.spec.service_discovery.aws_cloud_map if self.spec.service_discovery else None

    @property
    def held(self) -> bool:
        return _FINALIZER.is_on(self)


class _PodSpec(Model):
    node_name: str = ""
    readiness_gates: tuple[Json, ...] = ()


class _PodStatus(Model):
    phase: str = ""
    address: str = Field("", alias="podIP")
    addresses: tuple[Json, ...] = Field((), alias="podIPs")
    conditions: list[Json] = Field(default_factory=list)


class Pod(Resource):
    spec: _PodSpec = Field(default_factory=_PodSpec)
    status: _PodStatus = Field(default_factory=_PodStatus)
    # Not a field of the API object: `endpoints` sets it.
    on_lost_node: bool = False

    def condition(self, type: str) -> str | None:
        return (find_condition(self.status.conditions, type) or {}).get("status")

    @property
    def ready(self) -> bool:
        """Whether the pod can serve. `Ready` cannot tell that, because it waits for our readiness gate."""
        return self.condition("ContainersReady") == "True" and not self.on_lost_node

    @property
    def depends_on_node(self) -> bool:
        return depends_on_node(self.status.conditions)


def depends_on_node(conditions: list[Json]) -> bool:
    """Whether a pod with these conditions can serve only if its node is ready.

    When a node is lost, the control plane sets its pods' `Ready` to False, and no kubelet is left to change
    `ContainersReady`. A healthy pod that waits for a readiness gate looks the same, so the node must decide.
    """
    statuses = {condition.get("type"): condition.get("status") for condition in conditions}
    return statuses.get("ContainersReady") == "True" and statuses.get("Ready") in ("False", "Unknown")


def endpoints(pods: Iterable[Pod], lost_nodes: Collection[str] = ()) -> dict[str, Pod]:
    """The pod behind each address. Of several on one address, a ready one wins, then the first by name."""
    found: dict[str, Pod] = {}
    marked = (
        pod.model_copy(update={"on_lost_node": True})
        if pod.spec.node_name in lost_nodes and pod.depends_on_node
        else pod
        for pod in pods
    )
    for pod in sorted(marked, key=lambda pod: (not pod.ready, pod.metadata.name)):
        ending = pod.metadata.deletion_timestamp or pod.status.phase in ENDED_PHASES
        if pod.status.address and not ending:
            found.setdefault(pod.status.address, pod)
    return found


@dataclass(frozen=True)
class Registration:
    """A Cloud Map service, and the owner names under which a VirtualNode may have instances in it."""

    namespace: str
    service: str
    mesh: str
    node: str

    @property
    def place(self) -> str:
        return f"{self.service} in {self.namespace}"

    @property
    def owner(self) -> tuple[str, str]:
        return self.mesh, self.node


@dataclass(frozen=True)
class _Record:
    uid: str
    registrations: list[Registration]
    # Every instance of the VirtualNode has its mark. 0.1.0 and 0.2.0 wrote neither this nor the marks.
    marked: bool = False


_RECORD = TypeAdapter(_Record)


def read_record(node: VirtualNode) -> list[Registration]:
    """The registrations in the annotation, newest last. Raises ValueError if the annotation is damaged."""
    if RECORD not in node.metadata.annotations:
        return []
    record = _RECORD.validate_json(node.metadata.annotations[RECORD])
    # A copy of a VirtualNode must not clean up after the one it was copied from.
    return record.registrations if record.uid == node.metadata.uid else []


def may_have_unmarked(node: VirtualNode) -> bool:
    """Whether it may still have instances from an earlier release or from the App Mesh controller."""
    if RECORD not in node.metadata.annotations:
        return node.held
    try:
        record = _RECORD.validate_json(node.metadata.annotations[RECORD])
    except ValueError:
        return True
    return record.uid == node.metadata.uid and not record.marked


@dataclass(frozen=True)
class Claim:
    """The record and finalizers to write on one version of a VirtualNode."""

    uid: str
    resource_version: str
    record: str | None
    finalizers: list[str]


def claim(node: VirtualNode, registrations: Sequence[Registration], *, marked: bool = False) -> Claim | None:
    """The write that records these registrations, or None if the VirtualNode needs none.

    It has the finalizer exactly while it has registrations. One patch writes both, so they cannot disagree.
    """
    metadata = node.metadata
    record = json.dumps(asdict(_Record(metadata.uid, list(registrations), marked))) if registrations else None
    # The API server refuses a new finalizer on an object that is being deleted.
    patch = _FINALIZER.patch(
        node, present=bool(registrations) and (node.held or not metadata.deletion_timestamp)
    )
    finalizers = patch["metadata"]["finalizers"] if patch else metadata.finalizers
    if (record, finalizers) == (metadata.annotations.get(RECORD), metadata.finalizers):
        return None
    return Claim(metadata.uid, metadata.resource_version, record, finalizers)


def default_mesh(cluster_uid: str) -> str:
    return f"longwatch-{cluster_uid}"


def mesh_name(
    reference: MeshRef | None, mesh: Json | None, recorded: Sequence[Registration], cluster_uid: str
) -> str:
    """The mesh name for instances. With a `meshRef` it is the one that the App Mesh controller used."""
    if not reference:
        return default_mesh(cluster_uid)
    if mesh and mesh["metadata"]["uid"] == reference.uid:
        return str(mesh.get("spec", {}).get("awsName") or reference.name)
    return recorded[-1].mesh if recorded else reference.name


def aws_name(node: VirtualNode) -> str:
    return node.spec.aws_name or f"{node.metadata.name}_{node.metadata.namespace}"


def uses_cloud_map(node: Json) -> bool:
    return "awsCloudMap" in node.get("spec", {}).get("serviceDiscovery", {})


class SelectorTable:
    """One namespace's VirtualNodes, indexed by a label that each requires, so that pods match quickly."""

    def __init__(self, nodes: list[Json]) -> None:
        self._by_label: dict[tuple[str, str], list[tuple[str, Selector]]] = defaultdict(list)
        self._others: list[tuple[str, Selector]] = []
        parsed = []
        for node in filter(uses_cloud_map, nodes):
            source = node["spec"].get("podSelector")
            try:
                selector = Selector.parse(source)
            except InvalidSelector:
                continue  # The VirtualNode's own pass reports this, and ignores pods until it is fixed.
            if source is not None:
                parsed.append(((key_of(node), selector), (source.get("matchLabels") or {}).items()))
        uses = Counter(label for _, required in parsed for label in required)
        for entry, required in parsed:
            (self._by_label[min(required, key=uses.__getitem__)] if required else self._others).append(entry)

    def keys(self, labels: Mapping[str, str]) -> list[str]:
        candidates = [entry for label in labels.items() for entry in self._by_label.get(label, ())]
        return [key for key, selector in candidates + self._others if selector.matches(labels)]
