"""Runs one step of a pass against the cluster, for Temporal and for the dry run alike."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from longwatch.activities.context import Attempt, Context, is_conflict, log_if_unexpected
from longwatch.activities.freeze import FreezeDetector
from longwatch.activities.guard import STOOD_STILL, WriteGuard
from longwatch.declaration import Controller, check_served, key_shape
from longwatch.keys import InvalidKey, KeyOutOfScope
from longwatch.kube import EVENT, Kube, KubeError
from longwatch.kube.writes import Write
from longwatch.records import verdict_of
from longwatch.signatures import signature_of
from longwatch.text import explain
from longwatch.wire import FUNCTION_STEP, Cause, StepRequest, StepResult, checked_size, encode

_WAIT_FOR_WRITES_UNDER_WAY = 5.0


class WrongCluster(KubeError):
    pass


@dataclass(frozen=True)
class StepRunner:
    kube: Kube
    freezes: FreezeDetector = field(default_factory=FreezeDetector)
    wake: Callable[[Controller, str, Cause], None] | None = None
    # Makes this a dry run, which is shown each write instead of sending it.
    on_skipped: Callable[[Write | str], None] | None = None

    async def run(self, controller: Controller, step: str, request: StepRequest) -> StepResult:
        """Raises nothing but cancellation: whatever went wrong is in the result."""
        result = StepResult(window=controller.window.total_seconds(), wait_first=controller.wait_first)
        try:
            check_served(controller, request.key, self.kube.namespaces)
        except InvalidKey as error:
            result.stopped = "outside" if isinstance(error, KeyOutOfScope) else "refused"
            result.error = str(error)
            return result
        guard = WriteGuard(request, result.effects, self.freezes)
        attempt = Attempt(
            request,
            result,
            guard,
            self._guarded(guard, controller),
            key_shape(controller),
            controller.settings,
            self.on_skipped,
        )
        task = asyncio.create_task(self._attempt(controller, step, attempt))
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            guard.expire("the step was cancelled")
            if guard.began_writing:
                await asyncio.wait([task], timeout=_WAIT_FOR_WRITES_UNDER_WAY)
            task.cancel()
            self._put_right(controller, attempt)
            raise
        if guard.froze():
            guard.expire(STOOD_STILL)
            self._put_right(controller, attempt)
        if guard.stale:
            result.stopped, result.error, result.value = "stale", guard.stale, None
        result.finished_at = time.time()
        return result

    async def _attempt(self, controller: Controller, step: str, attempt: Attempt) -> None:
        request, result = attempt.request, attempt.result
        try:
            result.cluster = await self._own_cluster(request.cluster)
            value = await _call(controller, step, Context(attempt), request)
            result.value_bytes, result.value = checked_size(value, f"the result of {step}"), value
        except Exception as error:
            result.stopped, result.error = "stale" if is_conflict(error) else "failed", explain(error)
            if not attempt.guard.stale:
                log_if_unexpected(error)

    def _put_right(self, controller: Controller, attempt: Attempt) -> None:
        """Another worker may have taken the key over, and our writes may have landed behind its pass."""
        if self.wake and attempt.guard.began_writing:
            self.wake(controller, attempt.request.key, Cause("event", "a write may have landed late"))

    async def _own_cluster(self, wanted: str) -> str:
        own = await self.kube.cluster_uid()
        if wanted and wanted != own:
            raise WrongCluster(
                f"this work is for cluster {wanted}, but the worker serves cluster {own}: give each cluster "
                "its own --instance, or terminate this workflow if its cluster was rebuilt"
            )
        return own

    def _guarded(self, guard: WriteGuard, controller: Controller) -> Kube:
        def before(write: Write) -> None:
            # An Event only tells of something, so a read step and an old plan may post one.
            if write.kind != EVENT:
                guard.admit(str(write))

        def after(write: Write) -> None:
            guard.record(str(write))
            if self.on_skipped:
                self.on_skipped(write)

        view = self.kube._intercepted(before, after, send=not self.on_skipped, on_read=guard.note_read)
        # Under one name, two controllers that apply to an object would remove each other's fields.
        view._manager = f"longwatch-{controller.name}"
        return view


def step_names(controller: Controller) -> list[str]:
    return [FUNCTION_STEP] if controller.reconcile else [step.__name__ for step in controller.steps]


async def _call(controller: Controller, name: str, context: Context, request: StepRequest) -> Any:
    if controller.reconcile:
        return encode(verdict_of(await controller.reconcile(context)))
    step = next((step for step in controller.steps if step.__name__ == name), None)
    if not step:
        raise LookupError(f"{name} is not among the `steps` of the {controller.name} controller")
    signature = signature_of(step)
    return signature.encode_result(await step(context, *signature.decode_arguments(request.arguments)))
