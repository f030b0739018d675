"""HTTP requests to the API server, with deadlines and with the retries that are always safe."""

import asyncio
import contextlib
import copy
import random
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
from yarl import URL

from longwatch.kube import request_log
from longwatch.kube.auth.credentials import Credential, Credentials
from longwatch.kube.auth.endpoint import Endpoint, impersonation
from longwatch.kube.auth.kubeconfig import KubeContext
from longwatch.kube.auth.sessions import (
    CONNECTION_ERRORS,
    UpgradeRefused,
    connection_error,
    new_session,
    was_dropped,
)
from longwatch.kube.backoff import Backoff
from longwatch.kube.errors import Unreachable
from longwatch.kube.refusals import refusal
from longwatch.kube.shared_reads import SharedReads
from longwatch.kube.slots import Caller, Slots
from longwatch.kube.targets import Target

CONNECTIONS = 64
TIMEOUT = 30.0
# When the server asks for a retry: the most seconds that one request waits in total, and the most attempts.
PATIENCE = 20.0
ATTEMPTS = 8

_METHODS = {"create": "POST", "update": "PUT", "patch": "PATCH", "apply": "PATCH", "delete": "DELETE"}

_Answer = tuple[aiohttp.ClientResponse, bytes]


@dataclass(slots=True)
class _Call:
    target: Target
    url: URL
    accept: str
    timeout: float
    body: bytes | None = field(default=None, repr=False)
    content_type: str = "application/json"
    attempts: int = 0
    sent_at: float = 0.0
    backoff: Backoff = field(default_factory=lambda: Backoff(first=1, longest=4))
    waited: float = 0.0
    reauthenticated: bool = False


class Transport:
    def __init__(self, context: KubeContext) -> None:
        self._endpoint = endpoint = Endpoint(context)
        self.server, self.namespace = endpoint.server, context.namespace
        self._credentials = Credentials(context, endpoint)
        self._headers = [
            ("User-Agent", _user_agent()),
            ("Accept-Encoding", "gzip" if endpoint.compress else "identity"),
            *impersonation(context),
        ]
        # Requests queue here and not in the pool, so that the wait does not count against their deadline.
        self._slots = Slots(CONNECTIONS)
        self._caller = Caller()
        self._reads = SharedReads[_Answer]()
        self._pooled = new_session(endpoint, force_close=False)
        self._single_use = new_session(endpoint, force_close=True)
        self._warnings = request_log.Warnings()

    def on_behalf_of(self, caller: Caller) -> "Transport":
        """A view on the same connections, whose requests count against the caller's share of the slots."""
        view = copy.copy(self)
        view._caller = caller
        return view

    async def close(self) -> None:
        await self._credentials.close()
        await self._pooled.close()
        await self._single_use.close()

    async def request(
        self,
        target: Target,
        query: dict[str, str] | None = None,
        *,
        accept: str = "application/json",
        body: bytes | None = None,
        content_type: str = "application/json",
        timeout: float | None = None,
        before: Callable[[], None] | None = None,
    ) -> bytes:
        """The body of a successful answer. A write is sent again only if the server said it did nothing."""
        call = _Call(target, self._url(target, query), accept, timeout or TIMEOUT, body, content_type)
        session = self._pooled
        while True:
            async with self._slots.take(self._caller):
                credential = await self._credentials.get()
                if before:
                    before()
                exchange = partial(self._exchange, session, call, credential)
                try:
                    # Reads are shared inside the slot, so that none waits for another caller's slot.
                    answer, content = await (
                        exchange()
                        if target.verb in _METHODS
                        else self._reads.read((call.url, accept, credential), exchange)
                    )
                except CONNECTION_ERRORS as error:
                    if target.verb in _METHODS or session is self._single_use or not was_dropped(error):
                        raise connection_error(self._endpoint, target, error, call.timeout) from None
                    # Whatever closed this connection may have closed the rest of the pool too.
                    session = self._single_use
                    continue
            if 200 <= answer.status < 300:
                return content
            await self._recover(call, credential, answer, content)

    async def stream(
        self, target: Target, query: dict[str, str], *, accept: str, silence: float
    ) -> AsyncGenerator[bytes]:
        """Yield an empty chunk once the server has accepted the request, and then the body as it arrives.

        It takes no slot, and raises Unreachable after `silence` seconds without data.
        """
        call = _Call(target, self._url(target, query), accept, silence)
        while True:
            credential = await self._credentials.get()
            answer = None
            try:
                async with asyncio.timeout(silence):
                    answer = await self._send(self._single_use, call, credential)
                    self._record(call, answer)
                    chunk = b"" if answer.status == 200 else await answer.read()
                while answer.status == 200:
                    yield chunk
                    async with asyncio.timeout(silence):
                        if not (chunk := await answer.content.readany()):
                            return
            except CONNECTION_ERRORS as error:
                if answer is None:
                    self._record(call, None)
                raise connection_error(self._endpoint, target, error, call.timeout) from None
            finally:
                if answer is not None:
                    answer.close()
            await self._recover(call, credential, answer, chunk)

    async def websocket(
        self,
        target: Target,
        query: list[tuple[str, str]],
        *,
        protocol: str,
        timeout: float,
        before: Callable[[], None] | None,
    ) -> AsyncGenerator[bytes]:
        """Yield an empty message once the server has accepted the request, and then those that it sends.

        It takes no slot, and is sent again only if the server said that it did nothing.
        """
        # The call's own URL is logged, and the query may hold a password.
        call = _Call(target, self._url(target, None), "*/*", timeout)
        deadline = asyncio.get_running_loop().time() + timeout
        while True:
            credential, socket = await self._credentials.get(), None
            if before:
                before()
            try:
                async with asyncio.timeout_at(deadline):
                    socket = await self._single_use.ws_connect(
                        self._url(target, query), protocols=[protocol], **self._options(call, credential)
                    )
                request_log.record(target, call.url, 101, time.monotonic() - call.sent_at)
                data = b""
                while isinstance(data, bytes):
                    yield data
                    async with asyncio.timeout_at(deadline):
                        data = (await socket.receive()).data
                return
            except UpgradeRefused as refused:
                self._record(call, refused.answer)
                await self._recover(call, credential, refused.answer, refused.content)
            except CONNECTION_ERRORS as error:
                if socket is None:
                    self._record(call, None)
                raise connection_error(self._endpoint, target, error, timeout) from None
            finally:
                if socket is not None:
                    # A command that goes on printing would keep the close from ever timing out.
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(socket.close(), 1)

    def _url(self, target: Target, query: dict[str, str] | list[tuple[str, str]] | None) -> URL:
        search = "?" + urlencode(query, quote_via=quote, errors="replace") if query else ""
        return URL(self.server + target.path() + search, encoded=True)

    async def _exchange(self, session: aiohttp.ClientSession, call: _Call, credential: Credential) -> _Answer:
        try:
            async with asyncio.timeout(call.timeout), await self._send(session, call, credential) as answer:
                content = await answer.read()
        except CONNECTION_ERRORS:
            self._record(call, None)
            raise
        self._record(call, answer)
        return answer, content

    async def _send(
        self, session: aiohttp.ClientSession, call: _Call, credential: Credential
    ) -> aiohttp.ClientResponse:
        method = _METHODS.get(call.target.verb, "GET")
        options = self._options(call, credential)
        return await session.request(method, call.url, data=call.body, allow_redirects=False, **options)

    def _options(self, call: _Call, credential: Credential) -> dict[str, Any]:
        call.sent_at = time.monotonic()
        if self._pooled.closed:
            raise Unreachable(f"cannot {call.target}: the client is closed")
        headers = [*self._headers, ("Accept", call.accept)]
        if credential.authorization:
            headers.append(("Authorization", credential.authorization))
        if call.body is not None:
            headers.append(("Content-Type", call.content_type))
        return {
            "headers": headers,
            "ssl": self._endpoint.tls(credential.certificate),
            "server_hostname": self._endpoint.server_name,
            "proxy": self._endpoint.http_proxy,
        }

    async def _recover(
        self, call: _Call, used: Credential, answer: aiohttp.ClientResponse, content: bytes
    ) -> None:
        """Wait and return if the call should be tried again. Otherwise raise the server's refusal."""
        call.attempts += 1
        if answer.status == 401 and not call.reauthenticated:
            call.reauthenticated = True
            if await self._credentials.replace(used):
                return
        error = refusal(call.target, answer.status, content)
        # A budget's refusal can carry Retry-After too, but it is an answer and not a sign of overload.
        delay = None if "DisruptionBudget" in error._causes else _retry_after(call, answer)
        if delay is None or call.attempts >= ATTEMPTS or call.waited + delay > PATIENCE:
            raise error
        call.waited += delay
        await asyncio.sleep(delay * random.uniform(1, 1.2))

    def _record(self, call: _Call, answer: aiohttp.ClientResponse | None) -> None:
        seconds = time.monotonic() - call.sent_at
        request_log.record(call.target, call.url, answer.status if answer else "error", seconds)
        if answer:
            self._warnings.log(call.target, answer.headers.getall("Warning", ()))


def _retry_after(call: _Call, answer: aiohttp.ClientResponse) -> float | None:
    reading = call.target.verb not in (*_METHODS, "exec")
    header = answer.headers.get("Retry-After")
    if header is None:
        # For a write, such a 429 is a refusal, as when an admission webhook delays an eviction.
        return call.backoff.next() if answer.status == 429 and reading else None
    if answer.status == 429 or (answer.status >= 500 and reading):
        with contextlib.suppress(ValueError):
            return max(int(header[:9]), 0.1)
        return call.backoff.next()
    return None


def _user_agent() -> str:
    try:
        return f"longwatch/{metadata.version('longwatch')}"
    except metadata.PackageNotFoundError:
        return "longwatch"
