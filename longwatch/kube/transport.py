"""HTTP to the API server: connections, deadlines, and the retries that are always safe.

Requests go straight to aiohttp. kubernetes.aio's request path encodes bodies with `json`, takes two thread
hops a request to look for proxies, and cannot change a client certificate.
"""

import asyncio
import contextlib
import os
import random
import ssl
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from importlib import metadata
from urllib.parse import quote, urlencode

import aiohttp
from prometheus_client import Counter
from yarl import URL

from longwatch.kube.credentials import Credential, Credentials
from longwatch.kube.endpoint import Endpoint, impersonation
from longwatch.kube.errors import ConfigError, KubeError, Unreachable
from longwatch.kube.kubeconfig import Context
from longwatch.kube.refusals import refusal
from longwatch.kube.targets import Target

CONNECTIONS = 64
CONNECT_TIMEOUT = 10.0
TIMEOUT = 30.0
# The most that one request waits in all on Retry-After, and how often it tries.
PATIENCE = 20.0
ATTEMPTS = 8

_METHODS = {"create": "POST", "patch": "PATCH", "apply": "PATCH", "delete": "DELETE"}
_BROKEN = (aiohttp.ClientError, OSError)
_DROPPED = (
    aiohttp.ServerDisconnectedError,
    aiohttp.ClientPayloadError,
    aiohttp.ClientOSError,
    ConnectionError,
)
_REQUESTS = Counter("longwatch_kube_requests", "Requests to the API server.", ["verb", "resource", "code"])


@dataclass(slots=True)
class _Call:
    target: Target
    url: URL
    accept: str
    timeout: float
    body: bytes | None = field(default=None, repr=False)
    content_type: str = "application/json"
    attempts: int = 0
    waited: float = 0.0
    reauthenticated: bool = False


class Transport:
    def __init__(self, context: Context) -> None:
        self._endpoint = endpoint = Endpoint(context)
        self.server = endpoint.server
        self._credentials = Credentials(context, endpoint)
        self._tls: tuple[bytes | None, ssl.SSLContext] = (None, endpoint.tls(None))
        self._headers = [
            ("User-Agent", _user_agent()),
            ("Accept-Encoding", "gzip" if endpoint.compress else "identity"),
            *impersonation(context),
        ]
        # Requests queue here and not in the pool, so that waiting counts against no deadline.
        self._slots = asyncio.Semaphore(CONNECTIONS)
        self._pooled = _session(force_close=False)
        self._single_use = _session(force_close=True)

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
            async with self._slots:
                credential = await self._credentials.get()
                if before:
                    before()
                try:
                    async with (
                        asyncio.timeout(call.timeout),
                        await self._send(session, call, credential) as answer,
                    ):
                        content = await answer.read()
                except _BROKEN as error:
                    _count(target, "error")
                    if target.verb in _METHODS or session is self._single_use or not _was_dropped(error):
                        raise self._unreachable(call, error) from None
                    # Whatever closed this connection may have closed the rest of the pool too.
                    session = self._single_use
                    continue
            _count(target, answer.status)
            if 200 <= answer.status < 300:
                return content
            await self._recover(call, credential, answer, content)

    async def stream(
        self, target: Target, query: dict[str, str], *, accept: str, silence: float
    ) -> AsyncGenerator[bytes]:
        """An empty chunk once the server has accepted, then the body as it comes. Takes no slot."""
        call = _Call(target, self._url(target, query), accept, silence)
        while True:
            credential = await self._credentials.get()
            answer = None
            try:
                async with asyncio.timeout(silence):
                    answer = await self._send(self._single_use, call, credential)
                    _count(target, answer.status)
                    chunk = b"" if answer.status == 200 else await answer.read()
                while answer.status == 200:
                    yield chunk
                    async with asyncio.timeout(silence):
                        if not (chunk := await answer.content.readany()):
                            return
            except _BROKEN as error:
                if answer is None:
                    _count(target, "error")
                raise self._unreachable(call, error) from None
            finally:
                if answer is not None:
                    answer.close()
            await self._recover(call, credential, answer, chunk)

    def _url(self, target: Target, query: dict[str, str] | None) -> URL:
        search = "?" + urlencode(query, quote_via=quote, errors="replace") if query else ""
        return URL(self.server + target.path() + search, encoded=True)

    async def _send(
        self, session: aiohttp.ClientSession, call: _Call, credential: Credential
    ) -> aiohttp.ClientResponse:
        if session.closed:
            raise Unreachable(f"cannot {call.target}: the client is closed")
        if credential.certificate != self._tls[0]:
            # The pool is keyed by context, so connections with the old certificate are not used again.
            self._tls = (credential.certificate, self._endpoint.tls(credential.certificate))
        headers = [*self._headers, ("Accept", call.accept)]
        if credential.authorization:
            headers.append(("Authorization", credential.authorization))
        if call.body is not None:
            headers.append(("Content-Type", call.content_type))
        return await session.request(
            _METHODS.get(call.target.verb, "GET"),
            call.url,
            data=call.body,
            headers=headers,
            ssl=self._tls[1],
            server_hostname=self._endpoint.server_name,
            proxy=self._endpoint.proxy,
            allow_redirects=False,
        )

    async def _recover(
        self, call: _Call, used: Credential, answer: aiohttp.ClientResponse, content: bytes
    ) -> None:
        """Return when the call is worth another attempt, and raise the server's refusal otherwise."""
        call.attempts += 1
        if answer.status == 401 and not call.reauthenticated:
            call.reauthenticated = True
            if await self._credentials.replace(used):
                return
        delay = _retry_after(call, answer)
        if delay is None or call.attempts >= ATTEMPTS or call.waited + delay > PATIENCE:
            raise refusal(call.target, answer.status, content)
        call.waited += delay
        await asyncio.sleep(delay * random.uniform(1, 1.2))

    def _unreachable(self, call: _Call, error: BaseException) -> KubeError:
        place = f"the API server at {self.server}"
        if proxy := self._endpoint.proxy:
            place += f" (through the proxy {proxy.host}:{proxy.port})"
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            cause = getattr(error.certificate_error, "verify_message", "not trusted")
            return ConfigError(
                f"cannot {call.target}: the certificate of {place} is refused ({cause}); "
                f"check the certificate-authority and tls-server-name of {self._endpoint.origin}"
            )
        return Unreachable(f"cannot {call.target}: {place} {_fault(error, call.timeout)}")


def _session(*, force_close: bool) -> aiohttp.ClientSession:
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=force_close),
        timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_TIMEOUT),
        cookie_jar=aiohttp.DummyCookieJar(),
        read_bufsize=2**18,
    )
    # Otherwise aiohttp repeats a DELETE whose answer was lost, without a word to `before`.
    session._retry_connection = False
    return session


def _was_dropped(error: BaseException) -> bool:
    return isinstance(error, _DROPPED) and not isinstance(error, aiohttp.ClientConnectorError)


def _fault(error: BaseException, timeout: float) -> str:
    # aiohttp's own messages can quote headers, bodies and a proxy's password.
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return f"accepted no connection in {CONNECT_TIMEOUT:g} s"
    if isinstance(error, TimeoutError):
        return f"did not answer in {timeout:g} s"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"cannot be reached: the proxy answered HTTP {error.status}"
    if isinstance(error, aiohttp.ClientConnectorError):
        cause = error.os_error
        plain = not isinstance(cause, ssl.SSLError) and (cause.errno or 0) > 0
        reason = os.strerror(cause.errno or 0) if plain else cause.strerror
        return f"cannot be reached: {reason or type(cause).__name__}"
    return (
        "dropped the connection" if _was_dropped(error) else f"sent no valid answer ({type(error).__name__})"
    )


def _retry_after(call: _Call, answer: aiohttp.ClientResponse) -> float | None:
    reading = call.target.verb not in _METHODS
    header = answer.headers.get("Retry-After")
    if header is None:
        # For a write this is a verdict, as when a disruption budget refuses an eviction.
        return 1.0 if answer.status == 429 and reading else None
    if answer.status == 429 or (answer.status >= 500 and reading):
        with contextlib.suppress(ValueError):
            return max(int(header[:9]), 0.1)
        return 1.0
    return None


def _count(target: Target, code: int | str) -> None:
    _REQUESTS.labels(target.verb, target.resource, code).inc()


def _user_agent() -> str:
    try:
        return f"longwatch/{metadata.version('longwatch')}"
    except metadata.PackageNotFoundError:
        return "longwatch"
