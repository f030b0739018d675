"""Reads and writes records. Each is JSON in an annotation of a Lease, and changes under a precondition."""

import hashlib
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import TypeVar

import orjson
from pydantic import ValidationError

from longwatch.core.text import explain
from longwatch.core.wire import adapter, encode
from longwatch.core.wire.operations import Attempt, Hold
from longwatch.kube import LEASE, Conflict, Json, Kube, NotFound, Unreadable, annotations_of
from longwatch.records import holds
from longwatch.records.operations import Record, held

T = TypeVar("T")
Changed = TypeVar("Changed", bound=Record | None)

# These names are a stored format.
RECORD = "state.longwatch/record"
INSTANCE, KEY, ITEM, STATE = (f"state.longwatch/{name}" for name in ("instance", "key", "item", "state"))
# Workers renew their instance's record every few seconds.
_LONGEST_SILENCE = timedelta(seconds=20)


@dataclass(frozen=True)
class Suspension:
    """A `suspend --all`. `controller` is empty for the whole instance."""

    controller: str
    since: float
    reason: str

    def covers(self, controller: str) -> bool:
        return self.controller in ("", controller)


@dataclass(frozen=True)
class InstanceRecord:
    """Which Temporal drives an instance, and what is suspended in it."""

    # The id of the Temporal namespace, which is new whenever its data is.
    temporal: str = ""
    # Where that Temporal's workers reach it, for messages.
    address: str = ""
    suspensions: dict[str, Suspension] = field(default_factory=dict)
    # Each as <controller>/<key>.
    suspended_keys: list[str] = field(default_factory=list)
    # Those of the worker that renewed the record last.
    controllers: list[str] = field(default_factory=list)
    # Its `--namespaces`, which is empty for all.
    namespaces: list[str] = field(default_factory=list)


class Store:
    """One instance's records."""

    def __init__(self, kube: Kube, namespace: str, instance: str) -> None:
        self._kube, self.namespace, self.instance = kube._unscoped(), namespace, instance
        self.served_namespaces = sorted(kube.namespaces)
        # Any instance name becomes part of a valid object name, which people can still recognise.
        readable = re.sub(r"[^a-z0-9]+", "-", instance.lower())[:40].strip("-")
        self.name = f"{readable}-{_hash(instance)[:8]}"

    async def read_instance(self) -> tuple[InstanceRecord, str]:
        """The record and its resourceVersion, which is empty if there is none yet."""
        lease = await self._kube.get(LEASE, self.name, self.namespace)
        return (_parse(InstanceRecord, lease), _version(lease)) if lease else (InstanceRecord(), "")

    async def write_instance(self, record: InstanceRecord, version: str) -> None:
        """Store the record and renew its Lease. Raises Conflict if it is no longer at `version`."""
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        await self._put(self.name, record, {}, {"holderIdentity": record.address, "renewTime": now}, version)

    async def get(self, attempt: Attempt) -> Record | None:
        """The record of the attempt's item, which may be that of another attempt."""
        return await self.change(attempt, lambda record: record)

    async def change(self, attempt: Attempt, rule: Callable[[Record | None], Changed]) -> Changed:
        """Apply `rule` to the record of the attempt's item. It writes only if that changes the record.

        The objects that the record no longer holds are released.
        """
        key, item = _hash(attempt.controller, attempt.key), _hash(attempt.operation, attempt.item)
        name = f"{self.name}-{_hash(key, item)}"
        while True:
            lease = await self._kube.get(LEASE, name, self.namespace)
            old, version = (_parse(Record, lease), _version(lease)) if lease else (None, "")
            new = rule(old)
            dropped = [hold for _, hold in held(old) - held(new)]
            # They go before the record does, so that a crash leaves none behind.
            await self.release(old.attempt if old else attempt, dropped)
            with suppress(Conflict):
                if new is None and lease:
                    await self._kube.delete(LEASE, name, self.namespace, resource_version=version)
                elif new is not None and new != old:
                    # `kubectl get leases` shows the holder.
                    holder = {"holderIdentity": f"{attempt.operation} {attempt.item}: {new.state}"}
                    await self._put(name, new, {KEY: key, ITEM: item, STATE: new.state}, holder, version)
                # A step that was still running may have taken one in between.
                await self.release(old.attempt if old else attempt, dropped)
                return new

    async def release(self, attempt: Attempt, objects: Iterable[Hold]) -> None:
        for hold in objects:
            await holds.release(self._kube, hold, self.instance, attempt)

    async def of_key(self, controller: str, key: str, *states: str) -> list[Record]:
        return await self._list(f"{KEY}={_hash(controller, key)}", states)

    async def of_items(self, attempts: Iterable[Attempt], *states: str) -> list[Record]:
        """The records that any key has for these items."""
        items = ",".join(_hash(attempt.operation, attempt.item) for attempt in attempts)
        return await self._list(f"{ITEM} in ({items})", states)

    async def of_instance(self, *states: str) -> list[Record]:
        return await self._list(KEY, states)

    async def _list(self, selector: str, states: Iterable[str]) -> list[Record]:
        labels = f"{INSTANCE}={self.name},{selector},{STATE} in ({','.join(states)})"
        return [
            _parse(Record, lease) for lease in await self._kube.list(LEASE, self.namespace, labels=labels)
        ]

    async def _put(self, name: str, record: object, labels: Json, spec: Json, version: str) -> None:
        metadata = {
            "name": name,
            "namespace": self.namespace,
            "labels": {INSTANCE: self.name, **labels},
            "annotations": {RECORD: orjson.dumps(encode(record)).decode()},
        }
        lease = {"metadata": metadata, "spec": spec}
        if not version:
            await self._kube.create(LEASE, lease)
            return
        try:
            # An update would create a Lease that has been deleted, whatever its precondition.
            await self._kube.patch(LEASE, name, self.namespace, lease, resource_version=version)
        except NotFound as error:
            raise Conflict(str(error)) from None


async def instances_at_work(kube: Kube) -> list[InstanceRecord]:
    """The records, in any namespace, that a worker has renewed just now."""
    return [
        _parse(InstanceRecord, lease)
        for lease in await kube.list(LEASE, labels=f"{INSTANCE},!{KEY}")
        if (renewed := lease["spec"].get("renewTime"))
        and datetime.now(UTC) - datetime.fromisoformat(renewed) < _LONGEST_SILENCE
    ]


async def instance_leases(kube: Kube, namespace: str | None) -> list[tuple[Json, InstanceRecord]]:
    """Each instance's Lease with its record, in one namespace or in all."""
    leases = await kube._unscoped().list(LEASE, namespace, labels=f"{INSTANCE},!{KEY}")
    return [(lease, _parse(InstanceRecord, lease)) for lease in leases]


def _parse(model: type[T], lease: Json) -> T:
    try:
        record: T = adapter(model).validate_json(annotations_of(lease).get(RECORD, ""))  # type: ignore[arg-type]
    except ValidationError as error:
        where = "{namespace}/{name}".format(**lease["metadata"])
        raise Unreadable(f"the annotation {RECORD} of Lease {where} is damaged: {explain(error)}") from None
    return record


def _version(lease: Json) -> str:
    return str(lease["metadata"]["resourceVersion"])


def _hash(*parts: str) -> str:
    return hashlib.sha256(orjson.dumps(parts)).hexdigest()[:20]
