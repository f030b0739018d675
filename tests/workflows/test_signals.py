"""Whatever people send to a workflow, by `temporal`, by `tctl` or by hand."""

import asyncio
import json
from contextlib import suppress

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import WorkflowFailureError
from temporalio.common import RawValue
from temporalio.service import RPCError

from longwatch import Watch
from longwatch.kube import NODE
from tests.support.scripted import kinds


def raw(encoding, data=b""):
    return RawValue(Payload(metadata={"encoding": encoding}, data=data))


def plain(value):
    return raw(b"json/plain", json.dumps(value).encode())


# What tctl sends for: no --input, null (in both encodings), a string, an object, and several inputs.
TCTL_PAYLOADS = [
    ([], ""),
    ([raw(b"binary/null")], ""),
    ([plain(None)], ""),
    ([plain("deploy")], "deploy"),
    ([plain({"reason": "deploy", "other": 1})], "deploy"),
    ([plain("deploy"), plain(2), plain([3])], "deploy"),
]
JUNK = [
    [plain("\x1b[31m\ud800" + "x" * 1_000_000)],
    [plain({"reason": {"nested": []}})],
    [plain({"causes": "many"})],
    [plain({"causes": [{"kind": "timer", "reason": "\ud800", "count": 10**400}], "seen_at": 10**400})],
    [plain({"causes": [{"kind": "event", "count": -5}] * 10_000, "seen_at": float("nan")})],
    [plain({"causes": [{"kind": "unheard-of"}]})],
    [plain(7)] * 200,
    [raw(b"binary/plain", b"\xff\x00")],
    [raw(b"json/plain", b"{not json")],
    [raw(b"json/plain", b"[" * 100_000)],
    [raw(b"no/such-encoding", b"?")],
]


@pytest.fixture
async def started(script):
    await script.start()
    await script.put()
    await script.status()


async def test_the_temporal_cli_reconciles_suspends_resumes_and_queries(stack, script, started):
    async def temporal(verb, name, *more):
        arguments = ("workflow", verb, "--workflow-id", script.handle().id, "--name", name, *more)
        return (await asyncio.to_thread(stack.temporal, *arguments)).stdout

    await temporal("signal", "reconcile", "--input", '"by hand"')
    assert (await script.status(passes=2))["recent"][0]["causes"][0]["reason"] == "by hand"
    await temporal("signal", "suspend")
    await script.put(n=1)
    await script.status(state="suspended", next_deadline=None)
    await asyncio.sleep(1)
    assert len(script.passes) == 2

    await temporal("signal", "resume")
    await script.status(passes=3)
    (status,) = json.loads(await temporal("query", "status", "-o", "json"))["queryResult"]
    assert (status["state"], status["passes"]) == ("idle", 3)
    assert kinds(status["recent"][0]) == ["event", "resume"]


@pytest.mark.promise(name="bad-input")
async def test_every_signal_and_the_query_take_each_payload_that_tctl_sends(script, started):
    handle, passes = script.handle(), 1
    for arguments, reason in TCTL_PAYLOADS:
        await handle.signal("reconcile", args=arguments)
        status = await script.status(passes=(passes := passes + 1))
        assert status["recent"][0]["causes"] == [{"kind": "manual", "reason": reason, "count": 1}]
        await handle.signal("suspend", args=arguments)
        assert (await handle.query("status", args=arguments))["state"] == "suspended"
        await handle.signal("resume", args=arguments)
        await script.status(passes=(passes := passes + 1), state="idle")


@pytest.mark.promise(name="bad-input")
async def test_no_signal_wedges_the_workflow_or_bloats_its_state(script, started):
    for arguments in JUNK:
        for name in ("reconcile", "suspend", "resume", "no such signal \x1b"):
            await script.handle().signal(name, args=arguments)
        status = await script.status()
        assert len(json.dumps(status)) < 20_000
        assert "\x1b" not in "".join(cause["reason"] for one in status["recent"] for cause in one["causes"])
    await script.put(n=1)
    await script.saw({"n": "1"})
    assert not await script.events("workflow_task_failed")


async def start_by_hand(script, key, *arguments):
    instance = script.harness.instance
    return await script.harness.client.start_workflow(
        "longwatch.script", args=arguments, id=f"{instance}/script/{key}", task_queue=instance
    )


async def test_a_workflow_started_by_hand_takes_its_key_from_its_id_or_its_input(script):
    await script.start(watcher=False)
    await start_by_hand(script, script.key("a"))
    await start_by_hand(script, script.key("b"), script.key("b"))
    await start_by_hand(script, script.key("c"), {"key": script.key("c")})
    for name in "abc":
        await script.status(name, state="idle")


@pytest.mark.promise(name="bad-input")
async def test_a_workflow_started_by_hand_with_a_bad_key_is_refused_before_any_request(api, script):
    await script.start(watcher=False, kubeconfig=api.kubeconfig, namespaces=[script.namespace])
    for key, arguments, says in [
        ("../secrets", [], "cannot be the name of a Kubernetes object"),
        ("a/%2e%2e", [], "cannot be the name of a Kubernetes object"),
        ("a/b/c", [], "expected <name> or <namespace/name>"),
        ("just-a-name", [], "expected <namespace/name>"),
        ("a/long", ["a/" + "x" * 254], "at most 253 characters"),
        ("a/mine", ["a/theirs"], "its workflow id must be"),
        ("a/list", [[1]], "the input must be absent or the key"),
    ]:
        with pytest.raises(WorkflowFailureError) as failure:
            await (await start_by_hand(script, key, *arguments)).result()
        assert says in str(failure.value.cause)
    stray = await script.harness.client.start_workflow(
        "longwatch.script", id=f"other/script/{script.key()}", task_queue=script.harness.instance
    )
    with pytest.raises(WorkflowFailureError) as failure:
        await stray.result()
    assert f"must be {script.harness.instance}/script/<key>" in str(failure.value.cause)
    assert not api.requests


async def test_a_key_outside_the_workers_namespaces_is_retried_for_a_rollouts_sake_and_then_ended(
    api, script
):
    await script.start(watcher=False, kubeconfig=api.kubeconfig, namespaces=["elsewhere"])
    handle = await start_by_hand(script, script.key())
    for failures in range(1, 11):
        assert "limited to the namespaces elsewhere" in (await script.status(passes=failures))["error"]
        with suppress(RPCError):
            await handle.signal("reconcile")
    with pytest.raises(WorkflowFailureError):
        await handle.result()
    assert not api.requests


@pytest.mark.promise(name="bad-input")
async def test_the_longest_legal_names_get_distinct_ids_within_255_characters(script):
    names = ["x" * 252 + last for last in "ab"]
    await script.start()
    for name in names:
        await script.put(name)
        assert (await script.status(name))["key"] == script.key(name)
        assert len(script.handle(name).id) == 255
    assert script.handle(names[0]).id != script.handle(names[1]).id


async def test_a_sentinel_runs_with_nothing_to_watch_and_refuses_any_other_key(harness, script):
    async def reconcile(_):
        return None

    watches = [Watch(NODE, label_selector=script.label)]
    await harness.start(script.declare(watches=watches, sentinel="all", reconcile=reconcile))
    assert (await harness.settled(script.controller, "all"))["state"] == "idle"
    with pytest.raises(WorkflowFailureError) as failure:
        await (await start_by_hand(script, "other")).result()
    assert "the only key of script is 'all'" in str(failure.value.cause)
