"""Makes the cluster serve a chosen set of a CRD's versions for the length of a test."""

from contextlib import asynccontextmanager
from dataclasses import replace

from longwatch.kube import KindMissing
from longwatch.local.definitions import OWN_CRDS, read_crds
from longwatch.testing import eventually
from tests.kube.objects import CRD


@asynccontextmanager
async def serving(kube, kind, *versions):
    """Serve only these versions, as Longwatch's own CRD defines them. With none, the kind is not served."""
    name = f"{kind.plural}.{kind.group}"
    before = (await kube.get(CRD, name))["spec"]["versions"]
    [own] = (crd["spec"]["versions"] for crd in read_crds(OWN_CRDS) if crd["metadata"]["name"] == name)

    async def is_served(version):
        try:
            await kube.list(replace(kind, api_version=f"{kind.group}/{version['name']}"))
        except KindMissing:
            return False
        return True

    async def switch_to(wanted):
        async def in_effect():
            served = {version["name"] for version in own if await is_served(version)}
            return served == {version["name"] for version in wanted if version["served"]}

        await kube.patch(CRD, name, None, {"spec": {"versions": wanted}})
        await eventually(in_effect)

    try:
        await switch_to([version | {"served": version["name"] in versions} for version in own])
        yield
    finally:
        await switch_to(before)
