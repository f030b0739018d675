"""What a worker does for the records that no running workflow is looking after."""

from collections.abc import Awaitable, Callable, Sequence

import structlog
from temporalio.client import Client
from temporalio.service import RPCError

from longwatch.client.gate import Gate
from longwatch.client.old_operations import record_all
from longwatch.client.suspensions import wake_held
from longwatch.client.visibility import open_keys
from longwatch.core.declaration import Controller
from longwatch.core.text import explain
from longwatch.core.wire.keys import Cause
from longwatch.kube import KubeError
from longwatch.kube.backoff import Backoff
from longwatch.records.store import InstanceRecord, Store

_CAUSE = Cause("resync", "the cluster has records of it")

log = structlog.get_logger()


class Recovery:
    def __init__(
        self,
        client: Client,
        instance: str,
        controllers: Sequence[Controller],
        store: Store,
        gate: Gate,
        wake: Callable[[Controller, str, Cause], None],
    ) -> None:
        self._client, self._instance, self._store, self._gate, self._wake = (
            client,
            instance,
            store,
            gate,
            wake,
        )
        self._controllers = {controller.name: controller for controller in controllers}
        self._has_operations = any(controller.operations for controller in controllers)

    async def run(self) -> None:
        """Runs until cancelled."""
        if self._has_operations:
            await self._until_done(lambda: record_all(self._client, self._instance, self._store))
        await self._gate.after_each_takeover(lambda record: self._until_done(lambda: self._take_over(record)))

    def wake(self, controller: str, key: str) -> bool:
        """False if the instance no longer has that controller."""
        if controller in self._controllers:
            self._wake(self._controllers[controller], key, _CAUSE)
        return controller in self._controllers

    async def _take_over(self, record: InstanceRecord) -> None:
        """Wake the keys that have waited, and those with records, whose objects may be gone by now."""
        await wake_held(self._client, self._instance, "", record.suspensions, "this Temporal has taken over")
        keys = {(name.partition("/")[0], name.partition("/")[2]) for name in record.suspended_keys}
        keys |= {
            (name, one.key)
            async for name, one in open_keys(self._client, self._instance)
            if one.state == "failing"
        }
        for one in await self._store.of_instance("running", "failed", "done") if self._has_operations else ():
            keys.add((one.attempt.controller, one.attempt.key))
        for key in keys:
            self.wake(*key)

    async def _until_done(self, action: Callable[[], Awaitable[None]]) -> None:
        retries = Backoff(1, 60)
        while True:
            try:
                await self._gate.why_not(None, None)
                await self._gate.until_open(None, None, lambda _: None)
                return await action()
            except (RPCError, KubeError) as error:
                log.warning("could not go through the instance's records, retrying", error=explain(error))
            await retries.wait()
