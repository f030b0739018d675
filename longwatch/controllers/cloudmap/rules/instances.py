"""What a Cloud Map service should hold: its settings, each instance's attributes, and the difference."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from longwatch.controllers.cloudmap.rules.objects import (
    SERVICE_ARN,
    CloudMapSettings,
    Pod,
    Registration,
    VirtualNode,
    default_mesh,
)
from longwatch.kube import Json, Selector

Attributes = dict[str, str]

IPV4, IPV6, PORT = "AWS_INSTANCE_IPV4", "AWS_INSTANCE_IPV6", "AWS_INSTANCE_PORT"
INITIAL_HEALTH = "AWS_INIT_HEALTH_STATUS"
POD_NAME, POD_NAMESPACE = "k8s.io/pod", "k8s.io/namespace"
MESH_NAME, NODE_NAME = "appmesh.k8s.aws/mesh", "appmesh.k8s.aws/virtualNode"
OWNER = "cloudmap.longwatch/owner"

_TOPOLOGY = {"REGION": "region", "AVAILABILITY_ZONE": "zone"}
_NEEDED_BY_RECORD = {"A": IPV4, "AAAA": IPV6, "SRV": PORT, "CNAME": "AWS_INSTANCE_CNAME"}
_MOST_CUSTOM_ATTRIBUTES = 30
_MOST_CHARACTERS = 5000 - len(INITIAL_HEALTH + "UNHEALTHY")
_KEY = re.compile(r"[!-~]{1,255}")
_VALUE = re.compile(r"([!-~][ \t!-~]{0,1023})?")
_NAME_PART = r"([a-zA-Z0-9_][a-zA-Z0-9_-]{0,61}[a-zA-Z0-9_]|[a-zA-Z0-9])"
_SERVICE_NAME = re.compile(rf"(?=.{{1,127}}$){_NAME_PART}(\.{_NAME_PART})*|\.")


@dataclass(frozen=True)
class Service:
    """The properties of a Cloud Map service that never change, and so can be kept from pass to pass."""

    id: str
    arn: str = ""
    creator: str = ""
    custom_health: bool = False
    record_types: tuple[str, ...] = ()
    # The account that owns its namespace, if Cloud Map said so.
    owner: str = ""

    @property
    def reference(self) -> str:
        """How a request names the service."""
        return reference_to({"Id": self.id, "Arn": self.arn, "ResourceOwner": self.owner})


def reference_to(resource: Json) -> str:
    """How a request names a namespace or a service that Cloud Map has described.

    What another account shares must be named by its ARN. An ARN works for the account's own resources too,
    so it is used wherever Cloud Map reports an owner, and the worker need not know its own account.
    """
    return str(resource["Arn"] if resource.get("ResourceOwner") else resource["Id"])


def is_same_name(one: str, other: str, namespace: Json) -> bool:
    """Compare two service names. Case matters in an HTTP namespace, and not in a DNS one."""
    return one == other if namespace["Type"] == "HTTP" else one.lower() == other.lower()


def creation_fault(name: str, namespace_type: str) -> str | None:
    if namespace_type not in ("HTTP", "DNS_PRIVATE"):
        return f"services are created only in HTTP and DNS_PRIVATE namespaces, and this is {namespace_type}"
    if not _SERVICE_NAME.fullmatch(name):
        return "serviceName must be up to 127 letters, digits, '-' and '_', in dotted parts of up to 63"
    return None


def creation_request(
    node: VirtualNode, name: str, namespace_id: str, record_type: str | None, settings: CloudMapSettings
) -> Json:
    metadata = node.metadata
    # CreatorRequestId marks the service as ours. It is also an idempotency token, so a second service of the
    # same VirtualNode needs a different one.
    suffix = f"/{metadata.resource_version}" if SERVICE_ARN in metadata.annotations else ""
    request: Json = {"Name": name, "NamespaceId": namespace_id, "CreatorRequestId": metadata.uid + suffix}
    if record_type:
        records = [{"Type": record_type, "TTL": settings.cloudmap_dns_ttl}]
        request["DnsConfig"] = {"RoutingPolicy": "MULTIVALUE", "DnsRecords": records}
    if settings.enable_custom_health_check:
        request["HealthCheckCustomConfig"] = {"FailureThreshold": 1}
    return request


def created_by(service: Service, node: VirtualNode) -> bool:
    return service.creator.partition("/")[0] == node.metadata.uid


def is_attribute_value(text: str) -> bool:
    return bool(_VALUE.fullmatch(text))


@dataclass(frozen=True)
class Owner:
    """A VirtualNode, with what it takes to tell its instances from those of others with its owner names."""

    node: VirtualNode
    cluster_uid: str
    # The rest is for instances that have no mark. `pods` has the name and address of each selected pod.
    selector: Selector | None = None
    pods: Collection[tuple[str, str]] = ()
    # The other owners have had their time to mark their instances, so those that are left are this one's.
    takes_unclaimed: bool = False

    @property
    def mark(self) -> str:
        """It holds no uid of the VirtualNode, so that one which is created again finds its instances."""
        return f"{self.cluster_uid}/{self.node.metadata.namespace}/{self.node.metadata.name}"

    def recognises(self, address: str, stored: Attributes) -> bool:
        if OWNER in stored:
            return stored[OWNER] == self.mark
        if self.takes_unclaimed or (stored.get(POD_NAME), address) in self.pods:
            return True
        # An instance keeps its pod's labels after the pod is gone, but another cluster's pods have them too.
        of_this_cluster = stored.get(MESH_NAME) == default_mesh(self.cluster_uid)
        return of_this_cluster and self.selector is not None and self.selector.matches(stored)


def possibly_owned(
    instances: Mapping[str, Attributes], owner: Owner, registrations: Iterable[Registration]
) -> dict[str, Attributes]:
    """The instances with these owner names, except any of another Kubernetes namespace or another mark."""
    names = {registration.owner for registration in registrations}
    namespace, mark = owner.node.metadata.namespace, owner.mark
    return {
        address: stored
        for address, stored in instances.items()
        if (stored.get(MESH_NAME), stored.get(NODE_NAME)) in names
        and stored.get(POD_NAMESPACE, namespace) == namespace
        and stored.get(OWNER, mark) == mark
    }


def owned(
    instances: Mapping[str, Attributes], owner: Owner, registrations: Iterable[Registration]
) -> dict[str, Attributes]:
    """The instances that the owner may change or remove."""
    possible = possibly_owned(instances, owner, registrations)
    return {address: stored for address, stored in possible.items() if owner.recognises(address, stored)}


def topology(node_labels: Mapping[str, str]) -> Attributes:
    return {
        attribute: value
        for attribute, label in _TOPOLOGY.items()
        if (
            value := node_labels.get(f"topology.kubernetes.io/{label}")
            or node_labels.get(f"failure-domain.beta.kubernetes.io/{label}")
        )
    }


def attributes(
    owner: Owner, registration: Registration, pod: Pod, location: Attributes
) -> tuple[Attributes, list[str]]:
    """An instance's attributes, and the keys that Cloud Map would refuse or has no room for."""
    node = owner.node
    addresses = [*(entry["ip"] for entry in pod.status.addresses), pod.status.address]
    fixed = {IPV6 if ":" in address else IPV4: address for address in addresses} | location
    fixed |= {POD_NAME: pod.metadata.name, POD_NAMESPACE: pod.metadata.namespace or ""}
    fixed |= {MESH_NAME: registration.mesh, NODE_NAME: registration.node, OWNER: owner.mark}
    if node.spec.listeners:
        fixed[PORT] = str(node.spec.listeners[0].port_mapping.port)
    kept, left_out = dict(fixed), []
    slots = _MOST_CUSTOM_ATTRIBUTES - sum(not key.startswith("AWS_") for key in fixed)
    room = _MOST_CHARACTERS - sum(len(key + value) for key, value in fixed.items())
    for key, value in _custom(node, pod).items():
        if key in fixed or key == INITIAL_HEALTH:
            continue
        # Cloud Map interprets AWS_ keys. AWS_ALIAS_DNS_NAME, for one, would send traffic to another host.
        allowed = _KEY.fullmatch(key) and is_attribute_value(value) and not key.startswith("AWS_")
        if allowed and slots and len(key + value) <= room:
            kept[key], slots, room = value, slots - 1, room - len(key + value)
        else:
            left_out.append(key)
    return kept, left_out


def comparable(stored: Attributes) -> Attributes:
    return {key: value for key, value in stored.items() if key != INITIAL_HEALTH}


def health_of(pod: Pod) -> str:
    return "HEALTHY" if pod.ready else "UNHEALTHY"


@dataclass
class Difference:
    """The writes that a service needs, by instance address, and the problems that prevent others."""

    register: dict[str, Attributes] = field(default_factory=dict)
    deregister: list[str] = field(default_factory=list)
    # The pods whose instances are as they should be.
    in_place: dict[str, Pod] = field(default_factory=dict)
    # Another owner's instances at addresses that we want.
    clashes: dict[str, Attributes] = field(default_factory=dict)
    left_out: set[str] = field(default_factory=set)
    # Attributes that the service's DNS records need and some pod lacks.
    lacking: set[str] = field(default_factory=set)


def difference(
    owner: Owner,
    registrations: Sequence[Registration],
    service: Service,
    instances: Mapping[str, Attributes],
    pods: Mapping[str, Pod],
    locations: Mapping[str, Attributes],
) -> Difference:
    """Compare a service with `pods`. Instances under earlier `registrations` are rewritten to the last.

    A pod whose node is not in `locations` keeps the region and zone that it has.
    """
    result, ours = Difference(), owned(instances, owner, registrations)
    needed = {_NEEDED_BY_RECORD[type] for type in service.record_types if type in _NEEDED_BY_RECORD}
    for address, pod in pods.items():
        stored = ours.get(address, {})
        if not pod.ready and not (service.custom_health and stored):
            continue
        if address in instances and not stored:
            result.clashes[address] = instances[address]
            continue
        location = locations.get(pod.spec.node_name)
        if location is None:
            location = _stored_location(owner.node, pod, stored)
        wanted, left_out = attributes(owner, registrations[-1], pod, location)
        result.left_out.update(left_out)
        if wanted == comparable(stored):
            result.in_place[address] = pod
        elif lacking := needed - wanted.keys():
            result.lacking |= lacking
        else:
            result.register[address] = wanted | {INITIAL_HEALTH: stored.get(INITIAL_HEALTH, health_of(pod))}
    result.deregister = [
        address
        for address in ours
        if address not in pods or not (pods[address].ready or service.custom_health)
    ]
    return result


def _custom(node: VirtualNode, pod: Pod) -> Attributes:
    """The user's attributes in order of priority: the VirtualNode's own, then the pod's labels."""
    own = {entry.key: entry.value for entry in node.cloud_map.attributes} if node.cloud_map else {}
    return own | {key: value for key, value in sorted(pod.metadata.labels.items()) if key not in own}


def _stored_location(node: VirtualNode, pod: Pod, stored: Attributes) -> Attributes:
    if stored.get(POD_NAME) != pod.metadata.name:
        return {}
    return {key: stored[key] for key in (_TOPOLOGY.keys() & stored.keys()) - _custom(node, pod).keys()}
