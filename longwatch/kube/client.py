"""The Kubernetes client. It reads and writes plain JSON or pydantic models."""

import builtins
import copy
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from pydantic import BaseModel

from longwatch.kube import commands, events, evictions, reading
from longwatch.kube.applied import is_applied
from longwatch.kube.commands import CommandFailed, CommandResult
from longwatch.kube.errors import (
    AlreadyExists,
    ApiError,
    Conflict,
    Forbidden,
    Invalid,
    InvalidName,
    KindMissing,
    KubeError,
    NotFound,
    OutOfScope,
)
from longwatch.kube.kinds import EVENT, NAMESPACE, POD, SECRET, Json, Kind
from longwatch.kube.reading import ListMemory, Read
from longwatch.kube.refusals import REPLACED, from_status
from longwatch.kube.resources import M, Resource, as_json, parse
from longwatch.kube.selectors import Selector
from longwatch.kube.slots import Caller
from longwatch.kube.targets import DiscoveryTarget, Target, VersionTarget
from longwatch.kube.writes import Interceptor, Write, delete_options, guarded, preconditions

if TYPE_CHECKING:
    from longwatch.kube.transport import Transport

_PIN_ATTEMPTS = 8
_LONGEST_LOG = 256 * 1024

_PATCH_TYPES = {
    "merge": "application/merge-patch+json",
    "strategic": "application/strategic-merge-patch+json",
    "json": "application/json-patch+json",
}


class Kube:
    """A connection to one cluster, safe to share between tasks. Every request has a deadline."""

    def __init__(self, transport: "Transport", namespaces: Sequence[str]) -> None:
        self._transport = transport
        self._cluster: dict[str, str] = {}  # Shared with every view of this client.
        self._on_read: Callable[[Read], None] = lambda _: None
        self._interceptor: Interceptor | None = None
        self._memory: ListMemory | None = None
        self._manager = "longwatch"
        self.server = transport.server
        self.namespaces = tuple(dict.fromkeys(namespaces))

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
        from longwatch.kube.auth.kubeconfig import load_context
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
        self._on_read(replace(read, version=reading.version_of(obj), secrets=[obj] if kind == SECRET else ()))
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
        and may be out of date. In an operation, a repeat of such a list is answered from a watch.
        """
        query = reading.selection(labels, fields)
        if self.namespaces and kind == NAMESPACE:
            return await self._own_namespaces(query, model, metadata_only)
        everywhere = kind.namespaced and namespace is None and self.namespaces
        found = []
        for each in everywhere or (namespace,):
            found += await self._list(self._target("list", kind, each), query, model, metadata_only, cached)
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

    async def find_kind(self, resource: str) -> Kind:
        """The kind that `plural.group` names, such as `deployments.apps` or `pods`. Raises KindMissing.

        It asks the server each time, and takes the most preferred version that has the resource.
        """
        plural, _, group = resource.partition(".")

        async def discover(version: str = "") -> Json:
            target = DiscoveryTarget(group, version)
            return reading.decode(target, await self._transport.request(target))

        with suppress(NotFound, KindMissing):
            for each in (await discover())["versions"] if group else [{"version": "v1"}]:
                listed = await discover(each["version"])
                if found := next((one for one in listed["resources"] if one["name"] == plural), None):
                    return Kind(listed["groupVersion"], found["kind"], plural, found["namespaced"])
        raise KindMissing(f"the cluster serves no resource {resource!r:.80}; give it as plural.group", 404)

    async def create(
        self, kind: Kind, body: Json | BaseModel, *, subresource: str | None = None, dry_run: bool = False
    ) -> Json:
        """Create the object that `body.metadata` names. Raises AlreadyExists if the name is taken.

        With `dry_run` the server validates and admits the object, but stores nothing. That is no write.
        """
        target, body = self._addressed("create", kind, as_json(body), subresource)
        if dry_run:
            write = Write("create", kind, target.namespace, target.name or "", subresource, body)
            if not self._sends:
                return write.imagined(None)
            content = await self._transport.request(target, {"dryRun": "All"}, body=write.encoded())
            return reading.decode(target, content)
        return await self._write(target, body, {"fieldManager": self._manager})

    async def replace(self, kind: Kind, body: Json, *, subresource: str | None = None) -> Json:
        """Replace the whole object with `body`, which is usually one that was read and then edited.

        Raises Conflict if the object has changed since the `resourceVersion` in `body`. Needs `update`.
        """
        if isinstance(body, BaseModel):
            raise TypeError(
                "replace() would erase the fields that a model lacks; pass JSON, or use patch() or apply()"
            )
        target, body = self._addressed("update", kind, body, subresource)
        return await self._write(target, body, {"fieldManager": self._manager})

    async def apply(
        self,
        kind: Kind,
        body: Json | BaseModel,
        *,
        subresource: str | None = None,
        only_if_changed: bool = False,
    ) -> Json:
        """Server-side apply: make `body` the full set of fields that we own, creating the object if needed.

        It takes over fields that another manager owns. In a step, our manager is `longwatch-<controller>`.
        With `only_if_changed`, it first gets the object, and does not write if we already own exactly
        these fields with these values.
        """
        target, body = self._addressed("apply", kind, as_json(body), subresource)
        current = await self._current(target) if only_if_changed else None
        if current and is_applied(kind, body, current, self._manager, subresource):
            return current
        query = {"fieldManager": self._manager, "force": "true"}
        version = current["metadata"].get("resourceVersion") if current else None
        return await self._write(target, body, query, "application/apply-patch+yaml", unchanged_at=version)

    async def patch(
        self,
        kind: Kind,
        name: str,
        namespace: str | None,
        patch: Json | BaseModel | builtins.list[Json],
        *,
        type: Literal["merge", "strategic", "json"] = "merge",
        subresource: str | None = None,
        uid: str | None = None,
        resource_version: str | None = None,
    ) -> Json:
        """Patch an object. Raises Conflict if `uid` or `resource_version` is given and no longer matches."""
        if type not in _PATCH_TYPES or isinstance(patch, list) != (type == "json"):
            raise ValueError("a patch is a dict with type 'merge' or 'strategic', or a list with type 'json'")
        patch = patch if isinstance(patch, list) else as_json(patch)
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
        foreground: bool = False,
    ) -> bool:
        """Begin deleting an object. Returns False if it was already gone.

        Kubernetes then deletes the objects that it owns. With `foreground`, the object stays until those are
        gone. Raises Conflict if `uid` or `resource_version` is given and no longer matches.
        """
        policy = "Foreground" if foreground else "Background"
        options: Json = {"apiVersion": "v1", "kind": "DeleteOptions", "propagationPolicy": policy}
        options |= delete_options(uid, resource_version, grace_period)
        try:
            await self._write(self._target("delete", kind, namespace, name), options)
        except NotFound:
            return False
        return True

    async def evict(
        self, name: str, namespace: str, *, uid: str | None = None, grace_period: int | None = None
    ) -> str | None:
        """Ask once to evict a pod. Returns None if that was accepted or the pod is gone.

        Otherwise it returns a sentence that says why not yet, and names the PodDisruptionBudget. With `uid`,
        a new pod of the same name counts as gone. Needs `create` on `pods/eviction`.
        """
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name, "namespace": namespace},
            "deleteOptions": delete_options(uid, None, grace_period),
        }
        try:
            await self._write(self._target("create", POD, namespace, name, "eviction"), eviction)
        except NotFound:
            return None
        except ApiError as error:
            if evictions.is_another_pod(error):
                return None
            if not evictions.is_temporary(error):
                raise
            cause = await evictions.explain(self, error, name, namespace, uid)
            return cause and f"pod {namespace}/{name} cannot be evicted yet: {cause}"
        return None

    async def exec(
        self,
        name: str,
        namespace: str,
        command: Sequence[str],
        *,
        container: str | None = None,
        timeout: timedelta = timedelta(minutes=1),
        check: bool = True,
    ) -> CommandResult:
        """Run a command in a pod's container, with no shell and no input. It counts as a write.

        With `check`, an exit code other than 0 raises CommandFailed. After `timeout` it raises Unreachable,
        and the command may still be running. Over 8 MiB of output raises Unreadable. The API server's audit
        log shows the command, so keep passwords out of it. Needs `get` and `create` on `pods/exec`.
        """
        if isinstance(command, str) or not command:
            raise TypeError('a command is a list of words, such as ["sh", "-c", "echo hello"]')
        if timeout <= timedelta():
            raise ValueError(f"the timeout must be longer than zero, not {timeout}")
        target = self._target("exec", POD, namespace, name, "exec")
        write = Write("exec", POD, namespace, name, None, {"command": list(command)})
        hooks = self._interceptor
        if not await self._prepare_to_send(write):
            return CommandResult(0, "", "")
        frames = self._transport.websocket(
            target,
            commands.query(command, container),
            protocol=commands.PROTOCOL,
            timeout=timeout.total_seconds(),
            before=partial(hooks.before, write) if hooks else None,
        )
        async with aclosing(frames):
            await anext(frames)
            if hooks:
                hooks.after(write)
            result = await commands.collect(target, frames)
        if check and result.exit_code:
            raise CommandFailed(
                f"{command[0]} exited with code {result.exit_code} in pod {namespace}/{name}", result
            )
        return result

    async def post_event(self, regarding: Json, reason: str, note: str, *, warning: bool = False) -> None:
        """Record an Event about an object. A failure is logged and not raised.

        A repeat raises the count of the existing Event, which also postpones its expiry.
        """
        home = self.namespaces[0] if self.namespaces else "default"
        event = events.new_event(regarding, reason, note, warning, home)
        try:
            try:
                await self.create(EVENT, event)
            except AlreadyExists:
                await self._count_repeat(event)
        except KubeError as error:
            import structlog  # Brings in rich, which `import longwatch.kube` should not pay for.

            structlog.get_logger("longwatch.kube").warning(
                "could not post an Event", reason=reason, error=str(error)
            )

    async def _count_repeat(self, event: Json) -> None:
        name, namespace = event["metadata"]["name"], event["metadata"]["namespace"]
        try:
            # An empty patch changes nothing and returns the count, without the right to get Events.
            current = await self._unreported().patch(EVENT, name, namespace, {})
            series = {
                "count": (current.get("series") or {}).get("count", 1) + 1,
                "lastObservedTime": event["eventTime"],
            }
            # A conflict means that someone else has just recorded the same thing.
            with suppress(Conflict):
                version = current["metadata"]["resourceVersion"]
                await self.patch(EVENT, name, namespace, {"series": series}, resource_version=version)
        except NotFound:
            await self.create(EVENT, event)

    async def _server_version(self) -> str:
        """The version as the API server reports it, such as `v1.33.4-eks-1234`."""
        target = VersionTarget()
        return str(reading.decode(target, await self._transport.request(target)).get("gitVersion", ""))

    async def _list(
        self, target: Target, query: dict[str, str], model: type[M] | None, metadata_only: bool, cached: bool
    ) -> builtins.list[Any]:
        found, read = await reading.snapshot(
            self._transport, target, query, model, metadata_only, cached, self._memory
        )
        self._on_read(read)
        return found

    async def _own_namespaces(
        self, query: dict[str, str], model: type[M] | None, metadata_only: bool
    ) -> builtins.list[Any]:
        found: builtins.list[Any] = []
        for name in self.namespaces:
            if query:
                # The server must evaluate the selectors. RBAC allows a list that is limited to one name.
                fields = ",".join(filter(None, (f"metadata.name={name}", query.get("fieldSelector"))))
                narrowed = query | {"fieldSelector": fields}
                found += await self._list(Target("list", NAMESPACE), narrowed, model, metadata_only, False)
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

    def _intercepted(
        self,
        before: Callable[[Write], None],
        after: Callable[[Write], None],
        *,
        send: bool = True,
        on_read: Callable[[Read], None] | None = None,
        prepare: Callable[[], Awaitable[None]] | None = None,
    ) -> Self:
        """A view on this connection that calls `before` on each attempt at a write, and `after` on success.

        With `send=False` it is a dry run: writes are reported but not sent. Each write awaits `prepare`.
        """
        view = copy.copy(self)
        view._interceptor = Interceptor(before, after, send, prepare)
        view._on_read = on_read or self._on_read
        return view

    def _on_behalf_of(self, controller: str, key: str) -> Self:
        """A view on this connection whose requests count against the share of one controller and key."""
        view = copy.copy(self)
        view._transport = self._transport.on_behalf_of(Caller(controller, key))
        return view

    def _with_memory(self, memory: ListMemory) -> Self:
        view = copy.copy(self)
        view._memory = memory
        return view

    def _unscoped(self) -> Self:
        """A view on this connection that is not limited to some namespaces."""
        view = copy.copy(self)
        view.namespaces = ()
        return view

    @property
    def _own_namespace(self) -> str:
        """The pod's namespace, or outside a pod that of the kubeconfig's context."""
        return self._transport.namespace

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
        self, target: Target, patch: Json | builtins.list[Json], content_type: str, uid: str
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

    async def _prepare_to_send(self, write: Write) -> bool:
        """False in a dry run, which reports the write instead."""
        hooks = self._interceptor
        if hooks and not hooks.send:
            hooks.before(write)
            hooks.after(write)
        elif hooks and hooks.prepare:
            await hooks.prepare()
        return self._sends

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
        if not await self._prepare_to_send(write):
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
