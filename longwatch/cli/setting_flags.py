"""Controllers' settings as flags."""

import os
import re
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import click
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from longwatch.cli.choosing import built_in, find_controller
from longwatch.cli.options import variable_of
from longwatch.declaration import Controller
from longwatch.durations import format_duration

_SETTINGS = "longwatch.settings"


class WithSettings(click.Command):
    """A command that takes a flag for each setting of the built-ins, and of the user's controllers.

    The callback does not receive these flags: it passes its controllers through `configured`.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        self.params = [param for param in self.params if param.callback is not _collect]
        taken = {name for param in self.params for name in param.opts} | {"--help"}
        flags: dict[str, tuple[FieldInfo, list[str]]] = {}
        for controller in dict.fromkeys([*built_in().values(), *self._users_controllers(ctx, args)]):
            for name, field in type(controller.settings).model_fields.items():
                if _flag(name) in taken:
                    raise click.ClickException(
                        f"{controller.name} cannot have a setting {name}: {_flag(name)} is taken"
                    )
                flags.setdefault(name, (field, []))[1].append(controller.name)
        self.params += [_setting_option(name, field, owners) for name, (field, owners) in flags.items()]
        return super().parse_args(ctx, args)

    def _users_controllers(self, ctx: click.Context, args: list[str]) -> list[Controller]:
        """Their flags must exist before parsing, so look ahead. Mistakes are left to the real parse."""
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
        """Every flag but a switch takes the next word, unless its value is attached or a flag follows."""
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


def configured(controllers: Sequence[Controller]) -> list[Controller]:
    """The controllers with the settings given to the current `WithSettings` command."""
    given = given_settings()
    try:
        return [
            controller.configured(
                **{k: v for k, v in given.items() if k in type(controller.settings).model_fields}
            )
            for controller in controllers
        ]
    except ValidationError as error:
        fault = error.errors()[0]
        hint = f"'{_flag(str(fault['loc'][0]))}'" if fault["loc"] else None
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
        [_flag(name)],
        envvar=variable_of(_flag(name)),
        metavar="DURATION" if isinstance(default, timedelta) else "[BOOL]" if switch else "VALUE",
        help=f"{', '.join(owners)}: {field.description or name}{suffix}",
        expose_value=False,
        callback=_collect,
        **switch,
    )


def _collect(ctx: click.Context, param: click.Parameter, value: object) -> None:
    if isinstance(value, str):
        ctx.meta.setdefault(_SETTINGS, {})[param.name] = value


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
