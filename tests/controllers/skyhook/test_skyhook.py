import asyncio
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

from longwatch.controllers.skyhook import skyhook as stock
from longwatch.controllers.skyhook.rules import IGNORE, SKYHOOK, label_for
from longwatch.kube import EVENT, NODE
from longwatch.testing import eventually
from tests.controllers.skyhook.objects import (
    GPU,
    GPUS,
    MISTYPED,
    fleet,  # noqa: F401
    skyhook,
)

# ruff: noqa: F811
SAMPLE = Path(__file__).parents[3] / "examples" / "manifests" / "skyhook.yaml"


async def passes(harness, at_least=1):
    async def reached():
        status = await harness.status(skyhook, "all")
        return status and status["passes"] >= at_least and status["state"] != "running" and status

    return await eventually(reached)


async def test_the_sample_labels_two_nodes_after_waiting_out_the_window(stack, harness, fleet):
    for name in ("node-1", "node-2", "node-3"):
        await fleet.add_node(name, {"kubernetes.io/hostname": name})
    await harness.start(stock)
    await asyncio.to_thread(stack.kubectl, "apply", "-f", str(SAMPLE))
    await fleet.shows("tuning", {"node-1": "selected", "node-2": "selected"})

    status = await harness.settled(stock, "all")
    handle = harness.client.get_workflow_handle(f"{harness.instance}/skyhook/all")
    first_pass = datetime.fromisoformat(status["recent"][-1]["started_at"])
    assert first_pass - (await handle.describe()).start_time >= timedelta(seconds=0.99)


async def test_labels_counts_and_events_follow_nodes_and_skyhooks(kube, harness, fleet):
    async def after(change, labels, note):
        await change
        await fleet.shows("tuning", labels)
        await eventually(lambda: fleet.has_event("tuning", note))

    await fleet.add_node("a", GPU)
    await fleet.add_node("b")
    await harness.start(skyhook)
    await passes(harness)
    await after(
        fleet.add_skyhook("tuning", GPUS),
        {"a": "selected"},
        "nodes: 1 selected, 0 ignored; labels: 1 set, 0 removed",
    )
    await after(
        fleet.relabel("b", GPU | {IGNORE: "true"}),
        {"a": "selected", "b": "ignored"},
        "nodes: 1 selected, 1 ignored; labels: 1 set, 0 removed",
    )
    await after(
        fleet.relabel("a", dict.fromkeys(GPU)),
        {"b": "ignored"},
        "nodes: 0 selected, 1 ignored; labels: 0 set, 1 removed",
    )
    await after(
        fleet.add_node("restored", GPU | {label_for("tuning"): "selected"}),
        {"b": "ignored", "restored": "selected"},
        "nodes: 1 selected, 1 ignored; labels: 0 set, 0 removed",
    )
    await after(
        kube.delete(NODE, "b"),
        {"restored": "selected"},
        "nodes: 1 selected, 0 ignored; labels: 0 set, 0 removed",
    )
    uid = (await kube.get(SKYHOOK, "tuning"))["metadata"]["uid"]
    assert (await harness.settled(skyhook, "all"))["details"]["skyhooks"] == {
        "tuning": {"selected": 1, "ignored": 0, "labelled": 0, "unlabelled": 0, "announced": True, "uid": uid}
    }

    await kube.delete(SKYHOOK, "tuning")
    await fleet.shows("tuning", {})
    status = await harness.settled(skyhook, "all")
    assert (status["state"], status["details"]["skyhooks"]) == ("idle", {})


async def test_its_own_writes_heartbeats_and_unselected_nodes_cost_no_signal(kube, harness, fleet):
    await asyncio.gather(*(fleet.add_node(f"gpu-{number}", GPU) for number in range(20)))
    await fleet.add_skyhook("tuning", GPUS)
    await harness.start(skyhook)
    assert (await passes(harness))["recent"][-1]["write_count"] == 21

    ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": "2030-01-01T00:00:00Z"}
    await kube.patch(NODE, "gpu-0", None, {"status": {"conditions": [ready]}}, subresource="status")
    await fleet.add_node("plain")
    await fleet.relabel("plain", {"rack": "7"})
    await kube.delete(NODE, "plain")
    await asyncio.sleep(0.6)
    status = await harness.status(skyhook, "all")
    assert (status["passes"], status["pending"]) == (1, [])

    await fleet.relabel("gpu-0", {"rack": "7"})
    await passes(harness, 2)
    await kube.patch(SKYHOOK, "tuning", None, {"status": {"status": "paused"}}, subresource="status")
    await passes(harness, 3)


async def test_a_burst_of_changes_collapses_onto_one_pass(harness, fleet):
    await fleet.add_skyhook("tuning", GPUS)
    await harness.start(replace(stock, window=timedelta(seconds=2)))
    await asyncio.gather(*(fleet.add_node(f"gpu-{number}", GPU) for number in range(10)))
    await fleet.shows("tuning", {f"gpu-{number}": "selected" for number in range(10)})
    assert (await passes(harness))["passes"] <= 2


async def test_a_label_edited_by_hand_is_restored(harness, fleet):
    await fleet.add_node("a", GPU)
    await fleet.add_node("plain")
    await fleet.add_skyhook("tuning", GPUS)
    await harness.start(skyhook)
    await passes(harness)
    for node, name, value, right in (
        ("a", "tuning", None, {"a": "selected"}),
        ("a", "tuning", "ignored", {"a": "selected"}),
        ("plain", "tuning", "selected", {"a": "selected"}),
        ("plain", "no-such-skyhook", "", {}),
    ):
        await fleet.relabel(node, {label_for(name): value})
        await fleet.shows(name, right)


async def test_what_left_while_it_was_down_loses_its_label(kube, harness, fleet):
    long_name = "a." * 120 + "z"
    for name in ("a", "b"):
        await fleet.add_node(name, GPU)
    for name in ("stays", long_name):
        await fleet.add_skyhook(name, GPUS)
    await harness.start(skyhook)
    await fleet.shows(long_name, {"a": "selected", "b": "selected"})
    await passes(harness)
    await harness.stop()

    await kube.delete(SKYHOOK, long_name)
    await fleet.relabel("b", dict.fromkeys(GPU))
    await harness.start(skyhook)
    await fleet.shows(long_name, {})
    await fleet.shows("stays", {"a": "selected"})


async def test_an_invalid_selector_is_reported_keeps_its_labels_and_stops_no_other(kube, harness, fleet):
    await fleet.add_node("a", GPU)
    for name in ("broken", "sound"):
        await fleet.add_skyhook(name, GPUS)
    await harness.start(skyhook)
    await passes(harness)
    await kube.patch(SKYHOOK, "broken", None, {"spec": {"nodeSelectors": MISTYPED}})
    status = await passes(harness, 2)
    assert (status["state"], status["faults"][0]["object"]) == ("stalled", "Skyhook broken")

    await fleet.add_node("plain")
    await passes(harness, 3)
    await fleet.add_node("b", GPU)
    await fleet.relabel("a", dict.fromkeys(GPU))
    await fleet.shows("sound", {"b": "selected"})
    await fleet.shows("broken", {"a": "selected"})
    uid = (await kube.get(SKYHOOK, "broken"))["metadata"]["uid"]
    [event] = await kube.list(EVENT, fields={"regarding.uid": uid, "type": "Warning"})
    assert (event["reason"], event.get("series")) == ("InvalidSelector", None)
    assert "operator 'in'" in event["note"]

    await kube.patch(SKYHOOK, "broken", None, {"spec": {"nodeSelectors": {"matchExpressions": None}}})
    await fleet.shows("broken", {"b": "selected"})


async def test_the_sentinel_runs_with_no_skyhook_and_a_resync_undoes_its_termination(harness):
    assert stock.resync == timedelta(minutes=10)
    await harness.start(replace(skyhook, resync=timedelta(seconds=0.5)))
    await passes(harness)
    handle = harness.client.get_workflow_handle(f"{harness.instance}/skyhook/all")
    ended = (await handle.describe()).run_id
    await handle.terminate()

    async def runs_again():
        now = await handle.describe()
        return now.run_id != ended and now.close_time is None

    await eventually(runs_again)
    assert (await passes(harness))["recent"][-1]["causes"][0]["kind"] == "resync"
