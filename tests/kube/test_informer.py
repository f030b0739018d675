import asyncio
import json
from contextlib import aclosing

import pytest

from longwatch.kube import CONFIG_MAP, Forbidden, Kind, Kube, informer, reading
from longwatch.kube.errors import Expired
from longwatch.kube.informer import (
    Alive,
    Changed,
    Deleted,
    Interrupted,
    KindAbsent,
    ListDone,
    Listed,
    ListStarted,
)
from longwatch.testing import eventually
from tests.kube.objects import CRD, config_maps, following, install, named, new_kind


def error_event(code, message="injected"):
    status = {"kind": "Status", "code": code, "message": message}
    return json.dumps({"type": "ERROR", "object": status}).encode() + b"\n"


async def test_it_lists_in_pages_and_then_reports_each_change(kube, namespace, monkeypatch):
    monkeypatch.setattr(reading, "FIRST_PAGE", 2)
    for name in "abc":
        await kube.create(CONFIG_MAP, named(name, namespace, {"on": "1"}, data={"a": "b"}))
    async with following(kube, namespace, labels="on", metadata_only=True) as seen:
        await seen.watching()
        await config_maps(kube, namespace, "unselected")
        await kube.patch(CONFIG_MAP, "a", namespace, {"data": {"a": "c"}})
        await kube.patch(CONFIG_MAP, "b", namespace, {"metadata": {"labels": None}})
        await kube.delete(CONFIG_MAP, "c", namespace)
        await seen.holds("a")
    assert [type(event) for event in seen.events[:5]] == [ListStarted, Listed, Listed, ListDone, Alive]
    assert (len(seen.of(Changed)), len(seen.of(Deleted))) == (1, 2)
    assert (seen.store["a"]["kind"], seen.store["a"].get("data")) == ("ConfigMap", None)


async def test_a_quiet_watch_is_renewed_from_its_bookmark(kube, proxy, proxied, namespace):
    async with following(proxied, namespace, labels="on", silence=5) as seen:
        await seen.watching()
        [unselected] = await config_maps(kube, namespace, "a")
        version = int(unselected["metadata"]["resourceVersion"])
        await eventually(lambda: int(proxy.seen(verb="watch")[-1].query["resourceVersion"]) >= version)
    assert {type(event) for event in seen.events[3:]} == {Alive}
    assert len(proxy.seen(verb="list")) == 1


@pytest.mark.promise(name="every-change")
async def test_a_silent_connection_is_replaced(kube, proxy, proxied, namespace):
    silenced = proxy.silence(verb="watch")
    async with following(proxied, namespace, silence=1) as seen:
        await silenced.reached()
        await config_maps(kube, namespace, "a")
        await seen.holds("a")
    assert "did not answer in 1 s" in str(seen.of(Interrupted)[0].error)
    assert len(seen.of(ListDone)) == 1


@pytest.mark.promise(name="every-change")
async def test_an_event_cut_in_the_middle_comes_again_whole(kube, proxy, proxied, namespace):
    proxy.cut(verb="watch", at=50)
    async with following(proxied, namespace) as seen:
        await seen.watching()
        await config_maps(kube, namespace, "a")
        await seen.holds("a")
    assert [len(seen.of(event)) for event in (ListDone, Interrupted, Changed)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("line", "lists"),
    [
        (error_event(500), 1),
        (b"<html>\n", 1),
        (error_event(410), 2),
        (error_event(504, "Too large resource version: 9"), 2),
    ],
    ids=["500", "junk", "410", "too large"],
)
@pytest.mark.promise(name="every-change")
async def test_an_error_in_the_stream_costs_a_list_only_if_the_place_is_lost(
    kube, proxy, proxied, namespace, line, lists
):
    await config_maps(kube, namespace, "a", "b")
    async with following(proxied, namespace) as seen:
        await seen.watching()
        await proxy.inject(line)
        await eventually(lambda: seen.of(Interrupted))
        await kube.delete(CONFIG_MAP, "a", namespace)
        await seen.holds("b")
    assert len(seen.of(ListDone)) == lists


@pytest.mark.parametrize("gap", [{"verb": "list", "skip": 1}, {"verb": "watch"}], ids=["mid-list", "watch"])
@pytest.mark.promise(name="every-change")
async def test_a_delete_that_compaction_hides_is_revealed_by_a_new_list(
    stack, kube, proxy, proxied, namespace, monkeypatch, gap
):
    monkeypatch.setattr(reading, "FIRST_PAGE", 2)
    # The server keeps no cache of Events, which could answer after etcd has forgotten.
    events = Kind("v1", "Event", "events")
    for name in "abcd":
        await kube.create(events, named(name, namespace, involvedObject={"namespace": namespace}))
    held = proxy.hold(**gap)
    async with following(proxied, namespace, events) as seen:
        await held.reached()
        await kube.delete(events, "a", namespace)
        await asyncio.to_thread(stack.compact)
        held.release()
        await seen.holds(*"bcd")
    assert [type(event.error) for event in seen.of(Interrupted)] == [Expired]
    assert (len(seen.of(ListStarted)), len(seen.of(Deleted))) == (2, 0)


@pytest.mark.promise(name="every-change")
async def test_the_first_list_is_retried_until_it_works(kube, proxy, proxied, namespace):
    await config_maps(kube, namespace, "a")
    proxy.fail(429, headers={"Retry-After": "0"})
    proxy.fail(500, skip=1, times=2)
    async with following(proxied, namespace) as seen:
        await seen.holds("a")
    assert [event.error.status for event in seen.events[:2]] == [500, 500]


@pytest.mark.promise(name="every-change")
async def test_a_large_object_survives_chunks_that_split_its_characters(kube, proxy, proxied, namespace):
    text = "😀" * (2**18 - 1)
    proxy.rechunk(1021, verb="watch")
    async with following(proxied, namespace) as seen:
        await seen.watching()
        await kube.create(CONFIG_MAP, named("a", namespace, data={"a": text}))
        await seen.holds("a")
    assert seen.store["a"]["data"]["a"] == text
    assert not seen.of(Interrupted)


@pytest.mark.promise(name="every-change")
async def test_a_kind_may_come_late_go_and_come_again(kube, namespace, monkeypatch):
    monkeypatch.setattr(informer, "KIND_POLL", 0.2)
    kind = new_kind()
    async with following(kube, namespace, kind) as seen:
        await eventually(lambda: seen.of(KindAbsent))
        await install(kube, kind)
        await seen.watching()
        await kube.delete(CRD, f"{kind.plural}.{kind.group}")
        await eventually(lambda: len(seen.of(KindAbsent)) == 2)
        await install(kube, kind)
        await kube.create(kind, named("a", namespace))
        await seen.holds("a")
    assert len(seen.of(KindAbsent)) == 2


async def test_no_answer_causes_a_tight_loop(kube, proxy, proxied, namespace):
    answers = [
        (200, b""), (200, b"{}\n"), (200, b'{"type": "ADD'), (200, error_event(410)), (200, error_event(500)),
        (204, b""), (302, b""), (401, None), (403, None), (410, None), (500, b""),
        (404, b"404 page not found"),
    ]  # fmt: skip
    cases = {f"{verb}-{n}": (verb, *answer) for n, answer in enumerate(answers) for verb in ("list", "watch")}

    async def attempts(label, verb, status, body):
        fault = proxy.fail(
            status, body=body, verb=verb, times=None, where=lambda r: r.query["labelSelector"] == label
        )
        async with following(proxied, namespace, labels=label):
            first = await fault.reached()
            await asyncio.sleep(1.5)
        return sum(hit.time < first.time + 1.5 for hit in fault.hits)

    counts = await asyncio.gather(*(attempts(label, *case) for label, case in cases.items()))
    assert max(counts) <= 5, dict(zip(cases, counts, strict=True))


async def test_a_place_that_keeps_failing_is_given_up_for_a_list(proxy, proxied, namespace):
    proxy.fail(200, body=error_event(500), verb="watch", times=None)
    async with following(proxied, namespace) as seen:
        await eventually(lambda: len(seen.of(ListDone)) == 2)
    assert [request.verb for request in proxy.requests[:5]] == ["list", "watch", "watch", "watch", "list"]


async def test_a_missing_right_is_reported_and_never_raised(stack):
    async with await Kube.connect(stack.kubeconfig_for([])) as nobody, following(nobody, None) as seen:
        await eventually(lambda: len(seen.events) > 1)
    assert all(isinstance(event.error, Forbidden) for event in seen.events)


async def test_a_burst_leaves_turns_for_other_tasks(proxy, proxied, namespace, monkeypatch):
    monkeypatch.setattr(informer, "_LONGEST_TURN", -1)
    change = b'{"type": "ADDED", "object": {"metadata": {"name": "a", "resourceVersion": "1"}}}\n'
    proxy.fail(200, body=change * 3, verb="watch")
    order = []
    async with aclosing(informer.follow(proxied, CONFIG_MAP, namespace=namespace)) as events:
        async for event in events:
            if isinstance(event, Changed):
                order.append("event")
                asyncio.get_running_loop().call_soon(order.append, "other")
            if order.count("event") == 3:
                break
    assert order[:5] == ["event", "other", "event", "other", "event"]
