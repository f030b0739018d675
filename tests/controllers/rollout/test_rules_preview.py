"""The preview and the status, compared with what the model of a cluster then does."""

import copy
import io
import json
import random

import pytest

from longwatch.cli.common import following
from longwatch.cli.rollout import preview as previewing
from longwatch.cli.rollout import status as watching
from longwatch.cli.rollout.manifests import read_manifests
from longwatch.controllers.rollout.rules.fleet.plan import plan_fleet
from longwatch.controllers.rollout.rules.spec.kinds import NODEWRIGHT
from longwatch.controllers.rollout.rules.status.preview import Disruption, Workloads, preview
from longwatch.controllers.rollout.rules.status.progress import progress
from tests.controllers.rollout.model import REBOOT, Model, package, pod_object, rollout_object


def previewed(model, workloads=None, annotations=None, **spec):
    manifest = rollout_object(model.form, **model.objects["demo"]["spec"] | spec)
    manifest["metadata"] = {"name": "demo", "annotations": annotations}
    [found] = preview(model.cluster(), [manifest], workloads or Workloads())
    return found


def progress_of(model):
    return progress(plan_fleet(model.cluster())[0], [])


@pytest.mark.parametrize("seed", range(8))
def test_the_batches_that_follow_are_those_of_the_preview(seed):
    chance = random.Random(seed)
    model = Model(NODEWRIGHT, 9, deploymentPolicy="policy")
    strategy = {("linear", "exponential", "fixed")[seed % 3]: {"initialBatch": chance.randint(1, 2)}}
    canary = {"name": "canary", "selector": {"matchLabels": {"canary": "yes"}}, "budget": {"count": 1}}
    spec = {"default": {"budget": {"count": 9}, "strategy": strategy}, "compartments": [canary]}
    model.policies["policy"] = {"spec": spec}
    canaries = chance.sample(sorted(model.nodes), 2)
    for name in canaries:
        model.nodes[name]["metadata"]["labels"]["canary"] = "yes"
    for _ in range(seed):
        model.settle()
        for run in model.unfinished()[: chance.randint(1, 3)]:
            model.finish(run)
    begun = len(model.batches)
    expected = [batch.nodes for batch in previewed(model).batches if not batch.under_way]
    assert len(expected) > 0
    assert sorted(model.run().batches[begun:]) == sorted(expected)


def test_an_edit_shows_only_what_it_disturbs():
    files = {"configMap": {"a": "1", "b": "1"}, "configInterrupts": {"a": {"type": "service"}}}
    model = Model(NODEWRIGHT, 2, packages={"kernel": package(interrupt=REBOOT, **files)}).run()
    before = copy.deepcopy((model.objects, model.nodes))
    assert (previewed(model).change, previewed(model).batches) == ("unchanged", [])
    for edit, disruption in (
        ({"version": "2.0.0"}, Disruption({"kernel": "upgrade"}, True, "reboot")),
        ({"configMap": {"a": "2", "b": "1"}}, Disruption({"kernel": "config"}, True, "service")),
        ({"configMap": {"a": "1", "b": "2"}}, Disruption({"kernel": "config"}, False, None)),
    ):
        found = previewed(model, packages={"kernel": package(interrupt=REBOOT, **files) | edit})
        assert (found.change, found.nodes) == ("edited", {"n00": disruption, "n01": disruption})
    assert (model.objects, model.nodes) == before


def test_the_preview_shows_approvals_and_mistakes():
    model = Model(NODEWRIGHT, 3, interruptionBudget={"count": 1})
    for mode, stops in (("first-batch", [False, True, False]), ("every-batch", [False, True, True])):
        found = previewed(model, annotations={"rollout.longwatch/approval": mode})
        assert [batch.needs_approval for batch in found.batches] == stops
    assert "has no unit" in previewed(model, annotations={"rollout.longwatch/soak": "5"}).problem


def test_a_misspelt_field_is_named_at_any_depth():
    model = Model(NODEWRIGHT, 2)
    good = package(interrupt=REBOOT, configMap={"any.conf": ""}, env=[{"name": "A"}])
    selector = {"matchLabels": {"pool": "gpu"}}
    assert previewed(model, packages={"kernel": good}, podNonInterruptLabels=selector).unknown_fields == []
    typed = {"packages": {"kernel": package(interupt=REBOOT)}, "interruptionBudget": {"cout": 1}}
    unknown = ["spec.interruptionBudget.cout", "spec.packages.kernel.interupt"]
    assert previewed(model, **typed).unknown_fields == unknown


def test_a_key_with_no_value_is_dropped_as_the_api_server_drops_it():
    found = previewed(Model(NODEWRIGHT), packages={"tuning": None, "kernel": package(configMap={"a": None})})
    assert (found.problem, found.nodes["n00"].stages) == ("", {"kernel": "apply"})


def test_the_preview_names_limits_closed_gates_and_the_workloads_that_a_batch_takes_whole(capsys):
    model = Model(NODEWRIGHT, 4, packages={"kernel": package(interrupt=REBOOT)})
    assert previewed(model).notes == ["It has no budget, so 4 nodes go out of service at once."]
    for app, nodes in {"web": ("n00", "n01"), "db": ("n01", "n02")}.items():
        model.pods += [pod_object(app, node) for node in nodes]
    closed = {"rollout.longwatch/window": "daily 12:00-13:00 UTC"}
    found = previewed(model, annotations=closed, interruptionBudget={"count": 2})
    assert [batch.limit for batch in found.batches] == ["Budget", ""]
    assert [(each.workload, each.batch, each.pods) for each in found.outages] == [
        ("ReplicaSet shop/web", 1, 2)
    ]
    assert ([each.reason for each in found.gates], found.is_blocked) == (["OutsideWindow"], True)
    previewing.show(found)
    assert "Budget: Further nodes wait for room in the budget of 2." in capsys.readouterr().out


def test_a_node_that_another_holds_blocks_only_its_drain():
    model = Model(NODEWRIGHT, 3)
    for name, holder in {"n00": "Upgrade shop/db", "n01": "rollout"}.items():
        model.nodes[name]["metadata"].setdefault("annotations", {})["operation.longwatch/held-by"] = holder
    assert not previewed(model).is_blocked
    found = previewed(model, packages={"kernel": package(interrupt=REBOOT)})
    assert [(each.node, each.reason, each.message) for each in found.blockers] == [
        ("n00", "NodeHeld", "waits for the node, which is held by Upgrade shop/db")
    ]


def test_the_state_tells_a_wait_from_a_halt():
    model = Model(NODEWRIGHT, 2, interruptionBudget={"count": 1})
    assert "has not seen this generation" in progress_of(model).message
    model.settle()
    assert following.summary(progress_of(model), watching.news) == "[0/2] running  n00: apply of tuning"
    halted = progress_of(model.run(failing=["n01"]))
    assert (halted.state, halted.message, halted.complete) == ("halted", "n01 has failed.", 1)
    model.edit(packages={"tuning": package(env=[{"name": "FIXED", "value": "1"}])})
    assert progress_of(model).state == "waiting"
    assert progress_of(model.run()).state == "complete"


@pytest.mark.parametrize("count", [pytest.param(1, marks=pytest.mark.slow), 500])
def test_five_thousand_nodes_fit_on_a_screen(count, capsys):
    model = Model(NODEWRIGHT, 5000, interruptionBudget={"count": count})
    for node in list(model.nodes.values())[:100]:
        node["spec"]["taints"] = [{"key": "gpu", "effect": "NoSchedule"}]
    previewing.show(previewed(model))
    model.objects["demo"]["status"] = {
        "nodePriority": {f"n{n + 100}": "2030-01-01T00:00:00Z" for n in range(count)}
    }
    watching.show(progress_of(model))
    lines = capsys.readouterr().out.splitlines()
    assert "... and 80 more TaintNotTolerable; -o json lists them" in lines
    assert (len(lines) < 90, max(map(len, lines)) < 120) == (True, True)


NODEWRIGHT_YAML = (
    "apiVersion: nodewright.nvidia.com/v1alpha1\nkind: NodeWright\nmetadata: {name: a}\nspec: {}\n"
)


def test_a_file_is_read_as_kubectl_reads_it():
    [expected] = read_manifests(io.BytesIO(NODEWRIGHT_YAML.encode()))
    listed = {"apiVersion": "v1", "kind": "List", "items": [expected]}
    for content in (
        f"---\napiVersion: v1\nkind: Namespace\n---\n{NODEWRIGHT_YAML}---\n# nothing\n".encode(),
        NODEWRIGHT_YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        NODEWRIGHT_YAML.encode("utf-16"),
        json.dumps(listed).encode(),
        json.dumps(listed, indent="\t").encode(),
    ):
        assert read_manifests(io.BytesIO(content)) == [expected]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("", "holds no NodeWright or Skyhook"),
        ("a: b\n c: [", "not valid YAML or JSON: .* line 2"),
        ("just words", "no apiVersion and kind"),
        (NODEWRIGHT_YAML.replace("NodeWright", "Nodewright"), "no kind Nodewright"),
        (NODEWRIGHT_YAML.replace("nodewright.", "skyhook."), "no kind NodeWright of skyhook"),
        (NODEWRIGHT_YAML.replace("name: a", ""), "no metadata.name"),
        (NODEWRIGHT_YAML.replace("name: a", "name: ''"), "no metadata.name"),
        (NODEWRIGHT_YAML.replace("name: a", "name: a, annotations: {soak: 30}"), "soak .* in quotes"),
    ],
)
def test_a_wrong_file_says_what_is_wrong(text, says):
    with pytest.raises(ValueError, match=says):
        read_manifests(io.BytesIO(text.encode()))
