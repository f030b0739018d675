"""The cloudmap controller's writes to Cloud Map."""

import random
import time
import uuid
from collections.abc import Awaitable, Callable
from functools import partial

from longwatch import Context
from longwatch.activities.cloudmap import record_names
from longwatch.activities.cloudmap_aws import CloudMap, CloudMapError, Deferred, service_from
from longwatch.activities.cloudmap_survey import Site, Survey
from longwatch.kube import Json
from longwatch.rules.cloudmap import claim
from longwatch.rules.cloudmap_instances import POD_NAME, Service, created_by
from longwatch.rules.cloudmap_progress import (
    MOST_OPERATIONS,
    MOST_REPORTS,
    Health,
    Job,
    Operation,
    Progress,
    digest,
)

_Write = Callable[[], Awaitable[None]]
_CONCURRENCY = 8


async def create_service(ctx: Context, request: Json) -> Service | None:
    """None in `longwatch plan`."""
    aws = CloudMap(ctx)
    try:
        answer = await aws.write(f"create Cloud Map service {request['Name']}", "CreateService", **request)
    except CloudMapError as error:
        # Another VirtualNode that shares the service may have got there first.
        if error.code == "ServiceAlreadyExists" and (
            found := await aws.service(request["NamespaceId"], request["Name"])
        ):
            return found
        raise
    return service_from(answer["Service"]) if answer else None


async def sync_instances(ctx: Context, job: Job) -> Progress:
    """Start what a fresh look calls for. Attributes are worked out here, so no history holds them."""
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
        # With nothing chosen this look disagrees with the plan's, and either may be the one that is behind.
        unfinished=not chosen or bool(put_off) or len(chosen) < len(reports + changes),
        failed=bool(survey.failures) or len(done) < len(chosen),
    )


async def release_services(ctx: Context, job: Job) -> bool:
    """Let go of the registrations that have nothing left in Cloud Map. True if those were the last."""
    survey = await _survey_again(ctx, job)
    if not survey:
        return False
    remaining = [each for site in survey.sites.values() for each in survey.remaining(site)]

    async def release(site: Site) -> None:
        # A service that still has instances is in use by others, and stays.
        if site.service and not site.instances and created_by(site.service, survey.node):
            try:
                await survey.aws.write(
                    f"delete Cloud Map service {site.place}", "DeleteService", Id=site.service.id
                )
            except CloudMapError as error:
                if error.code != "ServiceNotFound":
                    remaining.extend(site.registrations)
                    raise

    await ctx.each(
        [s for s in survey.sites.values() if s is not survey.home and not survey.remaining(s)], release
    )
    if names := claim(survey.node, [each for each in survey.registrations if each in remaining]):
        await record_names(ctx, names)
    return not remaining and not survey.current


async def _survey_again(ctx: Context, job: Job) -> Survey | None:
    """None if the VirtualNode no longer has the names that this pass recorded."""
    survey = await Survey.read(ctx, job.memory, thorough=job.thorough, imagine_service=job.imagine_service)
    if survey and survey.understood and (survey.node.metadata.uid, survey.current) == (job.uid, job.current):
        return survey
    return None


async def _change(survey: Survey, site: Site, service: Service, address: str) -> None:
    memory, wanted = survey.memory, site.register.get(address)
    request: Json = {"ServiceId": service.id, "InstanceId": address}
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
        memory.in_doubt |= error.passing or error.code == "DuplicateRequest"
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


async def _report(survey: Survey, site: Site, service: Service, address: str) -> None:
    status = "HEALTHY" if site.report[address] else "UNHEALTHY"
    survey.memory.reports.pop(address, None)
    try:
        await survey.aws.write(
            f"report {address} as {status} at {site.place}",
            "UpdateInstanceCustomHealthStatus",
            ServiceId=service.id,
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
    """Chosen at random, so that writes which always fail cannot crowd out the rest."""
    return writes if len(writes) <= limit else random.sample(writes, limit)
