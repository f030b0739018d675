"""pytest fixtures that run controllers against a real API server and Temporal. Needs the extra `testing`.

Load them with `pytest_plugins = ["longwatch.testing"]` in the top `conftest.py`. Everything binds to
loopback, and the user's own kube context is never read.
"""

import asyncio
import inspect
import os
import signal
import sys
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, TypeVar

import pytest
import pytest_asyncio
from temporalio.client import Client
from temporalio.service import RPCError
from temporalio.worker import Worker

from longwatch.client import steering
from longwatch.client.keys import read_status, request_pass
from longwatch.client.operations import RemoteOperation
from longwatch.client.visibility import executions_with_prefix
from longwatch.core import rbac
from longwatch.core.declaration import Controller, Right
from longwatch.core.wire.operations import SKIP_WAIT
from longwatch.kube import NAMESPACE, Json, Kube
from longwatch.local.kubelet import Nodes, PodRule
from longwatch.local.members import registration
from longwatch.local.stack import Stack
from longwatch.process.children import Child, temporary_directory
from longwatch.watcher import DEFAULT_RESYNC, Watcher
from longwatch.worker import WORKER_OPTIONS, LongwatchPlugin
from longwatch.workflows.key.launcher import check_grace
from longwatch.workflows.operation.workflow import Operation

__all__ = [
    "Harness",
    "Member",
    "Members",
    "Nodes",
    "PodRule",
    "eventually",
    "harness",
    "kube",
    "members",
    "namespace",
    "nodes",
    "stack",
]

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
        cluster_namespaces: Sequence[str] = (),
    ) -> None:
        """Start the controllers, and return once the watcher has its first lists.

        They hold exactly the rights that they declare, unless `kubeconfig` names another identity.
        """
        if worker:
            rights = rbac.worker_rights(controllers) + rbac.member_rights(cluster_namespaces)
            plugin = LongwatchPlugin(
                controllers,
                watcher=False,
                kubeconfig=kubeconfig or await self._identity(rights),
                namespaces=namespaces,
                cluster_namespaces=cluster_namespaces,
            )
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
                # A sweep that is still choosing its keys would give a test's new objects an extra pass.
                return not watching.is_sweeping()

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

    async def operation(
        self,
        operation: type[Operation[Any]],
        item: str,
        state: str = "done",
        *,
        step: str | None = None,
        timeout: float = 30,
    ) -> Json:
        """Wait until the item's operation is in `state`, and at the step whose summary is `step`, if given.

        Returns its entry as `longwatch operations -o json` prints it.
        """
        remote = RemoteOperation(self.client, self.instance, operation.__name__, item)

        async def reached() -> Json:
            seen = await remote.look()
            assert seen, f"{remote} has not started"
            assert seen.listing.state == state, seen.as_json()
            assert step in (None, seen.listing.step), seen.as_json()
            return seen.as_json()

        return await eventually(reached, timeout)

    async def skip_timer(self, operation: type[Operation[Any]], item: str, step: str) -> None:
        """Wait until the operation is at the step with this summary, and let that step's time run out.

        A `sleep` or a `give_way` ends. An `until` looks once more, and then times out.
        """
        await self.operation(operation, item, "running", step=step)
        await RemoteOperation(self.client, self.instance, operation.__name__, item).handle.signal(SKIP_WAIT)

    async def abort(
        self,
        operation: type[Operation[Any]],
        item: str,
        *,
        reason: str = "",
        release: bool = False,
        force: bool = False,
        timeout: float = 30,
    ) -> Json:
        """Do what `longwatch abort` does, and return the operation's entry once its clean-up has ended.

        Raises AssertionError where the command would fail, as for an operation that has not started.
        """
        remote = RemoteOperation(self.client, self.instance, operation.__name__, item)
        async with _as_a_command(remote, timeout) as note:
            seen = await steering.abort(remote, reason, force=force, note=note)
            if release or seen.listing.state == "stuck":
                await steering.release(remote, seen)
            if seen.listing.state == "stuck":
                seen = await steering.find(remote)
            return seen.as_json()

    async def retry(
        self,
        operation: type[Operation[Any]],
        item: str,
        *,
        once: Literal["repeat", "skip"] | None = None,
        timeout: float = 30,
    ) -> Json:
        """Do what `longwatch retry` does, and return the operation's entry once it has started again.

        Raises AssertionError where the command would fail, as when a `once` step has begun and `once` does
        not say what to do with it.
        """
        if once not in (None, "repeat", "skip"):
            raise ValueError(f'once must be "repeat" or "skip", and not {once!r}')
        remote = RemoteOperation(self.client, self.instance, operation.__name__, item)
        async with _as_a_command(remote, timeout) as note:
            return (await steering.retry(remote, once, note=note)).as_json()

    async def cancel(
        self,
        operation: type[Operation[Any]],
        item: str,
        *,
        reason: str,
        grace: timedelta,
        timeout: float = 30,
    ) -> Json:
        """Cancel an operation as a pass would, and return its entry once that attempt has ended.

        A key that still wants a cancelled item starts it again. Raises AssertionError unless the operation is
        under way. That includes a stuck one, which only a pass or `abort` can end.
        """
        check_grace(grace)
        remote = RemoteOperation(self.client, self.instance, operation.__name__, item)
        async with _as_a_command(remote, timeout):
            return (await steering.cancel(remote, reason, grace)).as_json()

    async def start_crashing_worker(self, controller: str, *, lose_results: bool = False) -> list[str]:
        """Run a worker process that is killed with SIGKILL after each step of each operation, and restarted.

        `controller` is `module:name`. Start the watcher with `start(..., worker=False)`. A kill comes once
        Temporal has the step's result. With `lose_results` it comes just before, so the step runs a second
        time, or raises if it has `once=True`. Each kill costs about 4 s.

        Returns a list that grows by the name of each step after which the worker died.
        """
        kubeconfig = await self._identity(rbac.worker_rights([resolve_name(controller)]))
        log = self._running.enter_context(temporary_directory()) / "kills"
        log.touch()
        command = [sys.executable, "-m", "longwatch.local.crashing_worker", controller, str(kubeconfig)]
        command += [self._stack.temporal_address, self.instance, str(log), *["lose-results"] * lose_results]
        env = self._stack.env() | {"PYTHONPATH": os.pathsep.join(sys.path)}
        kills: list[str] = []
        self._running.push_async_callback(_cancel, asyncio.create_task(_restart(command, env, log, kills)))
        return kills

    async def _identity(self, rights: list[Right]) -> Path:
        rules = rbac.cluster_rules(rights), rbac.role_rules(rights)
        return await asyncio.to_thread(self._stack.kubeconfig_for, *rules)

    async def _close(self) -> None:
        await self.stop()
        # Left open, their timers would go on loading the server that later tests share.
        is_open = "ExecutionStatus = 'Running'"
        async for execution in executions_with_prefix(self.client, self.instance, self.instance, is_open):
            with suppress(RPCError):
                await self.client.get_workflow_handle(execution.id).terminate()


@dataclass(frozen=True)
class Member:
    """A member cluster, with what the fixtures of these names give for the hub.

    Attributes:
        name: Its ClusterProfile as `namespace/name`, which is what `ctx.cluster` takes.
    """

    name: str
    stack: Stack
    kube: Kube
    nodes: Nodes
    harness: Harness


class Members:
    """Makes member clusters of the test's stack, which is their hub. The `members` fixture makes it."""

    def __init__(self, hub: Kube, namespace: str, stacks: list[Stack]) -> None:
        self._hub, self._namespace, self._stacks = hub, namespace, stacks
        self._free, self._cleanup = list(stacks), AsyncExitStack()

    async def add(self, name: str, *, labels: Mapping[str, str] | None = None) -> Member:
        """Start a stack, and give it a ClusterProfile and a Secret with every right in the test's namespace.

        Later tests of the module get the same stacks, with the objects that were left in them.
        """
        if self._free:
            stack = self._free.pop(0)
        else:
            self._stacks.append(stack := Stack())
            await asyncio.to_thread(stack.start)
        kube = await self._cleanup.enter_async_context(await Kube.connect(stack.kubeconfig))
        harness = Harness(stack, await Client.connect(stack.temporal_address))
        member = Member(f"{self._namespace}/{name}", stack, kube, Nodes(kube), harness)
        self._cleanup.push_async_callback(member.nodes._close)
        self._cleanup.push_async_callback(harness._close)
        for kind, obj in registration(self._namespace, name, labels or {}, stack.kubeconfig).items():
            await self._hub.create(kind, obj)
        return member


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
async def nodes(kube: Kube) -> AsyncIterator[Nodes]:
    """Makes simulated nodes, directs their pods and reboots them. The nodes are deleted after the test."""
    made = Nodes(kube)
    yield made
    await made._close()


@pytest_asyncio.fixture
async def harness(stack: Stack) -> AsyncIterator[Harness]:
    """A `Harness`, stopped after the test."""
    made = Harness(stack, await Client.connect(stack.temporal_address))
    yield made
    await made._close()


@pytest.fixture(scope="module")
def member_stacks() -> Iterator[list[Stack]]:
    stacks: list[Stack] = []
    yield stacks
    for each in stacks:
        each.close()


@pytest_asyncio.fixture
async def members(kube: Kube, namespace: str, member_stacks: list[Stack]) -> AsyncIterator[Members]:
    """Makes member clusters. Reach them with `harness.start(..., cluster_namespaces=[namespace])`."""
    made = Members(kube, namespace, member_stacks)
    async with made._cleanup:
        yield made


@asynccontextmanager
async def _as_a_command(remote: RemoteOperation, timeout: float) -> AsyncIterator[steering.Note]:
    notes = [""]
    try:
        async with asyncio.timeout(timeout):
            yield notes.append
    except steering.Refused as refusal:
        raise AssertionError(str(refusal)) from None
    except TimeoutError:
        problem = f"timed out after {timeout} s of waiting for {remote}"
        raise AssertionError("; ".join(filter(None, (problem, notes[-1])))) from None


async def _restart(command: list[str], env: dict[str, str], log: Path, kills: list[str]) -> None:
    while True:
        child = Child(command, env=env)
        try:
            while (code := child.poll()) is None:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        finally:
            await asyncio.to_thread(child.stop, 0)
        if code != -signal.SIGKILL:
            raise RuntimeError(f"the crashing worker ended by itself, with exit code {code}")
        kills[:] = [line.split()[0] for line in (await asyncio.to_thread(log.read_text)).splitlines()]


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
