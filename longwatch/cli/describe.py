"""`longwatch describe`."""

import re
from contextlib import suppress
from datetime import timedelta
from urllib.parse import quote, urlsplit

import click

from longwatch.cli.naming import Named, key_arguments
from longwatch.cli.options import instance_option, option
from longwatch.cli.output import indented, output_option, say, say_json, yaml_lines
from longwatch.cli.passes import causes_line, fault_line, pass_lines
from longwatch.cli.session import Session, timeout_option
from longwatch.kube import Json
from longwatch.remote import Ended, RemoteKey, Unanswered
from longwatch.wire import KeyState
from longwatch.workflows import report


def _ui_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.fragment:
        raise ValueError("it must be a URL such as https://temporal.example.com")
    return text.rstrip("/")


@click.command()
@key_arguments
@option(
    "--ui-url",
    type=_ui_url,
    metavar="URL",
    help="The Temporal Web UI. Known for Temporal Cloud and for a development server on this machine.",
)
@output_option
@instance_option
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

    async def read() -> Json:
        client = session.client
        remote = RemoteKey(client, instance, controller.name, key, patient=False)
        execution = await remote.execution()
        if not execution:
            if not controller.declaration:
                await controller.workflow_type(client, instance)
            raise click.ClickException(
                f"{remote} has no workflow in instance {instance}; `longwatch get` lists the keys that do"
            )
        base = ui_url or default_ui_url(client.service_client.config.target_host)
        link = base and workflow_url(base, client.namespace, execution.id)
        session.standing = f"its history is at {link}" if link else "`longwatch get` needs no worker"
        try:
            status = await remote.status()
        except Ended as ended:
            status = await _after_the_end(remote) | {"state": "ended", "error": str(ended)}
        return status | {"workflow_id": execution.id, "url": link}

    status = session.run(read)
    if output == "json":
        say_json(status)
    else:
        say(*description(status))


async def _after_the_end(remote: RemoteKey) -> Json:
    """Why a workflow ended is worth showing even if its passes cannot be had."""
    status = report.status(remote.controller, remote.key, KeyState(), None)
    with suppress(Ended, Unanswered):
        last = await remote.status(even_if_ended=True)
        status |= {field: last[field] for field in ("passes", "failures", "faults", "details", "recent")}
    return status


def default_ui_url(address: str) -> str | None:
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if host.endswith((".tmprl.cloud", ".api.temporal.io")):
        return "https://cloud.temporal.io"
    if host in ("localhost", "127.0.0.1", "[::1]") and re.fullmatch("[0-9]{1,5}", port):
        # Where `temporal server start-dev` puts it.
        return f"http://{host}:{int(port) + 1000}"
    return None


def workflow_url(base: str, namespace: str, workflow_id: str) -> str:
    return f"{base}/namespaces/{quote(namespace, safe='')}/workflows/{quote(workflow_id, safe='')}"


def description(status: Json) -> list[str]:
    failures = f" ({status['failures']} failed in a row)" if status["failures"] else ""
    fields = {
        "Controller": status["controller"],
        "Key": status["key"],
        "State": status["state"],
        "Error": status["error"],
        "Passes": f"{status['passes']}{failures}",
        "This pass": status["running"] and f"woken by {causes_line(status['running'])}",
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
    return "" if status["running"] else "on the next change"
