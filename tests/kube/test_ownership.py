import asyncio

import pytest

from longwatch.kube import (
    CONFIG_MAP,
    Conflict,
    Resource,
    add_finalizer,
    owner_reference,
    parse,
    remove_finalizer,
)
from longwatch.testing import eventually
from tests.kube.objects import config_maps, named

OURS, THEIRS = "longwatch.test/ours", "longwatch.test/theirs"


async def test_the_garbage_collector_follows_an_owner_reference(kube, namespace):
    [owner] = await config_maps(kube, namespace, "owner")
    child = named("child", namespace)
    child["metadata"]["ownerReferences"] = [owner_reference(parse(Resource, owner))]
    [stored] = (await kube.create(CONFIG_MAP, child))["metadata"]["ownerReferences"]
    assert (stored, stored["controller"], stored["blockOwnerDeletion"]) == (
        owner_reference(owner),
        True,
        True,
    )
    await kube.delete(CONFIG_MAP, "owner", namespace)

    async def collected():
        return await kube.list(CONFIG_MAP, namespace) == []

    await eventually(collected, timeout=90)
    with pytest.raises(ValueError, match="no apiVersion, kind, uid"):
        owner_reference(child)


async def test_writers_of_finalizers_never_drop_each_others(kube, namespace):
    [obj] = await config_maps(kube, namespace, "a")
    wanted = [f"longwatch.test/n{n}" for n in range(5)]
    await asyncio.gather(*(add_finalizer(kube, CONFIG_MAP, obj, finalizer) for finalizer in wanted))
    stale = await kube.get(CONFIG_MAP, "a", namespace, model=Resource)
    await add_finalizer(kube, CONFIG_MAP, stale, THEIRS)
    written = await remove_finalizer(kube, CONFIG_MAP, stale, wanted[0])
    assert sorted(written["metadata"]["finalizers"]) == [*wanted[1:], THEIRS]


async def test_a_finalizer_that_is_already_so_costs_no_request(kube, proxy, proxied, namespace):
    [obj] = await config_maps(kube, namespace, "a")
    obj = await add_finalizer(kube, CONFIG_MAP, obj, OURS)
    assert await add_finalizer(proxied, CONFIG_MAP, obj, OURS) is None
    assert await remove_finalizer(proxied, CONFIG_MAP, obj, THEIRS) is None
    assert proxy.requests == []


async def test_a_successor_under_the_same_name_is_left_alone(kube, namespace):
    [old] = await config_maps(kube, namespace, "a")
    old = await add_finalizer(kube, CONFIG_MAP, old, OURS)
    await kube.delete(CONFIG_MAP, "a", namespace)
    await remove_finalizer(kube, CONFIG_MAP, old, OURS)
    assert await remove_finalizer(kube, CONFIG_MAP, old, OURS) is None
    [new] = await config_maps(kube, namespace, "a")
    await add_finalizer(kube, CONFIG_MAP, new, OURS)
    assert await remove_finalizer(kube, CONFIG_MAP, old, OURS) is None
    with pytest.raises(Conflict):
        await add_finalizer(kube, CONFIG_MAP, old, THEIRS)
    assert (await kube.get(CONFIG_MAP, "a", namespace))["metadata"]["finalizers"] == [OURS]
