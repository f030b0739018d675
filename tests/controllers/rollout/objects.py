"""One Skyhook or NodeWright of a `Fleet`: its edits, and what the cluster says about it."""

import hashlib
import json
from itertools import combinations, groupby, pairwise

from longwatch.kube import CONFIG_MAP, EVENT, NODE, annotations_of, find_condition


def safe(longest, *parts):
    """The name that NVIDIA's operator gives to an object."""
    text = "-".join(parts).replace(".", "-")
    return f"{text[: longest - 9]}-{hashlib.sha256(text.encode()).hexdigest()[:8]}".lower()


def entry(stage, state="complete", name="tuning", version="1.0.0", **fields):
    """A node's state with one package in it."""
    value = {"name": name, "version": version, "image": "example.invalid/package"}
    return {f"{name}|{version}": value | {"stage": stage, "state": state, **fields}}


class Rollout:
    def __init__(self, fleet, name, uid):
        self.fleet, self.name, self.uid = fleet, name, uid
        self._form, self._history = fleet.form, fleet.history

    @property
    def object(self):
        return self._history.latest(self._form.kind, self.name)

    @property
    def status(self):
        return (self.object or {}).get("status", {})

    def key(self, what):
        """The node annotation or label `status`, `nodeState`, `cordon` and so on."""
        return self._form.key(f"{what}_{self.name}")

    def annotation(self, node, what):
        return annotations_of(self.fleet.node(node)).get(self.key(what))

    def state(self, node):
        return json.loads(self.annotation(node, "nodeState") or "{}")

    def entries(self, node):
        """The node's state in short, such as {"tuning|1.0.0": "config/complete"}."""
        return {key: f"{value['stage']}/{value['state']}" for key, value in self.state(node).items()}

    def condition(self, name):
        return find_condition(self.status.get("conditions"), name)

    def batch_state(self, compartment="__default__"):
        return self.status.get("compartmentStatuses", {}).get(compartment, {}).get("batchState", {})

    def runs(self, node=None, stage=None, package=None, since=0):
        return [
            run
            for run in self._history.runs.values()
            if run.rollout == self.name and run.began > since
            if node in (None, run.node) and stage in (None, run.stage) and package in (None, run.package)
        ]

    def stages(self, node, package=None, since=0):
        return [run.stage for run in self.runs(node, package=package, since=since)]

    def statuses_seen(self, node, since=0):
        seen = (annotations_of(obj).get(self.key("status")) for obj in self._history.since(NODE, node, since))
        return [status for status, _ in groupby(filter(None, seen))]

    def batches(self, among=None, since=0):
        """The nodes that were picked together, in order. No batch's stages may overlap the next one's."""
        versions = self._history.versions[self._form.kind, self.name]
        found = []
        for before, after in pairwise(versions):
            old, new = (set(obj.get("status", {}).get("nodePriority", ())) for obj in (before, after))
            picked = sorted((new - old) & set(among or new))
            if picked and int(after["metadata"]["resourceVersion"]) > since:
                found.append(picked)
        for earlier, later in pairwise([run for n in b for run in self.runs(n, since=since)] for b in found):
            assert max(run.ended for run in earlier) < min(run.began for run in later), "batches overlapped"
        return found

    def most_at_once(self, since=0):
        return self._history.most_nodes_disturbed(self.name, since)

    async def events(self, reason=None, type=None, regarding=None):
        uid = self.fleet.node(regarding)["metadata"]["uid"] if regarding else self.uid
        events = await self.fleet.kube.list(EVENT, fields=f"regarding.uid={uid}")
        return [
            event for event in events if reason in (None, event["reason"]) and type in (None, event["type"])
        ]

    async def files(self, package="tuning", version="1.0.0"):
        """The package's ConfigMap."""
        return await self.fleet.kube.get(CONFIG_MAP, f"{self.name}-{package}-{version}", self.fleet.namespace)

    async def edit(self, **spec):
        await self.fleet.patch(self._form.kind, self.name, {"spec": spec})

    async def edit_package(self, name="tuning", **fields):
        await self.edit(packages={name: fields})

    async def edit_status(self, **status):
        await self.fleet.patch(self._form.kind, self.name, {"status": status}, subresource="status")

    async def switch(self, control, on):
        """Set or remove the annotation `pause` or `disable`."""
        annotations = {self._form.key(control): "true" if on else None}
        await self.fleet.patch(self._form.kind, self.name, {"metadata": {"annotations": annotations}})

    async def set_option(self, name, value):
        annotations = {f"rollout.longwatch/{name}": value}
        await self.fleet.patch(self._form.kind, self.name, {"metadata": {"annotations": annotations}})

    async def set_state(self, node, state):
        await self.fleet.annotate(node, {self.key("nodeState"): state and json.dumps(state)})

    async def delete(self):
        await self.fleet.kube.delete(self._form.kind, self.name)

    async def goes(self):
        await self.fleet.until(lambda: self.object is None)
        await self.fleet.now()

    async def reads(self, status):
        def reached():
            assert self.status.get("status") == status
            return True

        await self.fleet.until(reached)

    async def nodes_read(self, status, *nodes):
        """Wait until the nodes and the object's status agree on this status."""

        def reached():
            for node in nodes:
                assert self.annotation(node, "status") == status, node
                assert self.status.get("nodeStatus", {}).get(node) == status, node
            return True

        await self.fleet.until(reached)

    async def reaches(self, node, **packages):
        """Wait until each package has an entry such as "config/in_progress"."""

        def reached():
            found = {(key.partition("|")[0], value) for key, value in self.entries(node).items()}
            assert set(packages.items()) <= found
            return True

        await self.fleet.until(reached)

    async def starts(self, node, stage, package=None, since=0):
        """Wait for a stage's Pod or Job, and return it."""

        def started():
            assert self.runs(node, stage, package, since), f"{stage} has not started on {node}"
            return self.runs(node, stage, package, since)[0]

        return await self.fleet.until(started)

    async def reports(self, name, reason=None):
        """Wait until a condition is true, and return it."""

        def reported():
            condition = self.condition(name) or {}
            assert condition.get("status") == "True", name
            assert reason in (None, condition["reason"])
            return condition

        return await self.fleet.until(reported)

    async def completes(self, timeout=90):
        """Wait until the present spec is complete, check what must always hold, and return the moment."""

        def complete():
            generation = self.object["metadata"]["generation"]
            assert (self.status.get("status"), self.status.get("observedGeneration")) == (
                "complete",
                generation,
            )
            return True

        await self.fleet.until(complete, timeout)
        now = await self.fleet.now()
        self.check_runs()
        return now

    def check_runs(self):
        for one, other in combinations(self.runs(), 2):
            if (one.node, one.package) == (other.node, other.package):
                assert not one.overlaps(other), "a package ran two stages at once"
        for run in self.runs():
            if run.stage in ("interrupt", "uninstall-interrupt"):
                assert self._history.at(NODE, run.node, run.began)["spec"].get("unschedulable"), run
