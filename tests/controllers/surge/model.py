"""One namespace as plain data, for running the surge rules write by write."""

from copy import deepcopy
from datetime import UTC, datetime
from itertools import count

from longwatch.controllers.eviction import ENABLE
from longwatch.controllers.surge.rules.decisions import decide
from longwatch.controllers.surge.rules.plan import clocks_of, details_of
from longwatch.controllers.surge.rules.scalers import floor
from longwatch.controllers.surge.rules.settings import SurgeSettings
from longwatch.controllers.surge.rules.world import World
from longwatch.kube import timestamp
from tests.controllers.surge.objects import condition

EAS, PDB, HPA = "EvictionAutoScaler", "PodDisruptionBudget", "HorizontalPodAutoscaler"
NODES = {name: {"spec": {"unschedulable": True}} for name in ("cordoned", "also-cordoned")}


def merged(obj, patch):
    if not isinstance(patch, dict):
        return patch
    result = dict(obj or {})
    for key, value in patch.items():
        result[key] = merged(result.get(key), value)
    return {key: value for key, value in result.items() if value is not None}


def pod(node, *, ready=True, phase="Running", app="web", **metadata):
    owners = [{"kind": "ReplicaSet", "name": app}]
    return {
        "metadata": {"name": f"{app}-1", "labels": {"app": app}, "ownerReferences": owners, **metadata},
        "spec": {"nodeName": node} if node else {},
        "status": {"phase": phase, "conditions": [{"type": "Ready", "status": str(ready)}]},
    }


class Model:
    # A test of two keys that share a surge turns this off, as if their budgets selected different pods.
    sees_other_budgets = True

    def __init__(self, *manifests, displaced=1, **settings):
        self.settings, self.now = SurgeSettings(**settings), 2e9
        self.objects, self.clocks, self._serial = {}, {}, count(1)
        self.add({"kind": "Namespace", "metadata": {"name": "shop", "annotations": {ENABLE: "true"}}})
        for manifest in manifests:
            self.add(manifest)
        self.pods, self.counted = {}, []
        self.add_budget("web", displaced)

    def add(self, manifest):
        stamp = {"namespace": "shop", "uid": f"uid-{next(self._serial)}", "generation": 1}
        self.objects[manifest["kind"], manifest["metadata"]["name"]] = merged(
            merged(None, manifest), {"metadata": stamp}
        )
        self.patch(manifest["kind"], {}, manifest["metadata"]["name"])

    def add_budget(self, name, displaced=0, app="web"):
        spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": app}}}
        budget = {"apiVersion": "policy/v1", "kind": PDB, "metadata": {"name": name}, "spec": spec}
        self.add(budget | {"status": {"observedGeneration": 1, "disruptionsAllowed": 0}})
        self.displace(displaced, name)

    def add_autoscaler(self, status=None, **spec):
        spec = {"targetKind": "deployment", "targetName": "web"} | spec
        self.add({"kind": EAS, "metadata": {"name": "web"}, "spec": spec, "status": status})

    def displace(self, number, budget="web"):
        """Put this many of the budget's pods on a cordoned node. With 0, enough ready ones run elsewhere."""
        selector = (self.get(PDB, budget) or {}).get("spec", {}).get("selector") or {}
        app = selector.get("matchLabels", {}).get("app", "web")
        replicas = max((floor(obj) for obj in self.all("Deployment")), default=1)
        self.pods[budget] = [pod("cordoned", app=app)] * number or [pod("open", app=app)] * max(replicas, 1)

    def announce(self, ago=0):
        time = timestamp(datetime.fromtimestamp(self.now - ago, UTC))
        self.patch(EAS, {"spec": {"lastEviction": {"podName": "web-1", "evictionTime": time}}})

    def opt(self, value):
        self.patch("Namespace", {"metadata": {"annotations": {ENABLE: value}}}, "shop")

    def get(self, kind="Deployment", name="web"):
        return self.objects.get((kind, name))

    def patch(self, kind, patch, name="web"):
        old = self.objects[kind, name]
        new = merged(merged(old, patch), {"metadata": {"resourceVersion": str(next(self._serial))}})
        if kind == "Deployment":
            counted = [(obj["spec"], obj["metadata"].get("annotations") or {}) for obj in (old, new)]
            new["metadata"]["generation"] += counted[0] != counted[1]
        self.objects[kind, name] = new
        if new["metadata"].get("deletionTimestamp") and not new["metadata"].get("finalizers"):
            del self.objects[kind, name]

    def delete(self, kind, name="web"):
        self.patch(kind, {"metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z"}}, name)

    def all(self, *kinds):
        return [obj for kind in kinds for (has, _), obj in self.objects.items() if has == kind]

    def world(self, key="web"):
        return World(
            key,
            self.settings,
            self.get("Namespace", "shop"),
            self.get(PDB, key),
            self.get(EAS, key),
            {obj["metadata"]["name"]: obj for obj in self.all("Deployment")},
            self.all("ScaledObject", HPA),
            self.pods.get(key, []),
            NODES,
            budgets=self.all(PDB) if self.sees_other_budgets else None,
        )

    def plan(self, key="web"):
        plan = decide(self.world(key), clocks_of(self.clocks.get(key, {})), self.now)
        self.clocks[key] = details_of(plan.clocks)
        return plan

    def writes(self, plan):
        """Make the plan's writes, one for each `next`, until a precondition fails."""
        versions = {}
        for change in plan.changes:
            current = self.get(change.kind, change.name)
            version = versions.get(change.uid, change.resource_version)
            if (current and current["metadata"]["resourceVersion"]) != version:
                return
            if change.verb == "create":
                self.add({"apiVersion": "example/v1", "kind": change.kind} | deepcopy(change.body))
            elif change.verb == "delete":
                self.delete(change.kind, change.name)
            else:
                self.patch(change.kind, change.body, change.name)
            if written := self.get(change.kind, change.name):
                versions[change.uid] = written["metadata"]["resourceVersion"]
            self.counted += filter(None, [change.counted_as])
            yield change

    def settle(self, key="web", *, after=0):
        """Let time pass, then run passes until one writes nothing, and return its plan."""
        self.now += after
        for _ in range(6):
            if not (plan := self.plan(key)).changes:
                return plan
            list(self.writes(plan))
        raise AssertionError(f"{key} keeps writing: {plan.changes}")

    def finish(self, key="web"):
        self.displace(0, key)
        self.settle(key)
        return self.settle(key, after=60)

    def count(self, kind="Deployment", name="web"):
        return floor(self.get(kind, name))

    @property
    def condition(self):
        return condition(self.get(EAS))

    @property
    def message(self):
        return self.status["conditions"][0]["message"]

    @property
    def status(self):
        return self.get(EAS)["status"]
