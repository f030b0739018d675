"""The `Context` of a running step."""

import asyncio
import hashlib
import random
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import structlog
from temporalio.exceptions import ApplicationError

from longwatch.activities.guard import StalePlan, WriteGuard
from longwatch.core.context import Context, Item, Result
from longwatch.core.keys import KeyedBy, namespace_of
from longwatch.core.outcomes import StepFailed
from longwatch.core.pass_summary import FAULTS_TRACKED, add_effects
from longwatch.core.settings import Settings, SettingsType, as_model
from longwatch.core.text import explain, frames_of, one_line
from longwatch.core.wire.keys import Effects, Fault, StepRequest, StepResult
from longwatch.kube import (
    ApiError,
    Conflict,
    Invalid,
    InvalidName,
    Json,
    Kube,
    KubeError,
    NotFound,
    OutOfScope,
    Resource,
    Unreachable,
    key_of,
)

log = structlog.get_logger()


@dataclass(frozen=True)
class StepRun:
    """One run of one step."""

    request: StepRequest
    result: StepResult
    guard: WriteGuard
    kube: Kube
    cluster: Callable[[str], Kube]
    keyed_by: KeyedBy
    settings: Settings
    # Set in a dry run, which is shown each external write in place of making it.
    on_skipped: Callable[[str], None] | None = None


class StepContext(Context):
    def __init__(self, attempt: StepRun) -> None:
        self._attempt = attempt
        self._logged = False

    @property
    def kube(self) -> Kube:
        return self._attempt.kube

    def cluster(self, name: str) -> Kube:
        return self._attempt.cluster(name)

    @property
    def key(self) -> str:
        return self._attempt.request.key

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def namespace(self) -> str | None:
        return namespace_of(self.key, self._attempt.keyed_by)

    @property
    def dry_run(self) -> bool:
        return self._attempt.on_skipped is not None

    @property
    def cancel_reason(self) -> str | None:
        return self._attempt.request.cancel_reason

    def settings(self, model: type[SettingsType]) -> SettingsType:
        return as_model(self._attempt.settings, model)

    def batch(
        self, name: str, items: Iterable[Item], *, key: Callable[[Item], str], limit: int = 1000
    ) -> list[Item]:
        if limit < 1:
            raise ValueError("a batch's limit must be at least 1")
        result = self._attempt.result
        cursor = self._attempt.request.cursors.get(name)
        remaining = sorted((item for item in items if cursor is None or key(item) > cursor), key=key)
        if self._attempt.request.in_operation and len(remaining) > limit:
            raise StepFailed(
                f"batch {name} has {len(remaining)} items, over its limit of {limit}, and an operation does "
                "not go round again for the rest; loop over parts of them in perform()"
            )
        chosen = remaining[:limit]
        if chosen:
            result.cursors[name] = key(chosen[-1])
        result.more |= len(remaining) > limit
        return chosen

    async def each(
        self, items: Iterable[Item], action: Callable[[Item], Awaitable[Any]], *, concurrency: int = 16
    ) -> list[Item]:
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
                except (Exception, SystemExit) as error:
                    self._note(error)

        await asyncio.gather(*(work() for _ in range(min(max(concurrency, 1), len(queue)))))
        if self._attempt.guard.stale:
            raise StalePlan(self._attempt.guard.stale)
        return [succeeded[position] for position in sorted(succeeded)]

    async def fault(self, about: Json | Resource, reason: str, message: str) -> None:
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
        add_effects(self._attempt.result.effects, Effects(errors=[one_line(message)], error_count=1))

    def waiting_for(self, what: str) -> None:
        self._attempt.result.waiting_for = one_line(what)

    async def external(self, description: str, write: Callable[[], Awaitable[Result]]) -> Result | None:
        guard, on_skipped = self._attempt.guard, self._attempt.on_skipped
        await guard.prepare()
        guard.admit(description)
        result = None
        if on_skipped:
            on_skipped(description)
        else:
            try:
                result = await write()
            except Exception as error:
                # Only the step knows which errors of another system mean that nothing was done.
                self._attempt.result.in_doubt |= not isinstance(error, StepFailed)
                raise
        guard.record(description)
        return result

    def _note(self, error: BaseException) -> None:
        result = self._attempt.result
        result.in_doubt |= is_in_doubt(error)
        if is_conflict(error):
            result.conflict = result.conflict or explain(error)
        else:
            # One traceback a step is enough, however many items fail alike.
            self._logged = self._logged or log_if_unexpected(error)
            result.permanent |= is_permanent(error)
            self.report_error(explain(error))


def is_conflict(error: BaseException) -> bool:
    """Whether the object was changed or deleted between the read and the write."""
    return isinstance(error, Conflict | NotFound)


def is_in_doubt(error: BaseException) -> bool:
    """Whether a request got no clear answer, so that it may have been carried out."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_in_doubt, error.exceptions))
    if isinstance(error, StepFailed) and error.timed_out:
        return True
    is_unanswered = isinstance(error, Unreachable | OSError) or (
        isinstance(error, ApiError) and error.status >= 500 and not isinstance(error, Invalid)
    )
    return is_unanswered or bool(error.__context__ and is_in_doubt(error.__context__))


def is_permanent(error: BaseException) -> bool:
    """Whether the same step would only fail again. A missing right or CRD can be supplied meanwhile."""
    return isinstance(error, StepFailed | Invalid | InvalidName | OutOfScope) or (
        isinstance(error, ApplicationError) and error.non_retryable
    )


def log_if_unexpected(error: BaseException) -> bool:
    """Log the traceback of an error that looks like a bug in the step, and return whether this was one."""
    if isinstance(error, KubeError | StepFailed):
        return False
    # The error reaches `status` in any case, so a log that cannot be written must not hide it.
    with suppress(Exception):
        log.error("step raised", error=explain(error), frames=frames_of(error))
    return True
