"""One instance with every controller of 0.1.0 and a user's, whose processes can be of either release."""

import asyncio
import json
import re
import shutil
import uuid
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, closing
from pathlib import Path

from temporalio.client import WorkflowQueryFailedError
from temporalio.service import RPCError

from longwatch.controllers.surge.rules.ownership import OWNERS
from longwatch.core.keys import split_id, workflow_id
from longwatch.kube import CONFIG_MAP, NAMESPACE, NODE, POD, POD_DISRUPTION_BUDGET, labels_of
from longwatch.testing import Harness, eventually
from tests.controllers.cordon.objects import create_pod
from tests.faults.scenarios import ClusterProfileScenario, CordonScenario, SkyhookScenario, SurgeScenario
from tests.faults.scenarios_outside import CloudMapScenario, IntentScenario
from tests.faults.write_recorder import comparable
from tests.support.processes import ROOT, Processes
from tests.support.proxy import Proxy


class LongSurgeScenario(SurgeScenario):
    """Each surge gets its ready pods. Without them it would report a fault after ten cooldowns."""

    async def stages(self):
        spare, added = f"{self.name}-spare", []
        await self.kube.create(NODE, self.own({"metadata": {"name": spare}}))
        async for summary in super().stages():
            yield summary
            replicas, _, surged = str(summary[0][0]).partition(" ")
            while added and not surged:
                await self.delete(POD, added.pop(), grace_period=0)
            while surged and len(added) + 1 < int(replicas):
                added.append(f"web-{len(added) + 2}")
                await create_pod(self.kube, self.name, added[-1], spare)
                ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
                await self.patch(POD, added[-1], {"status": ready}, subresource="status")

            async def counted():
                budget = (await self.objects(POD_DISRUPTION_BUDGET))["web"]
                return budget["status"]["currentHealthy"] == len(added) + 1

            await eventually(counted)
            if surged:
                yield summary


# The act in which each stage of a scenario begins. So surge is in mid-surge after acts 0 and 3.
ACTS = {
    CloudMapScenario: (0, 1, 3, 4),
    ClusterProfileScenario: (0, 1, 2, 4),
    CordonScenario: (0, 2, 4),
    IntentScenario: (0, 2, 3, 4),
    SkyhookScenario: (0, 1, 4),
    LongSurgeScenario: (0, 0, 0, 1, 2, 3, 3, 4),
}
LAST_ACT = 4
# The user's keys, each with its controller and the state that it is in until the last act.
USERS_KEYS = {
    "idle": ("greeter", "idle"),
    "suspended": ("greeter", "suspended"),
    "backing-off": ("greeter", "failing"),
    "faulty": ("greeter", "stalled"),
    "baked": ("baker", "idle"),
    "asleep": ("baker", "running"),
}
CONTROLLERS = "cloudmap,clusterprofile,intent,skyhook,mine:cordon,mine:surge,mine:greeter,mine:baker"
_PATIENCE = 60


class _Statuses(Harness):
    """A worker of 0.1.0 fails the query of a key that it cannot replay. The next may reach another."""

    async def status(self, controller, key):
        return await self.status_of(controller.name, key)

    async def status_of(self, controller, key):
        try:
            return await self.handle(controller, key).query("status")
        except (WorkflowQueryFailedError, RPCError) as error:
            raise AssertionError(f"{controller} {key} gives no status: {error}") from None

    def handle(self, controller, key):
        return self.client.get_workflow_handle(workflow_id(self.instance, controller, key))


class Installation:
    """`old` and `new` run the commands of each release. `play` makes an act's edits and awaits the result."""

    def __init__(self, bench, release):
        self._bench, self._release, self._exit = bench, release, AsyncExitStack()
        self.kube, self.name = bench.kube, f"run-{uuid.uuid4().hex[:8]}"
        self.harness = _Statuses(bench.stack, bench.client)
        self.scenarios = [kind(bench, self.harness, f"{self.name}-{kind.controller.name}") for kind in ACTS]
        self.running, self._stages = {}, {}
        # By act, how often each write was made.
        self.writes = defaultdict(Counter)
        # The writes that are not counted: see `_is_a_report`.
        self.reports = set()

    async def __aenter__(self):
        stack, self.folder = self._bench.stack, self._bench.directory / self.name
        self.folder.mkdir()
        shutil.copy(Path(__file__).with_name("users_controllers.py"), self.folder / "mine.py")
        self._api = await self._exit.enter_async_context(Proxy(stack.kubeconfig))
        self.namespaces = [self.name, *(scenario.name for scenario in self.scenarios)]
        for name in self.namespaces:
            await self.kube.create(NAMESPACE, {"metadata": {"name": name}})
        for scenario in self.scenarios:
            self._exit.push_async_callback(scenario.close)
            self._stages[scenario] = scenario.stages()
        self._exit.push_async_callback(self.harness._close)
        self.old = self._commands("old", "", python=self._release.python)
        self.new = self._commands("new", str(ROOT))
        return self

    async def __aexit__(self, *exception):
        await self._exit.aclose()

    def _commands(self, name, path, **options):
        (self.folder / name).mkdir()
        made = Processes(self._bench.stack, self.harness.instance, self.folder / name, **options)
        made.env |= self._bench.env | {"PYTHONPATH": path}
        return self._exit.enter_context(closing(made))

    async def start(self, name):
        """Start `longwatch run` with flags of 0.1.0. `name` begins with "old" or "new"."""
        flags = CloudMapScenario.settings | {
            "controllers": CONTROLLERS,
            "namespaces": ",".join(self.namespaces),
            "kubeconfig": self._api.kubeconfig,
            "planner_task_queue": f"{self.name}-intent-planner",
            "planner_timeout": "20s",
            "resync": "5h",
            "max_concurrent_activities": 50,
            "log_level": "info",
            "log_encoding": "json",
            "greeting": "Hi",
        }
        arguments = (f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items())
        self.running[name] = await getattr(self, name[:3]).start("run", *arguments, cwd=self.folder)

    async def stop(self, name):
        assert await self.running.pop(name).terminate() == 0

    async def begin(self, process):
        """Play the first act, which leaves a key in each state."""
        summaries = await asyncio.gather(*(anext(self._stages[scenario]) for scenario in self.scenarios))
        await self._put("gate", {"backing-off": "", "asleep": ""})
        for name in USERS_KEYS:
            await self._order(name, "" if name == "faulty" else "Ann")
        await self.start(process)
        await asyncio.gather(
            *(scenario.reaches(s) for scenario, s in zip(self.scenarios, summaries, strict=True))
        )
        await self._has_notes(suspended=["Hi, Ann"])
        await self._suspend_in_a_later_run()
        await self._order("suspended", "Bob")
        await self.play(0)

    async def play(self, act):
        await asyncio.gather(
            self._play_users(act), *(self._play_scenario(scenario, act) for scenario in self.scenarios)
        )
        await self._at_rest()
        self.writes[act] += self.take_writes()

    async def open_keys(self):
        """Each as (controller, key). There are more than the scenarios', since cordon and surge overlap."""
        query = f"TaskQueue = '{self.harness.instance}' AND ExecutionStatus = 'Running'"
        listed = {split_id(each.id)[1:] async for each in self.harness.client.list_workflows(query)}
        # A listing lags, and can miss a key that is continuing as new.
        return sorted(listed | {(c, f"{self.name}/{name}") for name, (c, _) in USERS_KEYS.items()})

    async def statuses(self):
        def status(key):
            return eventually(lambda: self.harness.status_of(*key), _PATIENCE)

        keys = await self.open_keys()
        found = zip(keys, await asyncio.gather(*map(status, keys)), strict=True)
        return {key: status for key, status in found if status["state"] != "gone"}

    async def _at_rest(self):
        async def reached():
            busy = {key: s for key, s in (await self.statuses()).items() if s["pending"] or s["running"]}
            assert [
                key for _, key in busy if not key.endswith(("/asleep", "/suspended", "/backing-off"))
            ] == []
            return True

        await eventually(reached, _PATIENCE)

    async def wake(self, keys):
        """Make each key run a pass, unless it is suspended or already in one."""

        async def wake(key):
            before = await eventually(lambda: self.harness.status_of(*key), _PATIENCE)
            await self.harness.handle(*key).signal("reconcile", {"causes": [{"kind": "event"}]})

            async def served():
                return (await self.harness.status_of(*key))["passes"] > before["passes"]

            if not key[1].endswith(("/asleep", "/suspended")):
                await eventually(served, _PATIENCE)

        await asyncio.gather(*map(wake, keys))
        await self._at_rest()

    def take_writes(self):
        """Count the writes to the cluster, to Cloud Map and to the planner since the last call."""
        writes = []
        for request in [each for each in self._api.writes if not each.open]:
            self._api.requests.remove(request)
            if request.status is None or request.status < 300:
                (self.reports.add if _is_a_report(request) else writes.append)(_describe(request, self.name))
        for scenario in self.scenarios:
            writes += [f"{write.what} {write.body}" for write in scenario.wire.writes]
            scenario.wire.writes = []
        cloud = self._bench.cloud.world
        return Counter(write.replace(cloud.namespace, "*").replace(cloud.cloud_id, "*") for write in writes)

    async def notes(self):
        notes = defaultdict(list)
        for each in await self.kube.list(CONFIG_MAP, self.name, labels="note"):
            notes[labels_of(each)["note"]].append(each["data"]["text"])
        return {name: sorted(texts) for name, texts in notes.items()}

    async def _play_scenario(self, scenario, act):
        acts = ACTS[type(scenario)]
        for _ in range(acts[1:].count(act)):
            await scenario.reaches(
                await anext(self._stages[scenario]), gone=act == LAST_ACT and scenario.ends
            )

    async def _play_users(self, act):
        await self._order("idle", f"guest {act}")
        if act == LAST_ACT:
            await self.kube.delete(CONFIG_MAP, "gate", self.name)
            await self.harness.handle("greeter", f"{self.name}/suspended").signal("resume")
            await self._order("faulty", "Bob")
            await self._order("baked", "Bob")

        async def reached():
            assert f"Hi, guest {act}" in (await self.notes())["idle"]
            for name, (controller, state) in USERS_KEYS.items():
                status = await self.harness.status_of(controller, f"{self.name}/{name}")
                assert status["state"] == ("idle" if act == LAST_ACT else state), status
            return True

        if act == LAST_ACT:
            await self._has_notes(
                suspended=["Hi, Ann", "Hi, Bob"],
                faulty=["Hi, Bob"],
                baked=["Baked for Ann", "Baked for Bob", "Began for Ann", "Began for Bob"],
                **{"backing-off": ["Hi, Ann"]},
            )
        await eventually(reached, _PATIENCE)

    async def _has_notes(self, **wanted):
        async def reached():
            notes = await self.notes()
            assert {name: notes.get(name) for name in wanted} == wanted
            return True

        await eventually(reached, _PATIENCE)

    async def _suspend_in_a_later_run(self):
        """So that the suspension is part of the state that was carried over continue-as-new."""
        handle = self.harness.handle("greeter", f"{self.name}/suspended")
        first_run = (await handle.describe()).run_id
        await handle.signal("suspend")

        async def rolled_over():
            await asyncio.gather(*(handle.signal("filler") for _ in range(50)))
            return (await handle.describe()).run_id != first_run

        await eventually(rolled_over, _PATIENCE)

    async def _order(self, name, who):
        await self._put(name, {"who": who}, {USERS_KEYS[name][0]: ""})

    async def _put(self, name, data, labels=None):
        metadata = {"name": name, "namespace": self.name, "labels": labels or {}}
        await self.kube.apply(CONFIG_MAP, {"metadata": metadata, "data": data})


def _is_a_report(request):
    """cordon renews `lastEviction` in every pass, and surge's status follows each count as it passes by."""
    return request.resource == "evictionautoscalers/status" or b'"lastEviction"' in request.body


def _describe(request, run):
    body, path = request.json if request.body else {}, request.path
    if request.resource == "events":
        # An Event's name is random.
        path = re.sub("/events/[^/]+$", "/events", path)
        body = {"reason": body.get("reason"), "about": body.get("regarding", {}).get("name")}
    elif request.resource == "evictionautoscalers/status":
        # The releases word the messages differently.
        body = [(each["type"], each["reason"]) for each in body["status"].get("conditions") or ()]
    elif OWNERS in (annotations := body.get("metadata", {}).get("annotations") or {}):
        # A surge of 0.1.0 noted no owners, so what is noted later depends on which release began it.
        del annotations[OWNERS]
        if not annotations:
            del body["metadata"]["annotations"]
    return f"{request.method} {comparable(path, run)} {json.dumps(comparable(body, run))}"
