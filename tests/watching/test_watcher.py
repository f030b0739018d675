"""The watcher's promises."""

import asyncio
import json
from datetime import timedelta
from itertools import pairwise

import pytest
from structlog.testing import capture_logs

from longwatch import Watch
from longwatch.kube import CONFIG_MAP, SECRET, SERVICE, Kind, Kube, owner_reference
from longwatch.testing import eventually
from longwatch.watcher import Watcher
from tests.kube.objects import CRD, named
from tests.support.scripted import kinds, seconds

EXPIRED = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "reason": "Expired", "message": "old"}}


@pytest.mark.promise(name="no-needless-work")
async def test_controllers_share_one_paged_list_and_one_watch_per_kind_and_selector(api, harness, script):
    first, second = script.declare("first"), script.declare("second", watches=[script.watch(fields=[])])
    await harness.start(first, second, kubeconfig=api.kubeconfig)
    await script.put(n=1)
    await eventually(lambda: len(script.passes) == 2)

    (listing,) = api.seen(verb="list", resource="configmaps")
    assert int(listing.query["limit"]) > 0
    assert len(api.seen(verb="watch", resource="configmaps")) == 1


async def test_a_watch_of_metadata_alone_asks_for_nothing_else(api, script):
    script.declare(watches=[script.watch(fields=None)])
    await script.start(kubeconfig=api.kubeconfig)
    await script.put(n=1)
    await script.saw({"n": "1"})
    await script.put(n=2)
    await script.saw({"n": "2"})
    for request in api.seen(verb="list") + api.seen(verb="watch"):
        assert "PartialObjectMetadata" in request.headers["Accept"]


@pytest.mark.promise(name="no-needless-work")
async def test_only_declared_fields_are_kept_and_a_change_to_others_costs_no_signal(script):
    mapped = []

    def keys(obj, cache):
        mapped.append(cache.get(CONFIG_MAP, "a", script.namespace))
        return [script.key()]

    script.declare(watches=[script.watch(fields=["data.wanted"], keys=keys)])
    await script.start()
    await script.put(wanted=1, other=1)
    await script.status()
    for number in range(2, 20):
        await script.put(wanted=1, other=number, metadata={"annotations": {"n": str(number)}})
    await asyncio.sleep(1)

    assert len(await script.signals()) == 1
    assert mapped[0]["data"] == {"wanted": "1"}
    assert set(mapped[0]["metadata"]) == {"name", "namespace", "uid"}


@pytest.mark.promise(name="bad-input")
async def test_paths_into_lists_wake_a_key_for_their_own_fields_only(kube, script):
    def ports(http, https):
        return {"spec": {"ports": [{"name": http, "port": 80}, {"name": https, "port": 443}]}}

    paths = {
        "first": "spec.ports[0].name",
        "every": "spec.ports[*].name",
        "picked": "spec.ports[port=443].name",
    }
    controllers = {
        name: script.declare(name, watches=[Watch(SERVICE, fields=[path])]) for name, path in paths.items()
    }
    await script.harness.start(*controllers.values(), namespaces=[script.namespace])

    async def passes(*expected):
        found = [await script.harness.status(each, script.key()) for each in controllers.values()]
        assert [status and status["passes"] for status in found] == list(expected)
        return True

    await kube.create(SERVICE, named("a", script.namespace, **ports("http", "https")))
    await eventually(lambda: passes(1, 1, 1))
    await kube.patch(SERVICE, "a", script.namespace, ports("http", "tls"))
    await eventually(lambda: passes(1, 2, 2))
    await kube.patch(SERVICE, "a", script.namespace, ports("web", "tls"))
    await eventually(lambda: passes(2, 3, 2))


@pytest.mark.promise(name="every-change")
async def test_an_update_wakes_the_keys_of_the_old_and_of_the_new_object(script):
    await script.put(to="old")
    script.declare(watches=[script.watch(keys=lambda obj, _: [script.key(obj["data"]["to"])])])
    await script.start()
    await script.status("old")
    await script.put(to="new")
    assert kinds((await script.status("old", passes=2))["recent"][0]) == ["event"]
    await script.status("new")


async def test_an_owned_object_wakes_its_controlling_owner(kube, script):
    script.declare(watches=[Watch(SECRET, owner=CONFIG_MAP, label_selector=script.label)])
    await script.put("parent")
    await script.start()
    owner = owner_reference(await kube.get(CONFIG_MAP, "parent", script.namespace))
    metadata = {"namespace": script.namespace, "labels": {script.label: ""}}
    await kube.create(SECRET, {"metadata": metadata | {"name": "stray"}})
    await kube.create(SECRET, {"metadata": metadata | {"name": "child", "ownerReferences": [owner]}})
    await script.status("parent")
    assert {seen.key for seen in script.passes} == {script.key("parent")}


async def test_a_key_function_that_raises_is_reported_and_other_objects_and_keys_carry_on(script):
    script.declare(watches=[script.watch(keys=lambda obj, _: map(script.key, obj["data"]["to"].split()))])
    await script.start()
    with capture_logs() as logs:
        await script.put("broken", n=1)
        await script.put("hostile", to="../secrets a")
        await script.status()
    errors = {line["object"]: line["error"] for line in logs if line["log_level"] == "error"}
    assert errors[script.key("broken")] == "KeyError: 'to'"
    assert "invalid key" in errors[script.key("hostile")]


@pytest.mark.promise(name="every-change")
async def test_a_relist_reveals_a_missed_delete_and_a_replaced_object_and_wakes_the_unchanged(api, script):
    names = ("deleted", "replaced", "unchanged")
    for name in names:
        await script.put(name, n=1)
    await script.start(kubeconfig=api.kubeconfig)
    for name in names:
        await script.status(name)
    gap = api.hold(verb="list", resource="configmaps")
    await api.inject(json.dumps(EXPIRED).encode() + b"\n", resource="configmaps")
    await gap.reached()
    await script.remove("deleted")
    await script.remove("replaced")
    await script.put("replaced", n=1)
    gap.release()

    causes = [(await script.status(name, passes=2))["recent"][-2]["causes"][0] for name in names]
    assert [(cause["kind"], cause["reason"]) for cause in causes] == [
        ("event", f"ConfigMap {script.key('deleted')} left the selection {script.label}"),
        ("event", f"ConfigMap {script.key('replaced')} replaced"),
        ("relist", ""),
    ]


@pytest.mark.promise(name="no-needless-work")
async def test_a_burst_merges_into_at_most_two_signals_a_second_and_the_last_edit_is_seen(script):
    # `status` shows only the last ten passes, and on a slow machine the burst would cause more.
    script.declare(window=timedelta(seconds=3))
    await script.start()
    for number in range(100):
        await script.put(n=number)
        await asyncio.sleep(0.01)
    await script.saw({"n": "99"})

    async def all_counted():
        recent = (await script.status())["recent"]
        assert sum(cause["count"] for record in recent for cause in record["causes"]) == 100, recent
        return True

    await eventually(all_counted)
    times = [seconds(signal) for signal in await script.signals()]
    assert min(later - earlier for earlier, later in pairwise(times)) >= 0.45


@pytest.mark.slow
@pytest.mark.promise(name="no-needless-work")
async def test_signals_slow_down_while_no_worker_polls_and_the_last_edit_is_served_on_its_return(script):
    await script.start(worker=False)
    number = 0

    async def held_back():
        nonlocal number
        await script.put(n=(number := number + 1))
        times = [seconds(signal) for signal in await script.signals()]
        return any(later - earlier > 3 for earlier, later in pairwise(times))

    await eventually(held_back)
    await script.put(n="last")
    await script.start(watcher=False)
    await script.saw({"n": "last"})


@pytest.mark.promise(name="honest-status")
async def test_it_is_ready_only_after_its_first_lists(api, harness, script):
    held = api.hold(verb="list", resource="configmaps")
    async with await Kube.connect(api.kubeconfig) as connection:
        watcher = Watcher([script.controller], connection, harness.client, harness.instance)
        task = asyncio.create_task(watcher.run())
        await held.reached()
        assert watcher.problems() == ["watch on configmaps: not listed yet"]
        held.release()
        await eventually(lambda: not watcher.problems())
        task.cancel()
        await asyncio.wait([task])


def new_kind(script):
    kind = Kind(f"{script.label}.example.com/v1", "Late", "lates")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    crd = {
        "metadata": {"name": f"lates.{kind.group}"},
        "spec": {
            "group": kind.group,
            "scope": "Namespaced",
            "names": {"kind": "Late", "plural": "lates"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }
    return kind, crd


@pytest.mark.slow
async def test_an_object_nested_too_deeply_to_parse_hides_no_other(stack, kube, script):
    kind, crd = new_kind(script)
    await kube.create(CRD, crd)
    await asyncio.to_thread(stack.kubectl, "wait", "--for=condition=Established", f"crd/lates.{kind.group}")
    for name, depth in (("plain", 1), ("deep", 300), ("deeper", 1500)):
        body = json.dumps(
            {"apiVersion": kind.api_version, "kind": "Late", "metadata": {"name": name}, "spec": "?"}
        )
        body = body.replace('"?"', '{"a]":' * depth + '"\\"{"' + "}" * depth)
        path = f"/apis/{kind.api_version}/namespaces/{script.namespace}/lates"
        await asyncio.to_thread(stack.kubectl, "create", "--raw", path, "-f", "-", input=body)
    script.declare(watches=[Watch(kind, fields=["spec"])])
    await script.start()
    await eventually(lambda: len(script.passes) == 3)
    await kube.delete(CRD, crd["metadata"]["name"])


@pytest.mark.slow
@pytest.mark.promise(name="every-change")
async def test_a_missing_crd_idles_its_controller_alone_until_it_is_installed_and_again_after_its_removal(
    kube, harness, script
):
    kind, crd = new_kind(script)
    relaxed = script.declare("relaxed", watches=[script.watch(), Watch(kind, optional=True)])
    strict = script.declare("strict", watches=[script.watch(), Watch(kind)])
    with capture_logs() as logs:

        def idle():
            return [(line["controller"], line["kinds"]) for line in logs if "is idle" in line["event"]]

        await harness.start(relaxed, strict)
        for round, name in enumerate(("a", "b"), 1):
            await eventually(lambda round=round: idle() == [("strict", ["Late"])] * round)
            await script.put(name)
            await eventually(lambda name=name: harness.status(relaxed, script.key(name)))
            assert not await harness.status(strict, script.key(name))
            await kube.create(CRD, crd)
            await script.status(name)
            await kube.delete(CRD, crd["metadata"]["name"])
