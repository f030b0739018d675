"""What a rollout spares with no option set, on real servers. `test_rules_room` has the rules themselves."""

import math
from datetime import UTC, datetime

import pytest

from longwatch.controllers.rollout.activities.surroundings import CLAIM, VOLUME_ATTACHMENT
from longwatch.controllers.rollout.rules.spec.kinds import OWN_POD
from longwatch.kube import DEPLOYMENT, NODE, POD, annotations_of, is_condition_true, is_terminating, labels_of
from longwatch.local.kubelet.nodes import REBOOT as REBOOTING
from tests.controllers.rollout.fleet import NOOP, REBOOT, hold, package, skyhook_only
from tests.controllers.rollout.history import moment

pytestmark = [pytest.mark.slow, skyhook_only]

KERNEL = {"kernel": package(interrupt=REBOOT)}
NO_TRAFFIC = "node.kubernetes.io/exclude-from-external-load-balancers"
KEEP_AWAY = ("cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt")


async def deploy(fleet, name, replicas, labels=None, **spec):
    labels = {"app": name, **(labels or {})}
    spec |= {"containers": [{"name": "main", "image": "web"}], "nodeSelector": {"member": fleet.namespace}}
    template = {"metadata": {"labels": labels}, "spec": spec}
    spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
    await fleet.kube.create(DEPLOYMENT, {"metadata": {"name": name, "namespace": fleet.apps}, "spec": spec})
    await fleet.until(lambda: serving(fleet, name, math.inf) == replicas)
    return await fleet.now()


def versions_of(fleet, app):
    versions = (
        each for (kind, name), each in fleet.history.versions.items() if kind == POD and name.startswith(app)
    )
    return [each for each in versions if each]


def serving(fleet, app, when):
    """How many of the app's pods were ready at that moment, on a node that was up."""
    pods = [seen[-1] for each in versions_of(fleet, app) if (seen := [v for v in each if moment(v) <= when])]
    ready = [pod for pod in pods if is_condition_true(pod, "Ready") and not is_terminating(pod)]
    return sum(
        REBOOTING not in annotations_of(fleet.history.at(NODE, p["spec"]["nodeName"], when)) for p in ready
    )


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.promise(name="careful-rollouts")
async def test_longwatchs_own_pod_always_has_a_place(fleet, count):
    await fleet.add_nodes(count)
    await deploy(fleet, "longwatch", 1, {OWN_POD: "true"})
    demo = await fleet.create(packages=KERNEL, interruptionBudget={"percent": 100})
    await fleet.start()
    await demo.completes()
    pods = versions_of(fleet, "longwatch")
    assert [len(batch) for batch in demo.batches()] == {1: [1], 3: [2, 1]}[count]
    assert (len(pods) == 1) == (count == 1), "it must stay on a single node, and otherwise move"
    conditions = [
        each for versions in pods for pod in versions for each in pod["status"].get("conditions", ())
    ]
    assert not [each for each in conditions if each.get("reason") == "Unschedulable"]


async def test_a_budget_holds_for_pods_that_tolerate_every_taint(fleet):
    await fleet.add_nodes(3, reboot_seconds=2)
    spread = {"topologyKey": "kubernetes.io/hostname", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    spread["labelSelector"] = {"matchLabels": {"app": "web"}}
    began = await deploy(
        fleet, "web", 2, tolerations=[{"operator": "Exists"}], topologySpreadConstraints=[spread]
    )
    await fleet.protect("web")
    demo = await fleet.create(packages=KERNEL, interruptionBudget={"count": 3})
    await fleet.start()
    await demo.completes(150)
    changes = [*versions_of(fleet, "web"), *map(fleet.versions, fleet.names)]
    assert min(serving(fleet, "web", moment(v)) for each in changes for v in each if moment(v) > began) == 1
    assert len(versions_of(fleet, "web")) > 2


async def test_with_no_budget_nodes_with_pods_go_one_by_one_and_a_node_that_dies_stops_the_rest(
    fleet, processes
):
    first, second, empty, third = await fleet.add_nodes(4, notice_seconds=0)
    await fleet.direct(second, hold("post-interrupt"))
    for node in (first, second, third):
        await fleet.add_pod(f"web-{node}", node)
    demo = await fleet.create(packages=KERNEL)
    await fleet.start()
    await demo.starts(second, "post-interrupt")
    await fleet.nodes.set_reboot_seconds(first, math.inf)
    await fleet.nodes.reboot(first)
    await fleet.release()
    assert first in (await demo.reports("NoRoom", "UpdatedNodesDown"))["message"]
    assert "halted" in (await processes.run("rollout", "status", "demo")).stdout
    assert demo.runs(third) == []
    await fleet.nodes.set_reboot_seconds(first, 0)
    await demo.completes()
    assert demo.batches() == [[first, empty], [second], [third]]


@pytest.mark.usefixtures("_no_rechecks")
async def test_a_control_plane_node_is_not_drained_if_another_goes_down_while_it_waits(fleet):
    one, two = await fleet.add_nodes(
        2, labels={"node-role.kubernetes.io/control-plane": ""}, notice_seconds=0
    )
    await fleet.add_pod("training", one)
    protected = {"matchLabels": {"app": "training"}}
    await fleet.label(two, {"fleet": "other"})
    demo = await fleet.create(packages=KERNEL, podNonInterruptLabels=protected)
    await fleet.start()
    await demo.reports("Blocked")
    await fleet.nodes.set_reboot_seconds(two, math.inf)
    await fleet.nodes.reboot(two)
    await fleet.kube.delete(POD, "training", fleet.apps)
    assert f"control-plane node {two} to be Ready" in (await demo.reports("NodeAtGate"))["message"]
    assert demo.runs() == []
    await fleet.nodes.set_reboot_seconds(two, 0)
    await demo.completes()


@pytest.mark.usefixtures("_no_rechecks")
async def test_a_window_that_closes_before_the_first_eviction_holds_the_node(fleet):
    [node] = await fleet.add_nodes(1)
    await fleet.add_pod("training", node)
    await fleet.add_pod("web", node)
    demo = await fleet.create(packages=KERNEL, podNonInterruptLabels={"matchLabels": {"app": "training"}})
    await fleet.start()
    await demo.reports("Blocked")
    hour = (datetime.now(UTC).hour + 12) % 24
    await demo.set_option("window", f"daily {hour}:00-{hour}:30 UTC")
    await fleet.kube.delete(POD, "training", fleet.apps)
    assert "maintenance window" in (await demo.reports("NodeAtGate"))["message"]
    await fleet.give_it_time()
    assert not is_terminating(fleet.pod("web"))
    await demo.set_option("window", None)
    await demo.completes()


@pytest.mark.usefixtures("_no_rechecks")
async def test_a_reboot_waits_for_the_volumes_of_evicted_pods_to_detach(fleet):
    [node] = await fleet.add_nodes(1)
    for name in ("db", "logs"):
        claim = {
            "volumeName": name,
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "1"}},
        }
        await fleet.kube.create(CLAIM, {"metadata": {"name": name, "namespace": fleet.apps}, "spec": claim})
        spec = {"attacher": "disk.example.com", "nodeName": node, "source": {"persistentVolumeName": name}}
        await fleet.kube.create(VOLUME_ATTACHMENT, {"metadata": {"name": f"{node}-{name}"}, "spec": spec})
        volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]
        # A pod with no controller has no other place, so this one stays.
        await fleet.add_pod(
            name, node, volumes=volumes, metadata={"labels": {OWN_POD: str(name == "logs").lower()}}
        )

    async def in_use(*names):
        volumes = [f"kubernetes.io/csi/disk.example.com^{name}" for name in names]
        await fleet.patch(NODE, node, {"status": {"volumesInUse": volumes}}, subresource="status")

    await in_use("db", "logs")
    demo = await fleet.create(packages=KERNEL)
    await fleet.start()
    assert "for db to detach" in (await demo.reports("VolumesAttached"))["message"]
    await fleet.give_it_time()
    assert demo.stages(node) == ["apply", "config"]
    await fleet.kube.delete(VOLUME_ATTACHMENT, f"{node}-db")
    await in_use("logs")
    await demo.completes()


async def test_load_balancers_and_autoscalers_are_kept_away_and_what_a_person_set_stays(fleet):
    plain, marked = await fleet.add_nodes(2)
    await fleet.label(marked, {NO_TRAFFIC: ""})
    await fleet.annotate(marked, {KEEP_AWAY[0]: "true"})
    await fleet.set_spec(marked, unschedulable=True)
    demo = await fleet.create(packages={"tuning": package(interrupt=NOOP)})
    await fleet.start()
    await demo.completes()

    def marks(node):
        return labels_of(node).get(NO_TRAFFIC), *map(annotations_of(node).get, KEEP_AWAY)

    assert {(each["spec"].get("unschedulable"), marks(each)) for each in fleet.versions(plain)} == {
        (None, (None, None, None)),
        (True, ("true", "true", "true")),
    }
    assert marks(fleet.history.at(NODE, marked, demo.runs(marked)[0].began)) == ("", "true", "true")
    assert marks(fleet.node(marked)) == ("", "true", None)


async def test_a_rolling_pace_passes_a_slow_node(fleet):
    [slow], others = await fleet.add_nodes(1, hold("apply")), await fleet.add_nodes(3)
    demo = await fleet.create(
        annotations={"rollout.longwatch/pace": "rolling"}, interruptionBudget={"count": 2}
    )
    await fleet.start()
    await demo.nodes_read("complete", *others)
    assert demo.entries(slow) == {"tuning|1.0.0": "apply/in_progress"}
    await fleet.release()
    await demo.completes()
    assert demo.most_at_once() == 2
