"""An operator. Each Website gets a Deployment, a Service, and an entry in its namespace's directory."""

from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from longwatch import Context, Controller, Done, Gone, Leftover, Outcome, Right, Settings, Watch
from longwatch.kube import (
    CONFIG_MAP,
    DEPLOYMENT,
    EVENT,
    SERVICE,
    Finalizer,
    Json,
    Kind,
    KindMissing,
    Kube,
    Model,
    Resource,
    key_of,
    owner_reference,
    parse,
    remove_finalizer,
    set_condition,
)

WEBSITE = Kind("example.com/v1", "Website", "websites")
FINALIZER = Finalizer(WEBSITE, "example.com/directory")
DIRECTORY = "websites"


class Spec(Model):
    image: str
    replicas: int = 1


class Status(Model):
    conditions: list[Json] | None = None


class Website(Resource):
    spec: Spec
    status: Status = Status()


async def reconcile(ctx: Context) -> Outcome:
    async def clean_up(_: Json) -> None:
        # Kubernetes collects the children. The directory is shared, so its entry is ours to remove.
        await set_directory_entry(ctx, None)

    site = await FINALIZER.get(ctx.kube, ctx.name, ctx.namespace, clean_up=clean_up, model=Website)
    if not site:
        return Gone()

    deployment = await ensure_child(ctx, site, DEPLOYMENT, deployment_spec(site))
    service = await ensure_child(ctx, site, SERVICE, {"selector": labels(site), "ports": [{"port": 80}]})
    if deployment and service:
        await set_directory_entry(ctx, f"http://{ctx.name}.{ctx.namespace}.svc")
        await report(ctx, site, *readiness(site, deployment))
    else:
        await report(ctx, site, False, "NameTaken", "a Deployment or Service of this name is not ours")
    return Done()


async def ensure_child(ctx: Context, site: Website, kind: Kind, spec: Json) -> Json | None:
    """The child, written only if it differs. None if someone else's object has its name."""
    metadata = {"name": ctx.name, "namespace": ctx.namespace, "ownerReferences": [owner_reference(site)]}
    child = await ctx.kube.get(kind, ctx.name, ctx.namespace)
    if child:
        owners = parse(Resource, child).metadata.owner_references
        if not any(owner.uid == site.metadata.uid for owner in owners):
            await ctx.fault(site, "NameTaken", f"{kind.name} {ctx.name} does not belong to this Website")
            return None
        metadata["uid"] = child["metadata"]["uid"]
    return await ctx.kube.apply(kind, {"metadata": metadata, "spec": spec}, only_if_changed=True)


async def set_directory_entry(ctx: Context, url: str | None) -> None:
    directory = await ctx.kube.get(CONFIG_MAP, DIRECTORY, ctx.namespace)
    if (directory or {}).get("data", {}).get(ctx.name) == url:
        return
    if directory:
        await ctx.kube.patch(CONFIG_MAP, DIRECTORY, ctx.namespace, {"data": {ctx.name: url}})
    else:
        metadata = {"name": DIRECTORY, "namespace": ctx.namespace}
        await ctx.kube.create(CONFIG_MAP, {"metadata": metadata, "data": {ctx.name: url}})


async def report(ctx: Context, site: Website, ready: bool, reason: str, message: str) -> None:
    old, generation = site.status.conditions, site.metadata.generation
    new = set_condition(
        old, "Ready", ready, reason, message, now=datetime.now(UTC), observed_generation=generation
    )
    if new != old:
        patch, version = {"status": {"conditions": new}}, site.metadata.resource_version
        written = await ctx.kube.patch(
            WEBSITE, ctx.name, ctx.namespace, patch, subresource="status", resource_version=version
        )
        if ready:
            await ctx.kube.post_event(written, reason, message)


def readiness(site: Website, deployment: Json) -> tuple[bool, str, str]:
    status, wanted = deployment.get("status", {}), site.spec.replicas
    current = status.get("observedGeneration") == deployment["metadata"]["generation"]
    counts = [status.get(count, 0) for count in ("replicas", "updatedReplicas", "availableReplicas")]
    if current and counts == [wanted] * 3:
        return True, "Serving", f"replicas of {site.spec.image}: {wanted}"
    return False, "RollingOut", f"waiting for {site.spec.image}"


def labels(site: Website) -> Json:
    return {"example.com/website": site.metadata.name}


def deployment_spec(site: Website) -> Json:
    pod = {"containers": [{"name": "web", "image": site.spec.image}]}
    return {
        "replicas": site.spec.replicas,
        "selector": {"matchLabels": labels(site)},
        "template": {"metadata": {"labels": labels(site)}, "spec": pod},
    }


async def leftovers(kube: Kube, settings: Settings) -> AsyncIterator[Leftover]:
    with suppress(KindMissing):
        for site in filter(FINALIZER.is_on, await kube.list(WEBSITE)):
            undo = partial(remove_finalizer, kube, WEBSITE, site, FINALIZER.name)
            yield Leftover(f"Website {key_of(site)}: remove the finalizer", undo)


controller = Controller(
    "website",
    watches=[
        Watch(WEBSITE, fields=["spec"]),
        Watch(DEPLOYMENT, owner=WEBSITE),
        Watch(SERVICE, owner=WEBSITE),
    ],
    reconcile=reconcile,
    leftovers=leftovers,
    rights=[
        Right(WEBSITE, "get patch"),
        Right(WEBSITE, "patch", subresource="status"),
        Right(DEPLOYMENT, "get create patch"),
        Right(SERVICE, "get create patch"),
        Right(CONFIG_MAP, "get create patch"),
        Right(EVENT, "create patch"),
    ],
)
