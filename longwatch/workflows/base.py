"""The class that a controller's workflow inherits."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict
from datetime import datetime, timedelta
from functools import cache, cached_property
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import RawValue

from longwatch.core import wire
from longwatch.core.context import Context
from longwatch.core.declaration import KeyWorkflowBase
from longwatch.core.operations import REPORT, OperationStates
from longwatch.core.outcomes import Outcome
from longwatch.core.records import verdict_of
from longwatch.workflows.details import from_details, to_details
from longwatch.workflows.inputs import read_reason, read_wake
from longwatch.workflows.loop import Loop
from longwatch.workflows.operation import Operation
from longwatch.workflows.operation_request import check_request
from longwatch.workflows.passes import Pass, default_summary

Result = TypeVar("Result")
Argument = TypeVar("Argument")
Memory = TypeVar("Memory")


class KeyWorkflow(KeyWorkflowBase):
    """The long-lived workflow of one key. Subclass it, add `@workflow.defn`, and write `reconcile`.

    The base class supplies `run`, the signals and the query. It runs one pass at a time, debounces and
    backs off on durable timers, and continues as new. `reconcile` is workflow code: it orders steps and
    does no I/O, and a change to that order needs `workflow.patched` while workflows are open.
    Attributes set on `self` are lost at continue-as-new; keep what matters with `remember`.
    A subclass may add queries, but no `run`, signal or update: a pass acts only on what it reads.
    """

    _pass: Pass
    # Set by `longwatch plan`, which starts nothing.
    _dry_operator: Any = None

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

    async def write(
        self,
        step: Callable[[Context, Argument], Awaitable[Result]],
        plan: Argument,
        *,
        rereads: bool = False,
        slow: bool = False,
        summary: str = "",
    ) -> Result:
        """Run a step that writes what a `read` planned. Otherwise like `read`.

        The step starts no write once the read that returned `plan` is 30 s old. That, or a conflict, raises
        `StepFailed`, and `reconcile` is then called again. A step that deletes, deregisters or scales down
        must re-read the objects that justify it and pass `rereads=True`, which counts the 30 s from that
        step's own last read. While the key is suspended, the step waits.

        If `plan` is a list, the summary gives its length.
        """
        if isinstance(plan, list):
            summary = f"{summary or default_summary(step.__name__)} ({len(plan)})"
        result: Result = await self._pass.step(
            step, [plan], may_write=True, rereads=rereads, slow=slow, summary=summary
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
    ) -> OperationStates:
        """Say which items need `operation`, and start as many as `limit` allows, in the order given.

        `wanted` holds the input of each item. This returns at once, and each operation's end wakes the key.
        An item that is done or failed does not run again while it stays wanted with the same input.

        Args:
            limit: How many of this key's operations of this kind may be running, cleaning up or failed.
            cancel_unwanted: Cancel the operation of an item that is no longer wanted, instead of letting it
                finish, and forget a failed one.
            count_failed: Whether failed operations count against `limit`, and so halt the rest.
        """
        current, options = self._pass, {"cancel_unwanted": cancel_unwanted, "count_failed": count_failed}
        checked = check_request(current.start, current.state, operation, wanted, limit)

        async def act() -> Any:
            current.check_plan_age()
            operator = self._dry_operator or self._loop.operator
            return asdict(await operator.operate(operation, checked, current.effects, limit=limit, **options))

        return OperationStates(**await current.once(f"operate {operation.__name__}", None, act))

    def now(self) -> datetime:
        """The current time in UTC, the same on replay."""
        return self._pass.now()

    @cached_property
    def _loop(self) -> Loop:
        return Loop()

    async def _run_round(self, current: Pass) -> wire.Verdict:
        self._pass = current
        return verdict_of(await self.reconcile())

    # Handlers take any number of arguments: with a fixed number, one wrong signal would block the workflow.

    @workflow.signal(name=wire.RECONCILE, description="Run a pass. The input is an optional reason.")
    def _on_reconcile(self, *arguments: Any) -> None:
        self._loop.wake(*read_wake(arguments))

    @workflow.signal(name=wire.SUSPEND, description="Start no pass or write step until `resume`.")
    def _on_suspend(self, *arguments: Any) -> None:
        self._loop.suspend(True)

    @workflow.signal(name=wire.RESUME, description="End a suspension and run a pass.")
    def _on_resume(self, *arguments: Any) -> None:
        self._loop.suspend(False)
        self._loop.wake([wire.Cause("resume", read_reason(arguments))])

    @workflow.signal(dynamic=True)
    def _on_unknown_signal(self, name: str, arguments: Sequence[RawValue]) -> None:
        """Drop it, unless it is from an operation. With no handler, the SDK would keep it in memory."""
        if name == REPORT:
            self._loop.take_report(arguments)

    @workflow.query(name=wire.STATUS, description="The key's state, next deadline and recent passes.")
    def _on_status(self, *arguments: Any) -> dict[str, Any]:
        return self._loop.status()

    @workflow.query(name=wire.CARRIED, description="The input for a new run that takes over from this one.")
    def _on_carried(self, *arguments: Any) -> Any:
        return self._loop.carried()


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
