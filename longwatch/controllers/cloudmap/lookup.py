"""Finds the Cloud Map service that a VirtualNode names. One account can have two namespaces of one name."""

from dataclasses import dataclass, field

from longwatch.controllers.cloudmap.aws import CloudMap
from longwatch.controllers.cloudmap.rules.instances import Owner, Service, created_by, possibly_owned
from longwatch.controllers.cloudmap.rules.objects import SERVICE_ARN, Registration
from longwatch.kube import Json


@dataclass(frozen=True)
class Found:
    """Every namespace that has the wanted name, and the service if there is one that is clearly meant."""

    namespaces: list[Json] = field(default_factory=list)
    service: Service | None = None


async def find_service(aws: CloudMap, owner: Owner, registrations: list[Registration]) -> Found:
    """Prefer the service in the ARN annotation, then the only one of its name, then one already in use."""
    node, names = owner.node, registrations[-1]
    namespaces = await aws.namespaces(names.namespace)
    arn = node.metadata.annotations.get(SERVICE_ARN, "")
    if annotated := await aws.service_by_arn(arn, namespaces, names.service):
        return Found(namespaces, annotated)
    services = [found for each in namespaces if (found := await aws.service(each, names.service))]
    if len(services) > 1:
        services = [
            service
            for service in services
            if created_by(service, node) or possibly_owned(await aws.instances(service), owner, registrations)
        ]
    return Found(namespaces, services[0] if services else None)
