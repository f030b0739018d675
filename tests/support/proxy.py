"""A loopback fault proxy in front of the real API server. It forwards the caller's own token.

    async with Proxy(stack.kubeconfig) as proxy:              # or stack.kubeconfig_for(rules)
        ...                                                   # give proxy.kubeconfig to a client or a process
        proxy.seen(verb="write", resource="pods/status")      # also proxy.requests, .reads and .writes
        proxy.fail(429, headers={"Retry-After": "1"}, verb="list", times=2)
        proxy.call(lambda request: worker.kill(), after=True, verb="write", skip=2)   # after write 3
        held = proxy.hold(verb="delete")
        await held.reached()
        held.release()
        proxy.cut_watches(resource="pods")                    # the open ones; also silence_watches, inject

A fault affects one request unless `times` says otherwise (None is all). See proxy_rules.py for all faults
and filters. The proxy runs on the test's event loop, so a blocking call in the test stalls it.
"""

import asyncio
import base64
import inspect
import json
import ssl
import tempfile
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import aiohttp
import yaml
from aiohttp import web
from yarl import URL

from tests.support.certificates import self_signed
from tests.support.proxy_rules import Request, Rules

_HOP_HEADERS = {"host", "connection", "content-length", "transfer-encoding", "accept-encoding"}


class Proxy(Rules):
    def __init__(self, kubeconfig, *, client_authority=None):
        """With `client_authority` (PEM), callers must also present a certificate that it has signed."""
        super().__init__()
        self.requests, self._record_requests = [], []
        self._base = Path(kubeconfig)
        self._client_authority = client_authority
        self._watches = {}
        self._tasks = set()
        self._exit = AsyncExitStack()

    async def __aenter__(self):
        self._folder = Path(self._exit.enter_context(tempfile.TemporaryDirectory(prefix="proxy-")))
        self._server, trust = _upstream(self._base)
        self._session = await self._exit.enter_async_context(
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, ssl=trust),
                timeout=aiohttp.ClientTimeout(total=None),
                headers={"Accept-Encoding": "identity"},
            )
        )
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        self._exit.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=self._tls()).start()
        self.port = runner.addresses[0][1]
        self.kubeconfig = self.kubeconfig_for(self._base)
        return self

    async def __aexit__(self, *exception):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._exit.aclose()

    def kubeconfig_for(self, base):
        """A kubeconfig with the identity of `base` that points at this proxy."""
        config = yaml.safe_load(Path(base).read_text())
        authority = base64.b64encode(self.certificate).decode()
        for entry in config["clusters"]:
            entry["cluster"] = {
                "server": f"https://127.0.0.1:{self.port}",
                "certificate-authority-data": authority,
            }
        with tempfile.NamedTemporaryFile("w", dir=self._folder, suffix=".kubeconfig", delete=False) as file:
            json.dump(config, file)
        return Path(file.name)

    def seen(self, **which):
        return [request for request in (*self.requests, *self._record_requests) if request.matches(**which)]

    @property
    def reads(self):
        return self.seen(verb="read")

    @property
    def writes(self):
        return self.seen(verb="write")

    def cut_watches(self, **which):
        for watch in self._open_watches(which):
            watch.drop()

    def silence_watches(self, **which):
        for watch in self._open_watches(which):
            watch.silent = True

    async def inject(self, data, **which):
        """Put bytes into the open watches, as if the server had sent them."""
        for watch in self._open_watches(which):
            await watch.response.write(data)

    def _open_watches(self, which):
        watches = [watch for request, watch in self._watches.items() if request.matches(**which)]
        assert watches, f"no open watch matches {which}"
        return watches

    def _tls(self):
        self.certificate, key = self_signed("proxy.test")
        (self._folder / "server.pem").write_bytes(self.certificate + key)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._folder / "server.pem")
        if self._client_authority:
            context.load_verify_locations(cadata=self._client_authority.decode())
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    async def _handle(self, incoming):
        peer = incoming.get_extra_info("peercert")
        request = Request(
            incoming.method,
            incoming.path,
            dict(incoming.query),
            incoming.headers,
            await incoming.content.read(),
            time.monotonic(),
            peer["subject"][0][0][1] if peer else None,
        )
        (self._record_requests if request.is_record else self.requests).append(request)
        reply = _Reply(incoming)
        task = asyncio.create_task(self._relay(request, reply, [f for f in self.faults if f.claims(request)]))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        # A write that was sent still reaches the server if its sender disconnects.
        await (asyncio.shield(task) if request.is_write else task)
        return reply.response

    async def _relay(self, request, reply, faults):
        try:
            if await _strike(request, reply, [fault for fault in faults if not fault.after]):
                return
            url = URL(self._server + reply.incoming.raw_path, encoded=True)
            headers = [
                (key, value) for key, value in request.headers.items() if key.lower() not in _HOP_HEADERS
            ]
            async with self._session.request(
                request.method, url, headers=headers, data=request.body or None
            ) as answer:
                request.status = answer.status
                if await _strike(request, reply, [fault for fault in faults if fault.after]):
                    return
                await reply.begin(answer.status, answer.headers)
                if request.verb == "watch":
                    self._watches[request] = reply
                async for chunk in answer.content.iter_any():
                    await reply.send(chunk)
                if reply.silent:
                    await asyncio.Event().wait()
        except (aiohttp.ClientError, ConnectionError):
            reply.drop()
        finally:
            request.open = False
            self._watches.pop(request, None)


class _Reply:
    """The response to the client, and the faults to inject into it."""

    def __init__(self, incoming):
        self.incoming = incoming
        self.response = web.StreamResponse()
        self.silent = False
        self.piece = None
        self.limit = None  # A fault that begins at a given byte of the answer, and its request.
        self._sent = 0

    async def begin(self, status, headers):
        kept = [(key, value) for key, value in (headers or {}).items() if key.lower() not in _HOP_HEADERS]
        self.response = web.StreamResponse(status=status, headers=kept)
        await self.response.prepare(self.incoming)
        await self.send(b"")

    async def send(self, data):
        if self.silent:
            return
        fault, request = self.limit or (None, None)
        if fault:
            data = data[: fault.value - self._sent]
        self._sent += len(data)
        size = self.piece or len(data) or 1
        for start in range(0, len(data), size):
            await self.response.write(data[start : start + size])
            if self.piece:
                await asyncio.sleep(0)
        if fault and self._sent == fault.value:
            fault.hits.append(request)
            self.silent = True
            if fault.action == "cut":
                raise ConnectionResetError

    def drop(self):
        if self.incoming.transport:
            self.incoming.transport.close()


async def _strike(request, reply, faults):
    """Carry out the faults. True if one of them has ended the request."""
    for fault in faults:
        if fault.action in ("cut", "silence") and fault.value is not None:
            reply.limit = (fault, request)
            continue
        fault.hits.append(request)
        if fault.action == "rechunk":
            reply.piece = fault.value
        elif fault.action == "hold":
            await fault.released.wait()
        elif fault.action == "call":
            if inspect.isawaitable(result := fault.value(request)):
                await result
        elif fault.action == "cut":
            raise ConnectionResetError
        else:
            request.status, body, headers = fault.value
            with suppress(ConnectionError):
                await reply.begin(request.status, headers)
                await reply.send(body)
            return True
    return False


def _upstream(kubeconfig):
    [cluster] = (entry["cluster"] for entry in yaml.safe_load(kubeconfig.read_text())["clusters"])
    assert URL(cluster["server"]).host == "127.0.0.1", "the proxy forwards only to a local stack"
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if "certificate-authority" in cluster:
        trust.load_verify_locations(kubeconfig.parent / cluster["certificate-authority"])
    else:
        trust.load_verify_locations(cadata=base64.b64decode(cluster["certificate-authority-data"]).decode())
    return cluster["server"], trust
