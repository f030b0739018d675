"""Random edits to the objects of all six controllers. There are few names, so that edits collide."""

from contextlib import suppress

from longwatch.kube import (
    DEPLOYMENT,
    HORIZONTAL_POD_AUTOSCALER,
    NAMESPACE,
    NODE,
    POD,
    POD_DISRUPTION_BUDGET,
    AlreadyExists,
    NotFound,
)
from longwatch.local.kubelet import node
from tests.controllers.cloudmap.objects import pod_status, virtual_node
from tests.controllers.clusterprofile.hub import condition
from tests.controllers.surge.objects import deployment, hpa
from tests.soak.kinds import BINDING, CLUSTER, CLUSTER_SET, INTENT, PROFILE, SKYHOOK, VIRTUAL_NODE
from tests.soak.oracle import AZURE, GATE, MEMBER

_COLOURS = ("red", "blue", "green")
_SELECTORS = (
    {},
    {"matchLabels": {"colour": "red"}},
    {"matchExpressions": [{"key": "colour", "operator": "In", "values": ["red", "blue"]}]},
    {"matchExpressions": [{"key": "colour", "operator": "NotIn", "values": ["blue"]}]},
    {"matchExpressions": [{"key": "colour", "operator": "Exists"}]},
)
_HOSTS, _EDGES = ("soak-1", "soak-2", "soak-3"), ("soak-edge-1", "soak-edge-2")
_SETS, _CLUSTERS = ("prod", "lab"), ("east", "west", "north", "south")


class Users:
    """Every edit is given its random generator, so the seed alone decides what is attempted."""

    def __init__(self, kube, name, note):
        self.kube, self.name, self.namespaces = kube, name, (f"{name}-a", f"{name}-b")
        self.autoscaled = (self.namespaces[1], "web")
        self.replicas = {(self.namespaces[0], "web"): 1, (self.namespaces[0], "api"): 1, self.autoscaled: 1}
        self.ever_cordoned, self._note = set(), note
        self._edits = {
            self.cordon: 3,
            self.rescale: 1,
            self.evict: 1,
            self.budget: 1,
            self.opt: 1,
            self.skyhook: 2,
            self.relabel_node: 2,
            self.edge_node: 1,
            self.virtual_node: 3,
            self.endpoint: 5,
            self.intent: 4,
            self.cluster: 3,
            self.cluster_set: 1,
            self.binding: 2,
            self.meddle: 1,
        }

    async def move_in(self, rng):
        for namespace in self.namespaces:
            metadata = {"name": namespace, "annotations": {f"{AZURE}/enable": "true"}}
            await self.kube.create(NAMESPACE, {"metadata": metadata})
        for host in _HOSTS:
            await self.kube.create(NODE, node(host, {"pool": "soak"}))
        # No kubelet serves this node, so the test can write its pods' status.
        await self.put(NODE, None, "soak-zoned", labels={"topology.kubernetes.io/zone": "zone-1"})
        await self.kube.create(HORIZONTAL_POD_AUTOSCALER, hpa(namespace=self.autoscaled[0]))
        for namespace, name in self.replicas:
            manifest = deployment(name, max_surge=2 if name == "api" else 1, namespace=namespace)
            manifest["spec"]["template"]["spec"]["nodeSelector"] = {"pool": "soak"}
            await self.kube.create(DEPLOYMENT, manifest)
            await self.put(POD_DISRUPTION_BUDGET, namespace, name, self._budget(namespace, name))
        for edit in (self.skyhook, self.virtual_node, self.intent, self.cluster_set, self.binding):
            for _ in range(5):
                await edit(rng)
        for _ in range(8):
            await self.endpoint(rng)
            await self.cluster(rng)

    async def edit(self, rng):
        [edit] = rng.choices(list(self._edits), list(self._edits.values()))
        await edit(rng)

    async def cordon(self, rng):
        """One host always stays open, so that there is room for a surge."""
        await self.keep_cordoned(rng.sample(_HOSTS, rng.choice((0, 1, 2, 2))))

    async def drain(self, rng):
        await self.keep_cordoned(rng.sample(_HOSTS, 2))

    async def keep_cordoned(self, hosts):
        self.ever_cordoned.update(hosts)
        for host in sorted(_HOSTS, key=hosts.__contains__):
            await self.patch(NODE, None, host, {"spec": {"unschedulable": host in hosts}})

    async def rescale(self, rng):
        """Avoid counts that a surge could set, since such an edit cannot be told from the surge."""
        key = rng.choice(list(self.replicas))
        self.replicas[key] = count = 1 if key == self.autoscaled else rng.choice((1, 4))
        await self.patch(DEPLOYMENT, *key, {"spec": {"replicas": count}})
        await self.patch(POD_DISRUPTION_BUDGET, *key, {"spec": {"minAvailable": count}})

    async def evict(self, rng):
        namespace, name = rng.choice(list(self.replicas))
        host = {"spec.nodeName": rng.choice(_HOSTS)}
        for pod in (await self.kube.list(POD, namespace, labels=f"app={name}", fields=host))[:1]:
            await self.remove(POD, namespace, pod["metadata"]["name"])

    async def budget(self, rng):
        key = rng.choice(list(self.replicas))
        await self.shake(rng, POD_DISRUPTION_BUDGET, *key, self._budget(*key))

    async def opt(self, rng):
        annotation = {f"{AZURE}/enable": rng.choice(("true", "true", "true", "false"))}
        await self.patch(
            NAMESPACE, None, rng.choice(self.namespaces), {"metadata": {"annotations": annotation}}
        )

    async def skyhook(self, rng):
        name = rng.choice(("tuning", "drivers"))
        await self.shake(rng, SKYHOOK, None, name, {"nodeSelectors": rng.choice(_SELECTORS)})

    async def relabel_node(self, rng):
        key, values = rng.choice(
            [
                *[("colour", _COLOURS)] * 2,
                ("skyhook.nvidia.com/ignore", ("true", "false")),
                ("skyhook.longwatch/tuning", ("selected", "meddled")),
            ]
        )
        patch = {"metadata": {"labels": {key: rng.choice((*values, None))}}}
        await self.patch(NODE, None, rng.choice(_HOSTS + _EDGES), patch)

    async def edge_node(self, rng):
        await self.shake(rng, NODE, None, rng.choice(_EDGES), labels={"colour": rng.choice(_COLOURS)})

    async def virtual_node(self, rng):
        namespace, name = self.namespaces[0], rng.choice(("cart", "search"))
        selector = rng.choice(_SELECTORS)
        is_endpoint = {"key": "endpoint", "operator": "Exists"}
        spec = virtual_node(
            cloud=self.name,
            service=f"{name}-{rng.choice('112')}",
            attributes=rng.choice((None, {"tier": "gold"}, {"colour": "grey"})),
            podSelector=selector | {"matchExpressions": [is_endpoint, *selector.get("matchExpressions", [])]},
        )["spec"]
        await self.shake(rng, VIRTUAL_NODE, namespace, name, spec)

    async def endpoint(self, rng):
        number = rng.randrange(5)
        spec = {"nodeName": "soak-zoned", "containers": [{"name": "app", "image": "app"}]}
        spec["readinessGates"] = [{"conditionType": GATE}] * (number % 2)
        labels = {"endpoint": "yes", "colour": rng.choice(_COLOURS)}
        status = pod_status(f"10.0.{number}.{rng.choice('1112')}", ready=rng.random() < 0.65)
        status["podIPs"].append({"$patch": "replace"})
        await self.shake(rng, POD, self.namespaces[0], f"endpoint-{number}", spec, labels, status)

    async def intent(self, rng):
        objectives = [
            {"name": "goal", "measuredBy": f"default/{rng.choice('abc')}", "value": rng.randrange(3)}
            for _ in range(rng.randint(1, 3))
        ]
        spec = {"targetRef": {"name": "web"}, "objectives": objectives}
        spec |= {"priority": rng.choice((0.1, 0.5)), "active": rng.random() < 0.7}
        await self.shake(rng, INTENT, rng.choice(self.namespaces), rng.choice(("fast", "cheap")), spec)

    async def cluster(self, rng):
        labels = {MEMBER: rng.choice(_SETS), "colour": rng.choice(_COLOURS)}
        available = condition("ManagedClusterConditionAvailable", rng.choice(("True", "False")))
        status = {
            "version": {"kubernetes": rng.choice(("v1.33.0", "v1.34.0"))},
            "clusterClaims": [
                {"name": name, "value": rng.choice(_COLOURS)} for name in "ab"[: rng.randrange(3)]
            ],
            "conditions": rng.sample(
                [available, condition("ManagedClusterJoined")], rng.choice((0, 1, 2, 2))
            ),
        }
        await self.shake(
            rng, CLUSTER, None, rng.choice(_CLUSTERS), {"hubAcceptsClient": True}, labels, status
        )

    async def cluster_set(self, rng):
        by_label = {"selectorType": "LabelSelector", "labelSelector": rng.choice(_SELECTORS)}
        choice = rng.choice((by_label, {"selectorType": "ExclusiveClusterSetLabel"}))
        await self.shake(rng, CLUSTER_SET, None, rng.choice(_SETS), {"clusterSelector": choice})

    async def binding(self, rng):
        name, status = rng.choice(_SETS), {"conditions": [condition("Bound", str(rng.random() < 0.9))]}
        await self.shake(rng, BINDING, rng.choice(self.namespaces), name, {"clusterSet": name}, status=status)

    async def meddle(self, rng):
        profile = (PROFILE, rng.choice(self.namespaces), rng.choice(_CLUSTERS))
        if rng.random() < 0.5:
            await self.remove(*profile)
        else:
            await self.patch(*profile, {"spec": {"displayName": "meddled"}})

    async def shake(self, rng, kind, namespace, name, *parts, **named):
        """Create or change the object, delete it, or replace it under its name."""
        action = rng.choices(("put", "remove", "replace"), (9, 1, 3))[0]
        if action != "put":
            await self.remove(kind, namespace, name)
        if action != "remove":
            await self.put(kind, namespace, name, *parts, **named)

    async def put(self, kind, namespace, name, spec=None, labels=None, status=None):
        metadata = {"name": name, "labels": labels or {}} | ({"namespace": namespace} if namespace else {})
        try:
            await self.kube.create(kind, {"metadata": metadata, "spec": spec or {}})
            self._note(f"create {kind.name} {namespace}/{name} {spec} {labels}")
        except AlreadyExists:
            if labels:
                await self.patch(kind, namespace, name, {"metadata": {"labels": labels}})
            else:
                await self.patch(
                    kind, namespace, name, [{"op": "add", "path": "/spec", "value": spec}], type="json"
                )
        if status:
            # Merge conditions by type, as a kubelet does, so that a readiness gate is left alone.
            type = "strategic" if kind == POD else "merge"
            await self.patch(kind, namespace, name, {"status": status}, type=type, subresource="status")

    async def patch(self, kind, namespace, name, patch, **options):
        with suppress(NotFound):
            await self.kube.patch(kind, name, namespace, patch, **options)
            self._note(f"patch {kind.name} {namespace}/{name} {patch}")

    async def remove(self, kind, namespace, name):
        if await self.kube.delete(kind, name, namespace, grace_period=0):
            self._note(f"delete {kind.name} {namespace}/{name}")

    def _budget(self, namespace, name):
        return {"minAvailable": self.replicas[namespace, name], "selector": {"matchLabels": {"app": name}}}
