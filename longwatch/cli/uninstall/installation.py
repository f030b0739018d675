"""The instance that is being uninstalled, and the checks that it is the right one and has stopped.

A worker would put back what was undone, and with the records gone it would start stopped work again.
"""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import click
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client

from longwatch.cli.common.output import say
from longwatch.client.backlog import describe_queue
from longwatch.client.gate import TAKEOVER_AFTER
from longwatch.client.signals import RPC_TIMEOUT
from longwatch.core.declaration import Controller
from longwatch.kube import Forbidden, Json, Kube, key_of
from longwatch.records.store import InstanceRecord, Store, instance_leases

# A Lease that is older than this is not watched. No two machines' clocks should differ by as much.
_CLEARLY_STOPPED = timedelta(minutes=10)
# A worker polls Temporal at least once a minute.
_POLL_INTERVAL = 70.0
_STOP = "stop its workers and watchers, as with `helm uninstall`"


@dataclass(frozen=True)
class Installation:
    controllers: list[Controller]
    kube: Kube
    store: Store
    # None with --skip-temporal.
    client: Client | None
    abandons_operations: bool

    @property
    def own_lease(self) -> str:
        return f"{self.store.namespace}/{self.store.name}"


async def read_leases(installation: Installation) -> dict[str, Json]:
    """By key, the instance's Lease and those of others with the same work. Raises if the flags are wrong."""
    kube, store = installation.kube, installation.store
    try:
        found = await instance_leases(kube, None)
    except Forbidden:
        # Whoever runs an instance in some namespaces may have no right beyond them.
        if not kube.namespaces:
            raise
        found = await instance_leases(kube, store.namespace)
    names = {controller.name for controller in installation.controllers}
    leases = {}
    for lease, record in found:
        overlaps = not (record.namespaces and kube.namespaces) or {*record.namespaces} & {*kube.namespaces}
        if key_of(lease) == installation.own_lease:
            await _check_flags(installation, record)
        elif lease["metadata"]["name"] != store.name and not (overlaps and names & {*record.controllers}):
            continue
        leases[key_of(lease)] = lease
    homes = [
        each["metadata"]["namespace"] for each in leases.values() if each["metadata"]["name"] == store.name
    ]
    if homes and store.namespace not in homes:
        raise click.ClickException(
            f"instance {store.instance} has no records in namespace {store.namespace}; "
            f"give --state-namespace {homes[0]}"
        )
    return leases


async def _check_flags(installation: Installation, record: InstanceRecord) -> None:
    """More controllers or namespaces would undo another's work, and fewer would leave some of ours."""
    store, client = installation.store, installation.client
    names = sorted(controller.name for controller in installation.controllers)
    if (names, store.served_namespaces) != (record.controllers, record.namespaces):
        scope = f"--namespaces {','.join(record.namespaces)}" if record.namespaces else "no --namespaces"
        raise click.ClickException(
            f"instance {store.instance} ran the controllers {','.join(record.controllers)} with {scope}; "
            "give the same here"
        )
    if client:
        request = DescribeNamespaceRequest(namespace=client.namespace)
        found = await client.workflow_service.describe_namespace(request, retry=True, timeout=RPC_TIMEOUT)
        if found.namespace_info.id != record.temporal:
            raise click.ClickException(
                f"instance {store.instance} ran on another Temporal, at {record.address}; point TEMPORAL_* "
                "at that one, or give --skip-temporal if it is gone"
            )


async def watch_for_workers(installation: Installation, leases: Mapping[str, Json]) -> list[str]:
    """Watch the Leases until one is renewed, for as long as a second Temporal would before it takes over."""
    renewals = (datetime.fromisoformat(lease["spec"]["renewTime"]) for lease in leases.values())
    if all(datetime.now(UTC) - renewed > _CLEARLY_STOPPED for renewed in renewals):
        return []
    say(f"Watching for up to {TAKEOVER_AFTER:g} s whether a worker still runs.", err=True)
    deadline = time.monotonic() + TAKEOVER_AFTER
    while time.monotonic() < deadline:
        await asyncio.sleep(1)
        if found := await workers_since(installation, leases):
            return found
    return []


async def workers_since(installation: Installation, before: Mapping[str, Json]) -> list[str]:
    """An obstacle for each Lease that was written since `before` was read."""
    return [
        f"instance {installation.store.instance} is running; {_STOP}"
        if key == installation.own_lease
        else f"another instance, whose Lease is {key}, runs some of these controllers in the same namespaces"
        for key, lease in (await read_leases(installation)).items()
        if key not in before
        or before[key]["metadata"]["resourceVersion"] != lease["metadata"]["resourceVersion"]
    ]


async def workers_with_no_lease(client: Client, instance: str) -> list[str]:
    """Finds those of 0.2.0, those with no right to Leases, and those of another cluster."""
    pollers = (await describe_queue(client, instance)).pollers
    recent = {
        one.identity for one in pollers if time.time() - one.last_access_time.ToSeconds() < _POLL_INTERVAL
    }
    return [
        f"instance {instance} has no Lease in this cluster, but its worker {identity} has just polled "
        f"Temporal; check the context, {_STOP}, and wait {_POLL_INTERVAL:g} s"
        for identity in sorted(recent)
    ]
