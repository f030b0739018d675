"""A hub with a FleetRollout, and members that run `rollout` on simulated nodes."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from longwatch import controllers
from longwatch.controllers.fleet import FLEET_ROLLOUT
from longwatch.kube import CLUSTER_PROFILE, NAMESPACE, NotFound
from longwatch.local.members import registration
from longwatch.testing import eventually
from tests.controllers.rollout.fleet import _ALWAYS, AGENT_IMAGE, REBOOT, package
from tests.controllers.rollout.history import SKYHOOK

PATIENCE = 120


def wave(name, **fields):
    return {"name": name, "selector": {"matchLabels": {"env": name}}, **fields}


class Hub:
    def __init__(self, kube, namespace, harness, members):
        self.kube, self.namespace, self.harness, self.members = kube, namespace, harness, members
        self.key, self.added, self.nodes, self.form = f"{namespace}/kernel", {}, {}, SKYHOOK

    async def add(self, name, env, *rules, nodes=1, rollout=True):
        member = self.added[name] = await self.members.add(name, labels={"env": env})
        await member.kube.create(NAMESPACE, {"metadata": {"name": self.namespace}})
        self.nodes[name] = [
            await member.nodes.add(
                labels={"fleet": self.namespace}, rules=[*_ALWAYS, *rules], reboot_seconds=0.3
            )
            for _ in range(nodes)
        ]
        if rollout:
            settings = {"rollout_namespace": self.namespace, "rollout_agent_image": AGENT_IMAGE}
            quick = replace(controllers.rollout.configured(**settings), window=timedelta(milliseconds=50))
            await member.harness.start(quick)
        return member

    async def register(self, name, env, kubeconfig):
        for kind, obj in registration(self.namespace, name, {"env": env}, kubeconfig).items():
            await self.kube.apply(kind, obj)

    async def label(self, name, labels):
        await self.kube.patch(CLUSTER_PROFILE, name, self.namespace, {"metadata": {"labels": labels}})

    async def direct(self, name, *rules):
        for node in self.nodes[name]:
            await self.added[name].nodes.direct(node, *_ALWAYS, *rules)

    async def start(self):
        await self.harness.start(
            controllers.fleet, namespaces=[self.namespace], cluster_namespaces=[self.namespace]
        )

    def template(self, version="1.0.0"):
        spec = {"nodeSelectors": {"matchLabels": {"fleet": self.namespace}}}
        spec["packages"] = {"kernel": package(version, interrupt=REBOOT)}
        kind = self.form.kind
        return {
            "apiVersion": kind.api_version,
            "kind": kind.name,
            "metadata": {"name": "kernel"},
            "spec": spec,
        }

    def manifest(self, *waves):
        metadata = {"name": "kernel", "namespace": self.namespace}
        spec = {"template": self.template(), "waves": list(waves)}
        return {
            "apiVersion": FLEET_ROLLOUT.api_version,
            "kind": "FleetRollout",
            "metadata": metadata,
            "spec": spec,
        }

    async def create(self, *waves):
        await self.kube.create(FLEET_ROLLOUT, self.manifest(*waves))

    async def edit(self, **spec):
        await self.kube.patch(FLEET_ROLLOUT, "kernel", self.namespace, {"spec": spec})

    async def reaches(self, state=None, says="", **clusters):
        """The status, once it is of this generation and has these states."""

        async def reached():
            obj = await self.kube.get(FLEET_ROLLOUT, "kernel", self.namespace)
            status = obj.get("status", {})
            assert status.get("observedGeneration") == obj["metadata"]["generation"]
            found = {c["name"]: c for each in status["waves"] for c in each["clusters"]}
            assert state in (None, status["state"]), status
            assert {name: found.get(name, {}).get("state") for name in clusters} == clusters, status
            assert says in " ".join([status["message"], *(c["message"] for c in found.values())]), status
            return status

        return await eventually(reached, PATIENCE)

    async def give_it_time(self):
        """Let the controller do whatever it would, before a test shows that something did not happen."""
        for _ in range(2):
            await self.harness.reconcile(controllers.fleet, self.key, PATIENCE)
            await asyncio.sleep(1)

    async def object_on(self, name):
        return await self.added[name].kube.get(self.form.kind, "kernel")

    async def reboots(self):
        return {
            name: [await self.added[name].nodes.reboots(n) for n in self.nodes[name]] for name in self.nodes
        }

    def item(self, name):
        return f"{self.namespace}.kernel/{name}"

    async def close(self):
        await self.harness.stop()
        await self.kube.delete(FLEET_ROLLOUT, "kernel", self.namespace)
        for member in self.added.values():
            await member.harness.stop()
            with suppress(NotFound):
                await member.kube.patch(self.form.kind, "kernel", None, {"metadata": {"finalizers": None}})
                await member.kube.delete(self.form.kind, "kernel")
