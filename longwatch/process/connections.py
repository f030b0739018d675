"""Connects a process to Temporal and the cluster. It waits out outages, and fails on wrong settings."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import structlog
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, Plugin
from temporalio.envconfig import ClientConfig, ClientConnectConfig
from temporalio.runtime import Runtime
from temporalio.service import RPCError, RPCStatusCode

from longwatch.core.text import one_line
from longwatch.kube import ApiError, Kube, KubeError, Unreachable
from longwatch.kube.backoff import Backoff
from longwatch.process.errors import Misconfigured, NotUp

T = TypeVar("T")

_REMINDER_INTERVAL = 30.0
_CREDENTIALS_FIX = "check TEMPORAL_API_KEY, or the TEMPORAL_TLS_* certificates"
_TLS_FAULTS = ("certificate", "invalidcontenttype", "invalid tls", "privatekey", "unknownca", "decrypterror")
_HANG_UPS = ("unexpectedeof", "brokenpipe", "connectionreset", "connection reset", "connection closed")

log = structlog.get_logger()


@dataclass(frozen=True)
class ClusterChoice:
    kubeconfig: str | None = None
    context: str | None = None
    namespaces: Sequence[str] = ()


async def connect_temporal(
    runtime: Runtime | None = None, plugins: Sequence[Plugin] = (), address: str | None = None
) -> Client:
    """Connect once, with the settings of `temporalio.envconfig`. Raises NotUp or Misconfigured."""
    config = temporal_config()
    config["plugins"] = plugins
    address = config["target_host"] = address or config["target_host"]
    try:
        client = await asyncio.wait_for(Client.connect(**config, runtime=runtime), 10)
    except (RuntimeError, TimeoutError) as error:
        raise _classify(address, str(error) or "timed out") from None
    except ValueError as error:
        raise Misconfigured(
            one_line(f"cannot use the Temporal settings: {error}; check TEMPORAL_*")
        ) from None
    await check_temporal(client, timedelta(seconds=10))
    return client


async def check_temporal(client: Client, timeout: timedelta) -> None:
    """One call that needs the server, the credentials and the namespace. Raises NotUp or Misconfigured."""
    address = client.service_client.config.target_host
    try:
        request = DescribeNamespaceRequest(namespace=client.namespace)
        await client.workflow_service.describe_namespace(request, timeout=timeout)
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise Misconfigured(
                f"Temporal at {address} has no namespace {client.namespace!r}; "
                "create it, or set TEMPORAL_NAMESPACE"
            ) from None
        raise _classify(address, f"{error.status.name} {error.message}") from None


async def connect_cluster(choice: ClusterChoice) -> Kube:
    """Load the configuration. No request is made yet."""
    try:
        return await Kube.connect(choice.kubeconfig, context=choice.context, namespaces=choice.namespaces)
    except KubeError as error:
        raise Misconfigured(str(error)) from None


async def check_cluster(kube: Kube) -> str:
    """The cluster's uid. Raises NotUp or Misconfigured."""
    try:
        return await kube.cluster_uid()
    except KubeError as error:
        if isinstance(error, Unreachable) or (
            isinstance(error, ApiError) and error.status in (429, *range(500, 600))
        ):
            raise NotUp(f"the Kubernetes API server at {kube.server} is not answering: {error}") from None
        raise Misconfigured(str(error)) from None


async def until_up(attempt: Callable[[], Awaitable[T]], on_waiting: Callable[[str], None]) -> T:
    """Repeat `attempt` for as long as it raises NotUp."""
    backoff, reminded_at = Backoff(0.2, 5), float("-inf")
    while True:
        try:
            return await attempt()
        except NotUp as error:
            on_waiting(str(error))
            if time.monotonic() - reminded_at > _REMINDER_INTERVAL:
                reminded_at = time.monotonic()
                log.warning("waiting for a server", reason=one_line(str(error)))
        await backoff.wait()


def temporal_config() -> ClientConnectConfig:
    try:
        config = ClientConfig.load_client_connect_config()
    except Exception as error:
        # Only the first line: the TOML parser goes on to quote the file, which may hold a key.
        cause = one_line(str(error).partition("\n")[0])
        raise Misconfigured(
            f"cannot read the Temporal settings: {cause}; check TEMPORAL_* and the profile"
        ) from None
    config.setdefault("target_host", "localhost:7233")
    if key := config.get("api_key"):
        # A Secret made from a file ends in a line break, which no header can hold.
        config["api_key"] = key = key.strip()
        # The SDK would silently leave such a key out of its requests.
        if not (key.isascii() and key.isprintable()):
            raise Misconfigured("TEMPORAL_API_KEY must be one line of printable ASCII")
    return config


def _classify(address: str, detail: str) -> Exception:
    """Choose between NotUp and Misconfigured from the message, which is all that the SDK reports."""
    text = detail.lower().replace("_", "")
    if any(
        word in text for word in ("unauthenticated", "permissiondenied", "unauthorized", "authentication")
    ):
        return Misconfigured(f"Temporal at {address} refused the credentials; {_CREDENTIALS_FIX}")
    # The message is a chain of Rust errors, and the last one is the cause.
    cause = one_line(re.split(r"\b(?:error|message|source): ", detail)[-1].strip('"{}() '), 200)
    if any(word in text for word in _TLS_FAULTS):
        return Misconfigured(f"TLS with Temporal at {address} failed ({cause}); check TEMPORAL_TLS*")
    if "invalid uri" in text or "invalid target" in text:
        return Misconfigured(
            one_line(f"{address!r} is not a Temporal address; set TEMPORAL_ADDRESS to host:port")
        )
    if "connection refused" in text:
        cause = "connection refused"
    elif any(word in text for word in _HANG_UPS):
        # This may be a TLS mismatch, but a load balancer with no backend hangs up too, so keep waiting.
        cause = "it hung up, as it may if TEMPORAL_TLS* are not what it expects"
    return NotUp(f"Temporal at {address} is not answering ({cause}); its address comes from TEMPORAL_ADDRESS")
