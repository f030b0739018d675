"""Keeps the credential up to date. Requests that need a new one at the same time share one refresh."""

import asyncio
import base64
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from longwatch.kube.auth import exec_plugin, oidc
from longwatch.kube.auth.endpoint import Endpoint, pem
from longwatch.kube.auth.kubeconfig import KubeContext
from longwatch.kube.errors import ConfigError

REREAD_FILES = 60.0
# The least time between two runs of a plugin that keeps failing or whose credentials are refused.
_PAUSE = 1.0


@dataclass(frozen=True)
class Credential:
    authorization: str | None = field(default=None, repr=False)
    certificate: bytes | None = field(default=None, repr=False)
    # On the wall clock, which unlike the monotonic one keeps running while a laptop sleeps.
    expires: float = field(default=math.inf, compare=False)


class Credentials:
    def __init__(self, context: KubeContext, endpoint: Endpoint) -> None:
        self._fetch = _source(context, endpoint)
        self._current: Credential | None = None
        self._refresh: asyncio.Task[Credential] | None = None
        self._refreshed_at = self._rejected_at = -math.inf

    async def get(self) -> Credential:
        """A credential that has not expired. Raises ConfigError, and tries again on a later call."""
        if self._current and time.time() < self._current.expires:
            return self._current
        if self._refresh is None or (self._refresh.done() and time.monotonic() > self._refreshed_at + _PAUSE):
            self._refresh = asyncio.create_task(self._renew())
            # Retrieve a failure even if every caller was cancelled, or asyncio would log it as unhandled.
            self._refresh.add_done_callback(lambda task: task.cancelled() or task.exception())
        # One caller's cancellation must not cancel what the others wait for.
        return await asyncio.shield(self._refresh)

    async def replace(self, rejected: Credential) -> bool:
        """Refresh after a 401, unless someone already has. True if there is another credential to try."""
        refreshing = self._refresh is not None and not self._refresh.done()
        if rejected is self._current and not refreshing and time.monotonic() > self._rejected_at + _PAUSE:
            self._rejected_at = time.monotonic()
            self._current = self._refresh = None
        return await self.get() != rejected

    async def close(self) -> None:
        if self._refresh and self._refresh.cancel():
            await asyncio.wait([self._refresh])

    async def _renew(self) -> Credential:
        try:
            self._current = await self._fetch()
        finally:
            self._refreshed_at = time.monotonic()
        return self._current


def _source(context: KubeContext, endpoint: Endpoint) -> Callable[[], Awaitable[Credential]]:
    user = context.user
    if not endpoint.secure:
        # Like kubectl, send no credential in the clear.
        return _Files(KubeContext(context.origin, context.cluster, {})).read
    files = _Files(context)
    if "auth-provider" in user:
        return partial(_from_provider, oidc.Provider(context), files)
    # Like kubectl, run the plugin only if the user has no token, password or certificate.
    if "exec" in user and not (files.last.authorization or files.last.certificate):
        return partial(_from_plugin, exec_plugin.Plugin(context, endpoint))
    return files.read


async def _from_plugin(plugin: exec_plugin.Plugin) -> Credential:
    token, certificate, expires = await plugin.run()
    header = _bearer(token, f"exec plugin {plugin.name}") if token else None
    return Credential(header, certificate, expires)


async def _from_provider(provider: oidc.Provider, files: "_Files") -> Credential:
    token, expires = await provider.token()
    on_disk = await files.read()
    header = _bearer(token, "the oidc auth-provider")
    return Credential(header, on_disk.certificate, min(expires, on_disk.expires))


class _Files:
    """The credentials in the kubeconfig, and in the files that it names, which may be rotated."""

    def __init__(self, context: KubeContext) -> None:
        self._user, self._origin = context.user, context.origin
        self.last = self._load()

    async def read(self) -> Credential:
        try:
            self.last = self._load()
        except ConfigError:
            # A file can be missing or empty while it is being rotated, so keep its previous content.
            return Credential(self.last.authorization, self.last.certificate, time.time() + _PAUSE)
        return self.last

    def _load(self) -> Credential:
        chain, key = (pem(self._user, name, self._origin) for name in ("client-certificate", "client-key"))
        if chain is not None and not (chain and key):
            raise ConfigError(f"{self._origin} needs both a client-certificate and its client-key, not empty")
        certificate = chain + b"\n" + key if chain and key else None
        return Credential(self._authorization(), certificate, time.time() + REREAD_FILES)

    def _authorization(self) -> str | None:
        user = self._user
        if "tokenFile" in user:
            what = f"{user['tokenFile']}, the token file of {self._origin}"
            try:
                return _bearer(Path(user["tokenFile"]).read_text("utf-8-sig", "replace"), what)
            except OSError as error:
                if "token" not in user:
                    raise ConfigError(f"cannot read {what}: {error.strerror}") from None
        if "token" in user:
            return _bearer(user["token"], self._origin)
        if "username" in user:
            return (
                "Basic "
                + base64.b64encode(f"{user['username']}:{user.get('password', '')}".encode()).decode()
            )
        return None


def _bearer(token: str, source: str) -> str:
    token = token.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise ConfigError(f"the token from {source} must be one line of ASCII, and not empty")
    return f"Bearer {token}"
