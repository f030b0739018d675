"""The `longwatch` command. Each subcommand is imported only when it is used."""

import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import click

from longwatch.process.errors import Misconfigured, NotUp

# Each command, the module of this package that defines a function of that name, and its line in the help.
_COMMANDS = {
    "run": ("serve", "Run the watcher and the worker in one process."),
    "watcher": ("serve", "Watch the cluster and signal the keys that changed."),
    "worker": ("serve", "Run the workflows and their steps."),
    "get": ("get", "List the keys that have an open workflow."),
    "describe": ("describe", "Show a key's state and its recent passes."),
    "reconcile": ("reconcile", "Run a pass now and wait for it."),
    "suspend": ("suspend", "Stop a key or an operation from writing until `resume`."),
    "resume": ("suspend", "End a suspension."),
    "operations": ("operations", "List the latest operation on each item, or show one."),
    "abort": ("operations", "Cancel an operation, and leave it failed."),
    "retry": ("operations", "Run a failed operation again."),
    "rollout": ("rollout", "Preview, follow and approve node rollouts."),
    "fleet": ("fleet", "Preview, follow and approve rollouts across clusters."),
    "replay": ("replay", "Check that this code can take over the open workflows."),
    "plan": ("plan", "Print what a pass would write."),
    "rbac": ("rbac", "Print the least rights that the controllers need."),
    "uninstall": ("uninstall", "Undo what a stopped instance has left behind."),
    "crd": ("crd", "Print the CustomResourceDefinition of a pydantic model."),
    "new": ("new", "Write a small controller project, with tests."),
    "dev": ("dev", "Run controllers on a throwaway local cluster."),
    "demo": ("demo", "Watch a kernel update survive a killed worker."),
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{_COMMANDS[cmd_name][0]}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, line) for name, (_, line) in _COMMANDS.items()])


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
    # Imports and JSON make many objects with no cycles, which by default are scanned over and over.
    # The setting is global, so only Longwatch's own commands change it.
    gc.set_threshold(50_000)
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
    except click.Abort:
        sys.exit(130)
    except Exception as error:
        from longwatch.kube import KubeError

        if not isinstance(error, Misconfigured | NotUp | KubeError):
            raise
        _fail(str(error), 1)


def run_as_module(command: str) -> NoReturn:
    main([command, *sys.argv[1:]])


def _fail(message: str, code: int) -> NoReturn:
    from longwatch.core.text import one_line

    click.echo(f"longwatch: {one_line(message, 1000)}", err=True)
    sys.exit(code)
