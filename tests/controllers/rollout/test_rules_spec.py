"""Reading and checking specs, policies, settings and node state."""

import json
from datetime import timedelta

import pytest
from pydantic import ValidationError

from longwatch.controllers.rollout.rules.fleet.rival import find_rival
from longwatch.controllers.rollout.rules.node import package_state
from longwatch.controllers.rollout.rules.spec.kinds import NODEWRIGHT, SKYHOOK, NodeKeys, safe_name
from longwatch.controllers.rollout.rules.spec.objects import read_rollout
from longwatch.controllers.rollout.rules.spec.policy import find_policy
from longwatch.controllers.rollout.rules.spec.versions import version_order
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import parse_duration, timestamp
from tests.controllers.rollout.model import NOW, node_object, package, rollout_object

RESOURCES = {"cpuRequest": "500m", "cpuLimit": 1, "memoryRequest": "1Gi", "memoryLimit": "2G"}
FIXED = {"budget": {"count": 1}, "strategy": {"fixed": {}}}


def problem(**spec):
    return read_rollout(NODEWRIGHT, rollout_object(NODEWRIGHT, **spec)).problem


def with_package(**fields):
    return {"packages": {"tuning": package(**fields)}}


@pytest.mark.parametrize(
    ("spec", "says"),
    [
        ({"name": "x" * 51}, "over 50 characters"),
        ({"interruptionBudget": {"count": 1, "percent": 1}}, "not both"),
        ({"interruptionBudget": {"count": 0}, "deploymentPolicy": "p"}, "cannot both be set"),
        ({"nodeSelectors": {"matchLabels": {"a b": "c"}}}, "nodeSelectors: label key"),
        ({"podNonInterruptLabels": {"app": "web"}}, "podNonInterruptLabels: unknown field"),
        ({"drainConfig": {"timeout": "-1s"}}, "spec.drainConfig.timeout"),
        ({"packages": {"x; reboot": package()}}, "lower-case letters"),
        ({"packages": {"root-mount": package()}}, "taken by a volume"),
        (with_package(name="other"), "differs from its key"),
        (with_package(version="1.0.0; reboot"), "not a semantic version"),
        (with_package(version="1.0.0\n"), "not a semantic version"),
        (with_package(version="1.0.0+build"), "label value"),
        (with_package(image="package:1"), "no tag"),
        (with_package(image="package@sha256:0"), "no tag"),
        (with_package(image="a b"), "white space"),
        (with_package(configMap={"../x": ""}), "must be a file name"),
        (with_package(configMap={"a": ""}, configInterrupts={"b*": {"type": "noop"}}), "matches no key"),
        (with_package(env=[{"value": "1"}]), "needs a name"),
        (with_package(env="A=1"), "spec.packages.tuning.env"),
        (with_package(uninstall={"apply": True}), "needs uninstall.enabled"),
        (with_package(resources={"cpuLimit": 1}), "or none"),
        (with_package(resources=RESOURCES | {"cpuLimit": "499m"}), "below its request"),
        (with_package(resources=RESOURCES | {"cpuRequest": 0}), "must be positive"),
        (with_package(resources=RESOURCES | {"cpuRequest": "lots"}), "not a quantity"),
        (with_package(stageTimeout="999999999h"), "over 68 years"),
    ],
)
def test_each_mistake_in_a_spec_is_named(spec, says):
    assert problem(**spec).condition == "SpecInvalid"
    assert says in problem(**spec).message


@pytest.mark.parametrize(
    ("needs", "says"), [({"other": "1.0.0"}, "not in the spec"), ({"tuning": "1.0.0"}, "tuning -> tuning")]
)
def test_a_broken_dependency_has_its_own_condition(needs, says):
    found = problem(**with_package(dependsOn=needs))
    assert (found.condition, says in found.message) == ("DependencyGraphInvalid", True)


def test_what_upstream_accepts_is_accepted():
    files = {"configMap": {"a.conf": ""}, "configInterrupts": {"*.conf": {"type": "reboot"}}}
    assert not problem(**with_package(version="v1.2", image="host:5000/a", resources=RESOURCES, **files))
    tagged = read_rollout(SKYHOOK, rollout_object(**with_package(image="host:5000/a:9")))
    assert (tagged.problem, tagged.packages["tuning"].image) == (None, "host:5000/a")


def test_an_unreadable_spec_keeps_its_place_in_the_order():
    rollout = read_rollout(SKYHOOK, rollout_object(priority=7, packages={"tuning": {}}))
    assert (rollout.problem.condition, rollout.spec.priority) == ("SpecInvalid", 7)


@pytest.mark.parametrize(
    ("spec", "says"),
    [
        ({"default": {"budget": {"count": 1}}}, "default needs a strategy"),
        ({"default": FIXED | {"budget": {}}}, "exactly one of count and percent"),
        ({"default": FIXED | {"strategy": {"fixed": {}, "linear": {}}}}, "exactly one of fixed"),
        ({"default": FIXED | {"strategy": {"fixed": {"initialBatch": 0}}}}, "initialBatch"),
        ({"compartments": [FIXED | {"name": "__default__"}]}, "a name of its own"),
        ({"compartments": [FIXED | {"name": "a"}, FIXED | {"name": "b"}]}, "the same selector"),
        ({"compartments": [FIXED | {"name": "a", "selector": {"x": 1}}]}, "the selector of compartment 'a'"),
    ],
)
def test_each_mistake_in_a_policy_is_named(spec, says):
    rollout = read_rollout(SKYHOOK, rollout_object(deploymentPolicy="p"))
    assert says in find_policy(rollout, {"p": {"spec": {"default": FIXED} | spec}}).message


@pytest.mark.parametrize(
    "setting",
    [
        {"rollout_agent_image": ""},
        {"rollout_agent_image": "host:5000/agent"},
        {"rollout_namespace": "Two Words"},
        {"rollout_copy_dir_root": "/var/$(reboot)"},
        {"rollout_runtime_required_taint": "key=value"},
    ],
)
def test_a_bad_setting_is_refused(setting):
    with pytest.raises(ValidationError, match=next(iter(setting))):
        RolloutSettings(**setting)


def test_names_versions_and_durations_are_read_as_go_reads_them():
    assert (
        safe_name(63, "demo", "tuning", "1.2.3", "apply", "node-1")
        == "demo-tuning-1-2-3-apply-node-1-cf1657ac"
    )
    assert len(safe_name(63, "X" * 300)) == 63
    rising = ["0.9", "1.0.0-2", "1.0.0-10", "1.0.0-rc", "1.0.0-rc.1", "v1", "1.2", "1.10.0"]
    assert sorted(rising[3:] + rising[:3], key=version_order) == rising
    assert [parse_duration(text) for text in ("0", "1h30m", "1.5s")] == [
        timedelta(seconds=seconds) for seconds in (0, 5400, 1.5)
    ]


@pytest.mark.parametrize(
    "text",
    ["", "{", "[]", '{"a": 1}', '{"a": {"name": "a", "version": "1", "stage": "x"}}', "[" * 100_000],
    ids=len,
)
def test_unreadable_state_is_never_taken_for_empty(text):
    node, keys = node_object("n"), NodeKeys(SKYHOOK, "demo")
    node["metadata"]["annotations"][keys.state] = text
    assert package_state.read_state(node, keys) is None


def test_state_is_written_in_upstreams_order_and_keeps_unknown_fields():
    entry = {"new": [], "state": "complete", "restarts": 0, "stage": "apply", "version": "1", "name": "b"}
    text = package_state.write_state({"b|1": entry, "a|1": entry})
    assert text.startswith('{"a|1":{"name":"b","version":"1","stage":"apply","state":"complete","new":[]},')
    assert list(json.loads(text)) == ["a|1", "b|1"]


def test_only_a_live_lease_or_a_ready_deployment_of_theirs_is_a_rival():
    def lease(age, holder="a"):
        spec = {"holderIdentity": holder, "leaseDurationSeconds": 15}
        return {
            "metadata": {"name": "l"},
            "spec": spec | {"renewTime": timestamp(NOW - timedelta(seconds=age))},
        }

    def deployment(image, ready):
        spec = {"template": {"spec": {"containers": [{"image": image}]}}}
        return {"metadata": {"name": "d"}, "spec": spec, "status": {"readyReplicas": ready}}

    assert "Lease l" in find_rival([lease(14)], [], NOW)
    assert "Deployment d" in find_rival([], [deployment("nvidia/skyhook/operator", 1)], NOW)
    assert not find_rival(
        [lease(16), lease(0, "")], [deployment("nodewright", 0), deployment("flux", 1)], NOW
    )
