"""Approval, windows and the soak, on the model of a cluster."""

from datetime import timedelta

import pytest

from longwatch.controllers.rollout.rules.node import soak
from longwatch.controllers.rollout.rules.node.gates import approval_of
from longwatch.controllers.rollout.rules.spec.kinds import NODEWRIGHT
from longwatch.controllers.rollout.rules.spec.options import Options
from tests.controllers.rollout.model import NOW, REBOOT, Model, node_object, package

# The model's clock starts on a Tuesday at midnight.
WINDOW = "Tue 00:00-01:00 UTC"


def gated(nodes=3, **options):
    model = Model(NODEWRIGHT, nodes, interruptionBudget={"count": 1})
    model.set_options(**options)
    return model


def approve(model):
    model.set_options(approved=approval_of(model.rollout()))
    return model.run()


def test_one_approval_lets_one_batch_go():
    model = gated(approval="every-batch").run()
    assert model.batches == [["n00"]]
    assert (
        "(n01) waits for `longwatch rollout approve demo`" in model.condition("AwaitingApproval")["message"]
    )
    assert approve(model).batches == [["n00"], ["n01"]]
    assert approve(model).status()["status"] == "complete"
    assert model.condition("AwaitingApproval") is None


def test_an_approval_of_the_first_batch_lets_the_rest_go_but_not_the_next_version():
    model = approve(gated(approval="first-batch").run())
    assert model.status()["status"] == "complete"
    model.edit(packages={"tuning": package("2.0.0")})
    assert model.run().batches[3:] == [["n00"]]
    assert approve(model).batches[3:] == [["n00"], ["n01"], ["n02"]]


@pytest.mark.parametrize("mode", ["first-batch", "every-batch"])
@pytest.mark.promise(name="careful-rollouts")
def test_an_edit_voids_an_approval_and_earns_no_free_batch(mode):
    model = gated(approval=mode).run()
    model.set_options(approved=approval_of(model.rollout()))
    model.edit(interruptionBudget={"count": 2})
    assert model.run().batches == [["n00"]]
    model.set_options(approved=approval_of(model.rollout()))
    model.objects["demo"]["metadata"]["uid"] = "made-again"
    assert model.run().batches == [["n00"]]
    assert approve(model).batches == [["n00"], ["n01", "n02"]]


@pytest.mark.parametrize("mode", ["first-batch", "every-batch"])
@pytest.mark.parametrize("has_finished", [False, True])
def test_losing_the_nodes_of_the_first_batch_earns_no_second_free_batch(mode, has_finished):
    model = gated(approval=mode)
    model.run() if has_finished else model.settle()
    del model.nodes["n00"]
    assert model.run().batches == [["n00"]]
    assert "(n01) waits" in model.condition("AwaitingApproval")["message"]
    assert approve(model).batches[:2] == [["n00"], ["n01"]]


def test_a_reset_does_not_bring_a_used_approval_back():
    model = approve(gated(approval="every-batch").run())
    for name in model.nodes:
        model.nodes[name] = node_object(name)
    del model.status()["nodeOrderOffset"]
    assert model.run().batches == [["n00"], ["n01"]]
    assert approve(model).batches == [["n00"], ["n01"], ["n00"]]


def test_a_mistyped_option_starts_nothing_until_it_is_corrected():
    model = gated(approval="frist-batch").run()
    assert (model.launches, model.status()["status"]) == ([], "blocked")
    assert "first-batch, every-batch or none" in model.condition("OptionInvalid")["message"]
    model.set_options(approval="none")
    assert (model.run().status()["status"], model.condition("OptionInvalid")) == ("complete", None)


@pytest.mark.parametrize("by_a_person", [False, True])
def test_a_cordoned_node_finishes_after_the_window_closes_and_the_next_waits(by_a_person):
    model = gated(2, window=WINDOW)
    model.edit(packages={"kernel": package(interrupt=REBOOT)})
    model.nodes["n00"]["spec"]["unschedulable"] = by_a_person
    model.settle()
    model.now += timedelta(hours=1)
    assert model.run().status()["completeNodes"] == "1/2"
    assert "opens Tue 2030-01-08 00:00 UTC" in model.condition("OutsideWindow")["message"]
    model.now = NOW + timedelta(days=7)
    assert model.run().status()["status"] == "complete"


@pytest.mark.parametrize("by_a_person", [False, True])
def test_a_node_that_was_picked_in_the_window_is_not_taken_out_of_service_after_it(by_a_person):
    model = gated(1, window=WINDOW)
    model.edit(packages={"base": package(), "kernel": package(interrupt=REBOOT, dependsOn={"base": "1.0.0"})})
    model.nodes["n00"]["spec"]["unschedulable"] = by_a_person
    model.settle()
    model.now += timedelta(hours=1)
    assert model.run().stages() == ["base apply", "base config"]
    assert (model.turn().action, model.nodes["n00"]["spec"]["unschedulable"]) == ("window", by_a_person)


OPTIONS = Options(
    soak=timedelta(hours=1), soak_conditions=(("Stuck", "False"),), soak_daemonsets=(("gpu", "plugin"),)
)


def health(ready="True", stuck="False", pod="True", changed="then"):
    node = node_object("n00")
    conditions = {"Ready": ready, "Stuck": stuck}.items()
    node["status"]["conditions"] = [
        {"type": name, "status": status, "lastTransitionTime": changed}
        for name, status in conditions
        if status
    ]
    metadata = {"namespace": "gpu", "ownerReferences": [{"kind": "DaemonSet", "name": "plugin"}]}
    pods = [{"metadata": metadata, "status": {"conditions": [{"type": "Ready", "status": pod}]}}]
    return soak.health(OPTIONS, node, pods if pod else [])


def test_the_soak_counts_from_when_the_node_is_first_healthy():
    starting = soak.advance(None, health(pod=None), 1, NOW)
    soaking = soak.advance(starting, health(), 1, NOW + timedelta(minutes=9))
    assert soak.advance(soaking, health(), 1, NOW + timedelta(minutes=30)) == soaking
    assert [soaking.has_passed(OPTIONS, NOW + timedelta(minutes=m)) for m in (68, 69)] == [False, True]
    never = soak.advance(starting, health(pod=None), 1, NOW + timedelta(minutes=10))
    assert (never.phase, never.problem) == (
        "failed",
        "the pod of DaemonSet gpu/plugin is missing after 10 minutes",
    )


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"ready": "Unknown"}, "condition Ready is Unknown"),
        ({"stuck": "True"}, "condition Stuck is True"),
        ({"stuck": None}, "condition Stuck is missing"),
        ({"pod": "False"}, "the pod of DaemonSet gpu/plugin is not ready"),
        ({"changed": "since"}, "condition Ready was unhealthy for a time"),
    ],
)
def test_a_node_that_turns_unhealthy_stays_failed(change, problem):
    failed = soak.advance(soak.advance(None, health(), 1, NOW), health(**change), 1, NOW)
    assert (failed.phase, failed.problem) == ("failed", problem)
    assert soak.advance(failed, health(), 1, NOW + timedelta(days=1)) == failed
    assert not failed.has_passed(OPTIONS, NOW + timedelta(days=1))


def test_a_record_counts_only_for_its_own_generation():
    keys, record = gated().rollout().keys, soak.advance(None, health(), 1, NOW)
    assert soak.read_record({keys.soak: record.stored()}, keys, 1) == record
    assert soak.read_record({keys.soak: record.stored()}, keys, 2) is None
    assert soak.read_record({keys.soak: "{"}, keys, 1) is None
