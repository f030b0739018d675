"""Takes a controller through a scenario, undisturbed and then with its worker stopped after each write."""

import asyncio
import uuid
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import zip_longest

from longwatch.core import rbac
from longwatch.kube import NAMESPACE, NotFound
from longwatch.testing import Harness, eventually
from tests.faults.mortal_workers import cut_off
from tests.faults.write_recorder import OWNER, View, WiredView, WriteRecorder, comparable

# A killed worker costs a 10 s timeout, and its successors start side by side on a busy machine.
_PATIENCE = 150
# More workers than this starve each other on two cores, and their steps time out.
_SIDE_BY_SIDE = 4


class Scenario:
    """One controller's objects in a run of their own. Subclasses say what happens to them.

    `stages` is an async generator. It makes one edit, then yields the `summary` that must follow from it.
    Its first stage is set up before the watcher starts, so it may make any number.
    """

    controller = None
    settings = {}  # noqa: RUF012
    kinds = ()
    # The number of stages.
    length = 0
    # Whether the key's workflow completes after the last stage.
    ends = True
    # Whether a lasting write may be made twice.
    repeats = False

    def __init__(self, bench, harness, name):
        self.bench, self.kube, self.harness, self.name = bench, bench.kube, harness, name
        self.key, self.wire, self.cleanup = f"{name}/web", WriteRecorder(name), AsyncExitStack()

    def own(self, obj):
        """Label a cluster-scoped object as this run's."""
        obj["metadata"]["labels"] = obj["metadata"].get("labels", {}) | {OWNER: self.name}
        return obj

    async def patch(self, kind, name, patch, **options):
        await self.kube.patch(kind, name, self.name if kind.namespaced else None, patch, **options)

    async def delete(self, kind, name, **options):
        await self.kube.delete(kind, name, self.name if kind.namespaced else None, **options)

    async def objects(self, kind):
        scope = {"namespace": self.name} if kind.namespaced else {"labels": f"{OWNER}={self.name}"}
        return {obj["metadata"]["name"]: obj for obj in await self.kube.list(kind, **scope)}

    async def state(self):
        return {kind.name: await self.objects(kind) for kind in self.kinds}

    async def reaches(self, summary, state=None, *, gone=False):
        """Wait, with no manual pass, until the key rests with this summary. Returns the whole state."""

        async def reached():
            found = comparable(await self.state(), self.name)
            assert self.summary(found) == summary, f"{self.summary(found)} is not {summary}"
            assert state in (None, found), _difference(state, found)
            return found

        async def resting():
            assert not self.wire.fatal, "the write never came"
            assert not self.wire.tripped, "no worker has taken over"
            await reached()
            status = await self.harness.status(self.controller, self.key)
            assert status
            assert status["state"] in (("gone",) if gone else ("idle", "stalled")), status
            return await reached()

        return await eventually(resting, _PATIENCE)

    async def close(self):
        await self.cleanup.aclose()
        for kind in self.kinds:
            for name, obj in (await self.objects(kind)).items():
                with suppress(NotFound):
                    if obj["metadata"].get("finalizers"):
                        await self.patch(kind, name, {"metadata": {"finalizers": None}})
                    await self.delete(kind, name, grace_period=0)


@dataclass(frozen=True)
class Stage:
    writes: list
    state: dict


class Bench:
    """What the runs of one test share."""

    def __init__(self, stack, kube, client, directory):
        self.stack, self.kube, self.client, self.directory = stack, kube, client, directory
        self.env, self.cloud, self._identities = {}, None, {}

    async def crash_after_each_write(self, kind, worker):
        """Run k stops a worker after the k-th write of every stage, and must end each stage as the first did.

        Returns the writes after which a worker was stopped.
        """
        undisturbed = await self._live(kind, cut_off)
        rounds = list(zip_longest(*(dict.fromkeys(stage.writes) for stage in undisturbed)))
        room = asyncio.Semaphore(_SIDE_BY_SIDE)

        async def disturbed(fatal):
            async with room:
                await self._live(kind, worker, undisturbed, fatal)

        async with asyncio.TaskGroup() as runs:
            for fatal in rounds:
                runs.create_task(disturbed(fatal))
        return [write for fatal in rounds for write in fatal if write]

    @asynccontextmanager
    async def set_up(self, kind, worker=cut_off):
        """A scenario with its worker's proxy `api`, and `begin` to start that worker and the watcher."""
        harness, name = Harness(self.stack, self.client), f"run-{uuid.uuid4().hex[:8]}"
        await self.kube.create(NAMESPACE, {"metadata": {"name": name}})
        scenario = kind(self, harness, name)
        async with AsyncExitStack() as ending:
            ending.push_async_callback(scenario.close)
            rights = await self._rights(kind.controller)
            view = await ending.enter_async_context(View(rights[0], name))
            scenario.api = await ending.enter_async_context(WiredView(rights[1], scenario.wire))
            scenario.controller = replace(kind.controller, window=timedelta())
            ending.push_async_callback(harness._close)

            async def begin():
                await ending.enter_async_context(worker(scenario))
                watcher = {"worker": False, "namespaces": [name], "kubeconfig": view.kubeconfig}
                await harness.start(scenario.controller, **watcher)

            scenario.begin = begin
            yield scenario

    async def _rights(self, controller):
        """Recovery must need no right that the controller does not declare."""
        if controller.name not in self._identities:
            self._identities[controller.name] = [
                await asyncio.to_thread(self.stack.kubeconfig_for, rbac.cluster_rules(rights([controller])))
                for rights in (rbac.watcher_rights, rbac.worker_rights)
            ]
        return self._identities[controller.name]

    async def _live(self, kind, worker, undisturbed=None, fatal=None):
        stages = []
        async with self.set_up(kind, worker) as scenario:
            wire, edits = scenario.wire, scenario.stages()
            for number in range(scenario.length):
                wire.writes, wire.fatal = [], fatal and fatal[number]
                expected, last = undisturbed and undisturbed[number], number == scenario.length - 1
                try:
                    summary = await anext(edits)
                    if not number:
                        await scenario.begin()
                    state = await scenario.reaches(
                        summary, expected and expected.state, gone=last and scenario.ends
                    )
                    stages.append(Stage(wire.writes, state))
                    if expected:
                        made, usual = (_lasting(each, scenario) for each in (stages[-1], expected))
                        assert made == usual, f"extra: {made - usual}, missing: {usual - made}"
                except AssertionError as error:
                    error.add_note(f"in stage {number + 1}, stopping after {fatal and fatal[number]}")
                    error.add_note("\n".join(["the stage's writes:", *map(str, wire.writes)]))
                    raise
            assert await anext(edits, None) is None, "the scenario is longer than its length"
        return stages


def _lasting(stage, scenario):
    writes = [write for write in stage.writes if write.lasting]
    return Counter(set(writes) if scenario.repeats else writes)


def _difference(expected, found, path=""):
    if not (isinstance(expected, dict) and isinstance(found, dict)):
        return f"{path} is {found!r}, but {expected!r} in the undisturbed run"
    keys = [key for key in expected | found if expected.get(key) != found.get(key)]
    return "; ".join(_difference(expected.get(key), found.get(key), f"{path}/{key}") for key in keys)
