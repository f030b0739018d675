"""The client's reads, and the check that keeps all requests within the client's namespaces."""

import builtins
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, overload

from longwatch.kube import reading
from longwatch.kube.errors import Expired, Forbidden, Invalid, InvalidName, NotFound, OutOfScope
from longwatch.kube.kinds import NAMESPACE, POD, Json, Kind
from longwatch.kube.refusals import from_status
from longwatch.kube.resources import M, Resource, parse
from longwatch.kube.selectors import Selector
from longwatch.kube.targets import Target, VersionTarget

if TYPE_CHECKING:
    from longwatch.kube.transport import Transport

_LIST_ATTEMPTS = 3
_LONGEST_LOG = 256 * 1024


@dataclass(frozen=True)
class Read:
    """The objects that one request asked about, described so that a watch can follow them."""

    kind: Kind
    namespace: str | None
    labels: str | None = None
    fields: str | None = None
    # The resourceVersion of the answer, if it had one. A watch from there misses no later change.
    version: str | None = field(default=None, compare=False)
    cached: bool = field(default=False, compare=False)

    @classmethod
    def of_object(cls, kind: Kind, name: str, namespace: str | None) -> "Read":
        fields = reading.selection(None, {"metadata.name": name})["fieldSelector"]
        return cls(kind, namespace, fields=fields)


class Reader:
    def __init__(self, transport: "Transport", namespaces: Sequence[str]) -> None:
        self._transport = transport
        self._cluster: dict[str, str] = {}  # Shared with every view of this client.
        self._on_read: Callable[[Read], None] = lambda _: None
        self.server = transport.server
        self.namespaces = tuple(dict.fromkeys(namespaces))

    @overload
    async def get(
        self,
        kind: Kind,
        name: str,
        namespace: str | None = None,
        *,
        model: None = None,
        subresource: str | None = None,
        metadata_only: bool = False,
    ) -> Json | None: ...
    @overload
    async def get(
        self,
        kind: Kind,
        name: str,
        namespace: str | None = None,
        *,
        model: type[M],
        subresource: str | None = None,
        metadata_only: bool = False,
    ) -> M | None: ...
    async def get(
        self,
        kind: Kind,
        name: str,
        namespace: str | None = None,
        *,
        model: type[M] | None = None,
        subresource: str | None = None,
        metadata_only: bool = False,
    ) -> Json | M | None:
        """The object as it is now. None means that it is absent, never that it could not be read."""
        target = self._target("get", kind, namespace, name, subresource)
        read = Read.of_object(kind, name, target.namespace)
        try:
            content = await self._transport.request(target, accept=reading.accept(metadata_only))
        except NotFound:
            await self._check_subresource(target)
            self._on_read(read)
            return None
        obj = reading.decode(target, content)
        self._on_read(replace(read, version=reading.version_of(obj)))
        if subresource is None:
            reading.typed(kind, obj)
        return obj if model is None else parse(model, obj)

    @overload
    async def list(
        self,
        kind: Kind,
        namespace: str | None = None,
        *,
        model: None = None,
        labels: str | Selector | Mapping[str, str] | None = None,
        fields: str | Mapping[str, str] | None = None,
        metadata_only: bool = False,
        cached: bool = False,
    ) -> builtins.list[Json]: ...
    @overload
    async def list(
        self,
        kind: Kind,
        namespace: str | None = None,
        *,
        model: type[M],
        labels: str | Selector | Mapping[str, str] | None = None,
        fields: str | Mapping[str, str] | None = None,
        metadata_only: bool = False,
        cached: bool = False,
    ) -> builtins.list[M]: ...
    async def list(
        self,
        kind: Kind,
        namespace: str | None = None,
        *,
        model: type[M] | None = None,
        labels: str | Selector | Mapping[str, str] | None = None,
        fields: str | Mapping[str, str] | None = None,
        metadata_only: bool = False,
        cached: bool = False,
    ) -> builtins.list[Any]:
        """All selected objects as of one moment, in `namespace` or else in every namespace in scope.

        A string in `labels` or `fields` is selector syntax. Pass text from users in a Selector or in a
        mapping of name to value, which is escaped. `cached` reads the API server's cache, which is quicker
        and may be out of date.
        """
        query = reading.selection(labels, fields)
        if self.namespaces and kind == NAMESPACE:
            return await self._own_namespaces(query, model, metadata_only)
        everywhere = kind.namespaced and namespace is None and self.namespaces
        found = []
        for each in everywhere or (namespace,):
            found += await self._snapshot(
                self._target("list", kind, each), query, model, metadata_only, cached
            )
        return found

    async def logs(
        self,
        name: str,
        namespace: str,
        *,
        container: str | None = None,
        tail_lines: int = 100,
        previous: bool = False,
    ) -> str:
        """The last lines of a container's log, or fewer lines if they would exceed 256 KiB.

        `previous` reads the container's run before its last restart. A container that has not started has
        an empty log, and a pod that is gone raises NotFound. Needs `get` on `pods/log`.
        """
        if tail_lines < 1:
            raise ValueError(f"tail_lines must be at least 1, not {tail_lines}")
        target = self._target("get", POD, namespace, name, "log")
        query = {"limitBytes": str(_LONGEST_LOG + 1), "previous": str(previous).lower()}
        if container:
            query["container"] = container
        while True:
            try:
                content = await self._transport.request(
                    target, query | {"tailLines": str(tail_lines)}, accept="application/json, */*"
                )
            except Invalid as error:
                if "is waiting to start" in error.message:
                    return ""
                raise
            if len(content) <= _LONGEST_LOG or tail_lines == 1:
                return content[:_LONGEST_LOG].decode(errors="replace")
            # The kubelet cuts off the end, which is the part that says why a container failed.
            tail_lines = max(min(content.count(b"\n"), tail_lines // 2), 1)

    async def cluster_uid(self) -> str:
        """The uid of `kube-system`, which identifies the cluster. It is read once, even if out of scope."""
        if not self._cluster:
            target = Target("get", NAMESPACE, name="kube-system")
            content = await self._transport.request(target)
            self._cluster["uid"] = parse(Resource, reading.decode(target, content)).metadata.uid
        return self._cluster["uid"]

    async def _server_version(self) -> str:
        """The version as the API server reports it, such as `v1.33.4-eks-1234`."""
        target = VersionTarget()
        return str(reading.decode(target, await self._transport.request(target)).get("gitVersion", ""))

    async def _snapshot(
        self, target: Target, query: dict[str, str], model: type[M] | None, metadata_only: bool, cached: bool
    ) -> builtins.list[Any]:
        attempt = 1
        while True:
            found: builtins.list[Any] = []
            listing = reading.pages(
                self._transport, target, query, metadata_only=metadata_only, cached=cached
            )
            try:
                async with aclosing(listing):
                    async for page in listing:
                        found += (
                            page.objects if model is None else [parse(model, obj) for obj in page.objects]
                        )
                selectors = query.get("labelSelector"), query.get("fieldSelector")
                version = page.resource_version or None
                self._on_read(Read(target.kind, target.namespace, *selectors, version, cached))
                return found
            except Expired:
                if attempt == _LIST_ATTEMPTS:
                    raise
                attempt += 1

    async def _own_namespaces(
        self, query: dict[str, str], model: type[M] | None, metadata_only: bool
    ) -> builtins.list[Any]:
        found: builtins.list[Any] = []
        for name in self.namespaces:
            if query:
                # The server must evaluate the selectors. RBAC allows a list that is limited to one name.
                fields = ",".join(filter(None, (f"metadata.name={name}", query.get("fieldSelector"))))
                narrowed = query | {"fieldSelector": fields}
                found += await self._snapshot(
                    Target("list", NAMESPACE), narrowed, model, metadata_only, False
                )
            elif obj := await self.get(NAMESPACE, name, metadata_only=metadata_only):
                found.append(obj if model is None else parse(model, obj))
        return found

    async def _check_subresource(self, target: Target) -> None:
        """Raise KindMissing if the object exists. For a CRD, a missing subresource gives the same 404."""
        if target.subresource is None or "." not in target.kind.group:
            return
        try:
            await self._transport.request(
                replace(target, verb="get", subresource=None), accept=reading.accept(True)
            )
        except (NotFound, Forbidden):
            return
        raise from_status(target, 404, {"reason": "NotFound"}) from None

    def _target(
        self,
        verb: str,
        kind: Kind,
        namespace: str | None,
        name: str | None = None,
        subresource: str | None = None,
    ) -> Target:
        target = Target(verb, kind, namespace if kind.namespaced else None, name, subresource)
        if kind.namespaced and namespace is None and verb not in ("list", "watch"):
            raise InvalidName(f"cannot {target}: a {kind.name} needs a namespace")
        target.path()
        inside = name if kind == NAMESPACE else target.namespace
        if self.namespaces and inside is not None and inside not in self.namespaces:
            raise OutOfScope(
                f"cannot {target}: only these namespaces are in scope: {', '.join(self.namespaces)}"
            )
        return target
