"""Runs one step of a pass against the cluster, for Temporal and for the dry run alike."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any, TypeVar

from temporalio.service import RPCError

from longwatch.activities.context import (
    StepContext,
    StepRun,
    is_conflict,
    is_in_doubt,
    is_permanent,
    log_if_unexpected,
)
from longwatch.activities.guard import WriteGuard
from longwatch.activities.own_steps import drop_finalizer, write_condition
from longwatch.client.gate import Gate
from longwatch.core.declaration import Controller, check_served, key_shape
from longwatch.core.key_order import key_orders
from longwatch.core.keys import InvalidKey, KeyOutOfScope
from longwatch.core.outcomes import Gone
from longwatch.core.pass_summary import verdict_of
from longwatch.core.step_types import signature_of
from longwatch.core.text import explain
from longwatch.core.wire import checked_size, decode, encode
from longwatch.core.wire.keys import (
    FUNCTION_STEP,
    REMOVE_FINALIZER,
    SUSPENSION_CHECK,
    WRITE_CONDITION,
    Cause,
    StepRequest,
    StepResult,
)
from longwatch.kube import EVENT, Finalizer, Json, KindMissing, Kube, KubeError
from longwatch.kube.members import Members
from longwatch.kube.reading import Read
from longwatch.kube.writes import Write

Placed = TypeVar("Placed", Read, Write)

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
    gate: Gate | None = None
    search_attributes: bool = False
    # Without it, no other cluster is served.
    members: Members | None = None
    # Is shown each Secret that a step reads.
    on_secret: Callable[[Json], None] = lambda _: None

    async def run(
        self,
        controller: Controller,
        step: str,
        request: StepRequest,
        reads: set[Read] | None = None,
        before_write: Callable[[], Awaitable[None]] | None = None,
        operation_id: str | None = None,
    ) -> StepResult:
        """Raises nothing but cancellation: whatever went wrong is in the result.

        What the step read is added to `reads`. Each write awaits `before_write`, which may raise GivenUp.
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
        # An operation's activity asks the gate itself, before it records a `once` step.
        if not request.in_operation:
            await self._ask_the_gate(controller, request, result)
        if result.stopped or step == SUSPENSION_CHECK:
            return result
        guard = WriteGuard(request, result.effects, before_write)
        guarded = partial(self._guarded, guard, controller, operation_id or request.key, reads)
        attempt = StepRun(
            request,
            result,
            guard,
            guarded(None),
            cache(guarded),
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
            result.in_doubt |= guard.began_writing
        result.finished_at, result.seconds = time.time(), round(time.monotonic() - began_at, 3)
        return result

    async def _ask_the_gate(self, controller: Controller, request: StepRequest, result: StepResult) -> None:
        try:
            refusal = self.gate and await self.gate.why_not(
                controller.name, None if request.overrides_key else request.key
            )
        except (RPCError, KubeError) as error:
            result.stopped = "failed"
            result.error = f"cannot tell whether the controller is suspended: {explain(error)}"
            return
        if refusal:
            result.stopped, result.error = "suspended", f"the step did not start, because {refusal.reason}"
            result.key_suspended = refusal.of_key
            result.held_because = "" if refusal.is_suspension else refusal.reason

    async def _attempt(self, controller: Controller, step: str, attempt: StepRun) -> None:
        request, result = attempt.request, attempt.result
        try:
            result.cluster = await self.own_cluster(request.cluster)
            value = await _call(controller, step, StepContext(attempt), request, result)
            result.value_bytes, result.value = checked_size(value, f"the result of {step}"), value
            if controller.operations and not request.in_operation:
                result.key_orders = key_orders(value)
        except BaseException as error:
            # This includes SystemExit, which would otherwise end every worker that is given the step.
            result.stopped, result.error = "stale" if is_conflict(error) else "failed", explain(error)
            result.permanent, result.missing_crd = is_permanent(error), _missing_crd(controller, error)
            result.in_doubt |= is_in_doubt(error)
            if not attempt.guard.stale:
                log_if_unexpected(error)

    def _ask_for_another_pass(self, controller: Controller, attempt: StepRun) -> None:
        """Another worker may have taken the key over, and a write may have landed after its pass."""
        if self.wake and attempt.guard.began_writing:
            self.wake(controller, attempt.request.key, Cause("event", "a write may have landed late"))

    async def own_cluster(self, wanted: str) -> str:
        own = await self.kube.cluster_uid()
        if wanted and wanted != own:
            raise WrongCluster(
                f"this work is for cluster {wanted}, but the worker serves cluster {own}: give each cluster "
                "its own --instance, or terminate this workflow if its cluster was rebuilt"
            )
        return own

    def _guarded(
        self,
        guard: WriteGuard,
        controller: Controller,
        caller: str,
        reads: set[Read] | None,
        cluster: str | None,
    ) -> Kube:
        kube = self.kube if cluster is None else (self.members or Members(self.kube)).client(cluster)

        def placed(request: Placed) -> Placed:
            return replace(request, cluster=cluster) if cluster else request

        def on_read(read: Read) -> None:
            guard.note_read()
            for secret in read.secrets:
                self.on_secret(secret)
            if reads is not None:
                reads.add(replace(placed(read), secrets=()))

        def before(write: Write) -> None:
            # An Event changes nothing, so a read step or a step with an old plan may post one.
            if write.kind != EVENT:
                guard.admit(str(placed(write)))

        def after(write: Write) -> None:
            guard.record(str(placed(write)))
            if self.on_skipped:
                self.on_skipped(placed(write))

        # Operations of one key count as separate callers, so that one hung item does not hold up the rest.
        view = kube._on_behalf_of(controller.name, caller)
        view = view._intercepted(
            before, after, send=not self.on_skipped, on_read=on_read, prepare=guard.prepare
        )
        # Under one name, two controllers that apply to an object would remove each other's fields.
        view._manager = f"longwatch-{controller.name}"
        return view


def _missing_crd(controller: Controller, error: BaseException) -> str:
    """See `StepResult.missing_crd`."""
    if not isinstance(error, KindMissing) or error.cluster:
        return ""
    if all(watch.kind != error.kind for watch in controller.watches):
        return ""
    first = controller.watches[0]
    names_the_key = first.kind == error.kind and not (first.keys or first.owner or controller.sentinel)
    # `Gone` would cancel the key's operations, which a missing CRD is no reason to do.
    return "own" if names_the_key and not controller.operations else "watched"


def step_names(controller: Controller) -> list[str]:
    return [FUNCTION_STEP] if controller.reconcile else [step.__name__ for step in controller.steps]


async def _call(
    controller: Controller, name: str, context: StepContext, request: StepRequest, result: StepResult
) -> Any:
    if name == REMOVE_FINALIZER:
        return await drop_finalizer(context, decode(Finalizer, request.arguments[0]))
    if name == WRITE_CONDITION:
        return await write_condition(context, controller, *request.arguments)
    if controller.reconcile:
        began = datetime.now(UTC)
        outcome = await controller.reconcile(context)
        is_complete = not (result.more or result.conflict or result.effects.error_count)
        if isinstance(outcome, Gone) and outcome.finalizer and is_complete:
            await drop_finalizer(context, outcome.finalizer)
        return encode(verdict_of(outcome, datetime.now(UTC), began))
    step = next((step for step in controller.steps if step.__name__ == name), None)
    if not step:
        raise LookupError(f"{name} is not among the `steps` of the {controller.name} controller")
    signature = signature_of(step)
    value = await step(context, *signature.decode_arguments(request.arguments))
    result.is_true = request.waits and bool(value)
    return signature.encode_result(value)
