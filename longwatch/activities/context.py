"""What a step is given."""

import asyncio
import hashlib
import random
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import structlog

from longwatch.activities.guard import StalePlan, WriteGuard
from longwatch.keys import KeyedBy, namespace_of
from longwatch.kube import Conflict, Json, Kube, KubeError, NotFound, Resource, key_of
from longwatch.records import FAULTS_TRACKED, add_effects
from longwatch.settings import Settings, SettingsType, as_model
from longwatch.text import explain, frames_of, one_line
from longwatch.wire import Effects, Fault, StepRequest, StepResult

Item = TypeVar("Item")
Result = TypeVar("Result")

log = structlog.get_logger()


@dataclass(frozen=True)
class Attempt:
    """One run of one step."""

    request: StepRequest
    result: StepResult
    guard: WriteGuard
    kube: Kube
    keyed_by: KeyedBy
    settings: Settings
    # Set in a dry run, which is shown each external write in place of making it.
    on_skipped: Callable[[str], None] | None = None


class Context:
    """A step's key, its connection to the cluster, and helpers for plans. Longwatch makes it.

    structlog lines written during a step carry the controller, the key and the workflow id.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._logged = False

    @property
    def kube(self) -> Kube:
        """The cluster. Writes through it are recorded, and refused once the plan is stale.

        A `Conflict` or `NotFound` that escapes a write means that the plan is stale too: the pass begins
        again, twice at most, before it counts as failed.
        """
        return self._attempt.kube

    @property
    def key(self) -> str:
        """The key of this pass."""
        return self._attempt.request.key

    @property
    def name(self) -> str:
        """The last part of the key."""
        return self.key.rpartition("/")[2]

    @property
    def namespace(self) -> str | None:
        """The namespace in the key, or None if the controller is keyed by name alone."""
        return namespace_of(self.key, self._attempt.keyed_by)

    def settings(self, model: type[SettingsType]) -> SettingsType:
        """The controller's settings, which must be a `model`."""
        return as_model(self._attempt.settings, model)

    def batch(
        self, name: str, items: Iterable[Item], *, key: Callable[[Item], str], limit: int = 1000
    ) -> list[Item]:
        """Cap a plan: the next `limit` items, in the order of their unique `key`.

        While items remain, the pass goes round again and gets the ones after these, whether or not these
        succeeded. `name` tells apart the batches of one pass.
        """
        if limit < 1:
            raise ValueError("a batch's limit must be at least 1")
        result = self._attempt.result
        cursor = self._attempt.request.cursors.get(name)
        remaining = sorted((item for item in items if cursor is None or key(item) > cursor), key=key)
        chosen = remaining[:limit]
        if chosen:
            result.cursors[name] = key(chosen[-1])
        result.more |= len(remaining) > limit
        return chosen

    async def each(
        self, items: Iterable[Item], action: Callable[[Item], Awaitable[Any]], *, concurrency: int = 16
    ) -> list[Item]:
        """Run `action` on every item, `concurrency` at a time, and return the items that succeeded.

        One item's failure stops neither the others nor the pass's later steps. The pass then ends as
        failed, and is retried.
        """
        queue = list(enumerate(items))
        if self._attempt.request.retrying:
            # Otherwise slow failures at the front could use up every plan's lifetime.
            random.shuffle(queue)
        remaining = iter(queue)
        succeeded: dict[int, Item] = {}

        async def work() -> None:
            for position, item in remaining:
                try:
                    await action(item)
                    succeeded[position] = item
                except StalePlan:
                    return
                except Exception as error:
                    self._note(error)

        await asyncio.gather(*(work() for _ in range(min(max(concurrency, 1), len(queue)))))
        if self._attempt.guard.stale:
            raise StalePlan(self._attempt.guard.stale)
        return [succeeded[position] for position in sorted(succeeded)]

    async def fault(self, about: Json | Resource, reason: str, message: str) -> None:
        """Report something wrong in a user's object, and carry on. `reason` is one PascalCase word.

        It shows in `status` until a pass no longer reports it, and turns Done into Stalled. A Warning
        Event is posted when it first appears, so a lasting fault costs no further writes.
        """
        obj = about.model_dump(mode="json", by_alias=True) if isinstance(about, Resource) else about
        metadata, effects = obj["metadata"], self._attempt.result.effects
        fault = Fault(one_line(f"{obj['kind']} {key_of(obj)}"), one_line(reason, 128), one_line(message))
        fault_id = hashlib.sha256(f"{metadata.get('uid')} {fault}".encode()).hexdigest()[:12]
        if fault_id in effects.fault_ids or len(effects.fault_ids) >= FAULTS_TRACKED:
            return
        add_effects(effects, Effects(faults=[fault], fault_ids=[fault_id]))
        if fault_id not in self._attempt.request.fault_ids:
            await self.kube.post_event(obj, fault.reason, fault.message, warning=True)

    def report_error(self, message: str) -> None:
        """Report an error, and carry on. The pass then ends as failed, and is retried."""
        add_effects(self._attempt.result.effects, Effects(errors=[one_line(message)], error_count=1))

    async def external(self, description: str, write: Callable[[], Awaitable[Result]]) -> Result | None:
        """Make a write outside Kubernetes under the rules of one inside.

        It is recorded as `description` and refused once the plan is stale. `longwatch plan` prints the
        description instead, and the result is then None.
        """
        guard, on_skipped = self._attempt.guard, self._attempt.on_skipped
        guard.admit(description)
        result = None
        if on_skipped:
            on_skipped(description)
        else:
            result = await write()
        guard.record(description)
        return result

    def _note(self, error: Exception) -> None:
        result = self._attempt.result
        if is_conflict(error):
            result.conflict = result.conflict or explain(error)
        else:
            # One traceback a step is enough, however many items fail alike.
            self._logged = self._logged or log_if_unexpected(error)
            self.report_error(explain(error))


def is_conflict(error: BaseException) -> bool:
    """The object changed or went between the read and the write."""
    return isinstance(error, Conflict | NotFound)


def log_if_unexpected(error: Exception) -> bool:
    """True if it was logged."""
    if isinstance(error, KubeError):
        return False
    log.error("step raised", error=explain(error), frames=frames_of(error))
    return True
