"""Matching, ordering, picking and the status, on a cluster of dictionaries."""

from datetime import timedelta

import orjson
import pytest
from prometheus_client import REGISTRY

from longwatch.controllers.rollout import metrics
from longwatch.controllers.rollout.rules.fleet.lulls import lull
from longwatch.controllers.rollout.rules.fleet.plan import plan_fleet
from longwatch.controllers.rollout.rules.node.admission import as_admitted
from longwatch.controllers.rollout.rules.spec.kinds import NODEWRIGHT, SKYHOOK
from longwatch.controllers.rollout.rules.spec.options import UNINSTALLABLE
from longwatch.controllers.rollout.rules.spec.packages import Budget
from longwatch.controllers.rollout.rules.spec.policy import ceiling
from longwatch.controllers.rollout.rules.status.stored import report
from tests.controllers.rollout.model import (
    NOW,
    REBOOT,
    Model,
    node_object,
    package,
    rollout_object,
    status_of_5000_nodes,
)


def with_policy(nodes, kind, compartments=(), budget=100, **strategy):
    model = Model(SKYHOOK, nodes, deploymentPolicy="p")
    default = {"budget": {"count": budget}, "strategy": {kind: strategy}}
    model.policies["p"] = {"spec": {"default": default, "compartments": list(compartments)}}
    return model


def sizes(model):
    return [len(batch) for batch in model.batches]


def batch_state(model):
    return model.status()["compartmentStatuses"]["__default__"]["batchState"]


@pytest.mark.parametrize(
    ("budget", "expected"),
    [({"count": 2}, [2, 2, 1]), ({"percent": 0}, [1] * 5), ({"count": 0}, [1] * 5), ({}, [5])],
)
def test_a_budget_sets_the_batches(budget, expected):
    model = Model(SKYHOOK, 5, interruptionBudget=budget).run()
    assert sizes(model) == expected
    assert (model.status()["completeNodes"], model.status()["nodeOrderOffset"]) == ("5/5", 5)


def test_percentages_are_exact():
    assert [ceiling(Budget(percent=percent), 100) for percent in range(1, 101)] == list(range(1, 101))


@pytest.mark.parametrize(
    ("kind", "expected"), [("exponential", [1, 2, 4, 8]), ("linear", [1, 2, 3, 4, 5]), ("fixed", [1] * 15)]
)
def test_a_strategy_grows_the_batches_and_is_reset_on_completion(kind, expected):
    model = with_policy(15, kind).run()
    assert (sizes(model), batch_state(model)) == (expected, {"currentBatch": 1})


def test_a_budget_caps_a_strategy():
    assert sizes(with_policy(12, "exponential", budget=3).run()) == [1, 2, 3, 3, 3]


def test_a_node_goes_to_the_most_cautious_compartment():
    def compartment(name, label, kind, count):
        rules = {"budget": {"count": count}, "strategy": kind and {kind: {}}}
        return {"name": name, "selector": {"matchLabels": {label: "y"}}, **rules}

    sections = [
        ("free", "a", None, 1),
        ("fast", "b", "linear", 1),
        ("big", "c", "fixed", 9),
        ("small", "d", "fixed", 2),
    ]
    model = with_policy(0, "fixed", [compartment(*each) for each in sections])
    model.nodes = {
        name: node_object(name, **dict.fromkeys(name, "y")) for name in ("a", "ab", "abc", "abcd", "x")
    }
    found = {each.name: each.nodes for each, _ in model.look()[0].batches}
    assert found == {"free": ["a"], "fast": ["ab"], "big": ["abc"], "small": ["abcd"], "__default__": ["x"]}


def test_a_failed_node_halts_unless_the_policy_has_a_failure_threshold():
    assert sizes(with_policy(10, "linear").run(failing=["n00"])) == [1]
    model = with_policy(10, "linear", failureThreshold=2).run(failing=["n01"])
    # The second batch fails, so the third is smaller.
    assert (sizes(model), model.status()["status"]) == ([1, 2, 1, 2, 3, 1], "erroring")


def test_too_many_failures_stop_a_compartment_until_a_reset_but_not_past_the_safety_limit():
    model = with_policy(6, "fixed", failureThreshold=1).run(failing=["n00"])
    assert (sizes(model), batch_state(model)["shouldStop"]) == ([1], True)
    assert model.condition("RolloutStopped")
    model.status()["compartmentStatuses"]["__default__"]["batchState"] = {"currentBatch": 1}
    assert model.run(failing=["n00", "n03"]).status()["completeNodes"] == "4/6"


def test_nodes_that_leave_do_not_change_the_score_of_a_batch():
    model = with_policy(12, "exponential", initialBatch=2)
    model.settle()
    while len(model.batches) < 2:
        model.finish(model.unfinished()[0])
        model.settle()
    del model.nodes["n00"], model.nodes["n01"]
    assert sizes(model.run()) == [2, 4, 6]


def test_a_member_that_comes_back_waits_for_room_in_the_batch():
    model = Model(SKYHOOK, 3, interruptionBudget={"count": 1})
    model.look()
    model.nodes["n00"]["metadata"]["labels"][SKYHOOK.key("ignore")] = "true"
    model.settle()
    assert model.status()["nodeStatus"] == {"n00": "blocked", "n01": "in_progress", "n02": "waiting"}
    del model.nodes["n00"]["metadata"]["labels"][SKYHOOK.key("ignore")]
    model.settle()
    assert model.status()["nodeStatus"] == {"n00": "waiting", "n01": "in_progress", "n02": "waiting"}
    assert model.run().status()["status"] == "complete"


def test_cordoned_nodes_are_picked_first_when_the_status_is_lost():
    model = Model(SKYHOOK, 3, interruptionBudget={"count": 1}, packages={"kernel": package(interrupt=REBOOT)})
    model.nodes["n00"]["spec"]["taints"] = [{"key": "busy", "effect": "NoSchedule"}]
    model.settle()
    model.nodes["n00"]["spec"]["taints"], model.objects["demo"]["status"] = [], {}
    model.settle()
    assert model.batches == [["n01"], ["n01"]]


@pytest.mark.parametrize("by_hand", [False, True], ids=["our cordon", "a person's cordon"])
@pytest.mark.parametrize("key", ["node.kubernetes.io/unreachable", "node.cilium.io/agent-not-ready"])
@pytest.mark.parametrize("stage", ["interrupt", "uninstall-interrupt"])
@pytest.mark.promise(name="careful-rollouts")
def test_a_rebooting_node_keeps_its_place_under_any_taint(key, by_hand, stage):
    def packages(remove):
        return {"kernel": package(interrupt=REBOOT, uninstall={"enabled": True, "apply": remove})}

    model = Model(SKYHOOK, 2, interruptionBudget={"count": 1}, packages=packages(False))
    if stage == "uninstall-interrupt":
        model.run().edit(packages=packages(True))
    model.nodes["n00"]["spec"]["unschedulable"] = by_hand
    model.settle()
    while f"kernel {stage}" not in model.stages():
        model.finish(*model.unfinished())
        model.settle()
    model.nodes["n00"]["spec"]["taints"] = [{"key": key, "effect": "NoSchedule"}]
    model.settle()
    assert model.status()["nodeStatus"] == {"n00": "in_progress", "n01": "waiting"}


def test_a_gate_stops_the_next_batch_only():
    model = Model(SKYHOOK, 2, interruptionBudget={"count": 1})
    assert not plan_fleet(model.cluster(), gated={"demo"})[0].admitted
    model.settle()
    assert list(plan_fleet(model.cluster(), gated={"demo"})[0].admitted) == ["n00"]


@pytest.mark.parametrize(
    ("spec", "control", "done"),
    [
        ({}, None, "1/2"),
        ({"sequencing": "all"}, None, "0/2"),
        ({}, "pause", "0/2"),
        ({}, "disable", "2/2"),
        ({"serial": "?"}, None, "0/2"),
    ],
)
def test_an_earlier_object_holds_a_later_one_back(spec, control, done):
    model = Model(SKYHOOK, 2, priority=2)
    model.objects["first"] = rollout_object(name="first", priority=1, **spec)
    model.objects["first"]["metadata"]["annotations"][SKYHOOK.key(str(control))] = "true"
    model.nodes["n01"]["metadata"]["annotations"][SKYHOOK.key("nodeState_first")] = "{"
    assert model.run().status()["completeNodes"] == done


def test_a_new_node_is_tainted_once_and_cordoned_when_it_is_done():
    model = Model(NODEWRIGHT, runtimeRequired=True, autoTaintNewNodes=True, runtimeRequiredCordonAfter=True)
    node = model.nodes["n00"]
    model.look()
    assert node["spec"]["taints"] == [
        {"key": NODEWRIGHT.group, "value": "runtime-required", "effect": "NoSchedule"}
    ]
    model.run()
    assert node["spec"] == {"taints": [], "unschedulable": True}
    labels = node["metadata"]["labels"]
    assert (labels[NODEWRIGHT.key("status")], labels[NODEWRIGHT.key("bootstrapped")]) == ("complete", "true")
    node["spec"]["unschedulable"] = False
    assert NODEWRIGHT.key("runtimeRequiredCordon") not in model.run().nodes["n00"]["metadata"]["annotations"]


def test_a_deselected_node_is_released_and_keeps_its_entries():
    model = Model(SKYHOOK, packages={"kernel": package(interrupt=REBOOT)})
    model.settle()
    model.edit(nodeSelectors={"matchLabels": {"other": "pool"}})
    node = model.run().nodes["n00"]
    assert set(node["metadata"]["annotations"]) == {
        SKYHOOK.key("nodeState_demo"),
        SKYHOOK.key("version_demo"),
    }
    assert (node["metadata"]["labels"], node["spec"]["unschedulable"], model.runs) == ({}, False, {})
    assert [condition["type"] for condition in node["status"]["conditions"]] == ["Ready"]


def test_state_under_the_old_prefix_alone_is_refused():
    model = Model(NODEWRIGHT)
    model.nodes["n00"]["metadata"]["annotations"][SKYHOOK.key("nodeState_demo")] = '{"a|1": {}}'
    assert (model.run().launches, model.status()["status"]) == ([], "blocked")
    assert "n00" in model.condition("NodeStateNotMigrated")["message"]


def test_an_uninstallable_package_cannot_leave_the_spec_while_a_node_holds_it():
    model = Model(SKYHOOK).run()
    model.objects["demo"]["metadata"]["annotations"][UNINSTALLABLE] = "tuning|1.0.0"
    model.edit(packages={})
    assert "is still on n00" in model.run().condition("SpecInvalid")["message"]
    model.edit(packages={"tuning": package("1.1.0")})
    assert model.run().status()["status"] == "complete"


def lull_of(model):
    cluster = model.cluster()
    found = lull(cluster, plan_fleet(cluster), "")
    return found and found.begun(NOW, "", running=len(model.status().get("nodePriority", ())), failed=0)


def test_a_lull_lasts_until_a_node_can_be_picked_or_its_time_is_up():
    model = Model(SKYHOOK, 100, interruptionBudget={"count": 4})
    model.settle()
    found = lull_of(model)
    assert [found.lasts(NOW, running, 0) for running in (4, 1, 0)] == [True, True, False]
    assert not found.lasts(NOW, 3, 1)
    assert not found.lasts(NOW + timedelta(seconds=5), 4, 0)
    model.set_options(pace="rolling")
    found, rested = lull_of(model), NOW + timedelta(seconds=100 / 400)
    assert [found.lasts(NOW, running, 0) for running in (4, 3, 0)] == [True, True, False]
    assert [found.lasts(rested, running, 0) for running in (4, 3)] == [True, False]
    assert [found.end(running) for running in (4, 3)] == [NOW + timedelta(seconds=5), rested]


@pytest.mark.parametrize(("nodes", "spec"), [(10, {}), (11, {"runtimeRequired": True})])
def test_there_is_no_lull_in_a_small_fleet_or_where_new_nodes_wait_for_packages(nodes, spec):
    model = Model(SKYHOOK, nodes, interruptionBudget={"count": 1}, **spec)
    model.settle()
    assert lull_of(model) is None


def test_a_node_keeps_its_order_while_later_ones_finish_and_loses_its_admission_at_the_end():
    model = Model(SKYHOOK, 3)
    model.settle()
    while later := [run for run in model.unfinished() if run["spec"]["nodeName"] != "n00"]:
        model.finish(later[0])
        model.settle()
    assert model.rollout().node_order("n00") == 2
    assert as_admitted(model.rollout(), model.nodes["n00"]).node_order("n00") == 0
    model.edit(priority=7)
    assert as_admitted(model.rollout(), model.nodes["n00"]) is None
    model.run()
    assert "admission" not in str(model.nodes)


def test_the_metrics_follow_the_status_and_go_with_the_object():
    model = Model(NODEWRIGHT, 3, interruptionBudget={"count": 1}).run(failing=["n01"])
    metrics.publish([report(plan, NOW) for plan in model.look()])

    def value(name, **labels):
        return REGISTRY.get_sample_value(f"nodewright_{name}", {"nodewright_name": "demo", **labels})

    assert [value("node_status_count", status=each) for each in ("complete", "erroring", "paused")] == [
        1,
        1,
        0,
    ]
    assert value("package_stage_count", package_name="tuning", package_version="1.0.0", stage="config") == 1
    batch = {"policy_name": "legacy", "compartment_name": "__default__", "strategy": "fixed"}
    assert (value("rollout_progress_percent", **batch), value("rollout_consecutive_failures", **batch)) == (
        33,
        1,
    )
    metrics.publish([])
    assert value("node_target_count") is None


@pytest.mark.parametrize(
    ("length", "left_out"), [(45, ["nodeState"]), (253, ["nodeState", "nodeStatus", "nodeBootIds"])]
)
@pytest.mark.promise(name="honest-status")
def test_the_status_of_5000_nodes_fits_and_says_what_it_left_out(length, left_out):
    status = status_of_5000_nodes(length)
    assert len(orjson.dumps(status)) < 1.3 * 2**20
    [message] = [each["message"] for each in status["conditions"] if each["type"] == "StatusTruncated"]
    assert [part.split()[0] for part in message.split("; ")] == left_out
    assert len(status["nodePriority"]) == 1000
