"""`longwatch replay`."""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import redirect_stdout
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

import click
from temporalio.client import WorkflowHistory
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.worker import Replayer

from longwatch.cli.common.controllers import controllers_option
from longwatch.cli.common.output import counted, output_option, say, say_json
from longwatch.cli.common.plugins import CODEC_ADVICE, chosen_plugins, replayer_options
from longwatch.cli.common.session import Session, run_within, temporal_options, timeout_option
from longwatch.client.replay import Replayed, open_histories, read_history, replay_all
from longwatch.core.declaration import Controller
from longwatch.process.logs import configure_logging
from longwatch.worker import LongwatchPlugin


@click.command()
@click.argument("histories", nargs=-1, type=click.Path(exists=True, path_type=Path))
@controllers_option()
@output_option
@temporal_options
@timeout_option("30m")
def replay(
    histories: tuple[Path, ...], controllers: list[Controller], output: str, instance: str, timeout: timedelta
) -> None:
    """Check that this code can take over the open workflows, before you deploy it. Writes nothing.

    It replays every open key and operation of the instance, names those that would get stuck, and then
    fails. Given HISTORIES, which are JSON files or folders of them, it replays those and needs no Temporal.

    \b
    longwatch replay --controllers cordon,mine:controller
    longwatch replay --controllers mine:controller tests/histories/
    """
    files = [file for path in histories for file in _files_in(path)]
    # The SDK would log each failure a second time, and a replayed pass would log as if it had run.
    configure_logging("critical", "auto")
    # A `print` in someone's workflow must not end up in the JSON.
    with redirect_stdout(sys.stderr):
        results = _saved(files, controllers, timeout) if files else _live(instance, controllers, timeout)
    if output == "json":
        say_json([asdict(one) for one in results])
    else:
        say(*(f"{one.result}: {one.workflow_id}: {one.error}" for one in results if one.result != "ok"))
    _conclude(results, instance)


def _files_in(path: Path) -> list[Path]:
    files = sorted(path.rglob("*.json")) if path.is_dir() else [path]
    if not files:
        raise click.UsageError(f"{path} holds no .json file")
    return files


def _live(instance: str, controllers: list[Controller], timeout: timedelta) -> list[Replayed]:
    session = Session(timeout)

    async def replay_open() -> list[Replayed]:
        replayer = _replayer(controllers, session.client.namespace)
        return await replay_all(replayer, open_histories(session.client, instance))

    return session.run(replay_open)


def _saved(files: list[Path], controllers: list[Controller], timeout: timedelta) -> list[Replayed]:
    async def histories() -> AsyncIterator[WorkflowHistory]:
        for file in files:
            try:
                yield read_history(file)
            except ValueError as error:
                raise click.ClickException(str(error)) from None

    # A codec may choose its key by namespace, which a history does not record.
    replayer = _replayer(controllers, os.environ.get("TEMPORAL_NAMESPACE") or "default")
    return run_within(timeout, replay_all(replayer, histories()))


def _replayer(controllers: list[Controller], namespace: str) -> Replayer:
    options = replayer_options(chosen_plugins())
    options["plugins"].append(LongwatchPlugin(controllers))
    silent = Runtime(telemetry=TelemetryConfig(logging=None))
    return Replayer(workflows=[], namespace=namespace, runtime=silent, **options)


def _conclude(results: list[Replayed], instance: str) -> None:
    total = counted(len(results), "workflow")
    stuck, unknown = (sum(one.result == result for one in results) for result in ("stuck", "unknown"))
    problems = []
    if stuck:
        problems.append(
            f"{stuck} of {total} would get stuck; put changes to the order of steps behind "
            "workflow.patched, and name every controller that has open workflows in --controllers"
        )
    if unknown:
        problems.append(f"{unknown} of {total} could not be checked; {CODEC_ADVICE}")
    if problems:
        raise click.ClickException("; ".join(problems))
    if results:
        say(f"Replayed {total}, and none would get stuck.", err=True)
    else:
        say(f"Warning: instance {instance} has no open workflow, so nothing was checked.", err=True)
