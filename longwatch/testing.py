"""pytest fixtures that run controllers against a real API server and Temporal. Needs the extra `testing`.

Load them with `pytest_plugins = ["longwatch.testing"]` in the top `conftest.py`. Everything binds to
loopback, and the user's own kube context is never read.
"""

import asyncio
import inspect
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import pytest
import pytest_asyncio
from temporalio.client import Client
from temporalio.service import RPCError
from temporalio.worker import Worker

from longwatch import rbac
from longwatch.declaration import Controller, Right
from longwatch.keys import workflow_id
from longwatch.kube import NAMESPACE, Json, Kube
from longwatch.local.stack import Stack
from longwatch.remote import read_status, request_pass
from longwatch.visibility import open_keys
from longwatch.watcher import DEFAULT_RESYNC, Watcher
from longwatch.worker import WORKER_OPTIONS, LongwatchPlugin

__all__ = ["Harness", "eventually", "harness", "kube", "namespace", "stack"]

T = TypeVar("T")


async def eventually(check: Callable[[], Awaitable[T] | T], timeout: float = 30) -> T:
    """Call `check` until it returns something truthy, and return that. An AssertionError means "not yet"."""
    deadline, pause = time.monotonic() + timeout, 0.02
    while True:
        try:
            result = check()
            value: T = await result if inspect.isawaitable(result) else result
            if value:
                return value
            raise AssertionError(
                f"{getattr(check, '__qualname__', check)} still gives {value!r} after {timeout} s"
            )
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 0.25)


class Harness:
    """Runs controllers inside the test's process, as an instance of their own. The fixture makes it.

    Attributes:
        client: A Temporal client.
        instance: The task queue, and the prefix of workflow ids.
    """

    def __init__(self, stack: Stack, client: Client) -> None:
        self.client, self.instance = client, f"test-{uuid.uuid4().hex[:8]}"
        self._stack = stack
        self._running = AsyncExitStack()

    async def start(
        self,
        *controllers: Controller,
        watcher: bool = True,
        worker: bool = True,
        namespaces: Sequence[str] = (),
        resync: timedelta = DEFAULT_RESYNC,
        kubeconfig: Path | None = None,
    ) -> None:
        """Start the controllers, and return once the watcher has its first lists.

        They hold exactly the rights that they declare, unless `kubeconfig` names another identity.
        """
        if worker:
            path = kubeconfig or await self._identity(rbac.worker_rights(controllers))
            plugin = LongwatchPlugin(controllers, watcher=False, kubeconfig=path, namespaces=namespaces)
            options: dict[str, Any] = WORKER_OPTIONS | {"graceful_shutdown_timeout": timedelta()}
            await self._running.enter_async_context(
                Worker(self.client, task_queue=self.instance, plugins=[plugin], **options)
            )
        if watcher:
            path = kubeconfig or await self._identity(rbac.watcher_rights(controllers))
            connection = await self._running.enter_async_context(
                await Kube.connect(path, namespaces=namespaces)
            )
            watching = Watcher(controllers, connection, self.client, self.instance, resync)
            task = asyncio.create_task(watching.run())
            self._running.push_async_callback(_cancel, task)

            def ready() -> bool:
                assert not watching.problems(), watching.problems()
                return True

            await eventually(ready)

    async def stop(self) -> None:
        """Stop what was started. The workflows stay, so that another `start` takes them over."""
        await self._running.aclose()

    async def status(self, controller: Controller, key: str) -> Json | None:
        """The answer to the key's `status` query, or None if the key never had a workflow."""
        return await read_status(self.client, self.instance, controller.name, key)

    async def reconcile(self, controller: Controller, key: str, timeout: float = 30) -> Json:
        """Run a pass that begins after this call, and return the key's status once it has finished."""
        async with asyncio.timeout(timeout):
            return await request_pass(self.client, self.instance, controller, key, "test")

    async def settled(self, controller: Controller, key: str, timeout: float = 30) -> Json:
        """Run passes until one neither writes nor fails, and return the key's status.

        These passes are manual. To show that a watch wakes the key, use `eventually` instead.
        """

        async def quiet() -> Json:
            status = await self.reconcile(controller, key, timeout)
            last = status["recent"][0]
            assert last["outcome"] != "failed", f"{controller.name} {key} keeps failing: {last['message']}"
            assert not last["write_count"], f"{controller.name} {key} keeps writing: {last['writes']}"
            return status

        return await eventually(quiet, timeout)

    async def _identity(self, rights: list[Right]) -> Path:
        return await asyncio.to_thread(self._stack.kubeconfig_for, rbac.cluster_rules(rights))

    async def _close(self) -> None:
        await self.stop()
        # Left open, their timers would go on loading the server that later tests share.
        async for controller, listing in open_keys(self.client, self.instance):
            with suppress(RPCError):
                await self.client.get_workflow_handle(
                    workflow_id(self.instance, controller, listing.key)
                ).terminate()


@pytest.fixture(scope="session")
def stack() -> Iterator[Stack]:
    """The local stack, shared by the session. `LONGWATCH_CRDS` names a folder of CRDs to use instead of ours.

    Public on it: `kubeconfig`, `temporal_address`, `ui_url`, `env()` and `kubectl(*arguments)`.
    """
    with Stack() as started:
        yield started


@pytest_asyncio.fixture
async def kube(stack: Stack) -> AsyncIterator[Kube]:
    """A client with every right on the local stack."""
    async with await Kube.connect(stack.kubeconfig) as client:
        yield client


@pytest_asyncio.fixture
async def namespace(kube: Kube) -> str:
    """The name of a fresh namespace. It stays, with its objects, until the session ends."""
    name = f"test-{uuid.uuid4().hex[:8]}"
    await kube.create(NAMESPACE, {"metadata": {"name": name}})
    return name


@pytest_asyncio.fixture
async def harness(stack: Stack) -> AsyncIterator[Harness]:
    """A `Harness`, stopped after the test."""
    made = Harness(stack, await Client.connect(stack.temporal_address))
    yield made
    await made._close()


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
