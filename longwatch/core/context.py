"""What a step is given. `activities/context.py` implements it."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from longwatch.core.settings import SettingsType
from longwatch.kube import Json, Kube, Resource

Item = TypeVar("Item")
Result = TypeVar("Result")


class Context(ABC):
    """A step's key, its connection to the cluster, and helpers for plans. Longwatch makes it.

    structlog lines written during a step carry the controller, the key and the workflow id.
    """

    @property
    @abstractmethod
    def kube(self) -> Kube:
        """The cluster. Writes through it are recorded, and refused once the plan is stale.

        A `Conflict` or `NotFound` that escapes the step also means that the plan is stale. The pass then
        begins again, twice at most, before it counts as failed.
        """

    @abstractmethod
    def cluster(self, name: str) -> Kube:
        """The cluster that the ClusterProfile `namespace/name` describes, under the same rules as `kube`.

        Raises `OutOfScope` unless the namespace is one of `--cluster-namespaces`. Each step reads the profile
        and the credentials anew, at its first request, which raises `ConfigError` if they are unusable.
        """

    @property
    @abstractmethod
    def key(self) -> str:
        """The key of this pass."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The last part of the key."""

    @property
    @abstractmethod
    def namespace(self) -> str | None:
        """The namespace in the key, or None if the controller is keyed by name alone."""

    @property
    @abstractmethod
    def dry_run(self) -> bool:
        """True under `longwatch plan`, where writes are shown and not sent."""

    @property
    @abstractmethod
    def cancel_reason(self) -> str | None:
        """In a step of an operation that was cancelled or aborted, the reason that was given. Else None."""

    @abstractmethod
    def settings(self, model: type[SettingsType]) -> SettingsType:
        """The controller's settings, which must be a `model`."""

    @abstractmethod
    def batch(
        self, name: str, items: Iterable[Item], *, key: Callable[[Item], str], limit: int = 1000
    ) -> list[Item]:
        """Cap a plan: the next `limit` items, in the order of their unique `key`.

        While items remain, the pass goes round again and gets the ones after these, whether or not these
        succeeded. `name` tells apart the batches of one pass. An operation does not go round again, so there
        more than `limit` items raise `StepFailed`.
        """

    @abstractmethod
    async def each(
        self, items: Iterable[Item], action: Callable[[Item], Awaitable[Any]], *, concurrency: int = 16
    ) -> list[Item]:
        """Run `action` on every item, `concurrency` at a time, and return the items that succeeded.

        One item's failure stops neither the others nor the pass's later steps. The pass then ends as
        failed, and is retried.
        """

    @abstractmethod
    async def fault(self, about: Json | Resource, reason: str, message: str) -> None:
        """Report something wrong in a user's object, and carry on. `reason` is one PascalCase word.

        It shows in `status` until a pass no longer reports it, and turns Done into Stalled. A Warning
        Event is posted when it first appears, and again every 30 minutes so that it does not expire.
        """

    @abstractmethod
    def report_error(self, message: str) -> None:
        """Report an error, and carry on. The pass then ends as failed, and is retried."""

    @abstractmethod
    def waiting_for(self, what: str) -> None:
        """In a step that `Operation.until` runs, say what is still missing, such as "pod shop/web-1 to end".

        `longwatch operations` and the Web UI show the text, and so does the error if the wait times out.
        """

    @abstractmethod
    async def external(self, description: str, write: Callable[[], Awaitable[Result]]) -> Result | None:
        """Make a write outside Kubernetes, under the same rules as a write through `kube`.

        It is recorded as `description` and refused once the plan is stale. `longwatch plan` prints the
        description instead, and the result is then None.
        """
