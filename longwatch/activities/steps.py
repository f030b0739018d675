"""Runs one step of a pass against the cluster, for Temporal and for the dry run alike."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from temporalio.service import RPCError

from longwatch.activities.context import Attempt, StepContext, is_conflict, is_permanent, log_if_unexpected
from longwatch.activities.guard import WriteGuard
from longwatch.core.declaration import Controller, check_served, key_shape
from longwatch.core.key_order import key_orders
from longwatch.core.keys import InvalidKey, KeyOutOfScope
from longwatch.core.records import verdict_of
from longwatch.core.signatures import signature_of
from longwatch.core.text import explain
from longwatch.core.wire import (
    FUNCTION_STEP,
    SUSPENSION_CHECK,
    Cause,
    StepRequest,
    StepResult,
    checked_size,
    encode,
)
from longwatch.kube import EVENT, KindMissing, Kube, KubeError
from longwatch.kube.reader import Read
from longwatch.kube.writes import Write

_WAIT_FOR_WRITES_UNDER_WAY = 5.0
_TICK = 1.0


class WrongCluster(KubeError):
    pass


@dataclass(frozen=True)
class StepRunner:
    kube: Kube
    wake: Callable[[Controller, str, Cause], None] | None = None
    # Makes this a dry run, which is shown each write instead of sending it.
    on_skipped: Callable[[Write | str], None] | None = None
    # Whether `suspend --all` covers the controller of this name.
    is_suspended: Callable[[str], Awaitable[bool]] | None = None
    search_attributes: bool = False

    async def run(
        self, controller: Controller, step: str, request: StepRequest, reads: set[Read] | None = None
    ) -> StepResult:
        """Raises nothing but cancellation: whatever went wrong is in the result.

        What the step read is added to `reads`.
        """
        result = StepResult(window=controller.window.total_seconds(), wait_first=controller.wait_first)
        result.operations = [operation.__name__ for operation in controller.operations]
        result.search_attributes = self.search_attributes
        try:
            check_served(controller, request.key, self.kube.namespaces)
        except InvalidKey as error:
            result.stopped = "outside" if isinstance(error, KeyOutOfScope) else "refused"
            result.error = str(error)
            return result
        result.stopped, result.error = await self._why_not_to_start(controller)
        if result.stopped or step == SUSPENSION_CHECK:
            return result
        guard = WriteGuard(request, result.effects)
        attempt = Attempt(
            request,
            result,
            guard,
            self._guarded(guard, controller, request, reads),
            key_shape(controller),
            controller.settings,
            self.on_skipped,
        )
        began_at = time.monotonic()
        task = asyncio.create_task(self._attempt(controller, step, attempt))
        try:
            while not task.done():
                await asyncio.wait([task], timeout=_TICK)
                guard.tick()
        except asyncio.CancelledError:
            guard.expire("the step was cancelled")
            if guard.began_writing:
                await asyncio.wait([task], timeout=_WAIT_FOR_WRITES_UNDER_WAY)
            task.cancel()
            self._ask_for_another_pass(controller, attempt)
            raise
        if guard.was_paused and not request.in_operation:
            self._ask_for_another_pass(controller, attempt)
        if guard.stale:
            result.stopped, result.error, result.value = "stale", guard.stale, None
        result.finished_at, result.seconds = time.time(), round(time.monotonic() - began_at, 3)
        return result

    async def _why_not_to_start(self, controller: Controller) -> tuple[str, str]:
        """The `stopped` and `error` of a step that `suspend --all` forbids, or may forbid."""
        try:
            if self.is_suspended and await self.is_suspended(controller.name):
                return "suspended", "the step did not start, because of `longwatch suspend --all`"
        except RPCError as error:
            return "failed", f"cannot ask Temporal whether the controller is suspended: {explain(error)}"
        return "", ""

    async def _attempt(self, controller: Controller, step: str, attempt: Attempt) -> None:
        request, result = attempt.request, attempt.result
        try:
            result.cluster = await self._own_cluster(request.cluster)
            value = await _call(controller, step, StepContext(attempt), request)
            result.value_bytes, result.value = checked_size(value, f"the result of {step}"), value
            if controller.operations and not request.in_operation:
                result.key_orders = key_orders(value)
        except BaseException as error:
            # This includes SystemExit, which would otherwise end every worker that is given the step.
            result.stopped, result.error = "stale" if is_conflict(error) else "failed", explain(error)
            result.permanent, result.missing_crd = is_permanent(error), _missing_crd(controller, error)
            if not attempt.guard.stale:
                log_if_unexpected(error)

    def _ask_for_another_pass(self, controller: Controller, attempt: Attempt) -> None:
        """Another worker may have taken the key over, and a write may have landed after its pass."""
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

    def _guarded(
        self, guard: WriteGuard, controller: Controller, request: StepRequest, reads: set[Read] | None
    ) -> Kube:
        def on_read(read: Read) -> None:
            guard.note_read()
            if reads is not None:
                reads.add(read)

        def before(write: Write) -> None:
            # An Event changes nothing, so a read step or a step with an old plan may post one.
            if write.kind != EVENT:
                guard.admit(str(write))

        def after(write: Write) -> None:
            guard.record(str(write))
            if self.on_skipped:
                self.on_skipped(write)

        # Operations of one key count as separate callers, so that one hung item does not hold up the rest.
        caller = f"{request.key} {id(request)}" if request.in_operation else request.key
        view = self.kube._on_behalf_of(controller.name, caller)
        view = view._intercepted(before, after, send=not self.on_skipped, on_read=on_read)
        # Under one name, two controllers that apply to an object would remove each other's fields.
        view._manager = f"longwatch-{controller.name}"
        return view


def _missing_crd(controller: Controller, error: BaseException) -> str:
    """See `StepResult.missing_crd`."""
    if not isinstance(error, KindMissing) or all(watch.kind != error.kind for watch in controller.watches):
        return ""
    first = controller.watches[0]
    names_the_key = first.kind == error.kind and not (first.keys or first.owner or controller.sentinel)
    # `Gone` would cancel the key's operations, which a missing CRD is no reason to do.
    return "own" if names_the_key and not controller.operations else "watched"


def step_names(controller: Controller) -> list[str]:
    return [FUNCTION_STEP] if controller.reconcile else [step.__name__ for step in controller.steps]


async def _call(controller: Controller, name: str, context: StepContext, request: StepRequest) -> Any:
    if controller.reconcile:
        return encode(verdict_of(await controller.reconcile(context)))
    step = next((step for step in controller.steps if step.__name__ == name), None)
    if not step:
        raise LookupError(f"{name} is not among the `steps` of the {controller.name} controller")
    signature = signature_of(step)
    return signature.encode_result(await step(context, *signature.decode_arguments(request.arguments)))
