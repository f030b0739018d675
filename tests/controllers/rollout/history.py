"""Every version of the objects that a rollout touches, so that tests can check order and budgets afterwards.

Moments are resourceVersions. On the local stack's single etcd they are ordered across kinds.
"""

import asyncio
import json
import math
from collections import defaultdict
from dataclasses import dataclass

from longwatch.kube import JOB, NODE, POD, Kind, annotations_of, informer, is_condition_true


@dataclass(frozen=True)
class Form:
    name: str
    group: str
    runs_as: Kind

    @property
    def kind(self):
        return Kind(f"{self.group}/v1alpha1", self.name, f"{self.name.lower()}s", namespaced=False)

    @property
    def policy(self):
        return Kind(f"{self.group}/v1alpha1", "DeploymentPolicy", "deploymentpolicies", namespaced=False)

    def key(self, name):
        return f"{self.group}/{name}"


SKYHOOK = Form("Skyhook", "skyhook.nvidia.com", POD)
NODEWRIGHT = Form("NodeWright", "nodewright.nvidia.com", JOB)


def moment(obj):
    return int(obj["metadata"]["resourceVersion"])


class Run:
    """One stage's Pod or Job. `first` is the object as it was created, and `last` as it was last seen."""

    def __init__(self, form, first):
        self.first = self.last = first
        self.name, self.uid = first["metadata"]["name"], first["metadata"]["uid"]
        self.pod = first["spec"]["template"]["spec"] if form.runs_as == JOB else first["spec"]
        self.node = self.pod["nodeName"]
        about = json.loads(annotations_of(first)[form.key("package")])
        self.rollout, self.package = about["skyhook"], about["name"]
        self.version, self.stage = about["version"], about["stage"]
        self.began, self.ended = moment(first), math.inf
        self.succeeded = self.gone = False

    def see(self, obj, gone):
        self.last, self.gone = obj, gone
        last_init = obj["status"].get("initContainerStatuses", [{}])[-1]
        self.succeeded |= is_condition_true(obj, "Complete")
        self.succeeded |= last_init.get("state", {}).get("terminated", {}).get("exitCode") == 0
        failed = is_condition_true(obj, "Failed") or obj["status"].get("phase") == "Failed"
        # Such a Job reads Failed only once its node is back and has removed the pod, which the reboot ended.
        failed |= "-interrupt-reboot-" in self.name and is_condition_true(obj, "FailureTarget")
        if gone or failed or self.succeeded:
            self.ended = min(self.ended, moment(obj))

    def overlaps(self, other):
        return self.began < other.ended and other.began < self.ended

    def variable(self, name):
        [value] = [each["value"] for each in self.pod["initContainers"][-1]["env"] if each["name"] == name]
        return value

    def __repr__(self):
        outcome = "succeeded" if self.succeeded else "open" if self.ended == math.inf else "did not succeed"
        what = f"{self.rollout} {self.package} {self.version} {self.stage}"
        return f"<{self.node} {what}, {self.began} to {self.ended}, {outcome}>"


class History:
    def __init__(self, kube, form):
        self._kube, self._form = kube, form
        self.versions = defaultdict(list)  # By kind and name. A deletion's version is the last one.
        self.deleted = {}  # The moment, by kind and name.
        self.runs = {}  # By UID, in order of creation.
        self._tasks = []

    async def follow(self, kind, **scope):
        listed = asyncio.Event()

        async def follow():
            async for event in informer.follow(self._kube, kind, **scope):
                if isinstance(event, informer.ListDone):
                    listed.set()
                elif isinstance(event, informer.Changed | informer.Deleted):
                    self._see(kind, event.object, isinstance(event, informer.Deleted))
                elif isinstance(event, informer.ListStarted):
                    assert not listed.is_set(), f"the watch of {kind.plural} lost its place"

        self._tasks.append(asyncio.create_task(follow()))
        await listed.wait()

    def close(self):
        for task in self._tasks:
            task.cancel()

    def check_watches(self):
        for task in self._tasks:
            if task.done():
                raise RuntimeError("the history has a gap") from task.exception()

    def latest(self, kind, name):
        """The object as it is, or None if there is none."""
        versions = self.versions[kind, name]
        return versions[-1] if versions and (kind, name) not in self.deleted else None

    def at(self, kind, name, when):
        return [obj for obj in self.versions[kind, name] if moment(obj) <= when][-1]

    def since(self, kind, name, when):
        return [obj for obj in self.versions[kind, name] if moment(obj) > when]

    def most_nodes_disturbed(self, rollout, since=0):
        """The most nodes that at one moment ran a stage of the rollout or were under its cordon."""
        spans = defaultdict(list)
        for run in self.runs.values():
            if run.rollout == rollout:
                spans[run.node].append((run.began, run.ended))
        for (kind, name), versions in self.versions.items():
            if kind == NODE and versions:
                lost = self.deleted.get((kind, name), math.inf)
                for node, end in zip(versions, [*map(moment, versions[1:]), lost], strict=True):
                    if self._form.key(f"cordon_{rollout}") in annotations_of(node):
                        spans[name].append((moment(node), end))
                spans[name] = [(began, min(ended, lost)) for began, ended in spans[name]]
        moments = {began for each in spans.values() for began, _ in each if began > since}
        return max(
            (sum(any(a <= when < b for a, b in each) for each in spans.values()) for when in moments),
            default=0,
        )

    def _see(self, kind, obj, gone):
        metadata = obj["metadata"]
        self.versions[kind, metadata["name"]].append(obj)
        self.deleted.pop((kind, metadata["name"]), None)
        if gone:
            self.deleted[kind, metadata["name"]] = moment(obj)
        if kind == self._form.runs_as and self._form.key("package") in annotations_of(obj):
            if metadata["uid"] not in self.runs:
                self.runs[metadata["uid"]] = Run(self._form, obj)
            self.runs[metadata["uid"]].see(obj, gone)
