"""Tells a worker whether it may start a step, from the instance's records in Temporal and in the cluster.

Commands talk only to Temporal, so workers copy `suspend --all` to the instance's Lease, and back again if
Temporal loses it. The Lease also says which Temporal drives the instance. All of that one's workers renew it.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta

import structlog
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError

from longwatch.client import suspensions
from longwatch.client.suspensions import SuspensionRecord, covering, record_change
from longwatch.core.wire import SUSPEND
from longwatch.kube import Conflict, Forbidden, KubeError, NotFound
from longwatch.process import metrics
from longwatch.records.store import InstanceRecord, Store

POLL_INTERVAL = 2.0
# A worker has always renewed the Lease within this long plus `suspensions.LEASE` before it starts a step.
_RENEWAL_INTERVAL = 4.0
# Another Temporal takes over once it has seen no renewal for this long, which leaves time for a short pause.
TAKEOVER_AFTER = 15.0

log = structlog.get_logger()


@dataclass(frozen=True)
class Refusal:
    """Why a step may not start yet."""

    reason: str
    is_suspension: bool = True
    of_key: bool = False


class Gate:
    """While nothing is suspended, steps make no request."""

    def __init__(self, client: Client, instance: str, store: Store, controllers: Sequence[str] = ()) -> None:
        self._client, self._instance, self._store = client, instance, store
        self._controllers = sorted(controllers)
        self._in_temporal = SuspensionRecord(client, instance)
        self._record = InstanceRecord()
        # Why no step may start, and why no operation may.
        self._not_driving = self._no_records = ""
        self._read_at = self._renewed_at = -math.inf
        # The other Temporal's last renewal, and when this worker first saw it.
        self._rival = ("", 0.0)
        self._reading: asyncio.Task[None] | None = None
        self._was_read, self._took_over = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        """Keep reading the records until cancelled."""
        try:
            while True:
                # If they grow too old, the next step reads them itself and reports the error.
                with suppress(RPCError, KubeError):
                    await self._refresh()
                await asyncio.sleep(POLL_INTERVAL)
        finally:
            if self._reading:
                self._reading.cancel()

    async def after_each_takeover(self, action: Callable[[InstanceRecord], Awaitable[None]]) -> None:
        """Runs until cancelled."""
        while await self._took_over.wait():
            self._took_over.clear()
            await action(self._record)

    async def why_not(
        self, controller: str | None, key: str | None, *, records: bool = False
    ) -> Refusal | None:
        """Why a step may not start. With no `controller` or no `key`, its suspension does not count.

        `records` is for work that needs operations' records. Raises RPCError or KubeError if a server does
        not answer. A refusal is always confirmed by a fresh read, so that its end takes effect at once.
        """
        asked_at = time.monotonic()
        while True:
            refusal = self._refusal(controller, key, records)
            if self._read_at >= (asked_at if refusal else time.monotonic() - suspensions.LEASE):
                return refusal
            await self._refresh()

    async def until_open(self, controller: str | None, key: str | None, say: Callable[[str], None]) -> None:
        """Wait until an operation's step may start. This makes no request of its own."""
        while refusal := self._refusal(controller, key, True):
            say(refusal.reason)
            await self._was_read.wait()

    async def record_key(self, controller: str, key: str, suspended: bool) -> None:
        """Copy a key's suspension, or its end, to the Lease."""
        name = f"{controller}/{key}"
        if refusal := await self.why_not(None, None, records=True):
            if suspended or name in self._record.suspended_keys:
                raise KubeError(refusal.reason)
            return
        while True:
            record, version = await self._store.read_instance()
            keys = sorted({*record.suspended_keys, name} if suspended else {*record.suspended_keys} - {name})
            with suppress(Conflict):
                if keys != record.suspended_keys:
                    await self._store.write_instance(replace(record, suspended_keys=keys), version)
                break
        written_at = time.monotonic()
        while self._read_at < written_at:
            await self._refresh()

    def _refusal(self, controller: str | None, key: str | None, records: bool) -> Refusal | None:
        if reason := self._not_driving or (records and self._no_records):
            return Refusal(reason, is_suspension=False)
        if controller and covering(self._record.suspensions, controller):
            return Refusal("`longwatch suspend --all` is in force")
        if key and f"{controller}/{key}" in self._record.suspended_keys:
            return Refusal("its key is suspended", of_key=True)
        return None

    async def _refresh(self) -> None:
        """All steps that wait for the records share one read."""
        if not self._reading or self._reading.done():
            self._reading = asyncio.create_task(self._read())
        await asyncio.shield(self._reading)

    async def _read(self) -> None:
        # What is read counts from before the request, since it may change while the answer travels.
        began, before = time.monotonic(), (self._not_driving, self._no_records)
        while True:
            try:
                with suppress(Conflict):
                    await self._synchronise(began)
                    self._no_records = ""
                    break
            except (Forbidden, NotFound) as error:
                self._no_records = f"no records can be kept in namespace {self._store.namespace}: {error}"
                await self._in_temporal.read(_timeout())
                self._record = replace(self._record, suspensions=self._in_temporal.in_force)
                break
        self._read_at = began
        self._report(before)
        self._was_read.set()
        self._was_read = asyncio.Event()

    async def _synchronise(self, began: float) -> None:
        # The Lease is read first, so that its precondition keeps an older view of Temporal from being stored.
        stored, version = await self._store.read_instance()
        temporal, _ = await asyncio.gather(self._temporal_id(), self._in_temporal.read(_timeout()))
        is_foreign = bool(version) and stored.temporal != temporal
        if is_foreign and self._is_renewed(version):
            self._not_driving = (
                f"another Temporal, at {stored.address}, drives instance {self._instance} of this cluster; "
                f"this one takes over {TAKEOVER_AFTER:g} s after that one's workers have stopped"
            )
            return
        if forgotten := [one for one in stored.suspensions.values() if not self._in_temporal.knows(one)]:
            for one in forgotten:
                await record_change(self._client, self._instance, SUSPEND, one.controller, one.reason)
            await self._in_temporal.read(_timeout())
        address = self._client.service_client.config.target_host
        record = replace(stored, temporal=temporal, suspensions=self._in_temporal.in_force)
        if record != stored or began - self._renewed_at > _RENEWAL_INTERVAL:
            renewed = replace(record, address=address, controllers=self._controllers)
            renewed = replace(renewed, namespaces=self._store.served_namespaces)
            await self._store.write_instance(renewed, version)
            self._renewed_at = began
        if is_foreign:
            log.warning("took over from another Temporal, or from this one's lost data", other=stored.address)
            self._took_over.set()
        self._record, self._not_driving = record, ""

    def _is_renewed(self, version: str) -> bool:
        """This compares no times from two machines."""
        # While this worker could not read the Lease, the others may have been unable to renew it.
        if self._rival[0] != version or time.monotonic() - self._read_at > suspensions.LEASE:
            self._rival = (version, time.monotonic())
        return time.monotonic() - self._rival[1] < TAKEOVER_AFTER

    async def _temporal_id(self) -> str:
        request = DescribeNamespaceRequest(namespace=self._client.namespace)
        found = await self._client.workflow_service.describe_namespace(
            request, retry=True, timeout=_timeout()
        )
        return found.namespace_info.id

    def _report(self, before: tuple[str, str]) -> None:
        now = (self._not_driving, self._no_records)
        for cause, reason, earlier in zip(("another_temporal", "no_records"), now, before, strict=True):
            metrics.BLOCKED.labels(self._instance, cause).set(bool(reason))
            if reason and reason != earlier:
                what = "step" if cause == "another_temporal" else "operation"
                log.error(f"this worker starts no {what}", cause=reason)


def _timeout() -> timedelta:
    return timedelta(seconds=suspensions.LEASE)
