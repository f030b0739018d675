"""`longwatch describe`."""

from contextlib import suppress
from datetime import timedelta

import click
from temporalio.client import WorkflowExecution

from longwatch.cli.common.naming import Named, key_arguments
from longwatch.cli.common.output import indented, output_option, say, say_json, say_table, yaml_lines
from longwatch.cli.common.passes import causes_line, fault_line, pass_lines
from longwatch.cli.common.plugins import CODEC_ADVICE
from longwatch.cli.common.session import Session, temporal_options, timeout_option
from longwatch.cli.common.web_ui import default_ui_url, ui_url_option, workflow_url
from longwatch.cli.operations import table
from longwatch.cli.suspend import suspension_line
from longwatch.client.keys import Ended, RemoteKey, Stuck, Unanswered, Undecodable
from longwatch.client.operations import Seen, list_operations
from longwatch.client.suspensions import covering, read_suspensions, state_under
from longwatch.client.visibility import memo_of
from longwatch.core.wire.keys import KeyState
from longwatch.core.wire.operations import ENDED
from longwatch.kube import Json
from longwatch.workflows.key.status import status_of


@click.command()
@key_arguments
@ui_url_option
@output_option
@temporal_options
@timeout_option("1m")
def describe(
    controller: Named, key: str, ui_url: str | None, output: str, instance: str, timeout: timedelta
) -> None:
    """Show a key's state, and what woke its recent passes and what they wrote.

    \b
    longwatch describe cordon node-1
    """
    controller.check_key(key)
    session = Session(timeout)
    operations: list[Seen] = []

    async def read() -> Json:
        client = session.client
        remote = RemoteKey(client, instance, controller.name, key, patient=False)
        execution = await remote.execution()
        if not execution:
            await controller.check_known(client, instance)
            raise click.ClickException(
                f"{remote} has no workflow in instance {instance}; `longwatch get` lists the keys that do"
            )
        base = ui_url or default_ui_url(client.service_client.config.target_host)
        link = base and workflow_url(base, client.namespace, execution.id)
        session.note_on_failure = f"its history is at {link}" if link else "`longwatch get` needs no worker"
        status = await _status(remote, execution)
        suspensions = await read_suspensions(client, instance)
        if suspension := covering(suspensions, controller.name):
            state = state_under(suspensions, controller.name, status["state"])
            status |= {
                "suspension": suspension_line(instance, suspension),
                "state": state,
                "next_deadline": None,
            }
        operations.extend(await list_operations(client, instance, key_id=execution.id))
        if operations:
            status["operations"] = [one.as_json() for one in operations]
        return status | {"workflow_id": execution.id, "url": link}

    status = session.run(read)
    if output == "json":
        say_json(status)
    else:
        say(*description(status))
        _say_operations(operations)
    if status["state"] == "unknown":
        raise click.ClickException(f"{status['error']}; {status['remedy']}")


def _say_operations(operations: list[Seen]) -> None:
    """Those that have ended are only counted, since a key can have thousands."""
    if not operations:
        return
    unfinished = [one for one in operations if one.listing.state not in ENDED]
    say("", f"Operations: {len(unfinished)} unfinished, {len(operations) - len(unfinished)} ended")
    if unfinished:
        say_table(table(unfinished))


async def _status(remote: RemoteKey, execution: WorkflowExecution) -> Json:
    """The workflow's own answer or, if it cannot give one, the reason and what is known without it."""
    blank = status_of(remote.controller, remote.key, KeyState(), None)
    try:
        await remote.check_not_stuck()
        return await remote.status()
    except Ended as ended:
        return blank | await _last_passes(remote) | {"state": "ended", "error": str(ended)}
    except Stuck as stuck:
        passes = (await memo_of(execution)).passes
        return blank | {"state": "stuck", "error": stuck.cause, "remedy": stuck.remedy, "passes": passes}
    except Undecodable as error:
        return blank | {"state": "unknown", "error": str(error), "remedy": CODEC_ADVICE}


async def _last_passes(remote: RemoteKey) -> Json:
    """What an ended workflow says about its passes. Empty if it cannot answer."""
    with suppress(Ended, Unanswered):
        last = await remote.status(even_if_ended=True)
        return {field: last[field] for field in ("passes", "failures", "faults", "details", "recent")}
    return {}


def description(status: Json) -> list[str]:
    failures = f" ({status['failures']} failed in a row)" if status["failures"] else ""
    started = f"started at {status['running_since']}, " if status["running_since"] else ""
    fields = {
        "Controller": status["controller"],
        "Key": status["key"],
        "State": status["state"],
        "Error": status["error"],
        "Remedy": status.get("remedy"),
        "Suspension": status.get("suspension"),
        "Passes": status["state"] != "unknown" and f"{status['passes']}{failures}",
        "This pass": status["running"] and f"{started}woken by {causes_line(status['running'])}",
        "Pending": causes_line(status["pending"]),
        "Next pass": status["next_deadline"] or _without_deadline(status),
        "Workflow": status["workflow_id"],
        "Web UI": status["url"] or "set --ui-url for a link",
    }
    sections = {
        "Faults": [fault_line(fault) for fault in status["faults"]],
        "Details": yaml_lines(status["details"]) if status["details"] else [],
        "Recent passes": [line for one in status["recent"] for line in pass_lines(one)],
    }
    lines = [f"{name + ':':<13}{value}" for name, value in fields.items() if value]
    for title, body in sections.items():
        lines += ["", f"{title}:", *indented(body)] if body else []
    return lines


def _without_deadline(status: Json) -> str:
    if status["state"] == "suspended":
        return "after `longwatch resume`"
    return "" if status["running"] or status["state"] in ("stuck", "unknown") else "on the next change"
