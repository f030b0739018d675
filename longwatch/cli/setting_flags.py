"""Turns the controllers' settings into command-line flags."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import click
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from longwatch.cli.choosing import built_in, find_controller
from longwatch.cli.options import variable_of
from longwatch.core.declaration import Controller
from longwatch.core.durations import format_duration

_SETTINGS = "longwatch.settings"


class WithSettings(click.Command):
    """A command that takes a flag for each setting of the built-ins, and of the user's controllers.

    The command's function does not receive these flags. It calls `configured` to apply them.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        self.params = [param for param in self.params if param.callback is not _collect]
        taken = {name for param in self.params for name in param.opts} | {"--help"}
        flags: dict[str, tuple[FieldInfo, list[str]]] = {}
        for controller in dict.fromkeys([*built_in().values(), *self._users_controllers(ctx, args)]):
            for name, field in type(controller.settings).model_fields.items():
                if flag_of(name) in taken:
                    raise click.ClickException(
                        f"{controller.name} cannot have a setting {name}: {flag_of(name)} is taken"
                    )
                flags.setdefault(name, (field, []))[1].append(controller.name)
        self.params += [_setting_option(name, field, owners) for name, (field, owners) in flags.items()]
        return super().parse_args(ctx, args)

    def _users_controllers(self, ctx: click.Context, args: list[str]) -> list[Controller]:
        """Find the user's controllers in the raw arguments, because their flags must exist before parsing."""
        if any(isinstance(param, click.Argument) for param in self.params):
            text = self._first_argument(args)
        else:
            text = os.environ.get(variable_of("--controllers"), "")
            for previous, argument in zip(["", *args], args, strict=False):
                if previous == "--controllers" or argument.startswith("--controllers="):
                    text = argument.removeprefix("--controllers=")
        try:
            return [find_controller(name.strip()) for name in text.split(",") if ":" in name]
        except ValueError as error:
            raise click.UsageError(str(error), ctx) from None

    def _first_argument(self, args: list[str]) -> str:
        """The first word that is neither a flag nor a flag's value."""
        switches = {"--", "-h", "--help"}.union(
            *(p.opts for p in self.params if getattr(p, "is_flag", False))
        )
        for previous, argument in zip(["", *args], args, strict=False):
            takes_value = re.fullmatch("-[^-]|--[^=]+", previous) and previous not in switches
            if not takes_value and not argument.startswith("-"):
                return argument
        return ""


def given_settings() -> dict[str, str]:
    given: dict[str, str] = click.get_current_context().meta.get(_SETTINGS, {})
    return given


def configured(controllers: Sequence[Controller], *, to_run: bool = True) -> list[Controller]:
    """The controllers with the settings given to the current `WithSettings` command.

    Unless they are meant `to_run`, a setting that is required but was not given is no error.
    """

    def configure(controller: Controller) -> Controller:
        model = type(controller.settings)
        given = {name: value for name, value in given_settings().items() if name in model.model_fields}
        if to_run:
            return controller.configured(**given)
        earlier = {
            name: value for name, value in controller.settings if name in controller.settings.model_fields_set
        }
        return replace(controller, settings=model(**earlier | given))

    try:
        return [configure(controller) for controller in controllers]
    except ValidationError as error:
        fault = error.errors()[0]
        hint = f"'{flag_of(str(fault['loc'][0]))}'" if fault["loc"] else None
        raise click.BadParameter(fault["msg"].removeprefix("Value error, "), param_hint=hint) from None


def _setting_option(name: str, field: FieldInfo, owners: list[str]) -> click.Option:
    default = field.get_default(call_default_factory=True)
    shown = format_duration(default) if isinstance(default, timedelta) else default
    shown = ",".join(map(str, shown)) if isinstance(shown, tuple) else shown
    suffix = (
        ""
        if shown in (None, "")
        else f"  [default: {str(shown).lower() if isinstance(shown, bool) else shown}]"
    )
    # As with Go's flags, both --flag and --flag=false work.
    switch: dict[str, Any] = {"is_flag": False, "flag_value": "true"} if field.annotation is bool else {}
    return click.Option(
        [flag_of(name)],
        envvar=variable_of(flag_of(name)),
        metavar="DURATION" if isinstance(default, timedelta) else "[BOOL]" if switch else "VALUE",
        help=f"{', '.join(owners)}: {field.description or name}{suffix}",
        expose_value=False,
        callback=_collect,
        **switch,
    )


def _collect(ctx: click.Context, param: click.Parameter, value: object) -> None:
    if isinstance(value, str):
        ctx.meta.setdefault(_SETTINGS, {})[param.name] = value


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
