import asyncio
from contextlib import closing

import pytest
from structlog.testing import capture_logs

from longwatch.activities.read_watches import ReadWatches
from longwatch.kube import CONFIG_MAP, Kube
from longwatch.testing import eventually
from tests.kube.objects import config_maps, observed

READS = {
    "get": lambda kube, namespace: kube.get(CONFIG_MAP, "a", namespace),
    "list": lambda kube, namespace: kube.list(CONFIG_MAP, namespace, fields={"metadata.name": "a"}),
    "cached list": lambda kube, namespace: kube.list(CONFIG_MAP, namespace, cached=True),
}


@pytest.fixture
async def watches(api):
    async with await Kube.connect(api.kubeconfig) as kube:
        with closing(ReadWatches(kube)) as watches:
            yield watches


async def reads_of(kube, namespace, verb):
    view, _, reads = observed(kube)
    await READS[verb](view, namespace)
    return reads


@pytest.mark.parametrize("verb", READS)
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
