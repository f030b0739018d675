"""The stage machine of one node, in both forms, on a cluster of dictionaries."""

import random

import pytest

from longwatch.controllers.rollout.rules.fleet import config
from longwatch.controllers.rollout.rules.fleet.plan import plan_fleet
from longwatch.controllers.rollout.rules.node import package_state
from longwatch.controllers.rollout.rules.node.runs import pod_spec
from longwatch.controllers.rollout.rules.spec.kinds import NODEWRIGHT, SKYHOOK
from tests.controllers.rollout.model import REBOOT, Model, package, rollout_object

pytestmark = pytest.mark.parametrize("shape", [SKYHOOK, NODEWRIGHT], ids=lambda form: form.name)
WITH_REBOOT = ["apply", "config", "interrupt", "post-interrupt"]


def service(*names):
    return {"type": "service", "services": list(names)}


def interrupts(model):
    return [
        (each.package.name, each.interrupt.type, each.interrupt.services)
        for each in model.launches
        if each.interrupt
    ]


def run_until(model, stage):
    model.settle()
    while model.launches[-1].stage != stage:
        model.finish(model.unfinished()[0])
        model.settle()
    return model.runs[model.launches[-1].name]


def set_state(model, *items):
    state = {
        f"{name}|1.0.0": {"name": name, "version": "1.0.0", "image": "x", "stage": stage, "state": state}
        for name, stage, state in items
    }
    model.nodes["n00"]["metadata"]["annotations"][model.rollout().keys.state] = package_state.write_state(
        state
    )


def test_a_dependant_starts_after_its_dependencys_reboot(shape):
    packages = {"kernel": package(interrupt=REBOOT), "tuning": package(dependsOn={"kernel": "1.0.0"})}
    model = Model(shape, packages=packages).run()
    assert model.stages() == [*(f"kernel {stage}" for stage in WITH_REBOOT), "tuning apply", "tuning config"]
    assert model.entries() == {"kernel|1.0.0": "post-interrupt/complete", "tuning|1.0.0": "config/complete"}
    assert not model.nodes["n00"]["spec"]["unschedulable"]
    left = [key for key in model.nodes["n00"]["metadata"]["annotations"] if "nvidia.com" not in key]
    assert left == ["rollout.longwatch/rebooted_demo"]


@pytest.mark.parametrize("serial", [False, True])
def test_interrupts_merge_into_the_strongest(shape, serial):
    packages = {
        "aa": package(interrupt=service("cron")),
        "bb": package(interrupt=service("containerd", "cron")),
    }
    model = Model(shape, packages=packages, serial=serial).run()
    assert interrupts(model) == [("aa", "service", ("containerd", "cron"))]
    model = Model(shape, packages=packages | {"cc": package(interrupt=REBOOT)}, serial=serial).run()
    assert interrupts(model) == [("cc", "reboot", ())]
    assert set(model.entries().values()) == {"post-interrupt/complete"}


def test_a_package_that_arrives_during_an_interrupt_gets_its_own(shape):
    model = Model(shape, packages={"aa": package(interrupt=REBOOT)})
    run_until(model, "interrupt")
    model.edit(packages={"aa": package(interrupt=REBOOT), "bb": package(interrupt=service("cron"))})
    model.settle()
    assert model.stages()[-1] == "aa interrupt"
    assert interrupts(model.run()) == [("aa", "reboot", ()), ("bb", "service", ("cron",))]


def test_an_interrupt_keeps_its_resource_id_when_it_is_made_again_after_an_edit(shape):
    model = Model(shape, packages={"kernel": package(interrupt=REBOOT)})
    del model.runs[run_until(model, "interrupt")["metadata"]["name"]]
    model.edit(priority=5)
    model.run()
    assert [each.generation for each in model.launches] == [1, 1, 1, 1, 2]


def test_a_skipped_entry_is_promoted_only_if_its_interrupt_has_run(shape):
    packages = {"aa": package(interrupt=REBOOT), "bb": package(interrupt=REBOOT)}
    model = Model(shape, packages=packages)
    set_state(model, ("aa", "post-interrupt", "complete"), ("bb", "interrupt", "skipped"))
    assert model.run().stages() == ["bb post-interrupt"]

    # The package that was to run the interrupt leaves the spec, beside one that rebooted earlier.
    model = Model(shape, packages=packages | {"cc": package(interrupt=REBOOT)})
    set_state(model, ("aa", "post-interrupt", "complete"), ("cc", "config", "complete"))
    model.settle()
    assert model.entries()["cc|1.0.0"] == "interrupt/skipped"
    model.edit(packages={"aa": packages["aa"], "cc": packages["bb"]})
    assert interrupts(model.run()) == [("cc", "reboot", ())]


def test_post_interrupt_waits_for_a_ready_node_that_keeps_its_place(shape):
    model = Model(
        shape, nodes=2, packages={"kernel": package(interrupt=REBOOT)}, interruptionBudget={"count": 1}
    )
    model.finish(run_until(model, "interrupt"))
    node = model.nodes["n00"]
    node["status"]["conditions"][0]["status"] = "False"
    node["spec"]["taints"] = [{"key": "node.kubernetes.io/not-ready", "effect": "NoExecute"}]
    assert model.run().status()["nodeStatus"] == {"n00": "in_progress", "n01": "waiting"}
    assert model.turn().waiting_for == "the reboot (the node to be Ready)"


def test_versions_go_up_by_upgrade_and_down_by_apply(shape):
    model = Model(shape).run()
    for version, stage, left in (("2.0.0", "upgrade", 1), ("1.5.0", "apply", 2), ("2.0.0", "upgrade", 1)):
        model.edit(packages={"tuning": package(version)})
        assert model.run().stages()[-2:] == [f"tuning {stage}", "tuning config"]
        assert len(model.entries()) == left
    assert len(model.stages()) == 8


def test_only_an_edit_that_changes_a_running_stage_replaces_it(shape):
    model = Model(shape)
    first = run_until(model, "apply")
    pod_spec(first)["initContainers"][0]["env"][0]["value"] += "-"
    model.edit(priority=5)
    model.settle()
    assert len(model.launches) == 1
    model.edit(packages={"tuning": package(env=[{"name": "A", "value": "1"}])})
    second = run_until(model, "apply")
    assert second is not first
    # An admission webhook's changes are no reason to start again.
    pod_spec(second)["initContainers"][1]["env"].append({"name": "INJECTED", "value": "1"})
    pod_spec(second)["initContainers"][2]["image"] = "mirror.invalid/agent@sha256:0"
    model.settle()
    assert len(model.launches) == 2


def test_a_result_from_before_a_reset_is_not_credited_to_the_new_run(shape):
    model = Model(shape)
    model.finish(run_until(model, "apply"))
    set_state(model)
    assert model.run().stages() == ["tuning apply", "tuning apply", "tuning config"]


def test_an_uninstall_runs_its_interrupt_and_leaves_no_entry(shape):
    def kernel(remove):
        return {"kernel": package(interrupt=REBOOT, uninstall={"enabled": True, "apply": remove})}

    model = Model(shape, packages=kernel(False)).run()
    model.edit(packages=kernel(True))
    assert model.run().stages()[4:] == ["kernel uninstall", "kernel uninstall-interrupt"]
    assert (model.entries(), model.status()["status"]) == ({}, "complete")
    model.edit(packages=kernel(False))
    assert model.run().stages()[6:] == [f"kernel {stage}" for stage in WITH_REBOOT]


def test_a_dependant_of_a_removed_package_is_blocked_and_the_node_is_given_back(shape):
    kernel = package(interrupt=REBOOT, uninstall={"enabled": True, "apply": False})
    model = Model(shape, packages={"kernel": kernel}).run()
    removed = kernel | {"uninstall": {"enabled": True, "apply": True}}
    model.edit(packages={"kernel": removed, "tuning": package(dependsOn={"kernel": "1.0.0"})})
    assert model.run().status()["status"] == "blocked"
    assert model.condition("Blocked")["message"].endswith("dependency kernel has been uninstalled")
    assert not model.nodes["n00"]["spec"]["unschedulable"]


def test_a_persons_cordon_stays_and_a_shared_one_is_lifted_by_its_last_holder(shape):
    packages = {"kernel": package(interrupt=REBOOT)}
    model = Model(shape, packages=packages)
    model.nodes["n00"]["spec"]["unschedulable"] = True
    assert model.run().nodes["n00"]["spec"]["unschedulable"]

    model = Model(shape, packages=packages)
    model.settle()
    model.objects["demo"]["metadata"]["annotations"][shape.key("disable")] = "true"
    model.objects["later"] = rollout_object(shape, "later", packages=packages)
    assert model.run().status("later")["status"] == "complete"
    assert model.nodes["n00"]["spec"]["unschedulable"]
    model.objects["demo"]["metadata"]["annotations"].clear()
    assert not model.run().nodes["n00"]["spec"]["unschedulable"]


def test_a_config_edit_waits_unless_a_node_fails_and_then_keeps_the_reboot_that_was_owed(shape):
    model = Model(shape, packages={"kernel": package(interrupt=REBOOT, configMap={"a": "new"})})
    live = {"metadata": {}, "data": {"a": "old", "b": "gone"}}
    run = run_until(model, "config")

    def change():
        [plan] = model.look()
        return config.config_change(plan, plan.rollout.packages["kernel"], live)

    assert (change().action, change().waiting_for) == ("wait", "the package is not done on n00")
    model.finish(run, 1)
    model.settle()
    assert (change().action, change().keys) == ("reconfigure", ["a", "b"])
    rollout = model.rollout()
    kernel, state = rollout.packages["kernel"], package_state.read_state(model.nodes["n00"], rollout.keys)
    state = config.back_at_config(kernel, config.keeping_own_interrupt(rollout, kernel, state))
    model.nodes["n00"]["metadata"]["annotations"][rollout.keys.state] = package_state.write_state(state)
    model.status()["configUpdates"] = {"kernel": ["a", "b"]}
    model.runs.clear()
    assert model.run().stages()[2:] == [f"kernel {stage}" for stage in WITH_REBOOT[1:]]


def test_a_lost_config_map_is_made_again_without_running_anything(shape):
    model = Model(shape, packages={"tuning": package(configMap={"a": "1"})}).run()

    def action():
        [plan] = plan_fleet(model.cluster())
        return config.config_change(plan, plan.rollout.packages["tuning"], None).action

    assert action() == "store"
    # With an edit, a missing ConfigMap means that this is the package's first.
    model.edit()
    assert action() == "reconfigure"


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.promise(name="careful-rollouts")
def test_in_any_order_and_with_crashes_each_stage_runs_once_and_within_the_budget(shape, seed):
    chance, packages = random.Random(seed), {}
    for name in ("aa", "bb", "cc", "dd"):
        needs = {other: "1.0.0" for other in packages if chance.random() < 0.3}
        packages[name] = package(dependsOn=needs, interrupt=chance.choice([None, REBOOT, service(name)]))
    serial = chance.random() < 0.3
    model = Model(shape, nodes=3, packages=packages, serial=serial, interruptionBudget={"count": 2})
    for _ in range(5000):
        if model.status().get("status") == "complete":
            break
        if (roll := chance.random()) < 0.1:
            model.look()
        elif roll < 0.4 and model.unfinished():
            model.finish(chance.choice(model.unfinished()))
        else:
            model.work(chance.choice(list(model.nodes)), writes=chance.choice([1, 2, None, None]))
        launches = {launch.name: launch for launch in model.launches}
        running = [launches[obj["metadata"]["name"]] for obj in model.unfinished()]
        cordoned = {name for name, node in model.nodes.items() if node["spec"].get("unschedulable")}
        assert len(cordoned | {launch.node for launch in running}) <= 2
        for launch in running:
            assert launch.node in cordoned or not launch.package.interrupt or launch.stage == "post-interrupt"
            if launch.interrupt or serial:
                assert [other.node for other in running].count(launch.node) == 1
    assert model.status()["status"] == "complete"
    for node in model.nodes:
        stages = model.stages(node)
        assert len(stages) == len(set(stages))
        for name, spec in packages.items():
            assert all(
                stages.index(f"{needed} config") < stages.index(f"{name} apply")
                for needed in spec["dependsOn"]
            )
            if spec["interrupt"]:
                between = stages[stages.index(f"{name} config") : stages.index(f"{name} post-interrupt")]
                assert any(stage.endswith(" interrupt") for stage in between)
