"""The class that a controller's workflow inherits."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import datetime, timedelta
from functools import cache, cached_property
from typing import Any, TypeVar, TypeVarTuple, cast, overload

import structlog
from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RawValue

from longwatch.core import wire
from longwatch.core.context import Context
from longwatch.core.declaration import Controller, KeyWorkflowBase
from longwatch.core.outcomes import Gone, Outcome
from longwatch.core.pass_summary import verdict_of
from longwatch.core.step_types import default_summary, from_plain
from longwatch.core.text import explain, first_and_count, one_line
from longwatch.core.wire import decode, encode
from longwatch.core.wire.keys import CARRIED, FUNCTION_STEP, REMOVE_FINALIZER, WRITE_CONDITION, Cause, Verdict
from longwatch.core.wire.operations import REPORT, OperationStates
from longwatch.workflows.inputs import is_flagged, read_reason, read_wake
from longwatch.workflows.key.details import from_details, to_details
from longwatch.workflows.key.launcher import Launcher, check_grace, check_operation, check_request
from longwatch.workflows.key.ledger import condition_of
from longwatch.workflows.key.loop import Loop
from longwatch.workflows.key.passes import Pass
from longwatch.workflows.operation.workflow import Operation, result_model

Result = TypeVar("Result")
Argument = TypeVar("Argument")
Arguments = TypeVarTuple("Arguments")
Memory = TypeVar("Memory")

# An operation's steps do not wake its key, so a condition that shows them is renewed this often, in seconds.
_CONDITION_INTERVAL = 10.0

log = structlog.get_logger()


class KeyWorkflow(KeyWorkflowBase):
    """The long-lived workflow of one key. Subclass it, add `@workflow.defn`, and write `reconcile`.

    The base class supplies `run`, the signals and the query. It runs one pass at a time, debounces and
    backs off on durable timers, and continues as new. `reconcile` is workflow code: it orders steps and
    does no I/O, and a change to that order needs `workflow.patched` while workflows are open.
    Attributes set on `self` are lost at continue-as-new; keep what matters with `remember`.
    A subclass may add queries, but no `run`, signal or update: a pass acts only on what it reads.
    """

    _pass: Pass
    # The operations that this call of `reconcile` has cancelled.
    _cancelled: set[tuple[type, str]]
    _shows_progress: bool
    # Set by `longwatch plan`, which starts nothing.
    _dry_launcher: Any = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _check_members(cls)

        # Temporal wants a run method defined on each workflow class itself.
        async def run(self: KeyWorkflow, *arguments: Any) -> None:
            await self._loop.run(arguments, self._run_round)

        run.__module__, run.__qualname__ = cls.__module__, f"{cls.__name__}.run"
        cls.run = workflow.run(run)  # type: ignore[attr-defined]

    async def reconcile(self) -> Outcome | None:
        """Order the steps of one pass. An exception fails the pass, never the workflow.

        It is called again within the same pass when a plan was capped by `Context.batch`, or went stale
        before any `sleep` or `call`. When it ends, the tasks that it created are cancelled.
        """
        raise NotImplementedError(f"{type(self).__name__} must define reconcile()")

    @property
    def key(self) -> str:
        """The key that this workflow serves."""
        return self._pass.start.key

    @property
    def causes(self) -> frozenset[str]:
        """Why this pass runs: event, start, relist, resync, manual, resume, timer, retry or operation.

        The causes of a failed pass are passed on to its retries.
        """
        return frozenset(cause.kind for cause in self._pass.progress.causes)

    def remember(self, value: object) -> None:
        """Keep a dataclass, model or dict in place of the last, until the key is gone.

        It is kept even if the pass then fails, and `status` shows it as `details`. An object that is deleted
        and soon created again can inherit it, so include the uid where that matters. Raises ValueError, and
        keeps the last, if it is not JSON of at most 64 KiB.
        """
        self._pass.state.details = to_details(value)

    def recall(self, model: type[Memory]) -> Memory | None:
        """A copy of what was last remembered, read as a `model`. None if that is nothing, or empty.

        An earlier version of your code may have written it, so give new fields defaults.
        """
        return from_details(model, self._pass.state.details)

    async def read(
        self, step: Callable[..., Awaitable[Result]], *arguments: Any, slow: bool = False, summary: str = ""
    ) -> Result:
        """Run a step that may not write, apart from Events, and return its plan.

        Arguments and result travel as JSON, by the step's annotations, and stay in the history: at most
        1 MiB, and never Secret data. `slow` runs the step as an ordinary activity instead of a local
        one, so that Temporal records its start before it runs. `summary` is Markdown for the Web UI.
        Raises `StepFailed` if the step raised.
        """
        result: Result = await self._pass.step(step, arguments, may_write=False, slow=slow, summary=summary)
        return result

    @overload
    async def write(
        self,
        step: Callable[[Context, Argument], Awaitable[Result]],
        plan: Argument,
        *,
        rereads: bool = False,
        slow: bool = False,
        summary: str = "",
    ) -> Result: ...
    @overload
    async def write(
        self,
        step: Callable[[Context, *Arguments], Awaitable[Result]],
        /,
        *more: *Arguments,
        rereads: bool = False,
        slow: bool = False,
        summary: str = "",
    ) -> Result: ...
    async def write(  # type: ignore[misc]
        self,
        step: Callable[..., Awaitable[Result]],
        plan: Any = ...,
        *more: Any,
        rereads: bool = False,
        slow: bool = False,
        summary: str = "",
    ) -> Result:
        """Run a step that writes what a `read` planned. Otherwise like `read`.

        The step starts no write once the read that returned any of its arguments is 30 s old. That, or a
        conflict, raises `StepFailed`, and `reconcile` is then called again. A step that deletes, deregisters
        or scales down must re-read the objects that justify it and pass `rereads=True`, which counts the 30 s
        from that step's own last read. While the key is suspended, the step waits.

        The step may take any number of arguments. If `plan` is a list, the summary gives its length.
        """
        arguments = () if plan is ... else (plan, *more)
        if isinstance(plan, list):
            summary = f"{summary or default_summary(step.__name__)} ({len(plan)})"
        result: Result = await self._pass.step(
            step, arguments, may_write=True, rereads=rereads, slow=slow, summary=summary
        )
        return result

    async def call(self, activity: str, argument: Any, *, task_queue: str, timeout: timedelta) -> Any:
        """Run someone else's activity once, on their task queue, and return its result, if that decodes.

        Raises `StepFailed` if it fails or is not done within `timeout`, the wait for a worker included.
        `longwatch plan` skips it and gets None.
        """
        return await self._pass.call(activity, argument, task_queue, timeout)

    async def sleep(self, duration: timedelta, *, summary: str = "Wait within the pass") -> None:
        """Wait on a durable timer. Wake-ups meanwhile cause one more pass after this one."""
        await self._pass.sleep(duration, summary)

    async def operate(
        self,
        operation: type[Operation[Argument]],
        wanted: Mapping[str, Argument],
        *,
        limit: int,
        cancel_unwanted: bool = False,
        count_failed: bool = True,
        progress: bool = True,
        condition: str = "",
    ) -> OperationStates:
        """Say which items need `operation`, and start as many as `limit` allows, in the order given.

        `wanted` holds the input of each item. This returns at once, and each operation's end wakes the key.
        An item that is done or failed does not run again while it stays wanted with the same input. One that
        was aborted, or that failed after a `once` step began, waits for `retry` whatever is wanted.

        Args:
            limit: How many of this key's operations of this kind may be running, cleaning up or failed.
            cancel_unwanted: Cancel the operation of an item that is no longer wanted, instead of letting it
                finish, and free the place of a failed one unless it was aborted or began a `once` step.
            count_failed: Whether failed operations count against `limit`, and so halt the rest.
            progress: Whether to fill `states.progress`, which costs an activity while operations are running.
            condition: The type of a condition on the key's object that is to show these states. Passes then
                come every 10 s while an operation is running. Needs `get`, and `patch` on the status.
        """
        current, withheld = self._pass, {item for kind, item in self._cancelled if kind is operation}
        options = {"cancel_unwanted": cancel_unwanted, "count_failed": count_failed, "withheld": withheld}
        checked = check_request(current.start, current.state, operation, wanted, limit)

        async def act() -> Any:
            current.check_plan_age()
            found = await self._launcher.operate(operation, checked, current.effects, limit=limit, **options)
            return await self._encode_states(operation, found, progress)

        states = _decode_states(operation, await current.once(f"operate {operation.__name__}", None, act))
        if condition:
            await self._own_step(WRITE_CONDITION, [condition, *condition_of(states)], "Write a condition")
            self._shows_progress |= bool(states.running)
        return states

    async def cancel(
        self, operation: type[Operation[Any]], item: str, *, reason: str, grace: timedelta
    ) -> None:
        """Cancel the running operation of one item. This returns at once, and its end wakes the key.

        Its clean-up can read `reason`. After `grace` that is cut off, or a stuck operation is terminated,
        and the item counts as failed. A later call can only bring that time forward. A failure stands, also
        one that is still cleaning up, and a suspended key cancels nothing.

        Call it before `operate`, which then does not start this item in this pass.
        """
        current = self._pass
        check_operation(current.start, operation)
        if not isinstance(item, str):
            raise TypeError(f"cancel() takes an item as a string, not {item!r}")
        check_grace(grace)
        self._cancelled.add((operation, item))

        async def act() -> None:
            current.check_plan_age()
            await self._launcher.cancel(operation, item, one_line(str(reason), 120), grace)

        await current.once(f"cancel {operation.__name__}", item, act)

    async def operation_states(
        self, operation: type[Operation[Any]], *, progress: bool = True
    ) -> OperationStates:
        """The items of `operation` by state, as a call of `operate` in this pass will find them.

        It starts and cancels nothing. `waiting` has only the items that Temporal lost, which start again if
        they are wanted.
        """
        current = self._pass
        check_operation(current.start, operation)

        async def look() -> Any:
            return await self._encode_states(operation, await self._launcher.states(operation), progress)

        return _decode_states(operation, await current.once(f"states of {operation.__name__}", None, look))

    def now(self) -> datetime:
        """The current time in UTC, the same on replay."""
        return self._pass.now()

    @cached_property
    def _loop(self) -> Loop:
        return Loop()

    @property
    def _launcher(self) -> Launcher:
        return self._dry_launcher or self._loop.launcher

    async def _encode_states(
        self, operation: type[Operation[Any]], states: OperationStates, with_progress: bool
    ) -> Any:
        progress = await self._launcher.progress(operation) if with_progress else {}
        return asdict(replace(states, progress=progress))

    async def _run_round(self, current: Pass) -> Verdict:
        self._pass, self._cancelled, self._shows_progress = current, set(), False
        outcome = await self.reconcile()
        verdict = verdict_of(outcome, current.engine.now(), current.began())
        if isinstance(outcome, Gone) and outcome.finalizer and current.is_complete():
            # Otherwise the pass cancels the operations, and the end of each causes another.
            if await current.once("check for operations", None, self._launcher.is_idle):
                await self._own_step(REMOVE_FINALIZER, [encode(outcome.finalizer)], "Remove the finalizer")
        elif self._shows_progress and verdict.outcome in ("done", "again", "stalled"):
            after = _CONDITION_INTERVAL if verdict.after is None else min(verdict.after, _CONDITION_INTERVAL)
            verdict = replace(verdict, after=after)
        return verdict

    async def _own_step(self, name: str, arguments: list[Any], summary: str) -> None:
        await self._pass.named_step(name, arguments, may_write=True, rereads=True, summary=summary)

    # Handlers take any number of arguments: with a fixed number, one wrong signal would block the workflow.

    @workflow.signal(name=wire.RECONCILE, description="Run a pass. The input is an optional reason.")
    def _on_reconcile(self, *arguments: Any) -> None:
        self._loop.wake(*read_wake(arguments))

    @workflow.signal(name=wire.SUSPEND, description="Start no pass or write step until `resume`.")
    def _on_suspend(self, *arguments: Any) -> None:
        self._loop.suspend(True)

    @workflow.signal(name=wire.RESUME, description="End a suspension and run a pass.")
    def _on_resume(self, *arguments: Any) -> None:
        # A restart ends only the suspension with which it began the run, and not one in the cluster's record.
        self._loop.suspend(False, record=not is_flagged(arguments, "restart"))
        self._loop.wake([Cause("resume", read_reason(arguments))])

    @workflow.signal(dynamic=True)
    def _on_unknown_signal(self, name: str, arguments: Sequence[RawValue]) -> None:
        """Drop it, unless it is from an operation. With no handler, the SDK would keep it in memory."""
        if name == REPORT:
            self._loop.take_report(arguments)

    @workflow.query(name=wire.STATUS, description="The key's state, next deadline and recent passes.")
    def _on_status(self, *arguments: Any) -> dict[str, Any]:
        return self._loop.status()

    @workflow.query(name=CARRIED, description="The input for a new run that takes over from this one.")
    def _on_carried(self, *arguments: Any) -> Any:
        return self._loop.carried()


def _decode_states(operation: type[Operation[Any]], plain: Any) -> OperationStates:
    states = OperationStates(**plain)
    model = result_model(operation) if states.results else None
    results, errors = {}, {}
    for item, result in states.results.items():
        try:
            if model:
                results[item] = from_plain(model, result)
        except ValidationError as error:
            errors[item] = explain(error)
    # A fault of the key would change its memo, and then passes from before the deploy would not replay.
    if errors and not workflow.unsafe.is_replaying():
        with workflow.unsafe.sandbox_unrestricted():
            log.warning(
                "results are left out, because they no longer fit the annotation of perform()",
                workflow_id=workflow.info().workflow_id,
                operation=operation.__name__,
                items=first_and_count(list(errors), len(errors)),
                error=next(iter(errors.values())),
            )
    return replace(states, results=results)


def _is_handler(member: object) -> bool:
    """Whether `member` has the attributes that `workflow.signal` or `workflow.update` gives a method."""
    return any(all(hasattr(member, name) for name in marks) for marks in _handler_marks())


@cache
def _handler_marks() -> list[list[str]]:
    # The SDK has no public test for a handler, so this looks at what its decorators do to a blank method.
    decorators: list[Callable[..., Any]] = [workflow.signal, workflow.update]
    return [list(vars(decorate(lambda self: None))) for decorate in decorators]


def _check_members(cls: type[KeyWorkflow]) -> None:
    """Refuse handlers: one that raised, or was sent the wrong arguments, would block the workflow."""
    if "run" in vars(cls):
        raise TypeError(f"{cls.__name__} must not define run(): put the pass in reconcile()")
    for base in set(cls.__mro__) - {KeyWorkflow}:
        for name, member in vars(base).items():
            if _is_handler(member):
                raise TypeError(
                    f"{cls.__name__}.{name} cannot handle a signal or an update: "
                    "put the request in a watched object, where a pass can read it"
                )


class _OneStep(KeyWorkflow):
    async def _run_round(self, current: Pass) -> Verdict:
        return decode(Verdict, await current.named_step(FUNCTION_STEP, [], may_write=True, rereads=True))


def workflow_class(controller: Controller) -> type[KeyWorkflow]:
    return cast(type[KeyWorkflow], controller.workflow or _stock_workflow(controller.name))


@cache
def _stock_workflow(controller: str) -> type[KeyWorkflow]:
    """A workflow type named after the controller. It runs none of the user's code, so needs no sandbox."""
    cls = type("StockWorkflow", (_OneStep,), {"__module__": __name__})
    return workflow.defn(name=f"longwatch.{controller}", sandboxed=False)(cls)
