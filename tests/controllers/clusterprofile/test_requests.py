"""The requests that the clusterprofile controller sends, and what happens between and to them."""

import pytest

from longwatch.controllers.clusterprofile import rules
from longwatch.controllers.clusterprofile.rules import CLUSTER, MEMBER_LABEL, PROFILE
from longwatch.testing import eventually
from tests.controllers.clusterprofile.hub import HEALTHY, PROD, cluster, condition, profile
from tests.controllers.clusterprofile.waits import (
    clusterprofile,
    holds,
    hub,  # noqa: F401
    profile_when,
    quiet,
)

# ruff: noqa: F811


@pytest.fixture
async def one_pass(api, harness, namespace):
    """Runs a pass and returns its record. There is no watcher, so nothing else runs one."""
    await harness.start(clusterprofile, watcher=False, kubeconfig=api.kubeconfig)

    async def run():
        api.requests.clear()
        status = await harness.reconcile(clusterprofile, namespace)
        return status["recent"][0]

    return run


def writes(api):
    return [(request.verb, request.resource) for request in api.writes]


async def test_every_create_precedes_every_status_write_across_batches(api, hub, one_pass, monkeypatch):
    monkeypatch.setattr(rules, "batch_limit", lambda tasks: 5)
    await hub.bind_prod(*(f"c{number}" for number in range(12)), status=HEALTHY)
    await hub.add(PROFILE, profile("a-stale-one"))
    assert (await one_pass())["outcome"] == "done"
    assert writes(api) == [
        *[("create", "clusterprofiles")] * 12,
        ("delete", "clusterprofiles"),
        *[("patch", "clusterprofiles/status")] * 12,
    ]


@pytest.mark.promise(name="no-needless-work")
async def test_a_settled_pass_is_five_reads_and_a_status_change_is_one_write(api, hub, one_pass):
    await hub.bind_prod(*(f"c{number}" for number in range(20)), status=HEALTHY)
    await one_pass()
    await one_pass()
    # A hub that serves only v1alpha1 also answers the question about v1alpha2, with 404.
    assert (len([read for read in api.reads if read.status != 404]), api.writes) == (5, [])
    assert api.seen(resource="managedclusters")[0].query["labelSelector"] == f"{MEMBER_LABEL}=prod"

    await hub.set_status(CLUSTER, "c7", {"version": {"kubernetes": "v1.31.0"}})
    await one_pass()
    [write] = api.writes
    assert (write.name, write.json["status"]) == ("c7", {"version": {"kubernetes": "v1.31.0"}})
    again = [read for read in api.reads if read.status != 404][5:]
    assert {read.resource for read in again} == {"managedclusters", "clusterprofiles"}
    assert {read.query.get("fieldSelector") for read in again} == {"metadata.name=c7"}
    assert len({read.path for read in again}) == len(again)


@pytest.mark.slow
async def test_an_event_is_served_from_the_cache_only_for_updates_and_only_without_faults(
    api, harness, hub, namespace
):
    async def lists_around_the_write(change):
        """Whether each list of the set's clusters was cached, before the write and after it."""
        await quiet(harness, namespace)
        api.requests.clear()
        await change
        await eventually(lambda: api.writes)
        await quiet(harness, namespace)
        at = api.requests.index(api.writes[0])
        return [
            [r.query.get("resourceVersion") == "0" for r in part if "labelSelector" in r.query]
            for part in (api.requests[:at], api.requests[at:])
        ]

    def upgrade(version):
        return hub.set_status(CLUSTER, "a", {"version": {"kubernetes": version}})

    await hub.bind_prod("a", status=HEALTHY)
    await harness.start(clusterprofile, kubeconfig=api.kubeconfig, namespaces=[namespace])
    await profile_when(hub, "a", bool)
    before, after = await lists_around_the_write(upgrade("v2"))
    assert (before, after[-1]) == ([True], False)
    assert (await lists_around_the_write(hub.add(CLUSTER, cluster("b", PROD))))[0] == [True, False]

    await lists_around_the_write(hub.set_status(CLUSTER, "b", {"clusterClaims": [{"name": "no-value"}]}))
    before, after = await lists_around_the_write(upgrade("v3"))
    assert set(before + after) == {False}
    assert (await harness.status(clusterprofile, namespace))["state"] == "stalled"


@pytest.mark.parametrize("resource", ["managedclustersetbindings", "managedclustersets", "managedclusters"])
async def test_nothing_is_deleted_when_the_reasons_for_it_cannot_be_read_again(api, hub, one_pass, resource):
    await hub.bind_prod()
    await hub.add(PROFILE, profile("orphan"))
    api.fail(403, verb="list", resource=resource, skip=1, times=None)
    assert (await one_pass())["outcome"] == "failed"
    assert api.writes == []


@pytest.mark.promise(name="fresh-writes")
async def test_a_cluster_that_returns_after_the_plan_keeps_its_profile(api, hub, one_pass):
    await hub.bind_prod("a")
    await one_pass()
    await hub.relabel(CLUSTER, "a", {MEMBER_LABEL: "dev"})
    api.call(lambda _: hub.relabel(CLUSTER, "a", PROD), resource="managedclustersetbindings", skip=1)
    assert (await one_pass())["outcome"] == "done"
    assert len(api.seen(resource="managedclustersetbindings")) == 2
    assert api.writes == []


@pytest.mark.promise(name="fresh-writes")
async def test_a_profile_replaced_just_before_its_deletion_survives(api, kube, hub, one_pass, namespace):
    async def replace(_):
        await kube.delete(PROFILE, "a", namespace)
        await hub.add(PROFILE, profile("a", "rival"))

    await hub.add(PROFILE, profile("a"))
    api.call(replace, verb="delete")
    assert (await one_pass())["outcome"] == "gone"
    assert await hub.names() == ["a"]


@pytest.mark.parametrize(("manager", "outcome"), [(rules.MANAGER, "done"), ("rival", "stalled")])
async def test_a_name_taken_just_before_the_create_is_no_failure(api, hub, one_pass, manager, outcome):
    await hub.bind_prod("a", status=HEALTHY)
    api.call(lambda _: hub.add(PROFILE, profile("a", manager)), verb="create", resource="clusterprofiles")
    assert (await one_pass())["outcome"] == outcome
    assert ("status" in await hub.profile("a")) is (manager == rules.MANAGER)


async def test_a_condition_added_just_before_the_status_write_is_kept(api, hub, one_pass):
    await hub.bind_prod("a", status=HEALTHY)
    theirs = {"conditions": [condition("Theirs")]}
    api.call(lambda _: hub.set_status(PROFILE, "a", theirs), resource="clusterprofiles/status")
    assert (await one_pass())["outcome"] == "done"
    conditions = (await hub.profile("a"))["status"]["conditions"]
    assert [each["type"] for each in conditions] == ["Theirs", "ControlPlaneHealthy", "Joined"]


async def test_a_refused_write_stops_no_other_and_is_retried(api, hub, one_pass):
    await hub.bind_prod("refused", "new", "old", status=HEALTHY)
    await hub.add(PROFILE, profile("old"), profile("orphan"))
    api.fail(403, verb="create", where=lambda r: r.json["metadata"]["name"] == "refused", times=None)
    api.fail(422, resource="clusterprofiles/status", name="old", times=None)
    assert (await one_pass())["outcome"] == "failed"
    assert await hub.names() == ["new", "old"]
    assert "status" in await hub.profile("new")
    assert (await hub.profile("old"))["metadata"]["labels"][rules.SET_LABEL] == "prod"

    api.heal()
    for name in ("refused", "old"):
        await profile_when(hub, name, bool)


async def test_a_deletion_found_only_by_relisting_counts_like_any_other(api, kube, harness, hub, namespace):
    await hub.bind_prod("a")
    await hub.add(CLUSTER, cluster("b", PROD))
    await harness.start(clusterprofile, kubeconfig=api.kubeconfig)
    await holds(hub, "a", "b")
    await harness.settled(clusterprofile, namespace)

    api.silence_watches()
    await kube.delete(PROFILE, "a", namespace)
    await kube.delete(CLUSTER, "b")
    api.fail(410, verb="watch", times=4)
    api.cut_watches()
    await holds(hub, "a")
