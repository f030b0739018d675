"""Sends writes, and gives the engine views of the client that check and record them, or skip them."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

from longwatch.kube import reading
from longwatch.kube.errors import Conflict, Forbidden, NotFound
from longwatch.kube.kinds import Json, Kind
from longwatch.kube.reader import Read, Reader
from longwatch.kube.refusals import REPLACED, from_status
from longwatch.kube.slots import Caller
from longwatch.kube.targets import Target
from longwatch.kube.writes import Interceptor, Write, guarded, preconditions

_PIN_ATTEMPTS = 8


class Writer(Reader):
    _interceptor: Interceptor | None = None
    _manager = "longwatch"

    def _intercepted(
        self,
        before: Callable[[Write], None],
        after: Callable[[Write], None],
        *,
        send: bool = True,
        on_read: Callable[[Read], None] | None = None,
    ) -> Self:
        """A view on this connection that calls `before` on each attempt at a write, and `after` on success.

        With `send=False` it is a dry run: writes are reported but not sent.
        """
        view = copy.copy(self)
        view._interceptor = Interceptor(before, after, send)
        view._on_read = on_read or self._on_read
        return view

    def _on_behalf_of(self, controller: str, key: str) -> Self:
        """A view on this connection whose requests count against the share of one controller and key."""
        view = copy.copy(self)
        view._transport = self._transport.on_behalf_of(Caller(controller, key))
        return view

    def _unreported(self) -> Self:
        """A view that does not report its writes, for a write that is known to change nothing."""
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

    async def _before_unsent(self, target: Target) -> Json | None:
        """The object that a dry run's write would have changed, so that the write's result looks real."""
        if target.verb not in ("patch", "apply") or not target.name:
            return None
        try:
            return await self._current(target)
        except Forbidden:
            return None

    async def _current(self, target: Target) -> Json | None:
        # The status is part of the object, so reading it there needs no right on the subresource.
        subresource = None if target.subresource == "status" else target.subresource
        return await self.get(target.kind, target.name or "", target.namespace, subresource=subresource)

    async def _write(
        self,
        target: Target,
        body: Any,
        query: dict[str, str] | None = None,
        content_type: str = "application/json",
        *,
        unchanged_at: str | None = None,
    ) -> Json:
        """Send a write and report it, unless its result still has the resourceVersion `unchanged_at`."""
        hooks = self._interceptor
        name = target.name or (body.get("metadata") or {}).get("generateName", "")
        write = Write(target.verb, target.kind, target.namespace, name, target.subresource, body)
        encoded = write.encoded()
        if hooks and not hooks.send:
            hooks.before(write)
            hooks.after(write)
            return write.imagined(await self._before_unsent(target))
        before = partial(hooks.before, write) if hooks else None
        try:
            content = await self._transport.request(
                target, query, body=encoded, content_type=content_type, before=before
            )
        except NotFound:
            await self._check_subresource(target)
            raise
        if hooks and not (
            unchanged_at and reading.version_of(reading.decode(target, content)) == unchanged_at
        ):
            hooks.after(write)
        return reading.decode(target, content)
