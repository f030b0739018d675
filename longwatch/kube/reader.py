"""The half of the client that reads, and the scope that bounds both halves."""

import builtins
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

from longwatch.kube import reading
from longwatch.kube.errors import Expired, Forbidden, InvalidName, NotFound, OutOfScope
from longwatch.kube.kinds import NAMESPACE, Json, Kind
from longwatch.kube.refusals import from_status
from longwatch.kube.resources import M, Resource, parse
from longwatch.kube.selectors import Selector
from longwatch.kube.targets import Target

if TYPE_CHECKING:
    from longwatch.kube.transport import Transport

_LIST_ATTEMPTS = 3


class Reader:
    def __init__(self, transport: "Transport", namespaces: Sequence[str]) -> None:
        self._transport = transport
        self._cluster: dict[str, str] = {}  # Shared with every view of this client.
        self._on_read: Callable[[], None] = lambda: None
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
        try:
            content = await self._transport.request(target, accept=reading.accept(metadata_only))
        except NotFound:
            await self._check_subresource(target)
            self._on_read()
            return None
        self._on_read()
        obj = reading.decode(target, content)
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

        `labels` and `fields` as strings are selector syntax. Text from users belongs in a Selector or in a
        mapping of name to value, where it stays text. `cached` is quicker, and may be behind.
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

    async def cluster_uid(self) -> str:
        """The cluster's identity: the uid of `kube-system`. Read once, whatever the scope."""
        if not self._cluster:
            target = Target("get", NAMESPACE, name="kube-system")
            content = await self._transport.request(target)
            self._cluster["uid"] = parse(Resource, reading.decode(target, content)).metadata.uid
        return self._cluster["uid"]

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
                self._on_read()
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
                # Only the server evaluates selectors. To RBAC, this list is about one name.
                fields = ",".join(filter(None, (f"metadata.name={name}", query.get("fieldSelector"))))
                narrowed = query | {"fieldSelector": fields}
                found += await self._snapshot(
                    Target("list", NAMESPACE), narrowed, model, metadata_only, False
                )
            elif obj := await self.get(NAMESPACE, name, metadata_only=metadata_only):
                found.append(obj if model is None else parse(model, obj))
        return found

    async def _check_subresource(self, target: Target) -> None:
        """Raise KindMissing if a NotFound was about the subresource: a CRD words both cases alike."""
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
