"""aiohttp sessions for an endpoint, and the errors to raise when their connections fail."""

import os
import ssl

import aiohttp

from longwatch.kube.auth.endpoint import Endpoint
from longwatch.kube.errors import ConfigError, KubeError, Unreachable
from longwatch.kube.targets import Target

CONNECT_TIMEOUT = 10.0
CONNECTION_ERRORS = (aiohttp.ClientError, OSError)
_DROPPED = (aiohttp.ClientPayloadError, aiohttp.ClientOSError, ConnectionError)
_TOO_WEAK = "reissue it and its authority's with an RSA key of 2048 bits or more, signed with SHA-256"
# By OpenSSL's X509_V_ERR code: the faults that no setting in the kubeconfig corrects.
_CERTIFICATE_ADVICE = {
    9: "check this machine's clock",
    10: "renew it, or check this machine's clock",
    26: "its nsCertType or extendedKeyUsage does not allow a server, so reissue it without that limit",
    66: _TOO_WEAK,
    67: _TOO_WEAK,
    68: _TOO_WEAK,
}


class _SocksFailure(aiohttp.ClientError):
    """The SOCKS proxy made no connection. The text is safe to show."""


class UpgradeRefused(Exception):
    """The server answered the request for a WebSocket with an ordinary response."""

    def __init__(self, answer: aiohttp.ClientResponse, content: bytes) -> None:
        self.answer, self.content = answer, content


def new_session(endpoint: Endpoint, *, force_close: bool) -> aiohttp.ClientSession:
    middlewares = [_never_resend, _keep_refusals_of_upgrades]
    if proxy := endpoint.socks_proxy:
        from aiohttp_socks import ProxyConnector  # Few need it, and importing it is slow.

        middlewares.append(_explain_socks_errors)
        connector: aiohttp.TCPConnector = ProxyConnector(
            proxy.host or "",
            proxy.port or 1080,
            username=proxy.user,
            password=proxy.password,
            rdns=True,
            limit=0,
            force_close=force_close,
        )
    else:
        connector = aiohttp.TCPConnector(limit=0, force_close=force_close)
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_TIMEOUT),
        cookie_jar=aiohttp.DummyCookieJar(),
        read_bufsize=2**18,
        middlewares=middlewares,
    )


def was_dropped(error: BaseException) -> bool:
    """Whether a connection was open and then broke."""
    return isinstance(error, _DROPPED) and not isinstance(error, aiohttp.ClientConnectorError)


def connection_error(endpoint: Endpoint, target: Target, error: BaseException, timeout: float) -> KubeError:
    """Our error for one of CONNECTION_ERRORS. aiohttp's own text can quote headers, bodies and passwords."""
    server = f"the API server at {endpoint.server}"
    if proxy := endpoint.http_proxy or endpoint.socks_proxy:
        server += f" (through the proxy {proxy.host_port_subcomponent})"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = getattr(error.certificate_error, "verify_message", "not trusted")
        advice = _CERTIFICATE_ADVICE.get(
            getattr(error.certificate_error, "verify_code", 0),
            f"check the certificate-authority and tls-server-name of {endpoint.origin}",
        )
        return ConfigError(f"cannot {target}: the certificate of {server} is refused ({cause}); {advice}")
    return Unreachable(f"cannot {target}: {server} {what_happened(error, timeout)}")


def what_happened(error: BaseException, timeout: float) -> str:
    """What a server did, for one of CONNECTION_ERRORS, in words that are safe to show."""
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return f"accepted no connection in {CONNECT_TIMEOUT:g} s"
    if isinstance(error, TimeoutError):
        return f"did not answer in {timeout:g} s"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"cannot be reached: the proxy answered HTTP {error.status}"
    if isinstance(error, _SocksFailure):
        return f"cannot be reached: {error}"
    if isinstance(error, aiohttp.ClientConnectorError):
        cause = error.os_error
        plain = not isinstance(cause, ssl.SSLError) and (cause.errno or 0) > 0
        reason = os.strerror(cause.errno or 0) if plain else cause.strerror
        return f"cannot be reached: {reason or type(cause).__name__}"
    return (
        "dropped the connection" if was_dropped(error) else f"sent no valid answer ({type(error).__name__})"
    )


async def _never_resend(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp silently repeats a PUT or DELETE after these errors, though the server may have acted on it."""
    try:
        return await handler(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError):
        raise aiohttp.ClientConnectionResetError from None


async def _keep_refusals_of_upgrades(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp would follow a redirect, or drop the body that says why the server refused."""
    answer = await handler(request)
    if "Upgrade" in request.headers and answer.status != 101:
        raise UpgradeRefused(answer, await answer.read())
    return answer


async def _explain_socks_errors(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp_socks raises errors that are not aiohttp's."""
    from aiohttp_socks import ProxyConnectionError, ProxyError, ProxyTimeoutError

    try:
        return await handler(request)
    except ssl.SSLCertVerificationError as error:
        raise aiohttp.ClientConnectorCertificateError(request.connection_key, error) from None
    except (ProxyConnectionError, ProxyError, ProxyTimeoutError) as error:
        raise _SocksFailure(str(error) or "the proxy hung up") from None
