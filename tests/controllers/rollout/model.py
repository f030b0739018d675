"""A cluster in plain dictionaries, on which the rollout rules run without any server."""

import itertools
from datetime import UTC, datetime, timedelta
from functools import lru_cache

import orjson

from longwatch.controllers.rollout.rules.fleet.node_updates import node_marks, stray_runs
from longwatch.controllers.rollout.rules.fleet.plan import Cluster, plan_fleet
from longwatch.controllers.rollout.rules.node import drain, manifests, package_state, runs
from longwatch.controllers.rollout.rules.node.admission import as_admitted
from longwatch.controllers.rollout.rules.node.decision import NodeView, is_admitted
from longwatch.controllers.rollout.rules.node.edits import NodeEdit
from longwatch.controllers.rollout.rules.node.stages import take_turn
from longwatch.controllers.rollout.rules.spec.kinds import NODEWRIGHT, SKYHOOK
from longwatch.controllers.rollout.rules.spec.objects import read_rollout
from longwatch.controllers.rollout.rules.status.stored import report
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import timestamp

NOW = datetime(2030, 1, 1, tzinfo=UTC)
SETTINGS = RolloutSettings(rollout_agent_image="example.invalid/agent:1.0.0")
REBOOT = {"type": "reboot"}


def package(version="1.0.0", **fields):
    return {"version": version, "image": "example.invalid/package", **fields}


def rollout_object(form=SKYHOOK, name="demo", **spec):
    metadata = {"name": name, "uid": f"uid-{name}", "generation": 1, "annotations": {}}
    spec = {"packages": {"tuning": package()}} | spec
    return {"apiVersion": form.kind.api_version, "kind": form.name, "metadata": metadata, "spec": spec}


def node_object(name, **labels):
    metadata = {"name": name, "labels": labels, "annotations": {}, "creationTimestamp": timestamp(NOW)}
    status = {"conditions": [{"type": "Ready", "status": "True"}], "nodeInfo": {"bootID": f"boot-{name}"}}
    return {"metadata": metadata, "spec": {}, "status": status}


def pod_object(name, node, **labels):
    metadata = {"name": name, "namespace": "shop", "labels": labels, "creationTimestamp": timestamp(NOW)}
    metadata["ownerReferences"] = [{"kind": "ReplicaSet", "name": name, "uid": name, "controller": True}]
    status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    return {"metadata": metadata, "spec": {"nodeName": node, "containers": []}, "status": status}


def store(edit):
    node = edit.node
    node["metadata"] |= {"annotations": edit.annotations, "labels": edit.labels}
    node["spec"] = {"unschedulable": edit.unschedulable, "taints": edit.taints}
    changed = [c for _, patch in edit.patches() for c in patch.get("status", {}).get("conditions", ())]
    conditions = {each["type"]: each for each in (*node["status"]["conditions"], *changed)}
    node["status"]["conditions"] = [each for each in conditions.values() if "$patch" not in each]


@lru_cache(maxsize=8)
def _read(form, stored):
    return read_rollout(form, orjson.loads(stored))


class Model:
    """`look` stands for a pass, `work` for an operation's next step, and `finish` for the kubelet."""

    def __init__(self, form, nodes=1, **spec):
        self.form, self.now = form, NOW
        self.objects = {"demo": rollout_object(form, **spec)}
        self.nodes = {name: node_object(name) for name in (f"n{index:02}" for index in range(nodes))}
        self.policies, self.runs, self.pods = {}, {}, []
        self.launches, self.batches = [], []
        self._uids = itertools.count()

    def rollout(self, name="demo"):
        return _read(self.form, orjson.dumps(self.objects[name]))

    def edit(self, name="demo", **spec):
        self.objects[name]["spec"] |= spec
        self.objects[name]["metadata"]["generation"] += 1

    def set_options(self, name="demo", **options):
        annotations = {f"rollout.longwatch/{option}": value for option, value in options.items()}
        self.objects[name]["metadata"]["annotations"] |= annotations

    def status(self, name="demo"):
        return self.objects[name].get("status", {})

    def condition(self, kind, name="demo"):
        return next((each for each in self.status(name)["conditions"] if each["type"] == kind), None)

    def entries(self, node="n00", name="demo"):
        state = package_state.read_state(self.nodes[node], self.rollout(name).keys)
        return {key: f"{entry['stage']}/{entry['state']}" for key, entry in state.items()}

    def stages(self, node="n00"):
        return [f"{each.package.name} {each.stage}" for each in self.launches if each.node == node]

    def cluster(self):
        rollouts = [self.rollout(name) for name in self.objects]
        found = [runs.identify(self.form, obj) for obj in self.runs.values()]
        policies = {self.form: self.policies}
        nodes = list(self.nodes.values())
        return Cluster(SETTINGS, rollouts, nodes, policies, {self.form: found}, self.now, self.pods)

    def look(self):
        self.now += timedelta(seconds=1)
        cluster = self.cluster()
        plans = plan_fleet(cluster)
        reports = [report(plan, self.now) for plan in plans]
        plans = [each.as_stored() for each in reports]
        for plan in plans:
            self.objects[plan.rollout.name]["status"] = plan.rollout.status
            self.batches += [batch.picked for _, batch in plan.batches if batch.picked]
        for _, run in stray_runs(cluster, plans):
            del self.runs[run.name]
        for mark in node_marks(cluster, plans, self.now):
            store(mark.edit)
        return plans

    def view(self, node="n00", name="demo"):
        found = [runs.identify(self.form, obj) for obj in self.runs.values()]
        found = [runs.observe(self.form, run, self.pods, self.now) for run in found if run.node == node]
        others = [run.name for run in found if run.rollout != name and run.is_at_work]
        own = [run for run in found if run.rollout == name]
        pods = [pod for pod in self.pods if pod["spec"].get("nodeName") == node]
        return NodeView(self.nodes[node], pods, own, others, self.now)

    def turn(self, node="n00", name="demo"):
        rollout = self.rollout(name)
        return take_turn(as_admitted(rollout, self.nodes[node]) or rollout, SETTINGS, self.view(node, name))

    def work(self, node="n00", name="demo", writes=None):
        """Take one turn. With `writes`, the worker dies after that many."""
        rollout, turn = self.rollout(name), self.turn(node, name)
        steps = [lambda: store(turn.edit)]
        steps += [lambda run=run: self._put_away(run) for run in turn.record]
        steps += [lambda run=run: self.runs.pop(run.name) for run in turn.delete]
        steps += [
            lambda run=run: run.obj["spec"].update(suspend=not run.suspended)
            for run in (*turn.suspend, *turn.resume)
        ]
        steps += [lambda launch=launch: self._create(launch) for launch in turn.start]
        if not turn.has_writes and is_admitted(rollout, self.nodes[node]):
            steps = [lambda: self._act(rollout, node, turn.action)]
        for step in steps[:writes]:
            step()
        return turn

    def settle(self):
        """Let the controller do all that it can while no stage ends."""
        for _ in range(100):
            before = self.snapshot()
            for plan in self.look():
                for node in plan.nodes:
                    if node in plan.admitted or plan.nodes[node].has_runs:
                        self.work(node, plan.rollout.name)
            if before == self.snapshot():
                return
        raise AssertionError("the rules never stop writing")

    def unfinished(self):
        return [obj for obj in self.runs.values() if not obj["status"] and not obj["spec"].get("suspend")]

    def finish(self, obj, code=0):
        if runs.is_reboot(obj) and not code:
            self.nodes[runs.pod_spec(obj)["nodeName"]]["status"]["nodeInfo"]["bootID"] += "+"
        if self.form.uses_jobs:
            obj["status"] = {"conditions": [{"type": "Failed" if code else "Complete", "status": "True"}]}
        else:
            ended = {"name": "main", "state": {"terminated": {"exitCode": code}}}
            obj["status"] = {"initContainerStatuses": [ended] * len(obj["spec"]["initContainers"])}

    def run(self, failing=()):
        """Run until nothing more happens. Every stage fails on the nodes in `failing`."""
        self.settle()
        while self.unfinished():
            for obj in self.unfinished():
                self.finish(obj, int(runs.pod_spec(obj)["nodeName"] in failing))
            self.settle()
        return self

    def snapshot(self):
        return orjson.dumps((self.objects, self.nodes, self.runs, self.pods), option=orjson.OPT_SORT_KEYS)

    def _act(self, rollout, node, action):
        edit = NodeEdit(self.nodes[node], self.now)
        if action == "drain":
            pods = self.view(node, rollout.name).pods
            if not drain.protected_pods(pods, rollout.spec.pod_non_interrupt_labels):
                self.pods = [pod for pod in self.pods if pod not in pods]
        elif action == "uncordon":
            edit.uncordon(rollout.keys)
            if not package_state.unfinished(rollout, package_state.read_state(edit.node, rollout.keys)):
                edit.set_status(rollout.keys, "complete")
        store(edit)

    def _put_away(self, run):
        if self.form.uses_jobs:
            run.obj["metadata"]["annotations"][self.form.key("state-recorded")] = "true"
        else:
            del self.runs[run.name]

    def _create(self, launch):
        assert launch.name not in self.runs
        obj = manifests.run_manifest(launch, 0, ()) | {"status": {}}
        obj["metadata"] |= {"uid": str(next(self._uids)), "creationTimestamp": timestamp(self.now)}
        self.runs[launch.name] = obj
        self.launches.append(launch)


def status_of_5000_nodes(length):
    """The status of five unfinished packages, on nodes whose names have this length."""
    names = [f"package-{letter}" for letter in "abcde"]
    model = Model(NODEWRIGHT, 0, packages={name: package() for name in names})
    applied = {"version": "1.0.0", "image": "example.invalid/package", "stage": "apply", "state": "complete"}
    state = package_state.write_state({f"{name}|1.0.0": applied | {"name": name} for name in names})
    for index in range(5000):
        node = model.nodes[index] = node_object(f"{index:0{length}}")
        node["metadata"]["annotations"][NODEWRIGHT.key("nodeState_demo")] = state
        node["status"]["nodeInfo"]["bootID"] = "b" * 36
    return report(plan_fleet(model.cluster())[0], NOW).status
