"""CONTROLLER and KEY on the command line."""

import re
from dataclasses import dataclass

import click
from temporalio.client import Client

from longwatch.cli.common.controllers import find_controller, installed, is_built_in
from longwatch.cli.common.options import combined
from longwatch.client.visibility import known_workflow_type
from longwatch.core.declaration import Controller, check_served
from longwatch.core.keys import InvalidKey, check_key

_CONTROLLER_NAME = re.compile(r"[a-z][a-z0-9-]{0,39}")


@dataclass(frozen=True)
class Named:
    """A controller as the user named it. One of their own has a declaration only if they gave its module."""

    name: str
    declaration: Controller | None = None
    # The instance may have had a controller of its own under this name before the built-in came.
    is_built_in: bool = False

    def check_key(self, key: str, namespaces: tuple[str, ...] = ()) -> None:
        try:
            if self.declaration:
                check_served(self.declaration, key, namespaces)
            else:
                check_key(key)
        except InvalidKey as error:
            raise click.UsageError(str(error)) from None

    async def check_known(self, client: Client, instance: str) -> None:
        """Refuse a bare name that the instance has never had a workflow for, as it is probably misspelt."""
        if not self.declaration:
            await self.workflow_type(client, instance)

    async def workflow_type(self, client: Client, instance: str) -> str:
        """The type of any workflow that this controller has had. With none, only a built-in's is known."""
        if found := await known_workflow_type(client, instance, self.name):
            return found
        if self.is_built_in:
            return f"longwatch.{self.name}"
        raise click.ClickException(
            f"unknown controller {self.name!r}: instance {instance} has no workflow of that name; "
            f"choose {', '.join(installed())} or your own module:name"
        )


def named(text: str) -> Named:
    if ":" not in text and text not in installed() and _CONTROLLER_NAME.fullmatch(text):
        return Named(text)
    controller = find_controller(text)
    return Named(controller.name, controller, is_built_in(text))


def controller_or_operation(text: str) -> Named | str:
    """An operation is named after its class, so a class's name that no controller could have means one."""
    return text if text.isidentifier() and not _CONTROLLER_NAME.fullmatch(text) else named(text)


key_arguments = combined(click.argument("controller", type=named), click.argument("key"))
