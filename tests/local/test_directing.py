"""Pods and nodes that behave as a test directs, seen through the real API server and Job controller."""

import asyncio
import math

import pytest

from longwatch.kube import NODE, POD, Kind, annotations_of, is_condition_true, is_terminating
from longwatch.local.kubelet import PodRule
from longwatch.local.kubelet.nodes import NOTICE_SECONDS, REBOOT, SHUTDOWN_SECONDS
from longwatch.testing import eventually

JOB = Kind("batch/v1", "Job", "jobs")


class Work:
    """Pods and Jobs on one node, with the init containers `first` and `second` and the container `main`."""

    def __init__(self, kube, namespace, node):
        self.kube, self.namespace, self.node = kube, namespace, node

    def _template(self, name, policy, **spec):
        first, second, main = (
            {"name": n, "image": f"example.invalid/{n}"} for n in ("first", "second", "main")
        )
        spec |= {"nodeName": self.node, "restartPolicy": policy}
        return {
            "metadata": {"name": name, "namespace": self.namespace, "labels": {"app": name}},
            "spec": spec | {"initContainers": [first, second], "containers": [main]},
        }

    async def pod(self, name, policy="Always", **spec):
        await self.kube.create(POD, self._template(name, policy, **spec))

    async def job(self, name, policy="Never", **spec):
        template = self._template(name, policy)
        await self.kube.create(
            JOB, {"metadata": template["metadata"], "spec": {"template": template, **spec}}
        )

    async def pods(self, name):
        return await self.kube.list(POD, self.namespace, labels=f"app={name}")

    async def reaches(self, name, phase, *expected):
        async def reached():
            pods = await self.pods(name)
            assert [(pod["status"]["phase"], *states(pod)) for pod in pods] == [(phase, *expected)]
            return pods[0]

        return await eventually(reached)

    async def job_ends(self, name, condition):
        async def ended():
            return is_condition_true(await self.kube.get(JOB, name, self.namespace), condition)

        await eventually(ended)
        return await self.pods(name)

    async def gone(self, name):
        async def none():
            return not await self.pods(name)

        await eventually(none)


def statuses(pod):
    return pod["status"].get("initContainerStatuses", []) + pod["status"].get("containerStatuses", [])


def states(pod):
    """For each container, its exit code, the reason that it waits, or "running"."""
    return [
        state.get("terminated", {}).get("exitCode", state.get("waiting", {}).get("reason", "running"))
        for state in (status["state"] for status in statuses(pod))
    ]


@pytest.fixture
async def work(kube, namespace, nodes):
    return Work(kube, namespace, await nodes.add())


async def test_containers_run_in_order_and_print_what_the_rule_says(stack, nodes, work):
    talk = PodRule(container="sec*", log="one\ntwo\nthree")
    await nodes.direct(work.node, talk, PodRule(labels={"app": "held"}, container="second", hold=True))
    await work.job("held")
    await work.pod("plain")
    await work.reaches("plain", "Running", 0, 0, "running")
    pod = await work.reaches("held", "Pending", 0, "running", "PodInitializing")

    logs = ("logs", "-n", work.namespace, pod["metadata"]["name"], "-c")
    assert stack.kubectl(*logs, "second", "--tail=2").stdout == "two\nthree\n"
    assert "is waiting to start" in stack.kubectl(*logs, "main", check=False).stderr

    await nodes.direct(work.node, talk)
    await work.reaches("held", "Succeeded", 0, 0, 0)
    await work.job_ends("held", "Complete")


async def test_a_failed_container_is_retried_as_its_restart_policy_says(nodes, work):
    await nodes.direct(
        work.node,
        PodRule(container="second", exit_codes=[7], job_backoff=False),
        PodRule(container="second", pod="flaky*", exit_codes=[7, 0]),
    )
    await work.pod("looping", "OnFailure")
    await work.pod("flaky-pod", "OnFailure")
    await work.job("flaky-job")
    await work.job("hopeless", backoffLimit=1)

    looping = await work.reaches("looping", "Pending", 0, "CrashLoopBackOff", "PodInitializing")
    assert statuses(looping)[1]["lastState"]["terminated"]["exitCode"] == 7
    flaky = await work.reaches("flaky-pod", "Running", 0, 0, "running")
    assert [status["restartCount"] for status in statuses(flaky)] == [0, 1, 0]
    assert sorted(states(pod)[1] for pod in await work.job_ends("flaky-job", "Complete")) == [0, 7]
    assert [states(pod)[1] for pod in await work.job_ends("hopeless", "Failed")] == [7, 7]


async def test_a_pod_can_be_refused_lack_its_image_or_pass_its_deadline(nodes, work):
    await nodes.direct(
        work.node,
        PodRule(pod="refused", refuse="OutOfcpu"),
        PodRule(pod="unpulled", image="*/second", pull_fails=True),
        PodRule(pod="overdue", hold=True),
    )
    await work.pod("refused")
    await work.pod("unpulled")
    await work.pod("overdue", activeDeadlineSeconds=1)
    assert (await work.reaches("refused", "Failed"))["status"]["reason"] == "OutOfcpu"
    overdue = await work.reaches("overdue", "Failed", 143, "PodInitializing", "PodInitializing")
    assert overdue["status"]["reason"] == "DeadlineExceeded"
    await work.reaches("unpulled", "Pending", 0, "ImagePullBackOff", "PodInitializing")
    await nodes.direct(work.node)
    await work.reaches("unpulled", "Running", 0, 0, "running")


async def test_a_deleted_pod_takes_its_time_but_no_more_than_its_grace_period(kube, nodes, work):
    await nodes.direct(work.node, PodRule(stop_seconds=600))
    for name, grace in (("patient", 600), ("hurried", 1)):
        await work.pod(name)
        await work.reaches(name, "Running", 0, 0, "running")
        await kube.delete(POD, name, work.namespace, grace_period=grace)
    await work.gone("hurried")
    assert is_terminating(await kube.get(POD, "patient", work.namespace))
    await nodes.direct(work.node)
    await work.gone("patient")


@pytest.mark.parametrize(
    ("kind", "ready", "phase", "agent", "last_code"),
    [
        ("plain", "True", "Pending", "running", 255),
        ("graceful", "False", "Failed", 143, None),
        ("graceful-unreported", "False", "Pending", "running", 143),
        ("slow-shutdown", "True", "Pending", 1, 1),
        ("delayed", "True", "Running", 0, None),
    ],
)
async def test_each_kind_of_reboot_shows_as_it_does_on_a_real_node(
    kube, nodes, namespace, kind, ready, phase, agent, last_code
):
    async def node_is(status, *taints):
        node = await kube.get(NODE, work.node)
        assert node["status"]["conditions"][0]["status"] == status
        assert {taint["key"].rpartition("/")[2] for taint in node["spec"].get("taints", ())} == {*taints}
        return node

    async def is_down():
        return annotations_of(await kube.get(NODE, work.node)).get(REBOOT, "").startswith("down")

    async def pod_is_as_expected():
        [pod] = await work.pods("agent")
        assert (pod["status"]["phase"], *states(pod)[:1]) == (phase, agent)
        return True

    rule = PodRule(container="first", reboot=True)
    added = await nodes.add(
        rules=[rule], reboot_kind=kind, reboot_seconds=math.inf, shutdown_seconds=math.inf
    )
    work = Work(kube, namespace, added)
    await work.pod("agent", "OnFailure")
    await eventually(pod_is_as_expected)
    await kube.patch(NODE, work.node, None, {"metadata": {"annotations": {SHUTDOWN_SECONDS: "0"}}})
    await eventually(is_down)
    await pod_is_as_expected()
    down = await eventually(lambda: node_is(ready, *["not-ready"] * (ready == "False")))

    await kube.patch(NODE, work.node, None, {"metadata": {"annotations": {NOTICE_SECONDS: "0"}}})
    await eventually(lambda: node_is("Unknown", "unreachable"))
    await nodes.set_reboot_seconds(work.node, 0)
    back = await eventually(lambda: node_is("True"))
    assert back["status"]["nodeInfo"]["bootID"] != down["status"]["nodeInfo"]["bootID"]
    if last_code:
        first = statuses(await work.reaches("agent", "Running", 0, 0, "running"))[0]
        assert (first["restartCount"], first["lastState"]["terminated"]["exitCode"]) == (1, last_code)
    assert await nodes.reboots(work.node) == 1


async def test_the_host_keeps_the_folders_and_markers_that_containers_leave(nodes, work):
    needs = PodRule(container="second", needs="/var/lib/package")
    await nodes.direct(work.node, needs)
    await work.pod("early", "Never")
    await work.reaches("early", "Failed", 0, 1, "PodInitializing")
    agent = PodRule(container="first", creates="/var/lib/package", reboot=True, reboot_marker="rebooted")
    await nodes.direct(work.node, needs, agent)
    for name in ("first-try", "second-try"):
        await work.pod(name)
        await work.reaches(name, "Running", 0, 0, "running")
    assert await nodes.reboots(work.node) == 1


async def test_kubectl_can_reboot_a_node_and_is_told_of_a_mistake_in_the_rules(stack, kube, nodes, work):
    rules = "local.longwatch/pods=[{container: main, exitCode: 1}]"
    stack.kubectl("annotate", "--overwrite", "node", work.node, rules, "local.longwatch/reboot=now")
    await eventually(lambda: nodes.reboots(work.node))
    receipt = annotations_of(await kube.get(NODE, work.node))["local.longwatch/pods-read"]
    assert "ignored: 0.exitCode: Extra inputs are not permitted" in receipt


async def test_a_job_whose_node_is_deleted_can_be_deleted_in_the_foreground(stack, kube, nodes, work):
    await nodes.direct(work.node, PodRule(hold=True))
    await work.job("lost", podReplacementPolicy="Failed")
    await work.reaches("lost", "Pending", "running", "PodInitializing", "PodInitializing")
    await kube.delete(NODE, work.node)
    await work.gone("lost")
    await work.pod("late")
    await kube.delete(POD, "late", work.namespace)
    await asyncio.to_thread(stack.kubectl, "delete", "job/lost", "-n", work.namespace, "--cascade=foreground")
    await work.gone("late")
