"""Reads a VirtualNode, its pods and its Cloud Map services, and works out how they differ."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from longwatch import Context
from longwatch.controllers.cloudmap import nodes
from longwatch.controllers.cloudmap.aws import CloudMap, CloudMapError
from longwatch.controllers.cloudmap.lookup import find_service
from longwatch.controllers.cloudmap.pending import poll
from longwatch.controllers.cloudmap.rules import objects as rules
from longwatch.controllers.cloudmap.rules.instances import (
    OWNER,
    Attributes,
    Difference,
    Owner,
    Service,
    difference,
    is_attribute_value,
    owned,
    possibly_owned,
)
from longwatch.controllers.cloudmap.rules.objects import (
    MESH,
    RECORD,
    SERVICE_ARN,
    VIRTUAL_NODE,
    Pod,
    Registration,
    VirtualNode,
)
from longwatch.controllers.cloudmap.rules.progress import (
    ADOPTION_WAIT,
    HEALTH_LAG,
    MOST_OPERATIONS,
    Memory,
    Operation,
    health_to_report,
)
from longwatch.kube import POD, InvalidSelector, Json, KindMissing, Selector


@dataclass
class Site:
    """A Cloud Map service that the VirtualNode uses or used, and the writes that it can take now."""

    registrations: list[Registration]
    # Every namespace of the wanted name. They are looked up only while the service is not known.
    namespaces: list[Json] = field(default_factory=list)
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

    @property
    def usable(self) -> bool:
        """Whether the service exists, or there is exactly one namespace to create it in."""
        return bool(self.service) or len(self.namespaces) == 1


class Inventory:
    """One reading of a VirtualNode, its pods and its services. `read` makes it, and updates the memory."""

    def __init__(self, ctx: Context, owner: Owner, memory: Memory) -> None:
        self.ctx, self.aws, self.node, self.memory = ctx, CloudMap(ctx), owner.node, memory
        self.owner = owner
        # Whether some of its instances may still lack its mark.
        self.adopting = rules.may_have_unmarked(self.node)
        # The addresses of unmarked instances that have its owner names, and that it cannot tell are its own.
        self.unclaimed: set[str] = set()
        self.current: Registration | None = None
        self.registrations: list[Registration] = []
        self.sites: dict[str, Site] = {}
        self.pods: dict[str, Pod] = {}
        self.difference = Difference()
        self.healthy: set[str] = set()
        self.health_unread: set[str] = set()
        self.faults: dict[str, str] = {}
        self.failures: list[str] = []
        # False if the VirtualNode's selector or names are invalid. Nothing may be changed then.
        self.understood = True

    @classmethod
    async def read(
        cls, ctx: Context, memory: Memory, *, thorough: bool = False, imagine_service: bool = False
    ) -> "Inventory | None":
        """None if the VirtualNode is gone. Only a `thorough` survey checks the zones of settled instances."""
        node = await ctx.kube.get(VIRTUAL_NODE, ctx.name, ctx.namespace, model=VirtualNode)
        if not node:
            return None
        survey = cls(ctx, Owner(node, await ctx.kube.cluster_uid()), memory)
        recorded = await survey._read_names()
        if survey.current:
            await survey._read_pods(survey.current)
        if survey.understood:
            await survey._read_sites(recorded)
            await survey._sort_out_unmarked()
            if survey.home and survey.home.usable:
                if imagine_service and not survey.home.service:
                    survey.home.service = Service("")
                await survey._compare_home(survey.home, thorough)
            survey._hold_back()
        return survey

    @property
    def home(self) -> Site | None:
        """The service that the spec names. Any other site is an earlier one that is being emptied."""
        return self.sites.get(self.current.place) if self.current else None

    def remaining(self, site: Site) -> list[Registration]:
        """The registrations here that are in use, or that still have something to clean up."""
        busy = site.service and self.memory.pending(site.service)

        def has_instances(each: Registration) -> bool:
            # An earlier spelling of the service's name has handed its instances on to the current one.
            inherited = site is self.home and self.current and each.owner == self.current.owner
            ours = possibly_owned if self.adopting else owned
            return not inherited and bool(ours(site.instances, self.owner, [each]))

        return [
            each
            for each in site.registrations
            if each in self.registrations
            and (each == self.current or site.error or busy or has_instances(each))
        ]

    async def _read_names(self) -> list[Registration]:
        node, recorded = self.node, []
        try:
            recorded = rules.read_record(node)
        except ValueError:
            self.faults["InvalidRecord"] = f"{RECORD} is damaged; only the service in the spec is managed"
        if not node.cloud_map:
            return recorded
        if not node.metadata.deletion_timestamp:
            self.current = await self._registration(node.cloud_map, recorded)
        elif not recorded and node.held and SERVICE_ARN in node.metadata.annotations:
            # The App Mesh controller registered it, and kept no record.
            return [await self._registration(node.cloud_map, recorded)]
        return recorded

    async def _registration(
        self, names: rules.CloudMapDiscovery, recorded: list[Registration]
    ) -> Registration:
        reference, mesh = self.node.spec.mesh_ref, None
        if reference:
            with suppress(KindMissing):
                mesh = await self.ctx.kube.get(MESH, reference.name)
        mesh_name = rules.mesh_name(reference, mesh, recorded, self.owner.cluster_uid)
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
            pods = await self._select(selector)
            self.pods = rules.endpoints(pods, await nodes.lost_nodes(self.ctx.kube, pods))

    async def _select(self, selector: Selector) -> list[Pod]:
        """List the selected pods, by which the owner then recognises its unmarked instances."""
        pods = await self.ctx.kube.list(POD, self.ctx.namespace, labels=selector, model=Pod)
        selected = {(pod.metadata.name, pod.status.address) for pod in pods}
        self.owner = replace(self.owner, selector=selector, pods=selected)
        return pods

    async def _sort_out_unmarked(self) -> None:
        """Decide which unmarked instances are this VirtualNode's, and whether it has adopted them all."""
        memory, sites = self.memory, self.sites.values()
        unmarked = [
            (address, stored)
            for site in sites
            for address, stored in possibly_owned(site.instances, self.owner, site.registrations).items()
            if OWNER not in stored
        ]
        if unmarked and not self.current:
            # An invalid selector must not block a deletion. Without it, the instances are only unclaimed.
            with suppress(InvalidSelector):
                await self._select(Selector.parse(self.node.spec.pod_selector))
        self.unclaimed = {
            address for address, stored in unmarked if not self.owner.recognises(address, stored)
        }
        if self.unclaimed and self.adopting:
            memory.unclaimed_since = memory.unclaimed_since or time.time()
            if time.time() - memory.unclaimed_since >= ADOPTION_WAIT:
                self.owner, self.unclaimed = replace(self.owner, takes_unclaimed=True), set()
        else:
            memory.unclaimed_since = None
        # A service that was not read, or a registration that is still pending, could hide an unmarked one.
        if not unmarked and not memory.operations and all(site.usable for site in sites):
            self.adopting = False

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
        self._merge_aliases()
        operations = list({operation.id: operation for operation in operations}.values())
        if self.home and self.home.error:
            self.health_unread = set(self.pods)
        memory.services = {place: site.service for place, site in self.sites.items() if site.service} | unread
        memory.unread = [service.id for service in unread.values()]
        # Unread services' operations must leave room for the others'. ListOperations finds the rest later.
        operations += [op for op in memory.operations if op.service_id in memory.unread][
            : MOST_OPERATIONS // 2
        ]
        memory.operations, memory.in_doubt = operations[:MOST_OPERATIONS], len(operations) > MOST_OPERATIONS
        # Without a namespace nothing can be registered, so there is nothing to hold a finalizer for.
        self.registrations = recorded if self.home and not self.home.usable else names

    async def _read_site(self, site: Site) -> list[Operation]:
        if known := self.memory.services.get(site.place):
            try:
                ids_lost = self.memory.in_doubt or known.id in self.memory.unread
                return await self._read_service(site, known, ids_lost)
            except CloudMapError as error:
                if error.code != "ServiceNotFound":
                    raise
        found = await find_service(self.aws, self.owner, site.registrations)
        site.namespaces = found.namespaces
        return await self._read_service(site, found.service, ids_lost=True) if found.service else []

    async def _read_service(self, site: Site, service: Service, ids_lost: bool) -> list[Operation]:
        """Fill in the site and return its pending operations, which are read before the instances."""
        polled = await poll(self.aws, service, self.memory.pending(service), ids_lost=ids_lost)
        site.instances, site.service = await self.aws.instances(service), service
        for operation, cause in polled.failed:
            # An operation with no address was only seen in a list, and may be another owner's.
            if operation.address:
                verb = "register" if operation.expected else "deregister"
                self.failures.append(f"could not {verb} {operation.address} at {site.place}: {cause}")
        return polled.pending(site.instances)

    def _merge_aliases(self) -> None:
        """Join the sites that are one service, as after `Web` was renamed to `web` in a DNS namespace."""
        kept: dict[str, Site] = {}
        for site in sorted(self.sites.values(), key=lambda site: site is not self.home):
            if site.service and (main := kept.setdefault(site.service.id, site)) is not site:
                main.registrations[:0] = self.sites.pop(site.place).registrations

    async def _compare_home(self, home: Site, thorough: bool) -> None:
        service = home.service or Service("")
        compared = (self.owner, home.registrations, service, home.instances, self.pods)
        found = difference(*compared, {})
        doubtful = set(found.register)
        if thorough:
            # The cache only selects instances to check. What is written comes from the consistent read below.
            doubtful.update(
                difference(*compared, await self._locations(found.in_place, cached=True)).register
            )
        if doubtful := doubtful - {op.address for op in self.memory.pending(service)}:
            found = difference(*compared, await self._locations(doubtful))
        self.difference, home.register, home.deregister = found, found.register, found.deregister
        ours = owned(home.instances, self.owner, home.registrations).keys() & self.pods.keys()
        # An instance that is only being updated keeps serving, so it still counts as healthy for its gate.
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
        return await nodes.locations(self.ctx.kube, (self.pods[each] for each in addresses), cached=cached)

    def _hold_back(self) -> None:
        """Keep a ready pod in its old service until it is in the new one, and skip busy instances."""
        moving = {address for address, pod in self.pods.items() if pod.ready} - self.healthy
        for site in self.sites.values():
            if site is not self.home:
                site.deregister = sorted(
                    owned(site.instances, self.owner, site.registrations).keys() - moving
                )
            busy = {op.address for op in self.memory.pending(site.service)} if site.service else set()
            site.register = {
                address: wanted for address, wanted in site.register.items() if address not in busy
            }
            site.deregister = [address for address in site.deregister if address not in busy]
