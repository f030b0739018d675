"""Which nodes the cluster can spare, on a cluster of dictionaries."""

import random

import pytest

from longwatch.controllers.rollout.rules.fleet.forecast import forecast
from longwatch.controllers.rollout.rules.fleet.plan import plan_fleet
from longwatch.controllers.rollout.rules.node import placement, runs
from longwatch.controllers.rollout.rules.spec.kinds import NODEWRIGHT, OWN_POD, SKYHOOK, VANISHED
from longwatch.controllers.rollout.rules.status.progress import progress
from longwatch.kube import is_condition_true
from tests.controllers.rollout.model import REBOOT, Model, node_object, package, pod_object, rollout_object

KERNEL = {"kernel": package(interrupt=REBOOT)}
SERVER, ZONE = "node-role.kubernetes.io/control-plane", "topology.kubernetes.io/zone"


def label(model, key, **values):
    for name, value in values.items():
        model.nodes[name]["metadata"]["labels"][key] = value


def set_ready(node, is_ready):
    node["status"]["conditions"][0]["status"] = "True" if is_ready else "Unknown"
    node["spec"]["taints"] = (
        [] if is_ready else [{"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}]
    )


def test_control_plane_nodes_go_one_at_a_time_and_none_while_another_is_down():
    model = Model(NODEWRIGHT, 6, packages=KERNEL, interruptionBudget={"count": 3})
    label(model, SERVER, n00="", n01="", n02="")
    set_ready(model.nodes["n01"], False)
    assert model.run().batches == [["n03", "n04", "n05"]]
    assert "control-plane node n01 to be Ready" in model.condition("NoRoom")["message"]
    set_ready(model.nodes["n01"], True)
    assert sorted(model.run().batches[1:]) == [["n00"], ["n01"], ["n02"]]


def test_nodes_go_zone_by_zone_and_those_with_a_protected_pod_last():
    protected = {"matchLabels": {"app": "training"}}
    model = Model(
        SKYHOOK, 6, packages=KERNEL, interruptionBudget={"count": 1}, podNonInterruptLabels=protected
    )
    label(model, ZONE, n00="a", n01="b", n02="a", n03="b", n04="a", n05="b")
    model.pods = [pod_object("training", "n00", app="training")]
    assert model.run().batches == [["n02"], ["n04"], ["n00"]]


def test_objects_share_a_budget_and_a_persons_cordon_takes_no_place():
    model = Model(NODEWRIGHT, 3, packages=KERNEL, interruptionBudget={"count": 1})
    model.objects["firmware"] = rollout_object(NODEWRIGHT, "firmware", **model.objects["demo"]["spec"])
    model.nodes["n02"]["spec"]["unschedulable"] = True
    model.settle()
    while model.unfinished():
        [run] = model.unfinished()
        model.finish(run)
        model.settle()
    assert [model.status(name)["status"] for name in model.objects] == ["complete"] * 2


def test_a_node_that_is_down_after_its_update_takes_a_place_and_one_that_was_down_before_does_not():
    model = Model(SKYHOOK, 8, packages=KERNEL, interruptionBudget={"count": 2})
    set_ready(model.nodes["n07"], False)
    model.settle()
    while model.unfinished():
        model.finish(model.unfinished()[0])
        model.settle()
        for name, status in model.status()["nodeStatus"].items():
            set_ready(model.nodes[name], status != "complete" and name != "n07")
    assert model.batches == [["n00", "n01"], ["n02"]]
    assert model.condition("NoRoom")["reason"] == "UpdatedNodesDown"


def test_with_no_budget_a_tenth_of_the_nodes_lose_their_pods_at_once():
    model = Model(SKYHOOK, 25, packages=KERNEL)
    model.pods = [pod_object(f"web-{name}", name) for name in list(model.nodes)[:5]]
    assert [(len(batch.nodes), batch.limit) for batch in forecast(plan_fleet(model.cluster())[0])] == [
        (22, "DefaultBudget"),
        (2, "DefaultBudget"),
        (1, ""),
    ]
    assert [len(batch) for batch in model.run().batches] == [22, 2, 1]


def test_a_taint_that_keeps_no_pod_off_blocks_nothing():
    model = Model(SKYHOOK)
    model.nodes["n00"]["spec"]["taints"] = [{"key": "DeletionCandidate", "effect": "PreferNoSchedule"}]
    assert model.run().status()["status"] == "complete"


def test_a_rolling_pace_starts_no_node_while_one_has_failed_and_is_refused_with_batches():
    model = Model(SKYHOOK, 6, interruptionBudget={"count": 2})
    model.set_options(pace="rolling")
    assert model.run(failing=["n00"]).batches == [["n00", "n01"]]
    model.set_options(approval="every-batch")
    assert "every-batch" in model.run().condition("OptionInvalid")["message"]
    model.set_options(approval="none")
    model.edit(interruptionBudget={}, deploymentPolicy="any")
    assert "deploymentPolicy" in model.run().condition("OptionInvalid")["message"]


@pytest.mark.parametrize(
    ("spec", "volume", "places"),
    [
        ({}, {}, ["b", "c"]),
        ({"nodeSelector": {"pool": "system"}}, {}, ["b"]),
        ({"tolerations": [{"key": "gpu", "operator": "Exists"}]}, {}, ["b", "c", "tainted"]),
        ({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{}]}}}, {}, []),
        ({}, {"hostPath": {}}, []),
        ({}, {"nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchFields": []}]}}}, []),
    ],
)
def test_longwatchs_pod_moves_only_where_it_is_sure_to_run(spec, volume, places):
    nodes = {name: node_object(name) for name in ("a", "b", "c", "tainted", "cordoned", "down", "admitted")}
    nodes["b"]["metadata"]["labels"]["pool"] = "system"
    nodes["tainted"]["spec"]["taints"] = [{"key": "gpu", "effect": "NoSchedule"}]
    nodes["cordoned"]["spec"]["unschedulable"] = True
    nodes["admitted"]["metadata"]["annotations"][SKYHOOK.key("status_demo")] = "in_progress"
    nodes["down"]["status"]["conditions"] = []
    pod = pod_object("longwatch", "a")
    pod["spec"] |= spec
    found = placement.other_places(pod, nodes.values(), [{"spec": volume}])
    assert [node["metadata"]["name"] for node in found] == places


def test_a_node_has_room_for_the_requests_that_fit():
    pod, node = pod_object("longwatch", "a"), node_object("a")
    pod["spec"]["containers"] = [{"resources": {"requests": {"memory": "768Mi"}}}]
    node["status"]["allocatable"] = {"pods": "10", "memory": "1Gi"}
    assert [placement.has_room(node, [pod] * count) for count in (1, 2)] == [True, False]


class RandomCluster:
    """Zones, control-plane nodes, several objects, and nodes that die, vanish or return late."""

    def __init__(self, seed, mishaps):
        self.chance, self.mishaps = random.Random(seed), mishaps
        chance = self.chance
        self.model = model = Model((SKYHOOK, NODEWRIGHT)[seed % 2], chance.randint(2, 12))
        model.objects = {}
        for name in ("demo", "extra")[: chance.randint(1, 2) if mishaps else 1]:
            budget = chance.choice([{}, {"count": 1}, {"count": 3}, {"percent": 50}, {"percent": 100}])
            model.objects[name] = rollout_object(model.form, name, packages=KERNEL, interruptionBudget=budget)
            if mishaps and chance.random() < 0.3:
                model.set_options(name, pace="rolling")
        for name in model.nodes:
            label(model, ZONE, **{name: chance.choice("abc")})
            if chance.random() < 0.25:
                label(model, SERVER, **{name: ""})
            if chance.random() < 0.6:
                model.pods.append(pod_object(f"web-{name}", name))
        self.has_own_pod = chance.random() < 0.5
        if self.has_own_pod:
            model.pods.append(pod_object("longwatch", None, **{OWN_POD: "true"}))
        self.late = set()

    def is_up(self, name):
        return is_condition_true(self.model.nodes[name], "Ready")

    def out(self):
        """The nodes that are cordoned, or admitted and about to be."""
        return {
            name
            for name, node in self.model.nodes.items()
            if node["spec"].get("unschedulable") or "in_progress" in node["metadata"]["annotations"].values()
        }

    def decide(self):
        """Run a pass, and check whatever it has admitted."""
        model, before = self.model, self.out()
        with_pods = {pod["spec"]["nodeName"] for pod in model.pods}
        servers = {name for name, node in model.nodes.items() if SERVER in node["metadata"]["labels"]}
        taken = set(before)
        for plan in model.look():
            new = set(plan.picked) - taken
            taken |= new
            assert not (plan.picked and plan.rollout.vanished)
            if not new:
                continue
            down = {
                name for name, each in plan.nodes.items() if each.candidate.finished and not self.is_up(name)
            }
            if plan.rollout.spec.has_budget:
                assert len(taken | down) <= plan.batches[0][0].ceiling
            elif new & with_pods:
                assert len((taken - new) | (new & with_pods) | down) <= 1
            if new & servers:
                assert len(taken & servers) == 1
                assert all(map(self.is_up, servers))
            if self.has_own_pod and len(taken | set(filter(self.is_up, model.nodes))) > 1:
                assert set(filter(self.is_up, model.nodes)) - taken
        for plan in plan_fleet(model.cluster()):
            for name in plan.admitted:
                model.work(name, plan.rollout.name)

    def let_something_happen(self):
        model, chance = self.model, self.chance
        for name in [each for each in sorted(self.late) if chance.random() < 0.2]:
            self.late.discard(name)
            set_ready(model.nodes[name], True)
        for run in model.unfinished():
            name = runs.pod_spec(run)["nodeName"]
            if not self.is_up(name) or chance.random() < 0.3:
                continue
            model.finish(run)
            if runs.is_reboot(run) and chance.random() < self.mishaps:
                self.suffer(name, run["metadata"]["ownerReferences"][0]["name"])
        complete = [n for n, status in model.status().get("nodeStatus", {}).items() if status == "complete"]
        if (
            complete
            and chance.random() < self.mishaps / 10
            and (name := chance.choice(complete)) in model.nodes
        ):
            set_ready(model.nodes[name], False)

    def suffer(self, name, rollout):
        match self.chance.choice(["die", "vanish", "return late", "return late"]):
            case "vanish":
                del self.model.nodes[name]
                self.model.objects[rollout]["metadata"]["annotations"][VANISHED] = name
            case fate:
                set_ready(self.model.nodes[name], False)
                self.late |= {name} if fate == "return late" else set()

    def run(self):
        quiet = 0
        while quiet < 3:
            before = self.model.snapshot()
            self.decide()
            self.let_something_happen()
            can_go_on = self.late or any(
                self.is_up(runs.pod_spec(r)["nodeName"]) for r in self.model.unfinished()
            )
            quiet = 0 if can_go_on or before != self.model.snapshot() else quiet + 1


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.promise(name="careful-rollouts")
def test_no_rule_is_broken_and_a_rollout_finishes_or_names_what_stops_it(seed):
    cluster = RandomCluster(seed, mishaps=0.2)
    cluster.run()
    for plan in plan_fleet(cluster.model.cluster()):
        found = progress(plan, [])
        causes = [node.waiting_for for node in found.nodes if node.status in ("in_progress", "blocked")]
        named = found.message.startswith("The ") or (causes and all(causes))
        is_behind = {each.obstacle for each in plan.nodes.values() if not each.candidate.finished} == {
            "order"
        }
        assert found.state == "complete" or named or is_behind, found


@pytest.mark.parametrize("seed", range(20))
def test_the_batches_of_the_preview_are_the_ones_that_a_rollout_takes(seed):
    cluster = RandomCluster(seed, mishaps=0)
    expected = [batch.nodes for batch in forecast(plan_fleet(cluster.model.cluster())[0])]
    cluster.run()
    assert (cluster.model.batches, cluster.model.status()["status"]) == (expected, "complete")


def test_a_node_that_nvidias_operator_has_finished_stays_complete_and_gets_its_traffic_back():
    done = Model(SKYHOOK, packages=KERNEL).run().nodes["n00"]
    model = Model(SKYHOOK, packages=KERNEL)
    model.settle()
    while not (annotations := model.nodes["n00"]["metadata"]["annotations"]).get(
        "rollout.longwatch/reboot_demo"
    ):
        model.finish(model.unfinished()[0])
        model.settle()
    keys = model.rollout().keys
    annotations |= {key: done["metadata"]["annotations"][key] for key in (keys.state, keys.status)}
    del annotations[keys.cordon], model.status()["nodePriority"]
    model.nodes["n00"]["spec"], model.runs = {}, {}
    model.look()
    assert model.status()["status"] == "complete"
    for field in ("annotations", "labels"):
        assert model.nodes["n00"]["metadata"][field].keys() == done["metadata"][field].keys()
