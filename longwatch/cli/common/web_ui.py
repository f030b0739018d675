"""Links to workflows in Temporal's Web UI."""

import re
from urllib.parse import quote, urlsplit

from longwatch.cli.common.options import option
from longwatch.process.embedded import UI_PORT_OFFSET


def _ui_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.fragment:
        raise ValueError("it must be a URL such as https://temporal.example.com")
    return text.rstrip("/")


ui_url_option = option(
    "--ui-url",
    type=_ui_url,
    metavar="URL",
    help="The Temporal Web UI. Known for Temporal Cloud and for a development server on this machine.",
)


def default_ui_url(address: str) -> str | None:
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if host.endswith((".tmprl.cloud", ".api.temporal.io")):
        return "https://cloud.temporal.io"
    if host in ("localhost", "127.0.0.1", "[::1]") and re.fullmatch("[0-9]{1,5}", port):
        return f"http://{host}:{int(port) + UI_PORT_OFFSET}"
    return None


def workflow_url(base: str, namespace: str, workflow_id: str) -> str:
    return f"{base}/namespaces/{quote(namespace, safe='')}/workflows/{quote(workflow_id, safe='')}"
