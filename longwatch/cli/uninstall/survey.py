"""Finds what an instance has left behind, and what forbids undoing it. It only reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from temporalio.client import WorkflowExecution

from longwatch.cli.common.output import counted
from longwatch.cli.uninstall.installation import (
    Installation,
    read_leases,
    watch_for_workers,
    workers_since,
    workers_with_no_lease,
)
from longwatch.cli.uninstall.workflows import end_workflows, open_workflows
from longwatch.client.operations import operation_from_memo
from longwatch.core.declaration import Controller, Leftover
from longwatch.core.outcomes import StepFailed
from longwatch.core.wire.operations import UNDER_WAY, operation_prefix
from longwatch.kube import LEASE, Json, Kube
from longwatch.records.operations import Record


@dataclass
class Survey:
    server: str
    # What `read_leases` gave before anything else was read.
    leases: Mapping[str, Json]
    obstacles: list[str] = field(default_factory=list)
    controllers: dict[Controller, list[Leftover]] = field(default_factory=dict)
    workflows: list[Leftover] = field(default_factory=list)
    records: list[Leftover] = field(default_factory=list)

    def parts(self) -> list[tuple[str, list[Leftover]]]:
        own = [(controller.name, leftovers) for controller, leftovers in self.controllers.items()]
        return [*own, ("Temporal", self.workflows), ("records", self.records)]

    def changes(self) -> set[str]:
        return {each.description for _, leftovers in self.parts() for each in leftovers if each.undo}


async def take_survey(installation: Installation, watched: Mapping[str, Json] | None = None) -> Survey:
    """`watched` are the Leases of an earlier survey, which then need not be watched again."""
    client, instance = installation.client, installation.store.instance
    survey = Survey(installation.kube.server, await read_leases(installation) if watched is None else watched)
    # This comes first, so that nothing below is read while a worker can still change it.
    check = watch_for_workers if watched is None else workers_since
    survey.obstacles += await check(installation, survey.leases)
    for controller in installation.controllers:
        try:
            survey.controllers[controller] = await leftovers_of(controller, installation.kube)
        except StepFailed as refusal:
            survey.obstacles.append(f"{controller.name}: {refusal}")
    runs = await open_workflows(client, instance) if client else []
    if not client:
        survey.workflows.append(Leftover("its workflows; if it was embedded, delete its folder or its claim"))
    elif runs:
        description = f"terminate {counted(len(runs), 'open workflow')} of instance {instance}"
        survey.workflows.append(Leftover(description, partial(end_workflows, client, instance, runs)))
        if installation.own_lease not in survey.leases:
            survey.obstacles += await workers_with_no_lease(client, instance)
    has_work = any(each.undo for leftovers in survey.controllers.values() for each in leftovers)
    if has_work and not runs and survey.leases and installation.own_lease not in survey.leases:
        survey.obstacles.append(
            f"instance {instance} has no Lease and no workflow, and another one ran these controllers here; "
            f"check --instance against the Lease {min(survey.leases)}"
        )
    records = await installation.store.of_instance("running", "failed", "done", "cancelled")
    survey.records += [_forgetting(installation, record) for record in records]
    if lease := survey.leases.get(installation.own_lease):
        # It goes last, because it tells a repeated command which flags are right.
        store, version = installation.store, lease["metadata"]["resourceVersion"]
        delete = installation.kube._unscoped().delete
        undo = partial(delete, LEASE, store.name, store.namespace, resource_version=version)
        survey.records.append(
            Leftover(f"delete the Lease {installation.own_lease}, with all suspensions", undo)
        )
    if not installation.abandons_operations:
        survey.obstacles += [
            f"{name} is under way; while workers run, let it end or use `longwatch abort`, which cleans up; "
            "or give --abandon-operations"
            for name in await _under_way(instance, records, runs)
        ]
    return survey


async def leftovers_of(controller: Controller, kube: Kube) -> list[Leftover]:
    if not controller.leftovers:
        return [Leftover("it declares nothing to undo")]
    view = kube._on_behalf_of(controller.name, "")
    # Its writes have the field manager of its steps, so that they can give back what those took.
    view._manager = f"longwatch-{controller.name}"
    return [leftover async for leftover in controller.leftovers(view, controller.settings)]


def _forgetting(installation: Installation, record: Record) -> Leftover:
    attempt = record.attempt
    parts = [f"forget {attempt.operation} {attempt.item} ({record.state})"]
    if record.state == "running" and record.holds:
        parts.append(f"release {', '.join(map(str, record.holds))}")
    if record.once:
        parts.append(f"a new installation could repeat its once step {', '.join(record.once_steps)}")
    elif record.state != "running":
        parts.append("a new installation could start it again")
    return Leftover("; ".join(parts), partial(installation.store.change, attempt, lambda _: None))


async def _under_way(instance: str, records: list[Record], runs: list[WorkflowExecution]) -> list[str]:
    """The operations of 0.2.0 have no record, so their memos count too."""
    prefix = operation_prefix(instance)
    operations = [run for run in runs if run.id.startswith(prefix) and run.task_queue == instance]
    listings = [(await operation_from_memo(run)).listing for run in operations]
    found = {f"{each.operation} {each.item}" for each in listings if each.state in (*UNDER_WAY, "stuck")}
    found |= {f"{each.attempt.operation} {each.attempt.item}" for each in records if each.state == "running"}
    return sorted(found)
