"""The HTTP endpoints of a serving process: /healthz, /readyz and /metrics."""

import os
import re
import socket
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import aiohttp
import prometheus_client
import structlog
from aiohttp import web
from temporalio.runtime import LoggingConfig, PrometheusConfig, Runtime, TelemetryConfig

from longwatch.core.text import explain, one_line
from longwatch.process.errors import Misconfigured

_LOOPBACK = "127.0.0.1"
_EXPORTER_ATTEMPTS = 5
# Defined here, so that a program that only loads the plugin does not export it: it has no /readyz.
_READY = prometheus_client.Gauge("longwatch_ready", "1 while /readyz answers 200")

log = structlog.get_logger()


@dataclass(frozen=True)
class BindAddress:
    # Empty for every interface, IPv4 and IPv6.
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_bind_address(text: str) -> BindAddress | None:
    """Parse an address as controller-runtime does. `0` or an empty text gives None, which opens no port."""
    if text in ("", "0"):
        return None
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]*)):([0-9]{1,5})", text, re.ASCII)
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError(
            f"{one_line(text, 80)!r} is not an address; write it like :8081, 127.0.0.1:8081 or [::1]:8081, "
            "or 0 to keep it closed"
        )
    return BindAddress(match[1] or match[2], int(match[3]))


class Endpoints:
    """Served on the process's own event loop, so that a loop that is stuck fails /healthz."""

    def __init__(
        self,
        probes: BindAddress | None,
        metrics: BindAddress | None,
        diagnose: Callable[[], Awaitable[list[str]]],
    ) -> None:
        self._with_metrics, self._diagnose = metrics is not None, diagnose
        self._exporter: str | None = None
        self._routes: dict[BindAddress, list[web.RouteDef]] = defaultdict(list)
        if probes:
            self._routes[probes] += [web.get("/healthz", self._healthz), web.get("/readyz", self._readyz)]
        if metrics:
            self._routes[metrics].append(web.get("/metrics", self._metrics))
            prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for address, routes in self._routes.items():
                application = web.Application()
                application.add_routes(routes)
                runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
                await runner.setup()
                stack.push_async_callback(runner.cleanup)
                await web.SockSite(runner, _listen(address, routes)).start()
            yield

    def sdk_runtime(self, logging: LoggingConfig) -> Runtime:
        """A Temporal runtime whose metrics appear in /metrics. It exports them on a loopback port."""
        attempts = _EXPORTER_ATTEMPTS
        while self._with_metrics:
            with socket.create_server((_LOOPBACK, 0)) as free:
                address = f"{_LOOPBACK}:{free.getsockname()[1]}"
            exporter = PrometheusConfig(
                address, counters_total_suffix=True, unit_suffix=True, durations_as_seconds=True
            )
            try:
                runtime = Runtime(telemetry=TelemetryConfig(logging=logging, metrics=exporter))
            except ValueError:
                # Another process took the port in between.
                if not (attempts := attempts - 1):
                    raise
            else:
                self._exporter = f"http://{address}/metrics"
                return runtime
        return Runtime(telemetry=TelemetryConfig(logging=logging))

    async def _healthz(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readyz(self, _: web.Request) -> web.Response:
        problems = await self._diagnose()
        lines = "".join(f"{one_line(problem, 1000)}\n" for problem in problems)
        return web.Response(text=lines or "ok\n", status=503 if problems else 200)

    async def _metrics(self, _: web.Request) -> web.Response:
        _READY.set(not await self._diagnose())
        body = prometheus_client.generate_latest() + await self._sdk_metrics()
        return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _sdk_metrics(self) -> bytes:
        if not self._exporter:
            return b""
        try:
            timeout = aiohttp.ClientTimeout(total=3)
            async with aiohttp.request(
                "GET", self._exporter, timeout=timeout, raise_for_status=True
            ) as answer:
                return await answer.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            log.warning("could not read the Temporal SDK's metrics", error=explain(error))
            return b""


def _listen(address: BindAddress, routes: list[web.RouteDef]) -> socket.socket:
    everywhere = address.host in ("", "::") and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if everywhere or ":" in address.host else socket.AF_INET
    try:
        return socket.create_server((address.host, address.port), family=family, dualstack_ipv6=everywhere)
    except OSError as error:
        flag = "--metrics-bind-address" if routes[0].path == "/metrics" else "--health-probe-bind-address"
        cause = os.strerror(error.errno).lower() if error.errno and error.errno > 0 else "no such host"
        raise Misconfigured(f"cannot listen on {address}: {cause}; choose another {flag}") from None
