"""With --intent-observe, the planner also gets the Intent's KPIProfiles and its target's pods."""

import json
from dataclasses import asdict

import pytest

from longwatch.controllers.intent.rules.observations import (
    KPI_PROFILE,
    LONGEST_QUERY,
    MOST_PODS,
    Profile,
    observed_from,
    profile_from,
)
from longwatch.kube import DEPLOYMENT, POD, REPLICA_SET
from longwatch.testing import eventually
from tests.controllers.intent.objects import (
    LATENCY,
    scene,  # noqa: F401
)

# ruff: noqa: F811

CRASHED, RESTARTED = "2026-01-01T00:00:00Z", "2026-01-01T00:00:10Z"
POD_SPEC = {"containers": [{"name": "app", "image": "app", "resources": {"requests": {"cpu": "100m"}}}]}


async def add_target(scene, kind):
    # It wants no replicas, and the test's pods have another controller, so Kubernetes leaves them alone.
    template = {"metadata": {"labels": {"app": "web"}}, "spec": POD_SPEC}
    spec = {"replicas": 0, "selector": {"matchLabels": {"app": "web"}}, "template": template}
    await scene.kube.create(kind, {"metadata": {"name": "web", "namespace": scene.namespace}, "spec": spec})


async def add_pod(scene, name, owner_uid, app="web"):
    owner = {"apiVersion": "ido.intel.com/v1alpha1", "kind": "Intent", "name": "web", "uid": owner_uid}
    metadata = {"name": name, "namespace": scene.namespace, "labels": {"app": app}}
    metadata["ownerReferences"] = [owner | {"controller": True}]
    body = {"metadata": metadata, "spec": POD_SPEC | {"nodeName": "nowhere"}}
    return await scene.kube.create(POD, body)


async def latest(scene, check):
    return await eventually(lambda: (sent := scene.planner.records) and check(sent[-1]) and sent[-1])


@pytest.mark.parametrize("kind", [DEPLOYMENT, REPLICA_SET], ids=lambda kind: kind.name)
async def test_the_planner_follows_the_profiles_and_the_targets_pods(scene, kind):
    kube, namespace = scene.kube, scene.namespace
    await scene.start(intent_observe=True)
    target = {"kind": kind.name, "name": "web"}
    uid = await scene.create(targetRef=target, objectives=[LATENCY | {"measuredBy": "p95"}])
    faults = (await scene.rested(1))["faults"]
    assert {fault["reason"] for fault in faults} == {"ProfileNotFound", "TargetNotFound"}
    assert (scene.planner.records[0]["profiles"], scene.planner.records[0]["pods"]) == ({}, {})

    spec = {"type": "latency", "query": "up", "props": {"endpoint": "http://me:canary@prometheus:9090/q"}}
    await kube.create(KPI_PROFILE, {"metadata": {"name": "p95", "namespace": namespace}, "spec": spec})
    assert (await latest(scene, lambda record: record["profiles"]))["profiles"] == {
        "p95": {"type": "latency", "minimize": True, "query": "up", "endpoint": "http://prometheus:9090/q"}
    }
    await add_target(scene, kind)
    await scene.status(lambda status: not status["faults"])

    await add_pod(scene, "other", uid, app="other")
    created = (await add_pod(scene, "web-1", uid))["metadata"]["creationTimestamp"]
    record = await latest(scene, lambda record: record["pods"])
    assert record["resources"] == {"app": {"requests": {"cpu": "100m"}, "limits": {}}}
    container = {"name": "app", "image": "app", "imageID": "", "ready": True, "restartCount": 1}
    container["state"] = {"running": {"startedAt": RESTARTED}}
    container["lastState"] = {"terminated": {"exitCode": 1, "finishedAt": CRASHED}}
    status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    status["containerStatuses"] = [container]
    await kube.patch(POD, "web-1", namespace, {"status": status}, subresource="status")
    assert (await latest(scene, lambda record: record["pods"]["web-1"]["ready"]))["pods"] == {
        "web-1": {
            "node": "nowhere",
            "phase": "Running",
            "qos_class": "Burstable",
            "ready": True,
            "created": created,
            "restarts": 1,
            "last_outage": {"start": CRASHED, "end": RESTARTED},
        }
    }

    await kube.delete(POD, "web-1", namespace, grace_period=0)
    await latest(scene, lambda record: not record["pods"])
    await kube.delete(KPI_PROFILE, "p95", namespace)
    await latest(scene, lambda record: not record["profiles"])
    sent = len(scene.planner.records)
    await scene.handle.signal("reconcile", {"causes": [{"kind": "relist"}]})
    await scene.woken_by("relist")
    assert len(scene.planner.records) == sent

    await scene.delete()
    await scene.handle.result()
    assert scene.planner.records[-1]["deleted"]
    assert "pods" not in scene.planner.records[-1]


@pytest.mark.promise(name="careful-built-ins")
async def test_nothing_more_is_read_or_sent_until_the_flag_is_turned_on(api, scene):
    await scene.create()
    await scene.start({"kubeconfig": api.kubeconfig})
    (plain,) = await scene.planner.received(1)
    await scene.rested(1)
    assert {request.resource for request in api.requests} == {"intents", "namespaces"}

    await scene.start(intent_observe=True)
    observing = (await scene.planner.received(2))[1]
    assert observing.keys() - plain.keys() == {"profiles", "pods", "pod_count", "resources"}
    await scene.status(lambda status: any("outside --namespaces" in f["message"] for f in status["faults"]))


@pytest.mark.parametrize(
    ("endpoint", "kept"),
    [
        ("https://a:b@c@host/x@y", "https://host/x@y"),
        ("a:b@host:1", "host:1"),
        ("http://host/@", "http://host/@"),
    ],
)
def test_an_endpoint_loses_its_user_and_password(endpoint, kept):
    assert profile_from({"spec": {"type": "power", "props": {"endpoint": endpoint}}}).endpoint == kept


def test_the_largest_observation_fits_in_a_steps_result():
    down = {"state": {"terminated": {"finishedAt": CRASHED}}}
    pods = [
        {
            "metadata": {"name": f"{number:0253}", "creationTimestamp": CRASHED},
            "spec": POD_SPEC | {"nodeName": "n" * 253},
            "status": {"containerStatuses": [down]},
        }
        for number in range(2 * MOST_PODS)
    ]
    profiles = {str(number): Profile("latency", True, "q" * LONGEST_QUERY, "") for number in range(5)}
    observed = observed_from(profiles, pods)
    assert (len(observed.pods), observed.pod_count) == (MOST_PODS, 2 * MOST_PODS)
    assert {pod.last_outage.end for pod in observed.pods.values()} == {None}
    assert len(json.dumps(asdict(observed))) < 512 * 1024
