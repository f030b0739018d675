"""Reads a VirtualNode, its pods and its Cloud Map services, and works out how they differ."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from pydantic import Field

from longwatch import Context
from longwatch.activities.cloudmap_aws import CloudMap, CloudMapError
from longwatch.kube import NODE, POD, InvalidSelector, Json, KindMissing, Model, Selector
from longwatch.rules import cloudmap as rules
from longwatch.rules.cloudmap import MESH, RECORD, SERVICE_ARN, VIRTUAL_NODE, Pod, Registration, VirtualNode
from longwatch.rules.cloudmap_instances import (
    Attributes,
    Difference,
    Service,
    difference,
    is_attribute_value,
    owned,
    topology,
)
from longwatch.rules.cloudmap_progress import (
    HEALTH_LAG,
    LIST_LAG,
    MOST_OPERATIONS,
    Memory,
    Operation,
    health_to_report,
)

_INQUIRIES = 10
_NODES_BY_NAME = 5


class _Labelled(Model):
    name: str
    labels: dict[str, str] = Field(default_factory=dict)


class _Node(Model):
    metadata: _Labelled


@dataclass
class Site:
    """A Cloud Map service that the VirtualNode uses or used, and the writes that it can take now."""

    registrations: list[Registration]
    # Looked up only while the service is not known.
    namespace: Json | None = None
    service: Service | None = None
    instances: dict[str, Attributes] = field(default_factory=dict)
    register: dict[str, Attributes] = field(default_factory=dict)
    deregister: list[str] = field(default_factory=list)
    report: dict[str, bool] = field(default_factory=dict)
    # Why it could not be read. Nothing is then written to it, and its record stays.
    error: str = ""

    @property
    def place(self) -> str:
        return self.registrations[-1].place


class Survey:
    """One look at everything. `read` fills it in, and brings the memory up to date."""

    def __init__(self, ctx: Context, node: VirtualNode, memory: Memory) -> None:
        self.ctx, self.aws, self.node, self.memory = ctx, CloudMap(ctx), node, memory
        self.current: Registration | None = None
        self.registrations: list[Registration] = []
        self.sites: dict[str, Site] = {}
        self.pods: dict[str, Pod] = {}
        self.difference = Difference()
        self.healthy: set[str] = set()
        self.health_unread: set[str] = set()
        self.faults: dict[str, str] = {}
        self.failures: list[str] = []
        # False if the VirtualNode says something that cannot be followed, so that nothing may change.
        self.understood = True

    @classmethod
    async def read(
        cls, ctx: Context, memory: Memory, *, thorough: bool = False, imagine_service: bool = False
    ) -> "Survey | None":
        """None if the VirtualNode is gone. Only a `thorough` survey checks the zones of settled instances."""
        node = await ctx.kube.get(VIRTUAL_NODE, ctx.name, ctx.namespace, model=VirtualNode)
        if not node:
            return None
        survey = cls(ctx, node, memory)
        recorded = await survey._read_names()
        if survey.current:
            await survey._read_pods(survey.current)
        if survey.understood:
            await survey._read_sites(recorded)
            if survey.home and (survey.home.service or survey.home.namespace):
                if imagine_service and not survey.home.service:
                    survey.home.service = Service("")
                await survey._compare_home(survey.home, thorough)
            survey._hold_back()
        return survey

    @property
    def home(self) -> Site | None:
        return self.sites.get(self.current.place) if self.current else None

    def remaining(self, site: Site) -> list[Registration]:
        """The registrations here that are in use, or that still have something to clean up."""
        busy = site.service and self.memory.pending(site.service)
        return [
            each
            for each in site.registrations
            if each in self.registrations
            and (each == self.current or site.error or busy or owned(site.instances, self.node, [each]))
        ]

    async def _read_names(self) -> list[Registration]:
        node, recorded = self.node, []
        try:
            recorded = rules.read_record(node)
        except ValueError:
            self.faults["InvalidRecord"] = (
                f"{RECORD} is damaged; only the service in the spec is looked after"
            )
        if not node.cloud_map:
            return recorded
        if not node.metadata.deletion_timestamp:
            self.current = await self._registration(node.cloud_map, recorded)
        elif not recorded and node.held and SERVICE_ARN in node.metadata.annotations:
            return [await self._registration(node.cloud_map, recorded)]  # Upstream's controller served it.
        return recorded

    async def _registration(
        self, names: rules.CloudMapDiscovery, recorded: list[Registration]
    ) -> Registration:
        reference, mesh = self.node.spec.mesh_ref, None
        if reference:
            with suppress(KindMissing):
                mesh = await self.ctx.kube.get(MESH, reference.name)
        mesh_name = rules.mesh_name(reference, mesh, recorded, await self.ctx.kube.cluster_uid())
        return Registration(names.namespace_name, names.service_name, mesh_name, rules.aws_name(self.node))

    async def _read_pods(self, current: Registration) -> None:
        if not is_attribute_value(current.mesh) or not is_attribute_value(current.node):
            message = (
                "the awsName of a VirtualNode and its Mesh must be up to 1,024 printable ASCII characters"
            )
            self.faults["InvalidName"], self.understood = message, False
        try:
            selector = Selector.parse(self.node.spec.pod_selector)
        except InvalidSelector as error:
            self.faults["InvalidSelector"], self.understood = f"podSelector: {error}", False
        if self.understood:
            pods = await self.ctx.kube.list(POD, self.ctx.namespace, labels=selector, model=Pod)
            self.pods = rules.endpoints(pods)

    async def _read_sites(self, recorded: list[Registration]) -> None:
        memory = self.memory
        names = [each for each in recorded if each != self.current] + ([self.current] if self.current else [])
        for each in names:
            self.sites.setdefault(each.place, Site([])).registrations.append(each)
        operations, unread = [], {}
        for place, site in self.sites.items():
            try:
                operations += await self._read_site(site)
            except CloudMapError as error:
                self.sites[place] = Site(site.registrations, error=f"could not read {place}: {error}")
                if place in memory.services:
                    unread[place] = memory.services[place]
        if self.home and self.home.error:
            self.health_unread = set(self.pods)
        memory.services = {place: site.service for place, site in self.sites.items() if site.service} | unread
        memory.unread = [service.id for service in unread.values()]
        # These must leave room for the other services' operations. A later read finds the rest again.
        operations += [op for op in memory.operations if op.service_id in memory.unread][
            : MOST_OPERATIONS // 2
        ]
        memory.operations, memory.in_doubt = operations[:MOST_OPERATIONS], len(operations) > MOST_OPERATIONS
        # Without its namespace nothing can be registered, so there is nothing to hold a finalizer for.
        homeless = self.home and not self.home.service and not self.home.namespace
        self.registrations = recorded if homeless else names

    async def _read_site(self, site: Site) -> list[Operation]:
        if known := self.memory.services.get(site.place):
            try:
                in_doubt = self.memory.in_doubt or known.id in self.memory.unread
                return await self._read_service(site, known, in_doubt)
            except CloudMapError as error:
                if error.code != "ServiceNotFound":
                    raise
        names, arn = site.registrations[-1], self.node.metadata.annotations.get(SERVICE_ARN, "")
        site.namespace = await self.aws.namespace(names.namespace)
        found = site.namespace and await self.aws.service(site.namespace["Id"], names.service, arn)
        return await self._read_service(site, found, in_doubt=True) if found else []

    async def _read_service(self, site: Site, service: Service, in_doubt: bool) -> list[Operation]:
        """Returns the operations that are still pending. They are read first, so their effects show."""
        noted = {operation.id: operation for operation in self.memory.pending(service)}
        unfinished = await self.aws.unfinished_operations(service) if noted or in_doubt else []
        site.instances, site.service = await self.aws.instances(service), service
        pending = [noted.get(id, Operation(id, service.id)) for id in unfinished if in_doubt or id in noted]
        unseen = [op for op in noted.values() if op.id not in unfinished and not op.shows_in(site.instances)]
        pending += [op for op in unseen if op.succeeded_at and time.time() - op.succeeded_at < LIST_LAG]
        unexplained = [op for op in unseen if not op.succeeded_at]
        return pending + await self._inquire(site, unexplained[:_INQUIRIES]) + unexplained[_INQUIRIES:]

    async def _inquire(self, site: Site, operations: Iterable[Operation]) -> list[Operation]:
        pending = []
        for operation in operations:
            match await self.aws.operation(operation.id):
                case {"Status": "FAIL", **found}:
                    verb = "register" if operation.expected else "deregister"
                    cause = f"{found.get('ErrorCode')}: {found.get('ErrorMessage')}"
                    self.failures.append(f"could not {verb} {operation.address} at {site.place}: {cause}")
                case {"Status": status}:
                    pending.append(
                        replace(operation, succeeded_at=time.time() if status == "SUCCESS" else None)
                    )
        return pending

    async def _compare_home(self, home: Site, thorough: bool) -> None:
        service = home.service or Service("")
        compared = (self.node, home.registrations, service, home.instances, self.pods)
        found = difference(*compared, {})
        doubtful = set(found.register)
        if thorough:
            # The cache only points out instances to look at. What is written comes from the read below.
            doubtful.update(
                difference(*compared, await self._locations(found.in_place, cached=True)).register
            )
        if doubtful := doubtful - {op.address for op in self.memory.pending(service)}:
            found = difference(*compared, await self._locations(doubtful))
        self.difference, home.register, home.deregister = found, found.register, found.deregister
        ours = owned(home.instances, self.node, home.registrations).keys() & self.pods.keys()
        # An instance that is only being updated goes on serving, so its gate's clock goes on too.
        self.healthy = ours - {op.address for op in self.memory.pending(service) if not op.update}
        reports = self.memory.reports
        self.memory.reports = {a: r for a, r in reports.items() if time.time() - r.since < HEALTH_LAG}
        if service.custom_health and ours:
            statuses = await self.aws.health(service)
            if statuses is None:
                self.health_unread, self.healthy = self.healthy, set()
            else:
                self.healthy = {address for address in self.healthy if statuses.get(address) == "HEALTHY"}
            registered = {address: self.pods[address] for address in ours}
            home.report = health_to_report(registered, statuses, self.memory.reports)

    async def _locations(self, addresses: Iterable[str], *, cached: bool = False) -> dict[str, Attributes]:
        """The region and zone of these pods' nodes. A list by name costs the API server one object."""
        names = sorted({self.pods[address].spec.node_name for address in addresses} - {""})
        queries = [{"metadata.name": name} for name in names] if len(names) <= _NODES_BY_NAME else [{}]
        return {
            node.metadata.name: topology(node.metadata.labels)
            for fields in queries
            for node in await self.ctx.kube.list(
                NODE, model=_Node, fields=fields or None, metadata_only=True, cached=cached
            )
        }

    def _hold_back(self) -> None:
        """Empty old services only as the new one fills, and start no second operation on an instance."""
        moving = {address for address, pod in self.pods.items() if pod.ready} - self.healthy
        for site in self.sites.values():
            if site is not self.home:
                site.deregister = sorted(owned(site.instances, self.node, site.registrations).keys() - moving)
            busy = {op.address for op in self.memory.pending(site.service)} if site.service else set()
            site.register = {
                address: wanted for address, wanted in site.register.items() if address not in busy
            }
            site.deregister = [address for address in site.deregister if address not in busy]
