"""What a careful user sets in every kopf operator. kopf's command line picks uvloop by itself."""

import os
from typing import Any

import kopf


@kopf.on.login()
async def login(**arguments: Any) -> kopf.ConnectionInfo | None:
    """Spares kopf the import of the Kubernetes client."""
    return kopf.login_with_kubeconfig(**arguments)


@kopf.on.startup()
async def configure(settings: kopf.OperatorSettings, **_: Any) -> None:
    settings.posting.enabled = False
    settings.scanning.disabled = True
    if not os.environ.get("BENCHMARK_UNTUNED"):
        # By default kopf holds a whole list in memory, and each object's task for 5 s.
        settings.watching.chunk_size = 500
        settings.queueing.idle_timeout = 0.1
