"""Ports that a test reserves for the servers that it starts itself."""

import itertools
import socket
from contextlib import closing

import pytest

from longwatch.local.ports import Ports


@pytest.fixture
def ports():
    with closing(Ports()) as reserved:
        yield reserved


@pytest.fixture
def embedded_port(ports):
    """A reserved port for an embedded Temporal. The one 1000 above it is reserved too, for the Web UI."""
    for attempt in itertools.count():
        port = ports[f"embedded-{attempt}"]
        with socket.socket() as ui:
            try:
                ui.bind(("127.0.0.1", port + 1000))
            except (OSError, OverflowError):
                continue
            # Set after binding, so that the bind fails on a port that another test has reserved.
            ui.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            yield port
            return
