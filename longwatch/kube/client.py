"""The client: plain JSON in, plain JSON or your own models out."""

import copy
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

from longwatch.kube import events, reading
from longwatch.kube.errors import Conflict, Forbidden, NotFound
from longwatch.kube.kinds import Json, Kind
from longwatch.kube.reader import Reader
from longwatch.kube.refusals import REPLACED, from_status
from longwatch.kube.targets import Target
from longwatch.kube.writes import Interceptor, Write, guarded, preconditions

_PATCH_TYPES = {
    "merge": "application/merge-patch+json",
    "strategic": "application/strategic-merge-patch+json",
    "json": "application/json-patch+json",
}
_PIN_ATTEMPTS = 8


class Kube(Reader):
    """A connection to one cluster, safe to share between tasks. Every request has a deadline."""

    _interceptor: Interceptor | None = None
    _manager = "longwatch"

    @classmethod
    async def connect(
        cls,
        kubeconfig: str | os.PathLike[str] | None = None,
        *,
        context: str | None = None,
        namespaces: Sequence[str] = (),
    ) -> Self:
        """Load the configuration as kubectl does, without making a request. Raises ConfigError.

        With `namespaces`, a request into any other namespace raises OutOfScope.
        """
        # Imported here because workflows import this package for its models, and these are heavy.
        from longwatch.kube.kubeconfig import load_context
        from longwatch.kube.transport import Transport

        if isinstance(namespaces, str):
            raise TypeError(f"namespaces must be a list of names, such as [{namespaces!r}]")
        return cls(Transport(load_context(kubeconfig, context)), namespaces)

    async def close(self) -> None:
        """Close the connections, as leaving `async with` does. A step must not close `ctx.kube`."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def create(self, kind: Kind, body: Json, *, subresource: str | None = None) -> Json:
        """Create the object that `body.metadata` names. Raises AlreadyExists if the name is taken."""
        target, body = self._addressed("create", kind, body, subresource)
        return await self._write(target, body, {"fieldManager": self._manager})

    async def apply(self, kind: Kind, body: Json, *, subresource: str | None = None) -> Json:
        """Server-side apply: make `body` the whole of what we own, creating the object if need be.

        It takes over fields that another manager owns. In a step, our manager is `longwatch-<controller>`.
        """
        target, body = self._addressed("apply", kind, body, subresource)
        query = {"fieldManager": self._manager, "force": "true"}
        return await self._write(target, body, query, "application/apply-patch+yaml")

    async def patch(
        self,
        kind: Kind,
        name: str,
        namespace: str | None,
        patch: Json | list[Json],
        *,
        type: Literal["merge", "strategic", "json"] = "merge",
        subresource: str | None = None,
        uid: str | None = None,
        resource_version: str | None = None,
    ) -> Json:
        """Patch an object, unless its `uid` or `resource_version` differs: that raises Conflict."""
        if type not in _PATCH_TYPES or isinstance(patch, list) != (type == "json"):
            raise ValueError("a patch is a dict with type 'merge' or 'strategic', or a list with type 'json'")
        target = self._target("patch", kind, namespace, name, subresource)
        required = preconditions(uid, resource_version)
        # A custom resource's subresources ignore the uid in a patch. They do check the resourceVersion.
        if uid and not resource_version and subresource and "." in kind.group and self._sends:
            return await self._patch_pinned(target, patch, _PATCH_TYPES[type], uid)
        return await self._write(
            target, guarded(patch, required), {"fieldManager": self._manager}, _PATCH_TYPES[type]
        )

    async def delete(
        self,
        kind: Kind,
        name: str,
        namespace: str | None = None,
        *,
        uid: str | None = None,
        resource_version: str | None = None,
        grace_period: int | None = None,
    ) -> bool:
        """Begin deleting an object, and after it those it owns. False if it was already gone.

        A failed precondition raises Conflict.
        """
        options: Json = {"apiVersion": "v1", "kind": "DeleteOptions", "propagationPolicy": "Background"}
        if required := preconditions(uid, resource_version):
            options["preconditions"] = required
        if grace_period is not None:
            options["gracePeriodSeconds"] = grace_period
        try:
            await self._write(self._target("delete", kind, namespace, name), options)
        except NotFound:
            return False
        return True

    async def post_event(self, regarding: Json, reason: str, note: str, *, warning: bool = False) -> None:
        """Record an Event about an object; repeats count up in one Event. A failure is logged, not raised."""
        await events.post(self, regarding, reason, note, warning=warning)

    def _intercepted(
        self,
        before: Callable[[Write], None],
        after: Callable[[Write], None],
        *,
        send: bool = True,
        on_read: Callable[[], None] | None = None,
    ) -> Self:
        """A view on this connection that calls `before` each attempt at a write, and `after` a success."""
        view = copy.copy(self)
        view._interceptor = Interceptor(before, after, send)
        view._on_read = on_read or self._on_read
        return view

    def _unreported(self) -> Self:
        """A view for a write that is known to change nothing."""
        hooks = self._interceptor
        return self._intercepted(hooks.before, lambda _: None, send=hooks.send) if hooks else self

    @property
    def _sends(self) -> bool:
        return self._interceptor is None or self._interceptor.send

    def _addressed(self, verb: str, kind: Kind, body: Json, subresource: str | None) -> tuple[Target, Json]:
        metadata = body.get("metadata") or {}
        target = self._target(verb, kind, metadata.get("namespace"), metadata.get("name"), subresource)
        return target, {"apiVersion": kind.api_version, "kind": kind.name, **body}

    async def _patch_pinned(
        self, target: Target, patch: Json | list[Json], content_type: str, uid: str
    ) -> Json:
        """Patch whichever version of the object is current, provided that it has `uid`."""
        lookup, attempt = replace(target, verb="get", subresource=None), 1
        while True:
            content = await self._transport.request(lookup, accept=reading.accept(metadata_only=True))
            current = reading.decode(lookup, content).get("metadata") or {}
            if current.get("uid") != uid:
                raise from_status(target, 409, {"reason": "Conflict", "message": REPLACED})
            try:
                pinned = guarded(patch, preconditions(uid, current.get("resourceVersion", "")))
                return await self._write(target, pinned, {"fieldManager": self._manager}, content_type)
            except Conflict:
                if attempt == _PIN_ATTEMPTS:
                    raise
                attempt += 1

    async def _as_it_is(self, target: Target) -> Json | None:
        """What an unsent write would have changed, since a pass may go on to read the write's result."""
        if target.verb not in ("patch", "apply") or not target.name:
            return None
        subresource = None if target.subresource == "status" else target.subresource
        try:
            return await self.get(target.kind, target.name, target.namespace, subresource=subresource)
        except Forbidden:
            return None

    async def _write(
        self,
        target: Target,
        body: Any,
        query: dict[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Json:
        hooks = self._interceptor
        name = target.name or (body.get("metadata") or {}).get("generateName", "")
        write = Write(target.verb, target.kind, target.namespace, name, target.subresource, body)
        encoded = write.encoded()
        if hooks and not hooks.send:
            hooks.before(write)
            hooks.after(write)
            return write.imagined(await self._as_it_is(target))
        before = partial(hooks.before, write) if hooks else None
        try:
            content = await self._transport.request(
                target, query, body=encoded, content_type=content_type, before=before
            )
        except NotFound:
            await self._check_subresource(target)
            raise
        if hooks:
            hooks.after(write)
        return reading.decode(target, content)
