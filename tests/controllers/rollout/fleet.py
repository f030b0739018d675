"""Simulated nodes, rollout objects and the controller, for tests that see only the cluster.

    one, two = await fleet.add_nodes(2, hold("config"))
    demo = await fleet.create(packages={"tuning": package()}, interruptionBudget={"count": 1})
    await fleet.start()
    await demo.reaches(one, tuning="config/in_progress")
    await fleet.release()
    await demo.completes()
    assert demo.stages(one) == ["apply", "config"]

Reads come from watches and cost no request. A test that fails prints the runs and the objects' last state.
"""

import asyncio
import json
import uuid
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from datetime import timedelta

import pytest

from longwatch import controllers
from longwatch.core import rbac
from longwatch.kube import (
    DEPLOYMENT,
    JOB,
    NAMESPACE,
    NODE,
    POD,
    POD_DISRUPTION_BUDGET,
    NotFound,
    annotations_of,
)
from longwatch.local.kubelet import PodRule
from longwatch.testing import Harness, eventually
from tests.controllers.rollout.history import NODEWRIGHT, SKYHOOK, History, moment
from tests.controllers.rollout.objects import Rollout
from tests.support.proxy import Proxy

AGENT_IMAGE = "example.invalid/agent:1.0.0"
REBOOT = {"type": "reboot"}
NOOP = {"type": "noop"}
PATIENCE = 60

_ALWAYS = (
    PodRule(job_backoff=False),
    # As NVIDIA's agent does, it needs the package's folder, and reboots once for each id.
    PodRule(container="*-init", creates="$SKYHOOK_DIR"),
    PodRule(container="interrupt", needs="$3"),
    PodRule(
        pod="*-interrupt-reboot-*", container="interrupt", reboot=True, reboot_marker="$SKYHOOK_RESOURCE_ID"
    ),
)
_CONTAINERS = [{"name": "main", "image": "example.invalid/web"}]


def package(version="1.0.0", **fields):
    return {"version": version, "image": "example.invalid/package", **fields}


def during(stage, package="*", **behaviour):
    """A rule for the container that does a stage's work."""
    is_interrupt = stage in ("interrupt", "uninstall-interrupt")
    return PodRule(container="interrupt" if is_interrupt else f"{package}-{stage}", **behaviour)


def hold(stage, package="*"):
    return during(stage, package, hold=True)


def fail(stage, package="*", **match):
    return during(stage, package, exit_codes=[1], **match)


class Fleet:
    def __init__(self, stack, kube, nodes, harness, namespace, form):
        self.stack, self.kube, self.nodes, self.harness = stack, kube, nodes, harness
        self.namespace, self.apps, self.form = namespace, f"{namespace}-apps", form
        self.history, self.names, self.rollouts = History(kube, form), [], []
        self.selector = {"matchLabels": {"fleet": namespace}}
        self.settings = {"rollout_namespace": namespace, "rollout_agent_image": AGENT_IMAGE}
        self.cleanup = AsyncExitStack()

    async def __aenter__(self):
        await self._remove_all_rollouts()  # The controller would serve those that other tests left.
        await self._remove_all_workloads()
        await self.kube.create(NAMESPACE, {"metadata": {"name": self.apps}})
        follow = self.history.follow
        await asyncio.gather(
            follow(NODE, labels=f"member={self.namespace}"),
            follow(self.form.kind),
            follow(POD, namespace=self.apps),
            *(follow(kind, namespace=self.namespace) for kind in {POD, self.form.runs_as}),
        )
        return self

    async def __aexit__(self, *exception):
        self._describe()
        await self.harness.stop()
        await self.cleanup.aclose()
        self.history.close()
        await self._remove_all_rollouts()

    async def _remove_all_workloads(self):
        """Other tests' pods can be scheduled onto our nodes, where their budgets would block a drain."""
        for kind in (DEPLOYMENT, POD_DISRUPTION_BUDGET):
            for each in await self.kube.list(kind, metadata_only=True):
                await self.kube.delete(kind, each["metadata"]["name"], each["metadata"]["namespace"])

    @property
    def controller(self):
        return replace(controllers.rollout.configured(**self.settings), window=timedelta(milliseconds=50))

    async def start(self, **settings):
        self.settings |= settings
        await self.harness.start(self.controller)

    async def proxy(self):
        """A fault proxy that has the controller's rights. Pass its kubeconfig to the harness or a process."""
        rights = rbac.worker_rights([self.controller]) + rbac.watcher_rights([self.controller])
        return await self.cleanup.enter_async_context(Proxy(await self.harness._identity(rights)))

    def command(self, kubeconfig):
        """The arguments of a `longwatch` process that runs the controller."""
        flags = self.settings | {"controllers": "rollout", "kubeconfig": kubeconfig}
        return ["run", *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]

    async def lose_history(self):
        """Stop the controller, so that the next `start` is an instance that has no workflows."""
        await self.harness._close()
        self.harness = Harness(self.stack, self.harness.client)
        self.cleanup.push_async_callback(self.harness._close)

    async def add_nodes(self, count, *rules, labels=None, **reboots):
        """Selected nodes, whose names are in the order of their ages."""
        labels = {"fleet": self.namespace, "member": self.namespace, **(labels or {})}
        for _ in range(count):
            name = f"{self.namespace}-{len(self.names):02}"
            await self.nodes.add(
                name, labels=labels, rules=[*_ALWAYS, *rules], **{"reboot_seconds": 0.3} | reboots
            )
            self.names.append(name)
        await self.until(lambda: self.node(name))
        return self.names[-count:]

    async def direct(self, node, *rules):
        await self.nodes.direct(node, *_ALWAYS, *rules)

    async def release(self):
        """Take the test's rules off every node."""
        await asyncio.gather(*(self.direct(name) for name in self.names if self.node(name)))

    def node(self, name):
        return self.history.latest(NODE, name)

    def versions(self, node):
        return self.history.versions[NODE, node]

    def cordoned(self, name):
        return self.node(name)["spec"].get("unschedulable", False)

    async def patch(self, kind, name, patch, namespace=None, **options):
        """Patch an object, and wait until the history has the change."""
        written = moment(await self.kube.patch(kind, name, namespace, patch, **options))
        await self.until(lambda: self.history.since(kind, name, written - 1))

    async def label(self, node, labels):
        await self.patch(NODE, node, {"metadata": {"labels": labels}})

    async def annotate(self, node, annotations):
        await self.patch(NODE, node, {"metadata": {"annotations": annotations}})

    async def set_spec(self, node, **spec):
        await self.patch(NODE, node, {"spec": spec})

    async def create(self, name="demo", *, annotations=None, **spec):
        """A rollout object. Unless told otherwise it selects the fleet, and has the one package `tuning`."""
        spec = {"nodeSelectors": self.selector, "packages": {"tuning": package()}} | spec
        metadata = {"name": name, "annotations": annotations or {}}
        created = await self.kube.create(self.form.kind, {"metadata": metadata, "spec": spec})
        await self.until(lambda: self.history.since(self.form.kind, name, moment(created) - 1))
        self.rollouts.append(Rollout(self, name, created["metadata"]["uid"]))
        return self.rollouts[-1]

    async def create_policy(self, name="policy", **spec):
        await self.kube.create(self.form.policy, {"metadata": {"name": name}, "spec": spec})
        return name

    async def add_pod(self, name, node, *, metadata=None, **spec):
        """A running workload with the label app=<name>."""
        metadata = {"name": name, "namespace": self.apps, "labels": {"app": name}, **(metadata or {})}
        spec |= {"nodeName": node, "containers": _CONTAINERS, "terminationGracePeriodSeconds": 600}
        await self.kube.create(POD, {"metadata": metadata, "spec": spec})
        await self.until(lambda: self.pod(name) and self.pod(name)["status"]["phase"] == "Running")

    def pod(self, name):
        return self.history.latest(POD, name)

    async def protect(self, app, available=1):
        """A PodDisruptionBudget named `app`, once its controller has counted the pods."""
        spec = {"minAvailable": available, "selector": {"matchLabels": {"app": app}}}
        named = {"name": app, "namespace": self.apps}
        await self.kube.create(POD_DISRUPTION_BUDGET, {"metadata": named, "spec": spec})

        async def counted():
            budget = await self.kube.get(POD_DISRUPTION_BUDGET, app, self.apps)
            return budget["status"]["currentHealthy"] >= available

        await eventually(counted, PATIENCE)

    async def until(self, check, timeout=PATIENCE):
        try:
            return await eventually(check, timeout)
        finally:
            self.history.check_watches()

    async def now(self):
        """The present moment, once the history has everything that came before it."""
        marker = {"name": f"marker-{uuid.uuid4().hex[:8]}", "namespace": self.namespace}
        spec = {"containers": _CONTAINERS, "schedulerName": "none", "restartPolicy": "Never"}
        if self.form.runs_as == JOB:
            spec = {"template": {"spec": spec}, "managedBy": "example.invalid/nobody"}
        created = await self.kube.create(self.form.runs_as, {"metadata": marker, "spec": spec})
        current = [(self.form.runs_as, created)]
        current += [(NODE, node) for node in await self.kube.list(NODE, labels=f"member={self.namespace}")]
        current += [(self.form.kind, obj) for obj in await self.kube.list(self.form.kind)]
        since = self.history.since
        await self.until(lambda: all(since(k, o["metadata"]["name"], moment(o) - 1) for k, o in current))
        return moment(created)

    async def give_it_time(self):
        """Let the controller do whatever it would, before a test shows that something did not happen."""
        for _ in range(2):
            await self.harness.reconcile(self.controller, "all", PATIENCE)
            await asyncio.sleep(0.3)
        return await self.now()

    async def _remove_all_rollouts(self):
        for kind in (SKYHOOK.kind, NODEWRIGHT.kind, SKYHOOK.policy, NODEWRIGHT.policy):
            for obj in await self.kube.list(kind):
                with suppress(NotFound):
                    name = obj["metadata"]["name"]
                    await self.kube.patch(kind, name, None, {"metadata": {"finalizers": None}})
                    await self.kube.delete(kind, name)

    def _describe(self):
        print("--- runs", *self.history.runs.values(), sep="\n")
        for node in filter(None, map(self.node, self.names)):
            ours = {k.partition("/")[2]: v for k, v in annotations_of(node).items() if "nvidia.com/" in k}
            print("---", node["metadata"]["name"], node["spec"], ours)
        for rollout in self.rollouts:
            status = {
                key: value for key, value in rollout.status.items() if key not in ("nodeState", "nodeBootIds")
            }
            status["conditions"] = [
                f"{c['type']}={c['status']} {c['reason']}: {c['message']}"
                for c in status.get("conditions", ())
                if "/" not in c["type"]
            ]
            print("---", rollout.name, json.dumps(status))


skyhook_only = pytest.mark.parametrize("form", [SKYHOOK], ids=["Skyhook"])
nodewright_only = pytest.mark.parametrize("form", [NODEWRIGHT], ids=["NodeWright"])
