"""The order of the cloudmap controller's steps."""

from dataclasses import replace
from datetime import timedelta

from temporalio import workflow

from longwatch import Again, Done, Gone, KeyWorkflow, Outcome, StepFailed
from longwatch.controllers.cloudmap.activities import (
    annotate_service,
    plan_endpoints,
    record_names,
    set_gates,
)
from longwatch.controllers.cloudmap.rules.progress import (
    HEALTH_LAG,
    Job,
    Memory,
    Plan,
    Progress,
    details_of,
    next_look,
)
from longwatch.controllers.cloudmap.writes import create_service, release_services, sync_instances


@workflow.defn(name="longwatch.cloudmap", sandboxed=False)
class CloudMapWorkflow(KeyWorkflow):
    """A pass never waits for Cloud Map. It remembers the pending operations and sets a timer to poll them."""

    async def reconcile(self) -> Outcome:
        thorough = bool(self.causes & {"resync", "manual"})
        memory = self.recall(Memory) or Memory()
        plan = await self.read(
            plan_endpoints, memory, thorough, slow=True, summary="Compare the pods with Cloud Map"
        )
        if not plan:
            return Gone("the VirtualNode is gone or does not use Cloud Map")
        self.remember(details_of(plan.memory))
        job = Job(plan.uid, plan.current, plan.memory, thorough)
        if plan.claim:
            await self.write(record_names, plan.claim, summary="Record the names and add the finalizer")
        if plan.gates:
            await self.write(set_gates, plan.gates, summary="Set pods' readiness gates")
        try:
            job = await self._provide_service(plan, job)
        except StepFailed:
            # Even if the new service cannot be created, dead endpoints must leave the old one.
            if plan.to_deregister:
                await self._sync(plan, job)
            raise
        progress = await self._sync(plan, job)
        if plan.release:
            job = replace(job, memory=progress.memory)
            summary = "Release the emptied services"
            if await self.write(release_services, job, rereads=True, slow=True, summary=summary):
                return Gone("nothing of the VirtualNode is left in Cloud Map")
        delay = next_look(plan, progress, self.now().timestamp())
        self.remember(details_of(progress.memory))
        message = (
            f"instances in place: {plan.registered}, operations pending: {len(progress.memory.operations)}"
        )
        return Done(message) if delay is None else Again(timedelta(seconds=delay), message)

    async def _provide_service(self, plan: Plan, job: Job) -> Job:
        if not plan.current:
            return job
        services, place = job.memory.services, plan.current.place
        if plan.create:
            created = await self.write(create_service, plan.create, slow=True, summary="Create the service")
            if not created:
                return replace(job, imagine_service=True)
            services[place] = created
        if place in services and services[place].arn not in ("", plan.annotated_arn):
            await self.write(annotate_service, job, summary="Note the service's ARN")
        return job

    async def _sync(self, plan: Plan, job: Job) -> Progress:
        if not (plan.to_register or plan.to_deregister or plan.to_report):
            return Progress(job.memory)
        if any(service.custom_health for service in job.memory.services.values()):
            job.memory.verify_health_at = self.now().timestamp() + HEALTH_LAG
        # If the step never returns, this makes the next pass list the operations that it may have started.
        self.remember(details_of(replace(job.memory, in_doubt=True, reports={})))
        summary = (
            f"Register {plan.to_register}, deregister {plan.to_deregister}, set health of {plan.to_report}"
        )
        progress = await self.write(sync_instances, job, rereads=True, slow=True, summary=summary)
        self.remember(details_of(progress.memory))
        return progress
