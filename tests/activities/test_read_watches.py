import asyncio
from contextlib import closing

import pytest
from structlog.testing import capture_logs

from longwatch.activities.cached_lists import CachedLists
from longwatch.activities.read_watches import ReadWatches
from longwatch.activities.shared_watches import NARROW_WATCHES, SharedWatches
from longwatch.kube import CONFIG_MAP, POD, Kube
from longwatch.testing import eventually
from tests.kube.objects import config_maps, observed

READS = {
    "get": lambda kube, namespace: kube.get(CONFIG_MAP, "a", namespace),
    "list": lambda kube, namespace: kube.list(CONFIG_MAP, namespace, fields={"metadata.name": "a"}),
    "cached list": lambda kube, namespace: kube.list(CONFIG_MAP, namespace, cached=True),
}


@pytest.fixture
async def proxied(api):
    async with await Kube.connect(api.kubeconfig) as kube:
        yield kube


@pytest.fixture
async def shared(proxied):
    shared = SharedWatches(proxied)
    running = asyncio.create_task(shared.run())
    await asyncio.sleep(0)
    yield shared
    running.cancel()
    await asyncio.wait([running])


@pytest.fixture
def watches(shared):
    with closing(ReadWatches(shared)) as watches:
        yield watches


async def reads_of(kube, namespace, verb):
    view, _, reads = observed(kube)
    await READS[verb](view, namespace)
    return reads


@pytest.mark.parametrize("verb", READS)
@pytest.mark.promise(name="no-needless-work")
async def test_a_change_between_the_read_and_the_watch_is_seen_without_a_list(
    api, kube, namespace, watches, verb
):
    await config_maps(kube, namespace, "a")
    reads = await reads_of(kube, namespace, verb)
    await kube.delete(CONFIG_MAP, "a", namespace)
    watches.follow(reads)
    await eventually(watches.changed.is_set)
    assert not api.seen(verb="list")


@pytest.mark.parametrize("verb", READS)
async def test_a_wait_does_not_look_again_until_something_changes(api, kube, namespace, watches, verb):
    await config_maps(kube, namespace, "a")
    await eventually(lambda: READS[verb](kube, namespace))
    watches.follow(await reads_of(kube, namespace, verb))
    await eventually(lambda: api.seen(verb="watch"))
    await asyncio.sleep(0.2)
    assert not watches.changed.is_set()
    await kube.patch(CONFIG_MAP, "a", namespace, {"data": {"edited": "yes"}})
    await eventually(watches.changed.is_set)


@pytest.mark.promise(name="no-needless-work")
async def test_a_wait_looks_again_until_a_cached_list_has_the_change_that_woke_it(kube, namespace, watches):
    stale = await reads_of(kube, namespace, "cached list")
    watches.follow(stale)
    await config_maps(kube, namespace, "a")
    await eventually(watches.changed.is_set)

    watches.changed.clear()
    watches.follow(stale)
    assert watches.changed.is_set()

    await eventually(lambda: READS["cached list"](kube, namespace))
    watches.changed.clear()
    watches.follow(await reads_of(kube, namespace, "cached list"))
    assert not watches.changed.is_set()


async def test_an_old_object_is_not_taken_for_a_stale_answer(kube, namespace, watches):
    await config_maps(kube, namespace, "a")
    await eventually(lambda: READS["cached list"](kube, namespace))
    watches.follow(await reads_of(kube, namespace, "cached list"))
    await config_maps(kube, namespace, "b")
    await eventually(watches.changed.is_set)
    watches.changed.clear()
    watches.follow(await reads_of(kube, namespace, "get"))
    assert not watches.changed.is_set()


async def test_an_object_that_appears_between_the_read_and_the_watch_is_seen(kube, namespace, watches):
    reads = await reads_of(kube, namespace, "get")
    await config_maps(kube, namespace, "a")
    watches.follow(reads)
    await eventually(watches.changed.is_set)


async def test_an_object_that_is_too_old_to_watch_from_is_listed_with_no_warning(
    api, kube, namespace, watches
):
    await config_maps(kube, namespace, "a")
    api.fail(410, verb="watch")
    with capture_logs() as logs:
        watches.follow(await reads_of(kube, namespace, "get"))
        await eventually(watches.changed.is_set)
    assert api.seen(verb="list")
    assert not [line for line in logs if line["log_level"] == "warning"]


async def many_waits(kube, shared, read, count=100):
    """Waits on `read(kube, number)` for each number, which have all looked again since their watch began."""
    waits = [ReadWatches(shared) for _ in range(count)]

    async def look(number):
        view, _, reads = observed(kube)
        waits[number].changed.clear()
        await read(view, number)
        waits[number].follow(reads)

    await asyncio.gather(*map(look, range(count)))
    await eventually(lambda: all(each.changed.is_set() for each in waits))
    await asyncio.gather(*map(look, range(count)))
    assert not woken(waits)
    return waits


def woken(waits):
    return [number for number, each in enumerate(waits) if each.changed.is_set()]


async def test_a_hundred_waits_share_one_watch_and_only_the_one_that_is_concerned_wakes(
    api, kube, namespace, shared
):
    waits = await many_waits(
        kube, shared, lambda view, number: view.list(POD, namespace, fields={"spec.nodeName": f"n{number}"})
    )
    spec = {"nodeName": "n42", "containers": [{"name": "main", "image": "example.invalid/web"}]}
    await kube.create(POD, {"metadata": {"name": "web", "namespace": namespace}, "spec": spec})
    assert await eventually(lambda: woken(waits)) == [42]
    assert len(api.seen(verb="watch")) <= NARROW_WATCHES + 1


async def test_an_object_that_moves_between_selections_wakes_the_waits_of_both(kube, namespace, shared):
    await kube.create(
        CONFIG_MAP, {"metadata": {"name": "a", "namespace": namespace, "labels": {"team": "3"}}}
    )
    waits = await many_waits(
        kube, shared, lambda view, number: view.list(CONFIG_MAP, namespace, labels=f"team={number}"), 20
    )
    await kube.patch(CONFIG_MAP, "a", namespace, {"metadata": {"labels": {"team": "17"}}})
    assert await eventually(lambda: woken(waits)) == [3, 17]


async def test_a_change_before_a_wait_joins_a_watch_is_seen(kube, namespace, shared, watches):
    watches.follow(await reads_of(kube, namespace, "list"))
    reads = await reads_of(kube, namespace, "list")
    await config_maps(kube, namespace, "a")
    await eventually(watches.changed.is_set)
    late = ReadWatches(shared)
    late.follow(reads)
    assert late.changed.is_set()


async def test_a_repeated_cached_list_follows_the_cluster_with_no_request(
    api, kube, proxied, namespace, shared
):
    remembering = proxied._with_memory(CachedLists(shared))

    async def listed():
        found = await remembering.list(CONFIG_MAP, namespace, labels="team=a", cached=True)
        return {each["metadata"]["name"]: each.pop("data", None) for each in found}

    async def lists(wanted):
        return await listed() == wanted

    await listed()
    await eventually(lambda: api.seen(verb="watch"))
    for name in "xy":
        metadata = {"name": name, "namespace": namespace, "labels": {"team": "a"}}
        await kube.create(CONFIG_MAP, {"metadata": metadata, "data": {"v": "1"}})
    await eventually(lambda: lists({"x": {"v": "1"}, "y": {"v": "1"}}))
    await asyncio.sleep(0.2)
    requests = len(api.seen(verb="list"))
    await kube.patch(CONFIG_MAP, "x", namespace, {"data": {"v": "2"}})
    await kube.patch(CONFIG_MAP, "y", namespace, {"metadata": {"labels": {"team": "b"}}})
    await eventually(lambda: lists({"x": {"v": "2"}}))
    assert await lists({"x": {"v": "2"}}), "the caller's change reached the memory"
    assert len(api.seen(verb="list")) == requests
    await remembering.list(CONFIG_MAP, namespace, labels="team=a")
    assert len(api.seen(verb="list")) == requests + 1
