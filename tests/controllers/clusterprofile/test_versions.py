"""ClusterProfile v1alpha2 where the hub serves it, and v1alpha1 elsewhere."""

import pytest

from longwatch.controllers.clusterprofile.rules import CLUSTER, PROFILE, PROFILE_V1ALPHA2
from longwatch.testing import eventually
from tests.controllers.clusterprofile.hub import HEALTHY, profile
from tests.controllers.clusterprofile.waits import (
    clusterprofile,
    hub,  # noqa: F401
)
from tests.controllers.served import serving

# ruff: noqa: F811


@pytest.mark.parametrize("versions", [("v1alpha1",), ("v1alpha2",), ("v1alpha1", "v1alpha2")], ids="+".join)
async def test_every_write_uses_the_newest_version_that_is_served(
    api, kube, harness, hub, namespace, versions
):
    kind = PROFILE_V1ALPHA2 if "v1alpha2" in versions else PROFILE

    async def filled():
        found = await kube.get(kind, "a", namespace)
        return found and "status" in found and found

    async def emptied():
        return not await kube.list(kind, namespace)

    async with serving(kube, PROFILE, *versions):
        await hub.bind_prod("a", status=HEALTHY)
        await harness.start(clusterprofile, kubeconfig=api.kubeconfig, namespaces=[namespace])
        await eventually(filled)
        await harness.settled(clusterprofile, namespace)
        await kube.delete(kind, "a", namespace)
        await eventually(filled)
        await kube.delete(CLUSTER, "a")
        await eventually(emptied)
        await harness.stop()
    assert {(write.verb, write.path.split("/")[3]) for write in api.writes} == {
        (verb, kind.version) for verb in ("create", "patch", "delete")
    }


async def test_v1alpha2_costs_no_credential_provider_and_a_repeated_claim_blocks_nothing(
    kube, harness, hub, namespace
):
    providers = [{"name": "token", "cluster": {"server": "https://a.example"}}]
    claims = [{"name": "region", "value": "east"}, {"name": "region", "value": "west"}]
    async with serving(kube, PROFILE, "v1alpha1", "v1alpha2"):
        await hub.bind_prod("old", "new", status={"clusterClaims": claims})
        await hub.add(PROFILE, profile("old") | {"status": {"credentialProviders": providers}})
        await harness.start(clusterprofile, watcher=False)
        status = await harness.settled(clusterprofile, namespace)
        assert {fault["reason"] for fault in status["faults"]} == {"RepeatedClaim"}
        assert (await hub.profile("new"))["status"] == {"properties": claims[:1]}
        assert (await hub.profile("old"))["status"] == {
            "properties": claims[:1],
            "credentialProviders": providers,
        }
