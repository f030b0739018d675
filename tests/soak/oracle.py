"""What the controllers' docs promise once edits have stopped. It imports nothing from Longwatch.

Each check reads what users own, works out what the controller owes, and yields `(what, found, expected)`.
Where the order of events decides, as with the size of a surge, `expected` is a `OneOf`.
"""

from dataclasses import dataclass

AZURE = "eviction-autoscaler.azure.com"
MEMBER = "cluster.open-cluster-management.io/clusterset"
MANAGER = "open-cluster-management"
GATE = "conditions.appmesh.k8s.aws/aws-cloudmap-healthy"


@dataclass
class Snapshot:
    # Kind -> (namespace or None, name) -> object.
    objects: dict
    # Service -> {"arn": ..., "instances": {id: attributes}}.
    cloud_map: dict
    # Key -> the record with the highest sequence.
    planner: dict
    cluster_uid: str
    # What the objects no longer show: the replicas that users asked for, and every node they ever cordoned.
    replicas: dict
    ever_cordoned: set


@dataclass(eq=False)
class OneOf:
    values: list

    def __eq__(self, found):
        return found in self.values


def between(least, most):
    return OneOf(list(range(least, most + 1)))


def departures(snapshot):
    """One line for everything that is not as it should be."""
    return [
        f"{check.__name__}: {what} is {found!r}, not {expected!r}"
        for check in CHECKS
        for what, found, expected in check(snapshot)
        if expected != found
    ]


def labels(obj):
    return obj["metadata"].get("labels", {})


def annotations(obj):
    return obj["metadata"].get("annotations", {})


def conditions(obj):
    return {each["type"]: each for each in obj.get("status", {}).get("conditions", [])}


def is_true(obj, type):
    return conditions(obj).get(type, {}).get("status") == "True"


def selects(selector, have):
    def holds(term):
        key, listed = term["key"], have.get(term["key"]) in term.get("values", [])
        results = {"In": listed, "NotIn": not listed, "Exists": key in have, "DoesNotExist": key not in have}
        return results[term["operator"]]

    return (
        selector is not None
        and selector.get("matchLabels", {}).items() <= have.items()
        and all(map(holds, selector.get("matchExpressions", [])))
    )


def live_pods(snapshot, namespace, selector):
    return {
        name: pod
        for (home, name), pod in snapshot.objects["Pod"].items()
        if home == namespace
        and selects(selector, labels(pod))
        and "deletionTimestamp" not in pod["metadata"]
        and pod["status"].get("phase") not in ("Succeeded", "Failed")
    }


def served_budgets(snapshot):
    """The budgets of the namespaces that opt in, each with its pods on cordoned nodes."""
    objects = snapshot.objects
    cordoned = {name for (_, name), node in objects["Node"].items() if node["spec"].get("unschedulable")}
    return {
        key: {
            name: pod
            for name, pod in live_pods(snapshot, key[0], budget["spec"]["selector"]).items()
            if pod["spec"].get("nodeName") in cordoned
        }
        for key, budget in objects["PodDisruptionBudget"].items()
        if annotations(objects["Namespace"][None, key[0]]).get(f"{AZURE}/enable") == "true"
    }


def cordon(snapshot):
    for key, displaced in served_budgets(snapshot).items():
        for name, pod in displaced.items():
            yield f"DisruptionTarget of {name}", is_true(pod, "DisruptionTarget"), True
        if displaced:
            spec = snapshot.objects["EvictionAutoScaler"].get(key, {}).get("spec", {})
            yield f"lastEviction of {key}", spec.get("lastEviction", {}).get("podName"), OneOf([*displaced])
    for (_, name), pod in snapshot.objects["Pod"].items():
        if pod["spec"].get("nodeName") not in snapshot.ever_cordoned or "app" not in labels(pod):
            yield f"DisruptionTarget of {name}", is_true(pod, "DisruptionTarget"), False


def surge(snapshot):
    """Every budget needs all the replicas that the user asked for, so a displaced pod calls for a surge."""
    objects, served = snapshot.objects, served_budgets(snapshot)
    found = {
        key: (
            obj["spec"]["targetName"],
            [owner["uid"] for owner in obj["metadata"]["ownerReferences"]],
            obj["metadata"].get("deletionTimestamp"),
            list(conditions(obj)),
        )
        for key, obj in objects["EvictionAutoScaler"].items()
    }
    owed = {
        key: (key[1], [objects["PodDisruptionBudget"][key]["metadata"]["uid"]], None, ["Ready"])
        for key in served
    }
    yield "the EvictionAutoScalers", found, owed
    for key, deployment in objects["Deployment"].items():
        asked, replicas = snapshot.replicas[key], deployment["spec"]["replicas"]
        scaler = objects["HorizontalPodAutoscaler"].get(key)
        lever, count = (scaler, scaler["spec"]["minReplicas"]) if scaler else (deployment, replicas)
        if not served.get(key):
            yield f"the count of {key}", count, asked
            yield f"the marks of {key}", surge_marks(lever) | surge_marks(deployment), {}
            continue
        # No HPA controller runs, so under an HPA the replicas of an earlier surge can still be there.
        most = 10 if scaler else asked + deployment["spec"]["strategy"]["rollingUpdate"]["maxSurge"]
        yield f"the replicas of {key}", replicas, between(asked + 1, most)
        if count != asked:
            marks = [
                annotations(lever).get(k) for k in ("evictionSurgeReplicas", f"{AZURE}/original-min-replicas")
            ]
            yield f"the marker and original of {key}", marks, [str(count), str(asked)]
            held = objects["EvictionAutoScaler"].get(key, {}).get("metadata", {}).get("finalizers")
            yield f"the finalizers of {key}", held, [f"{AZURE}/surge-revert"]


def surge_marks(obj):
    both = labels(obj) | annotations(obj)
    return {key: value for key, value in both.items() if "surge" in key.lower() or key.startswith(AZURE)}


def skyhook(snapshot):
    for (_, name), node in snapshot.objects["Node"].items():
        ours = {key: value for key, value in labels(node).items() if key.startswith("skyhook.longwatch/")}
        value = "ignored" if labels(node).get("skyhook.nvidia.com/ignore") == "true" else "selected"
        owed = {
            f"skyhook.longwatch/{hook}": value
            for (_, hook), obj in snapshot.objects["Skyhook"].items()
            if selects(obj["spec"].get("nodeSelectors", {}), labels(node))
        }
        yield f"the labels of {name}", ours, owed


def cloudmap(snapshot):
    virtual_nodes = snapshot.objects["VirtualNode"]
    named = {key: obj["spec"]["serviceDiscovery"]["awsCloudMap"] for key, obj in virtual_nodes.items()}
    yield "the services", sorted(snapshot.cloud_map), sorted(each["serviceName"] for each in named.values())
    for (namespace, name), obj in virtual_nodes.items():
        names, spec, owed = named[namespace, name], obj["spec"], {}
        service = snapshot.cloud_map.get(names["serviceName"], {"arn": "an ARN", "instances": {}})
        for pod_name, pod in live_pods(snapshot, namespace, spec.get("podSelector")).items():
            address = pod["status"].get("podIP")
            if not address or not is_true(pod, "ContainersReady"):
                continue
            host = snapshot.objects["Node"][None, pod["spec"]["nodeName"]]
            owed[address] = {
                **labels(pod),
                **{each["key"]: each["value"] for each in names.get("attributes", [])},
                "AWS_INSTANCE_IPV4": address,
                "AWS_INSTANCE_PORT": str(spec["listeners"][0]["portMapping"]["port"]),
                "AWS_INIT_HEALTH_STATUS": "HEALTHY",
                "AVAILABILITY_ZONE": labels(host)["topology.kubernetes.io/zone"],
                "k8s.io/pod": pod_name,
                "k8s.io/namespace": namespace,
                "appmesh.k8s.aws/mesh": f"longwatch-{snapshot.cluster_uid}",
                "appmesh.k8s.aws/virtualNode": f"{name}_{namespace}",
                "cloudmap.longwatch/owner": f"{snapshot.cluster_uid}/{namespace}/{name}",
            }
            if pod["spec"].get("readinessGates"):
                yield f"the gate of {pod_name}", is_true(pod, GATE), True
        yield f"the instances of {names['serviceName']}", service["instances"], owed
        yield f"the ARN on {name}", annotations(obj).get("cloudMapServiceARN"), service["arn"]
        held = obj["metadata"].get("finalizers"), obj["metadata"].get("deletionTimestamp")
        yield f"the hold on {name}", held, (["finalizers.appmesh.k8s.aws/aws-cloudmap-resources"], None)


def intent(snapshot):
    owed = {}
    for (namespace, name), obj in snapshot.objects["Intent"].items():
        spec = obj["spec"]
        owed[f"{namespace}/{name}"] = {
            "key": f"{namespace}/{name}",
            "uid": obj["metadata"]["uid"],
            "deleted": False,
            "priority": spec["priority"],
            "target_key": f"{namespace}/{spec['targetRef']['name']}",
            "target_kind": "Deployment",
            "actively_managed": spec["active"],
            "objectives": {each["measuredBy"]: each["value"] for each in spec["objectives"]},
            "tolerations": {each["measuredBy"]: each.get("tolerance", 0) for each in spec["objectives"]},
        }
    pursued = {
        key: {field: value for field, value in record.items() if field != "sequence"}
        for key, record in snapshot.planner.items()
        if not record["deleted"]
    }
    for key in owed | pursued:
        yield f"the planner's record of {key}", pursued.get(key), owed.get(key)


def clusterprofile(snapshot):
    objects, owed = snapshot.objects, {}
    for (namespace, _), binding in objects["ManagedClusterSetBinding"].items():
        set_name = binding["spec"]["clusterSet"]
        if not is_true(binding, "Bound") or (None, set_name) not in objects["ManagedClusterSet"]:
            continue
        choice = objects["ManagedClusterSet"][None, set_name]["spec"]["clusterSelector"]
        by_label = choice["selectorType"] == "LabelSelector"
        selector = choice.get("labelSelector") if by_label else {"matchLabels": {MEMBER: set_name}}
        for (_, name), cluster in objects["ManagedCluster"].items():
            if selects(selector, labels(cluster)):
                identity = {
                    "x-k8s.io/cluster-manager": MANAGER,
                    f"{MANAGER}.io/cluster-name": name,
                    "multicluster.x-k8s.io/clusterset": labels(cluster).get(MEMBER, ""),
                }
                spec = {"displayName": name, "clusterManager": {"name": MANAGER}}
                copied = copy_of(
                    cluster, "clusterClaims", "ManagedClusterConditionAvailable", "ManagedClusterJoined"
                )
                owed[namespace, name] = identity, spec, copied
    found = {
        key: (labels(obj), obj["spec"], copy_of(obj, "properties", "ControlPlaneHealthy", "Joined"))
        for key, obj in objects["ClusterProfile"].items()
    }
    for key in owed | found:
        yield f"the profile {key}", found.get(key), owed.get(key)


def copy_of(obj, claims, *types):
    status, present = obj.get("status", {}), conditions(obj)
    return (
        status.get("version", {}).get("kubernetes"),
        status.get(claims, []),
        [
            [present[type][part] for part in ("status", "reason", "message")] if type in present else None
            for type in types
        ],
    )


CHECKS = (cordon, surge, skyhook, cloudmap, intent, clusterprofile)
