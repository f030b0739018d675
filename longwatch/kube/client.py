"""The Kubernetes client. It takes plain JSON, and returns plain JSON or your own pydantic models."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, Self

from longwatch.kube import events, evictions
from longwatch.kube.applied import is_applied
from longwatch.kube.errors import AlreadyExists, ApiError, Conflict, KubeError, NotFound
from longwatch.kube.kinds import EVENT, POD, Json, Kind
from longwatch.kube.writer import Writer
from longwatch.kube.writes import delete_options, guarded, preconditions

_PATCH_TYPES = {
    "merge": "application/merge-patch+json",
    "strategic": "application/strategic-merge-patch+json",
    "json": "application/json-patch+json",
}


class Kube(Writer):
    """A connection to one cluster, safe to share between tasks. Every request has a deadline."""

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

    async def create(self, kind: Kind, body: Json, *, subresource: str | None = None) -> Json:
        """Create the object that `body.metadata` names. Raises AlreadyExists if the name is taken."""
        target, body = self._addressed("create", kind, body, subresource)
        return await self._write(target, body, {"fieldManager": self._manager})

    async def replace(self, kind: Kind, body: Json, *, subresource: str | None = None) -> Json:
        """Replace the whole object with `body`, which is usually one that was read and then edited.

        Raises Conflict if the object has changed since the `resourceVersion` in `body`. Needs `update`.
        """
        target, body = self._addressed("update", kind, body, subresource)
        return await self._write(target, body, {"fieldManager": self._manager})

    async def apply(
        self, kind: Kind, body: Json, *, subresource: str | None = None, only_if_changed: bool = False
    ) -> Json:
        """Server-side apply: make `body` the full set of fields that we own, creating the object if needed.

        It takes over fields that another manager owns. In a step, our manager is `longwatch-<controller>`.
        With `only_if_changed`, it first gets the object, and does not write if we already own exactly
        these fields with these values.
        """
        target, body = self._addressed("apply", kind, body, subresource)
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
        patch: Json | list[Json],
        *,
        type: Literal["merge", "strategic", "json"] = "merge",
        subresource: str | None = None,
        uid: str | None = None,
        resource_version: str | None = None,
    ) -> Json:
        """Patch an object. Raises Conflict if `uid` or `resource_version` is given and no longer matches."""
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
