"""The `oidc` auth-provider: an id-token, which is renewed with a refresh token as client-go renews it."""

import asyncio
import base64
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from urllib.parse import quote_plus

import aiohttp
import orjson
import structlog
from yarl import URL

from longwatch.kube.auth.endpoint import Endpoint, pem
from longwatch.kube.auth.kubeconfig import KubeContext, read_user, update_auth_provider
from longwatch.kube.auth.sessions import CONNECTION_ERRORS, new_session, what_happened
from longwatch.kube.errors import ConfigError
from longwatch.kube.kinds import Json

TIMEOUT = 30.0
# A token is renewed this many seconds early, since the API server's clock may be ahead.
_EARLY = 10.0
# Only these codes of RFC 6749 are quoted, because any other text of the issuer could hold a credential.
_ERROR_CODES = (
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "invalid_scope",
    "unauthorized_client",
    "unsupported_grant_type",
)

_Settings = dict[str, str]

# The newest tokens, by the login that a kubeconfig still holds because they could not be saved there.
# All of a process's clients need them, since an issuer may accept each refresh token only once.
_unsaved: dict[tuple[str | None, ...], _Settings] = {}

_log = structlog.get_logger("longwatch.kube")


class _Failure(Exception):
    """Why a renewal failed. The text holds no credential."""


class Provider:
    def __init__(self, context: KubeContext) -> None:
        provider = context.user["auth-provider"]
        if provider.get("name") != "oidc":
            raise ConfigError(
                f"{context.origin} uses auth-provider {provider.get('name')!r}, which is not supported: "
                "switch to its exec plugin, such as gke-gcloud-auth-plugin or kubelogin"
            )
        assert context.user_file
        self._origin, self._file, self._user = context.origin, context.user_file, context.user_name
        self._stored = _settings(context.user, self._origin)

    async def token(self) -> tuple[str, float]:
        """The id-token, and the time at which to ask again."""
        if _good_until(self._newest().get("id-token")) <= time.time():
            try:
                await self._renew()
            except _Failure as error:
                raise ConfigError(f"cannot renew the oidc id-token of {self._origin}: {error}") from None
        token = self._newest().get("id-token", "")
        return token, _good_until(token)

    def _newest(self) -> _Settings:
        return self._stored | _unsaved.get(_login(self._stored), {})

    async def _renew(self) -> None:
        async with _one_at_a_time(self._file):
            # kubectl or another client may have used up the refresh token, and saved the next.
            self._read_again()
            if _good_until(self._newest().get("id-token")) > time.time():
                return
            answer = await _refresh(self._newest(), self._origin)
            tokens = {}
            # The old refresh token may be spent even if the answer lacks an id-token.
            if isinstance(refresh_token := answer.get("refresh_token"), str) and refresh_token:
                tokens["refresh-token"] = refresh_token
            if isinstance(id_token := answer.get("id_token"), str) and _good_until(id_token):
                tokens["id-token"] = id_token
            if tokens:
                self._keep(tokens)
            if "id-token" not in tokens:
                raise _Failure("the issuer sent no id_token with an expiry; log in with the scope openid")

    def _read_again(self) -> bool:
        """Take the file's settings, if it still has this user with the same issuer and client."""
        with suppress(ConfigError):
            found = _settings(read_user(self._file, self._user), self._origin)
            if all(found.get(key) == self._stored.get(key) for key in ("idp-issuer-url", "client-id")):
                self._stored = found
                return True
        return False

    def _keep(self, renewed: _Settings) -> None:
        login, tokens = _login(self._stored), {"refresh-token": self._newest()["refresh-token"]} | renewed
        try:
            if not self._read_again():
                raise ConfigError(f"{self._file} no longer has this user")
            update_auth_provider(self._file, self._user, tokens)
        except ConfigError as error:
            _log.warning(
                "could not save the renewed oidc tokens",
                error=str(error),
                effect="if the issuer replaced the refresh token, other programs need a new login",
            )
            _unsaved[login] = tokens
        else:
            self._stored |= tokens
            _unsaved.pop(login, None)


def _settings(user: Json, origin: str) -> _Settings:
    config = user.get("auth-provider", {}).get("config") or {}
    if not isinstance(config, dict) or not all(isinstance(value, str | None) for value in config.values()):
        raise ConfigError(f"the auth-provider's config in {origin} must be a map of texts")
    return {key: value for key, value in config.items() if value}


def _login(settings: _Settings) -> tuple[str | None, ...]:
    return tuple(settings.get(key) for key in ("idp-issuer-url", "client-id", "refresh-token"))


def _good_until(id_token: str | None) -> float:
    """0 for anything but a JWT with an expiry. Checking its signature is the API server's job."""
    try:
        _, claims, _ = (id_token or "").split(".")
        return float(orjson.loads(base64.urlsafe_b64decode(claims + "=="))["exp"]) - _EARLY
    except (ValueError, KeyError, TypeError):
        return 0


@asynccontextmanager
async def _one_at_a_time(kubeconfig: Path) -> AsyncIterator[None]:
    """Excludes other clients and processes, since an issuer may revoke a login whose token is used twice."""
    import fcntl  # Imported late, because only POSIX has it.

    try:
        # The lock is on the folder, because saving replaces the file.
        folder = os.open(kubeconfig.parent, os.O_RDONLY)
    except OSError:
        # Nothing can be saved in such a folder either, which is logged.
        yield
        return
    try:
        deadline = time.monotonic() + TIMEOUT
        while True:
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except OSError as error:
                if not isinstance(error, BlockingIOError) or time.monotonic() > deadline:
                    raise _Failure(f"cannot lock {kubeconfig.parent}: {error.strerror}") from None
            await asyncio.sleep(0.05)
        yield
    finally:
        os.close(folder)


async def _refresh(settings: _Settings, origin: str) -> Json:
    """Find the issuer's token endpoint, and return its answer to the refresh token."""
    for key in ("refresh-token", "idp-issuer-url", "client-id"):
        if key not in settings:
            raise _Failure(f"it has no {key}; log in again")
    authority = base64.b64encode(pem(settings, "idp-certificate-authority", origin) or b"").decode()

    async def ask(url: URL, form: _Settings | None = None, **headers: str) -> tuple[int, Json]:
        server = {"server": str(url), "certificate-authority-data": authority}
        return await _request(
            Endpoint(KubeContext(f"the oidc issuer of {origin}", server, {})), url, form, headers
        )

    discovery = settings["idp-issuer-url"].removesuffix("/") + "/.well-known/openid-configuration"
    status, answer = await ask(_https(discovery, "its idp-issuer-url"))
    if status != 200:
        raise _Failure(_refusal(status, answer, "check the idp-issuer-url"))
    url = _https(str(answer.get("token_endpoint")), "the issuer's token_endpoint")

    form = {"grant_type": "refresh_token", "refresh_token": settings["refresh-token"]}
    client, secret = settings["client-id"], settings.get("client-secret", "")
    basic = base64.b64encode(f"{quote_plus(client)}:{quote_plus(secret)}".encode()).decode()
    status, answer = await ask(url, form, Authorization=f"Basic {basic}")
    if 400 <= status < 500 and answer.get("error") != "invalid_grant":
        # An issuer takes the client's secret in the header or in the body, and client-go also tries both.
        form |= {"client_id": client} | ({"client_secret": secret} if secret else {})
        status, answer = await ask(url, form)
    if status != 200:
        raise _Failure(_refusal(status, answer, "log in again"))
    return answer


async def _request(
    endpoint: Endpoint, url: URL, form: _Settings | None, headers: dict[str, str]
) -> tuple[int, Json]:
    """The status, and the body if that is a JSON object."""
    issuer = f"the issuer at {url.host_port_subcomponent}"
    try:
        async with (
            asyncio.timeout(TIMEOUT),
            new_session(endpoint, force_close=True) as session,
            session.request(
                "POST" if form else "GET",
                url,
                data=form,
                headers={"Accept": "application/json"} | headers,
                ssl=endpoint.tls(None),
                proxy=endpoint.http_proxy,
                allow_redirects=False,
            ) as response,
        ):
            content = await response.read()
    except aiohttp.ClientConnectorCertificateError as error:
        cause = getattr(error.certificate_error, "verify_message", "not trusted")
        raise _Failure(
            f"{issuer} has a certificate that is refused ({cause}); check the idp-certificate-authority"
        ) from None
    except CONNECTION_ERRORS as error:
        raise _Failure(f"{issuer} {what_happened(error, TIMEOUT)}") from None
    with suppress(orjson.JSONDecodeError):
        if isinstance(body := orjson.loads(content), dict):
            return response.status, body
    return response.status, {}


def _https(text: str, what: str) -> URL:
    with suppress(ValueError):
        if (url := URL(text)).scheme == "https" and url.host:
            return url.with_user(None)
    raise _Failure(f"{what} is not an https URL")


def _refusal(status: int, answer: Json, fix: str) -> str:
    text = f"the issuer answered HTTP {status}"
    if answer.get("error") in _ERROR_CODES:
        text += f" ({answer['error']})"
    if 300 <= status < 400:
        return f"{text}, and redirects are not followed"
    return f"{text}; {fix}" if status < 500 else text
