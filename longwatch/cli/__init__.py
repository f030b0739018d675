"""The `longwatch` command. Each subcommand is imported only when it is used."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import click

from longwatch.core.text import one_line
from longwatch.kube import KubeError
from longwatch.local.errors import StackError
from longwatch.process.connections import Misconfigured, NotUp

# Each command, and the module of this package that defines a function of that name.
_COMMANDS = {
    "run": "serve",
    "watcher": "serve",
    "worker": "serve",
    "get": "listing",
    "describe": "describe",
    "reconcile": "steering",
    "suspend": "suspending",
    "resume": "suspending",
    "operations": "operations",
    "abort": "operations",
    "retry": "operations",
    "rollout": "rollout",
    "replay": "replay",
    "plan": "plan",
    "rbac": "rbac",
    "crd": "crd",
    "new": "new",
    "dev": "dev",
    "demo": "demo",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{_COMMANDS[cmd_name]}"), cmd_name)
        return command


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="longwatch", message="%(version)s")
def longwatch() -> None:
    """Kubernetes controllers that run on Temporal.

    Every flag is also an environment variable: --instance is LONGWATCH_INSTANCE. Temporal is found through
    TEMPORAL_ADDRESS, TEMPORAL_NAMESPACE, TEMPORAL_API_KEY and TEMPORAL_TLS_*, or the temporal CLI's profile.
    """


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command. An error that the user can fix is printed as one line, with a non-zero exit code."""
    try:
        sys.exit(longwatch.main(arguments, prog_name="longwatch", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "longwatch"
        _fail(f"{error.format_message()} (see `{command} --help`)", error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except (Misconfigured, NotUp, KubeError, StackError) as error:
        _fail(str(error), 1)
    except click.Abort:
        sys.exit(130)


def run_as_module(command: str) -> NoReturn:
    main([command, *sys.argv[1:]])


def _fail(message: str, code: int) -> NoReturn:
    click.echo(f"longwatch: {one_line(message, 1000)}", err=True)
    sys.exit(code)
