"""What the record holds, and when it is sent."""

import asyncio
import json
import re
from datetime import timedelta

from longwatch.controllers.intent.rules import INTENT
from longwatch.kube import EVENT
from longwatch.testing import eventually
from tests.controllers.intent.objects import (
    LATENCY,
    scene,  # noqa: F401
)
from tests.support.processes import ROOT

# ruff: noqa: F811


async def warnings(scene):
    events = await scene.kube.list(EVENT, scene.namespace)
    return [(event["reason"], event["regarding"]["name"]) for event in events if event["type"] == "Warning"]


async def test_a_creation_a_change_and_a_deletion_arrive_in_order_and_the_workflow_completes(scene):
    await scene.start()
    uid = await scene.create()
    await scene.planner.received(1)
    await scene.edit(priority=1.0, active=False)
    await scene.planner.received(2)
    await scene.delete()
    await scene.handle.result()

    sequences = [record.pop("sequence") for record in scene.planner.records]
    assert sequences == sorted(set(sequences))
    created = {
        "key": scene.key,
        "uid": uid,
        "deleted": False,
        "priority": 0.01,
        "target_key": f"{scene.namespace}/web",
        "target_kind": "Deployment",
        "actively_managed": True,
        "objectives": {"default/p95": 40},
        "tolerations": {"default/p95": 0},
    }
    emptied = {"target_key": "", "target_kind": "", "objectives": {}, "tolerations": {}}
    assert scene.planner.records == [
        created,
        created | {"priority": 1.0, "actively_managed": False},
        created | emptied | {"deleted": True, "priority": -1, "actively_managed": False},
    ]


async def test_an_unchanged_record_is_sent_again_only_on_request_or_on_a_resync(scene):
    await scene.start()
    await scene.create()
    await scene.rested(1)
    await scene.kube.patch(INTENT, "web", scene.namespace, {"metadata": {"labels": {"team": "shop"}}})
    await scene.edit(objectives=[LATENCY | {"name": "renamed"}])
    await scene.rested(2)
    await scene.handle.signal("reconcile", {"causes": [{"kind": "relist"}]})
    await scene.woken_by("relist")
    await scene.handle.signal("resume")
    await scene.woken_by("resume")
    await scene.start()
    status = await scene.woken_by("start")
    assert len(scene.planner.records) == 1
    assert not any(one["write_count"] for one in status["recent"])

    await scene.harness.reconcile(scene.controller, scene.key)
    assert len(scene.planner.records) == 2
    await scene.start({"resync": timedelta(seconds=0.3)})
    first, *repeats = await scene.planner.received(3)
    assert all(record | {"sequence": first["sequence"]} == first for record in repeats)


async def test_with_no_planner_the_record_is_in_status_and_a_planner_set_or_changed_later_gets_it(scene):
    await scene.create()
    await scene.start(planner_task_queue="")
    status = await scene.rested(1)
    assert status["details"]["record"]["objectives"] == {"default/p95": 40}
    assert status["details"]["acknowledged"] is False
    assert status["next_deadline"], "a sweep served by an outgoing worker would be the last look"

    await scene.start()
    await scene.status(lambda status: status["details"]["acknowledged"])
    await scene.planner.stop()
    scene.planner.task_queue += "-new"
    await scene.planner.start()
    await scene.start(planner_task_queue=scene.planner.task_queue)
    assert [record["deleted"] for record in await scene.planner.received(2)] == [False, False]


async def test_with_no_planner_a_deletion_completes_the_workflow(scene):
    await scene.start(planner_task_queue="")
    await scene.create()
    await scene.rested(1)
    await scene.delete()
    await scene.handle.result()
    assert not scene.planner.records


async def test_a_repeated_profile_gives_one_record_in_which_the_last_wins_and_one_warning(scene):
    await scene.start()
    await scene.create(objectives=[LATENCY, LATENCY | {"value": 7, "tolerance": 0.1}])
    status = await scene.rested(1)
    (record,) = scene.planner.records
    assert (record["objectives"], record["tolerations"]) == ({"default/p95": 7}, {"default/p95": 0.1})
    assert status["state"] == "stalled"
    assert "default/p95" in status["error"]
    assert await warnings(scene) == [("RepeatedObjective", "web")]


async def test_a_target_in_another_namespace_reaches_the_planner_only_while_that_is_allowed(scene):
    await scene.start()
    await scene.create(targetRef={"name": "kube-system/coredns"})
    await scene.create("other", targetRef={"name": "web"})
    assert "--allow-cross-namespace-targets" in (await scene.rested(1))["error"]
    assert await warnings(scene) == [("CrossNamespaceTarget", "web")]
    (other,) = await scene.planner.received(1)
    assert (other["key"], other["target_key"]) == (f"{scene.namespace}/other", f"{scene.namespace}/web")

    await scene.start(allow_cross_namespace_targets=True)
    assert (await scene.planner.received(2))[1]["target_key"] == "kube-system/coredns"
    await scene.status(lambda status: status["state"] == "idle")
    await scene.start()
    withdrawal = (await scene.planner.received(3))[2]
    assert (withdrawal["key"], withdrawal["deleted"]) == (scene.key, True)
    await scene.status(lambda status: status["state"] == "stalled")


async def test_a_key_with_no_intent_is_sent_as_a_deletion_and_a_malformed_key_as_nothing(scene):
    await scene.start()
    client, instance = scene.harness.client, scene.harness.instance
    malformed = await client.start_workflow(
        "longwatch.intent", id=f"{instance}/intent/default/foo/bar", task_queue=instance
    )
    (failure,) = await asyncio.gather(malformed.result(), return_exceptions=True)
    assert "invalid key 'default/foo/bar'" in str(failure.cause)
    status = await scene.harness.reconcile(scene.controller, scene.key)
    assert status["recent"][0]["outcome"] == "gone"
    assert [(r["key"], r["deleted"], r["uid"]) for r in scene.planner.records] == [(scene.key, True, "")]


async def test_the_example_planner_gets_the_sample_manifest_as_the_docs_show_it(stack, harness, processes):
    manifest, queue = ROOT / "examples/manifests/intent.yaml", f"{harness.instance}-example"
    planner = processes.spawn(queue, module="examples.planner")
    processes.spawn("run", "--controllers=intent", "--namespaces=default", f"--planner-task-queue={queue}")
    page = (ROOT / "docs/controllers/intent.md").read_text()
    handle = harness.client.get_workflow_handle(f"{harness.instance}/intent/default/checkout")

    await asyncio.to_thread(stack.kubectl, "apply", "-f", manifest)
    try:
        (line,) = await eventually(lambda: planner.log_file.read_text().split("\n")[:-1], 60)
        record = (await handle.query("status"))["details"]["record"]
    finally:
        await asyncio.to_thread(stack.kubectl, "delete", "-f", manifest)
    await handle.result()

    assert line in page
    assert planner.log_file.read_text().splitlines()[-1] == "default/checkout: deleted"
    deletion = (await handle.query("status"))["details"]["record"]
    varying = {"uid": None, "sequence": None}
    shown = [json.loads(block) | varying for block in re.findall(r"```json\n(.*?)```", page, re.S)]
    assert shown == [record | varying, deletion | varying]
