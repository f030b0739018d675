"""Turns the controllers' settings into command-line flags."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import click
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from longwatch.cli.common.controllers import built_ins, find_controller, installed, split_names
from longwatch.cli.common.options import variable_of
from longwatch.core.declaration import Controller
from longwatch.core.text import format_duration

_SETTINGS = "longwatch.settings"


class WithSettings(click.Command):
    """A command that takes a flag for each setting of the controllers that it names, and of the built-ins.

    The command's function does not receive these flags. It calls `configured` to apply them.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        self.params = [param for param in self.params if param.callback is not _collect]
        taken = {name for param in self.params for name in param.opts}
        others = {word.partition("=")[0] for word in args if re.match(r"--\w|-h$", word)} - taken
        try:
            controllers = self._named_controllers(args, others)
        except ValueError as error:
            raise click.UsageError(str(error), ctx) from None
        if others - {flag_of(name) for one in controllers for name in type(one.settings).model_fields}:
            # This is `--help`, a typing mistake, or the flag of a built-in that is not running.
            controllers = [*built_ins().values(), *controllers]
        flags: dict[str, tuple[FieldInfo, list[str]]] = {}
        for controller in dict.fromkeys(controllers):
            for name, field in type(controller.settings).model_fields.items():
                if flag_of(name) in (*taken, "--help"):
                    raise click.ClickException(
                        f"{controller.name} cannot have a setting {name}: {flag_of(name)} is taken"
                    )
                flags.setdefault(name, (field, []))[1].append(controller.name)
        self.params += [_setting_option(name, field, owners) for name, (field, owners) in flags.items()]
        return super().parse_args(ctx, args)

    def _named_controllers(self, args: list[str], other_flags: set[str]) -> list[Controller]:
        """A first parse that checks nothing, because the controllers' flags must exist for the real one."""
        options = [param for param in self.params if isinstance(param, click.Option)]
        lenient: list[click.Parameter] = [
            *(
                click.Option([*one.opts, one.name or ""], envvar=one.envvar, default=one.default)
                for one in options
                if one.name == "controllers"
            ),
            *(_ignored(one.opts, one.is_flag) for one in options if one.name != "controllers"),
            *(_ignored([flag], flag in ("-h", "--help")) for flag in other_flags),
            click.Argument(["words"], nargs=-1),
        ]
        first = click.Command(None, params=lenient, add_help_option=False)
        found = first.make_context(
            None, list(args), resilient_parsing=True, ignore_unknown_options=True
        ).params
        names = found.get("controllers") or next(iter(found["words"] or ()), "")
        # The real parse reports a name that is unknown.
        known = (name for name in split_names(names) if ":" in name or name in installed())
        return list(map(find_controller, known))


def _ignored(flags: Sequence[str], is_switch: bool) -> click.Option:
    return click.Option([*flags, "ignored"], is_flag=is_switch, flag_value=True, expose_value=False)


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
