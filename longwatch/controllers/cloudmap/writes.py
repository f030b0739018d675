"""The cloudmap controller's writes to Cloud Map."""

import random
import time
import uuid
from collections.abc import Awaitable, Callable
from functools import partial

from longwatch import Context
from longwatch.controllers.cloudmap.activities import record_names
from longwatch.controllers.cloudmap.aws import CloudMap, CloudMapError, Deferred, service_from
from longwatch.controllers.cloudmap.rules.instances import POD_NAME, Service, created_by
from longwatch.controllers.cloudmap.rules.objects import claim
from longwatch.controllers.cloudmap.rules.progress import (
    MOST_OPERATIONS,
    MOST_REPORTS,
    Health,
    Job,
    Operation,
    Progress,
    digest,
)
from longwatch.controllers.cloudmap.survey import Inventory, Site
from longwatch.kube import Json

_Write = Callable[[], Awaitable[None]]
_CONCURRENCY = 8


async def create_service(ctx: Context, request: Json) -> Service | None:
    """Create the service and return it. Returns None in `longwatch plan`."""
    aws = CloudMap(ctx)
    try:
        answer = await aws.write(f"create Cloud Map service {request['Name']}", "CreateService", **request)
    except CloudMapError as error:
        # Another VirtualNode that shares the service may have got there first.
        if error.code == "ServiceAlreadyExists" and (
            found := await aws.service(_namespace_in(request), request["Name"])
        ):
            return found
        raise
    return service_from(answer["Service"]) if answer else None


async def sync_instances(ctx: Context, job: Job) -> Progress:
    """Read everything again, and start the writes that are still needed.

    The instances' attributes are worked out here and not in the plan, which keeps them out of the history.
    """
    recorded = job.imagine_service or (job.current and job.current.place in job.memory.services)
    survey = await _survey_again(ctx, job)
    if not survey:
        return Progress(job.memory, unfinished=True)
    if survey.home and not recorded:
        # The service has appeared since the plan, so the VirtualNode may not have its name on record yet.
        survey.home.register = {}
        survey.memory.in_doubt |= bool(survey.home.service)
    for failure in survey.failures:
        ctx.report_error(failure)
    reports: list[_Write] = []
    changes: list[_Write] = []
    for site in survey.sites.values():
        if service := site.service:
            reports += [partial(_report, survey, site, service, address) for address in site.report]
            changes += [
                partial(_change, survey, site, service, a) for a in (*site.deregister, *site.register)
            ]
    room = MOST_OPERATIONS - len(survey.memory.operations)
    chosen = _at_most(MOST_REPORTS, reports) + _at_most(room, changes)
    put_off: list[_Write] = []

    async def attempt(write: _Write) -> None:
        try:
            await write()
        except Deferred:
            put_off.append(write)

    done = await ctx.each(chosen, attempt, concurrency=_CONCURRENCY)
    survey.memory.reports = dict(list(survey.memory.reports.items())[-MOST_REPORTS:])
    return Progress(
        survey.memory,
        # If nothing was chosen, this read disagrees with the plan's. Either may be stale, so check again.
        unfinished=not chosen or bool(put_off) or len(chosen) < len(reports + changes),
        failed=bool(survey.failures) or len(done) < len(chosen),
    )


async def release_services(ctx: Context, job: Job) -> bool:
    """Drop the registrations that have no instances left, and delete our empty services. True if all went."""
    survey = await _survey_again(ctx, job)
    if not survey:
        return False
    remaining = [each for site in survey.sites.values() for each in survey.remaining(site)]

    async def release(site: Site) -> None:
        # A service that still has instances is in use by others, and stays.
        if site.service and not site.instances and created_by(site.service, survey.node):
            try:
                await survey.aws.write(
                    f"delete Cloud Map service {site.place}", "DeleteService", Id=site.service.reference
                )
            except CloudMapError as error:
                if error.code != "ServiceNotFound":
                    remaining.extend(site.registrations)
                    raise

    await ctx.each(
        [s for s in survey.sites.values() if s is not survey.home and not survey.remaining(s)], release
    )
    kept = [each for each in survey.registrations if each in remaining]
    if names := claim(survey.node, kept, marked=not survey.adopting):
        await record_names(ctx, names)
    return not remaining and not survey.current


def _namespace_in(request: Json) -> Json:
    """The namespace of a CreateService request, in the form that ListNamespaces gives."""
    reference = request["NamespaceId"]
    namespace = {
        "Id": reference.rpartition("/")[2],
        "Type": "DNS_PRIVATE" if "DnsConfig" in request else "HTTP",
    }
    if reference.startswith("arn:"):
        namespace |= {"Arn": reference, "ResourceOwner": reference.split(":")[4]}
    return namespace


async def _survey_again(ctx: Context, job: Job) -> Inventory | None:
    """A fresh survey, or None if the VirtualNode no longer has the names that this pass recorded."""
    survey = await Inventory.read(ctx, job.memory, thorough=job.thorough, imagine_service=job.imagine_service)
    if survey and survey.understood and (survey.node.metadata.uid, survey.current) == (job.uid, job.current):
        return survey
    return None


async def _change(survey: Inventory, site: Site, service: Service, address: str) -> None:
    memory, wanted = survey.memory, site.register.get(address)
    request: Json = {"ServiceId": service.reference, "InstanceId": address}
    if wanted:
        action, description = "RegisterInstance", f"register {address} ({wanted[POD_NAME]}) at {site.place}"
        # Chosen here, so that every attempt carries the same idempotency token.
        request |= {"Attributes": wanted, "CreatorRequestId": str(uuid.uuid4())}
    else:
        action, description = "DeregisterInstance", f"deregister {address} from {site.place}"
    try:
        answer = await survey.aws.write(description, action, **request)
    except CloudMapError as error:
        # Either way there may be an operation whose id we do not have.
        memory.in_doubt |= error.transient or error.code == "DuplicateRequest"
        if error.code in ("DuplicateRequest", "InstanceNotFound"):
            raise Deferred(str(error)) from None
        raise
    if answer:
        update = bool(wanted) and address in site.instances
        memory.operations.append(
            Operation(answer["OperationId"], service.id, address, digest(wanted), update)
        )
        # Registering can reset the instance's health to its initial value.
        memory.reports.pop(address, None)


async def _report(survey: Inventory, site: Site, service: Service, address: str) -> None:
    status = "HEALTHY" if site.report[address] else "UNHEALTHY"
    survey.memory.reports.pop(address, None)
    try:
        await survey.aws.write(
            f"report {address} as {status} at {site.place}",
            "UpdateInstanceCustomHealthStatus",
            ServiceId=service.reference,
            InstanceId=address,
            Status=status,
        )
    except CloudMapError as error:
        if error.code == "InstanceNotFound":  # A new instance has no health for a moment.
            raise Deferred(str(error)) from None
        raise
    if address not in site.register:
        survey.memory.reports[address] = Health(site.report[address], time.time())


def _at_most(limit: int, writes: list[_Write]) -> list[_Write]:
    """A random sample of the writes, so that those which always fail cannot crowd out the rest."""
    return writes if len(writes) <= limit else random.sample(writes, limit)
