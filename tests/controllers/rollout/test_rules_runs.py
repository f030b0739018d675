"""What a Job's or Pod's status means for its stage, and which pods a drain removes."""

from datetime import timedelta

import pytest

from longwatch.controllers.rollout.rules.node import drain, runs
from longwatch.controllers.rollout.rules.node.manifests import Launch, run_manifest
from longwatch.controllers.rollout.rules.spec.kinds import NODEWRIGHT, SKYHOOK
from longwatch.controllers.rollout.rules.spec.packages import DrainConfig, Interrupt
from longwatch.kube import timestamp
from tests.controllers.rollout.model import NOW, SETTINGS, Model

RUNNING, BACKING_OFF = {"running": {}}, {"waiting": {"reason": "CrashLoopBackOff"}}
JOB_FAILED = {"conditions": [{"type": "Failed", "status": "True"}]}


def exited(code):
    return {"terminated": {"exitCode": code}}


def container(state, last=None, restarts=0):
    return {
        "initContainerStatuses": [
            {"name": "c", "state": state, "lastState": last, "restartCount": restarts, "image": "i"}
        ]
    }


def observe(form, pod_status, interrupt=None, job_status=None, age=0):
    rollout = Model(form).rollout()
    stage, interrupt = ("interrupt", Interrupt(type=interrupt)) if interrupt else ("apply", None)
    obj = run_manifest(Launch(rollout, SETTINGS, "n", rollout.packages["tuning"], stage, 1, interrupt), 0, ())
    obj["metadata"] |= {"uid": "u", "creationTimestamp": timestamp(NOW)}
    obj["status"] = job_status if form.uses_jobs else pod_status
    metadata = obj["metadata"] | {"ownerReferences": [{"uid": "u"}]}
    pod = {"metadata": metadata, "spec": runs.pod_spec(obj), "status": pod_status}
    return runs.observe(form, runs.identify(form, obj), [pod], NOW + timedelta(seconds=age))


@pytest.mark.parametrize("shape", [SKYHOOK, NODEWRIGHT], ids=lambda form: form.name)
def test_no_exit_of_a_reboots_container_is_a_failure(shape):
    for status in (
        container(exited(1)),
        container(exited(143)),
        container(BACKING_OFF, exited(255)),
        container(RUNNING, exited(137)),
    ):
        assert not observe(shape, status, "reboot").failing
        assert observe(shape, status, "service").failing


def test_a_bare_pod_succeeds_only_when_all_its_init_containers_have():
    assert observe(SKYHOOK, container(exited(0))).outcome == "running"
    assert observe(SKYHOOK, container(exited(0), exited(1), 1), "noop").outcome == "succeeded"


def test_a_restart_fails_once_it_has_failed_at_its_allowance_and_a_reboot_never_does():
    assert observe(NODEWRIGHT, container(RUNNING, exited(1), 3), "service").outcome == "running"
    assert observe(NODEWRIGHT, container(BACKING_OFF, exited(1), 3), "service").over_allowance
    assert observe(NODEWRIGHT, container(BACKING_OFF, exited(1), 30), "reboot").outcome == "running"


def test_a_refusal_by_the_kubelet_is_not_the_packages_fault():
    refused = {"phase": "Failed", "reason": "OutOfcpu"}
    assert observe(NODEWRIGHT, refused, job_status=JOB_FAILED).outcome == "refused"
    assert (
        observe(NODEWRIGHT, refused | {"reason": "DeadlineExceeded"}, job_status=JOB_FAILED).outcome
        == "failed"
    )
    assert [observe(SKYHOOK, refused, age=age).outcome for age in (1, 60)] == ["running", "refused"]


def test_an_image_that_cannot_be_pulled_is_reported_after_a_minute():
    status = container({"waiting": {"reason": "ImagePullBackOff"}})
    assert [observe(SKYHOOK, status, age=age).pull_failure for age in (59, 60)] == ["", "cannot pull i"]


@pytest.mark.parametrize("shape", [SKYHOOK, NODEWRIGHT], ids=lambda form: form.name)
def test_a_pod_that_does_not_start_is_reported_after_a_minute_and_a_long_stage_is_not(shape):
    waiting = container({"waiting": {"reason": "CreateContainerConfigError", "message": "no such Secret"}})
    assert [observe(shape, status, age=59).not_started for status in ({}, waiting)] == ["", ""]
    assert [observe(shape, status, age=60).not_started for status in ({}, waiting, container(RUNNING))] == [
        "its pod waits (no kubelet has taken it)",
        "its pod waits (CreateContainerConfigError: no such Secret)",
        "",
    ]


def pod(name, phase="Running", spec=None, **metadata):
    status = {"phase": phase, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"metadata": {"name": name, "namespace": "ns", **metadata}, "spec": spec or {}, "status": status}


def test_a_drain_takes_the_pods_that_kubectl_drain_takes():
    pods = [
        pod("web"),
        pod("tolerant", spec={"tolerations": [{"operator": "Exists"}]}),
        pod("ending", deletionTimestamp="soon"),
        pod("system", "Pending", namespace="kube-system"),
        pod("lookalike", labels={SKYHOOK.key("name"): "demo"}),
        pod("daemon", ownerReferences=[{"kind": "DaemonSet", "controller": True}]),
        pod("done", "Succeeded"),
        pod("mirror", annotations={"kubernetes.io/config.mirror": "x"}),
        pod("stage", namespace="own", labels={SKYHOOK.key("name"): "demo"}),
    ]
    assert drain.evictable_pods(pods, DrainConfig(), "own") == pods[:5]
    assert drain.evictable_pods(pods, DrainConfig(ignore_daemon_sets=False), "own") == pods[:6]
    assert drain.protected_pods(pods, {"matchLabels": {}}) == []


def test_each_obstacle_to_an_eviction_has_its_reason():
    web = pod("web", spec={"volumes": [{"emptyDir": {}}]})
    budget = {"metadata": {"name": "web"}, "spec": {"selector": {}}, "status": {"disruptionsAllowed": 0}}
    assert drain.obstacle(web, DrainConfig(force=False), [])[0] == "UnmanagedPod"
    assert drain.obstacle(web, DrainConfig(delete_empty_dir_data=False), [])[0] == "EmptyDirData"
    assert drain.obstacle(web, DrainConfig(), [budget])[1] == "pod ns/web is held by PodDisruptionBudget web"
    assert drain.obstacle(web, DrainConfig(disable_eviction=True), [budget]) is None
    assert drain.obstacle(web, DrainConfig(), [budget | {"status": {"disruptionsAllowed": 1}}]) is None
