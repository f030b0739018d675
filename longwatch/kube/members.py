"""Clients for the clusters that ClusterProfiles describe. Each cluster has connections of its own."""

import asyncio
import math
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from prometheus_client import Counter

from longwatch.kube.auth import profiles
from longwatch.kube.auth.kubeconfig import KubeContext
from longwatch.kube.client import Kube
from longwatch.kube.errors import (
    ConfigError,
    Conflict,
    Expired,
    Invalid,
    InvalidName,
    KindMissing,
    KubeError,
    NotFound,
    OutOfScope,
)
from longwatch.kube.kinds import CLUSTER_PROFILE, CLUSTER_PROFILE_V1ALPHA2, SECRET, Json
from longwatch.kube.slots import Caller
from longwatch.kube.transport import Transport

# A client that lives on, as in a watch, reads the profile again after this many seconds.
_LOOKUP_LIFETIME = 10.0
_KEPT_WHILE_UNUSED = 120.0
# These are answers about one object, from a cluster that works.
_ORDINARY = (NotFound, Conflict, Invalid, Expired)

_ERRORS = Counter(
    "longwatch_cluster_errors", "Requests to another cluster that it did not serve.", ["profile"]
)


@dataclass(eq=False)
class _Connection:
    name: str
    context: KubeContext
    transport: Transport
    requests: int = 0
    used_at: float = field(default_factory=time.monotonic)


class Members:
    def __init__(
        self, hub: Kube, namespaces: Sequence[str] = (), provider_file: str | os.PathLike[str] | None = None
    ) -> None:
        """Raises ConfigError if the provider file cannot be read."""
        if isinstance(namespaces, str):
            raise TypeError(f"cluster_namespaces must be a list of names, such as [{namespaces!r}]")
        self._hub, self._namespaces = hub._unscoped(), namespaces
        self._providers = profiles.read_providers(provider_file) if provider_file else []
        self._connections: list[_Connection] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        while self._connections:
            await self._connections.pop().transport.close()

    def client(self, name: str) -> Kube:
        """This makes no request. The client's first one reads the profile and the credentials."""
        namespace, _, own_name = name.partition("/")
        if not namespace or not own_name or "/" in own_name:
            raise InvalidName(f"{name!r:.80} is no cluster: give its ClusterProfile as namespace/name")
        if namespace not in self._namespaces:
            raise OutOfScope(
                f"cluster {name} is not served: add the namespace {namespace} to --cluster-namespaces"
            )
        return Kube(_MemberTransport(_Lookup(self, name)), ())

    async def connection_to(self, name: str) -> _Connection:
        await self._close_unused()
        context = await self._context_of(name)
        for connection in self._connections:
            if connection.name == name and connection.context == context:
                return connection
        # Requests that are under way with the earlier credentials keep their connection.
        self._connections.append(_Connection(name, context, Transport(context)))
        return self._connections[-1]

    async def _context_of(self, name: str) -> KubeContext:
        namespace, _, name = name.partition("/")
        try:
            if not (profile := await self._profile(name, namespace)):
                raise ConfigError("it has no ClusterProfile")
            if context := profiles.from_provider(profile, self._providers):
                return context
            if secret := await self._hub.get(SECRET, f"{name}-kubeconfig", namespace):
                return profiles.from_secret(secret)
            raise ConfigError(
                "none of its profile's providers is in --clusterprofile-provider-file, "
                f"and there is no Secret {namespace}/{name}-kubeconfig"
            )
        except KubeError as error:
            fault = str(error)
        # The hub's error must not pass for the member's answer, or for a request that may have been sent.
        raise ConfigError(fault)

    async def _profile(self, name: str, namespace: str) -> Json | None:
        try:
            # Only this version has `credentialProviders`.
            return await self._hub.get(CLUSTER_PROFILE, name, namespace)
        except KindMissing:
            return await self._hub.get(CLUSTER_PROFILE_V1ALPHA2, name, namespace)

    async def _close_unused(self) -> None:
        long_ago = time.monotonic() - _KEPT_WHILE_UNUSED
        unused = {each for each in self._connections if not each.requests and each.used_at < long_ago}
        self._connections = [each for each in self._connections if each not in unused]
        for connection in unused:
            await connection.transport.close()


class _Lookup:
    """One client's way to a cluster."""

    def __init__(self, members: Members, name: str) -> None:
        self.name, self._members = name, members
        self._lock, self._found_at = asyncio.Lock(), -math.inf

    @asynccontextmanager
    async def transport(self, caller: Caller) -> AsyncIterator[Transport]:
        try:
            async with self._lock:
                if time.monotonic() > self._found_at + _LOOKUP_LIFETIME:
                    self._found = await self._members.connection_to(self.name)
                    self._found_at = time.monotonic()
            connection = self._found
            connection.requests += 1
            try:
                yield connection.transport.on_behalf_of(caller)
            finally:
                connection.requests -= 1
                connection.used_at = time.monotonic()
        except KubeError as error:
            if not isinstance(error, _ORDINARY):
                _ERRORS.labels(self.name).inc()
            # Requests that wait for one credential share its error.
            if not error.cluster:
                error.cluster, error.args = self.name, (f"cluster {self.name}: {error}",)
            raise


class _MemberTransport(Transport):
    """Hands each request to the transport that has the cluster's current address and credentials."""

    def __init__(self, lookup: _Lookup) -> None:
        self._lookup, self._caller = lookup, Caller()
        self.server, self.namespace = f"cluster {lookup.name}", "default"

    async def close(self) -> None:
        """The connections belong to `Members`."""

    async def request(self, *arguments: Any, **options: Any) -> bytes:
        async with self._lookup.transport(self._caller) as transport:
            return await transport.request(*arguments, **options)

    def stream(self, *arguments: Any, **options: Any) -> AsyncGenerator[bytes]:
        return self._relay(Transport.stream, *arguments, **options)

    def websocket(self, *arguments: Any, **options: Any) -> AsyncGenerator[bytes]:
        return self._relay(Transport.websocket, *arguments, **options)

    async def _relay(self, method: Any, /, *arguments: Any, **options: Any) -> AsyncGenerator[bytes]:
        async with (
            self._lookup.transport(self._caller) as transport,
            aclosing(method(transport, *arguments, **options)) as chunks,
        ):
            async for chunk in chunks:
                yield chunk
