"""Makes the writes. The records go last, so that stopped work stays stopped if this is interrupted."""

import click

from longwatch.cli.uninstall.installation import Installation, workers_since
from longwatch.cli.uninstall.survey import Survey, leftovers_of
from longwatch.core.declaration import Controller, Leftover
from longwatch.core.outcomes import StepFailed
from longwatch.kube import Conflict, Kube, NotFound

_ATTEMPTS = 5


async def undo(installation: Installation, survey: Survey) -> None:
    for controller, leftovers in survey.controllers.items():
        try:
            await _undo_controller(controller, installation.kube, leftovers)
        except StepFailed as error:
            raise click.ClickException(f"{controller.name}: {error}") from None
    for leftovers in (survey.workflows, survey.records):
        if obstacles := await workers_since(installation, survey.leases):
            raise click.ClickException(f"stopped partway, and kept the records: {obstacles[0]}")
        await _undo_all(leftovers)


async def _undo_controller(controller: Controller, kube: Kube, leftovers: list[Leftover]) -> None:
    """After a conflict the controller lists again. Only the attempts that get no further are counted."""
    attempts = 0
    while True:
        try:
            return await _undo_all(leftovers)
        except (Conflict, NotFound):
            before, leftovers = leftovers, await leftovers_of(controller, kube)
            attempts += len(leftovers) >= len(before)
            if attempts == _ATTEMPTS:
                raise


async def _undo_all(leftovers: list[Leftover]) -> None:
    for leftover in leftovers:
        if leftover.undo:
            await leftover.undo()
