import asyncio

import pytest

from longwatch.kube import (
    CONFIG_MAP,
    Conflict,
    Finalizer,
    Resource,
    Unreadable,
    add_finalizer,
    is_terminating,
    owner_reference,
    parse,
    remove_finalizer,
)
from longwatch.testing import eventually
from tests.kube.objects import config_maps, named, observed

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


async def test_a_foreground_deletion_waits_for_what_the_object_owns(kube, namespace):
    [owner] = await config_maps(kube, namespace, "owner")
    child = named("child", namespace)
    child["metadata"] |= {"ownerReferences": [owner_reference(owner)], "finalizers": [THEIRS]}
    await kube.create(CONFIG_MAP, child)
    assert await kube.delete(CONFIG_MAP, "owner", namespace, foreground=True)

    async def child_is_terminating():
        return is_terminating(await kube.get(CONFIG_MAP, "child", namespace))

    await eventually(child_is_terminating, timeout=90)
    assert (await kube.get(CONFIG_MAP, "owner", namespace))["metadata"]["finalizers"] == [
        "foregroundDeletion"
    ]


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


class Sized(Resource):
    data: dict[str, int]


@pytest.mark.promise(name="clean-up")
async def test_a_finalizer_holds_an_object_until_its_clean_up_succeeds(kube, namespace):
    finalizer, cleaned = Finalizer(CONFIG_MAP, OURS), []

    async def clean_up(obj):
        cleaned.append(obj["data"])
        if len(cleaned) == 1:
            raise RuntimeError("not yet")

    def get(client=kube):
        return finalizer.get(client, "a", namespace, clean_up=clean_up, model=Sized)

    assert await get() is None
    created = await kube.create(CONFIG_MAP, named("a", namespace, data={"size": "1"}))
    await add_finalizer(kube, CONFIG_MAP, created, THEIRS)
    assert finalizer.is_on(await get(observed(kube, send=False)[0]))
    assert not finalizer.is_on(await kube.get(CONFIG_MAP, "a", namespace))
    view, writes, _ = observed(kube)
    assert [(await get(view)).metadata.finalizers for _ in range(2)] == [[THEIRS, OURS]] * 2
    assert (len(writes), cleaned) == (1, [])

    # An object that no longer fits the model can still be deleted.
    await kube.patch(CONFIG_MAP, "a", namespace, {"data": {"size": "large"}})
    with pytest.raises(Unreadable):
        await get()
    await kube.delete(CONFIG_MAP, "a", namespace)
    with pytest.raises(RuntimeError):
        await get()
    assert [await get(), await get()] == [None, None]
    assert cleaned == [{"size": "large"}] * 2
    assert (await kube.get(CONFIG_MAP, "a", namespace))["metadata"]["finalizers"] == [THEIRS]


async def test_an_object_deleted_before_it_gets_the_finalizer_needs_no_clean_up(
    kube, proxy, proxied, namespace
):
    for obj in await config_maps(kube, namespace, "gone", "terminating"):
        name = obj["metadata"]["name"]
        if name == "terminating":
            await add_finalizer(kube, CONFIG_MAP, obj, THEIRS)
        proxy.call(lambda request: kube.delete(CONFIG_MAP, request.name, namespace), verb="patch")
        assert await Finalizer(CONFIG_MAP, OURS).get(proxied, name, namespace, clean_up=pytest.fail) is None


def test_a_finalizers_patch_keeps_the_others_and_names_the_version_that_was_read():
    finalizer, read = Finalizer(CONFIG_MAP, OURS), {"uid": "u", "resourceVersion": "7"}
    without = {"metadata": {**read, "finalizers": [THEIRS]}}
    with_ours = {"metadata": {**read, "finalizers": [THEIRS, OURS]}}
    assert finalizer.patch(without, present=True) == with_ours
    assert finalizer.patch(parse(Resource, with_ours), present=False) == without
    assert [finalizer.patch(without, present=False), finalizer.patch(with_ours, present=True)] == [None, None]
    with pytest.raises(ValueError, match="no uid"):
        finalizer.patch({"metadata": {"name": "a"}}, present=True)
