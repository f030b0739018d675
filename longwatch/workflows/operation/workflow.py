"""The class that an operation inherits."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, Generic, TypeVar, TypeVarTuple, get_type_hints, overload

from pydantic import TypeAdapter
from pydantic_core import to_json
from temporalio import workflow
from temporalio.common import RawValue

from longwatch.core import wire
from longwatch.core.context import Context
from longwatch.core.declaration import OperationBase
from longwatch.core.step_types import from_plain, to_plain
from longwatch.core.wire import operations
from longwatch.core.wire.operations import Hold, Kind
from longwatch.workflows.inputs import is_flagged, read_once_choice, read_reason
from longwatch.workflows.operation.lifecycle import Lifecycle
from longwatch.workflows.operation.old_runs import lifecycle_of_this_run

Input = TypeVar("Input")
Result = TypeVar("Result")
Argument = TypeVar("Argument")
Arguments = TypeVarTuple("Arguments")

_STEP_TIMEOUT = timedelta(minutes=10)
# The key keeps every item's result in its own state.
_LARGEST_RESULT = 1024


class Operation(OperationBase, Generic[Input]):
    """A long procedure on one item. Subclass it, add `@workflow.defn`, and write `perform`.

    A pass starts it with `KeyWorkflow.operate`. It keeps its place through any crash: a finished step never
    runs again, and a failed one is retried alone. `perform` is workflow code: it orders steps and does no
    I/O, and a change to that order needs `workflow.patched` while operations are open.

    The class's name is the operation's name in workflow ids and commands, so keep it across releases.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "run" in vars(cls):
            raise TypeError(f"{cls.__name__} must not define run(): put the procedure in perform()")

        # Temporal wants a run method defined on each workflow class itself.
        async def run(self: Operation[Any], *arguments: Any) -> str:
            return await self._lifecycle.run(arguments, self._perform_as_json)

        run.__module__, run.__qualname__ = cls.__module__, f"{cls.__name__}.run"
        cls.run = workflow.run(run)  # type: ignore[attr-defined]

    async def perform(self, input: Input, /) -> Any:
        """Carry out the procedure. The annotation of `input` says how it is decoded.

        If it is annotated with a result, of at most 1 KiB as JSON, passes get that in `states.results`.

        Any exception fails the operation. An abort raises `asyncio.CancelledError` at the current step and at
        each later one, except in a clean-up: a `finally` or `except` block, or the exit of an `async with`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define perform()")

    @property
    def item(self) -> str:
        """The item that this operation works on."""
        return self._lifecycle.start.item

    @property
    def key(self) -> str:
        """The key whose pass started this operation. Its steps get the same key in their `Context`."""
        return self._lifecycle.start.key

    @property
    def cancel_reason(self) -> str | None:
        """The reason with which this operation was cancelled or aborted. None if it was neither."""
        return self._lifecycle.steps.cancel_reason

    async def read(
        self,
        step: Callable[..., Awaitable[Result]],
        *arguments: Any,
        timeout: timedelta = _STEP_TIMEOUT,
        summary: str = "",
    ) -> Result:
        """Run a step that may not write, and return its result.

        A step that raises is retried with backoff. `StepFailed` is raised once it has failed for `timeout`,
        or at once if a retry cannot help. Time without a worker does not count. Arguments and result travel
        as JSON and stay in the history: at most 1 MiB, and never Secret data. `summary` names the step for
        people, by default after its function.
        """
        result: Result = await self._lifecycle.steps.run(step, arguments, "read", timeout, summary)
        return result

    @overload
    async def write(
        self,
        step: Callable[[Context, Argument], Awaitable[Result]],
        argument: Argument,
        *,
        once: bool = False,
        timeout: timedelta = ...,
        summary: str = "",
    ) -> Result: ...
    @overload
    async def write(
        self,
        step: Callable[[Context, *Arguments], Awaitable[Result]],
        /,
        *more: *Arguments,
        once: bool = False,
        timeout: timedelta = ...,
        summary: str = "",
    ) -> Result: ...
    async def write(  # type: ignore[misc]
        self,
        step: Callable[..., Awaitable[Result]],
        argument: Any = ...,
        *more: Any,
        once: bool = False,
        timeout: timedelta = _STEP_TIMEOUT,
        summary: str = "",
    ) -> Result:
        """Run a step that writes, with any number of arguments. Otherwise like `read`.

        The step reads what it depends on, and does nothing if it finds its work done, because a crash can
        make it run again before it has finished. With `once`, it is never tried twice: an error is final,
        and the loss of its worker or of an answer raises `StepFailed` with `timed_out` set, since it may
        have run. An abort waits for its result, and a `retry` must say whether to repeat or to skip it.
        """
        mode: Any = "once" if once else "write"
        arguments = () if argument is ... else (argument, *more)
        result: Result = await self._lifecycle.steps.run(step, arguments, mode, timeout, summary)
        return result

    def holding(
        self, kind: Kind, name: str, namespace: str | None = None, *, timeout: timedelta | None = None
    ) -> AbstractAsyncContextManager[None]:
        """Hold an object for the length of an `async with` block, and first wait for whoever holds it.

        An object has one holder at a time, across operations, controllers and instances. The controller needs
        `get` and `patch` on it. Raises `StepFailed` if it does not exist, after `timeout`, or if this wait
        closes a circle of operations that wait for each other.
        """
        return self._lifecycle.steps.holding(Hold(kind, name, namespace), timeout)

    def on_failure(
        self,
        step: Callable[[Context, *Arguments], Awaitable[object]],
        *arguments: *Arguments,
        timeout: timedelta = _STEP_TIMEOUT,
        summary: str = "",
    ) -> None:
        """Register a write step that runs if `perform` fails, is aborted or is cancelled.

        Such steps run last registered first, and all of them even if one fails. One that was registered in a
        `holding` block runs under that hold, as soon as an exception leaves the block.
        Register each before the write that it undoes, which may have taken effect even if it failed.
        """
        self._lifecycle.steps.on_failure(step, arguments, timeout, summary)

    async def until(
        self,
        step: Callable[..., Awaitable[Result | None]],
        *arguments: Any,
        timeout: timedelta | None,
        summary: str = "",
        every: timedelta | None = None,
    ) -> Result:
        """Run a step until its result is true, and return that result. The step may write.

        It runs again when anything changes that it read through `ctx.kube`, and after `every`, which is 30 s
        by default and at least 0.5 s. The history does not grow meanwhile. Raises `StepFailed` with
        `timed_out` set after `timeout`, which stands still while the operation is suspended. A `timeout` of
        None waits without limit.
        """
        result: Result = await self._lifecycle.steps.run(step, arguments, "until", timeout, summary, every)
        return result

    async def sleep(self, duration: timedelta, *, summary: str = "Sleep") -> None:
        """Wait on a durable timer."""
        await self._lifecycle.steps.sleep(duration, summary)

    async def give_way(self, *, summary: str = "Give way to operations under way") -> None:
        """Wait for a turn to start. Each worker lets five operations of one kind go on in a second.

        Call it before the work begins, to spread a large batch's first steps over time.
        """
        await self._lifecycle.steps.give_way(summary)

    def now(self) -> datetime:
        """The current time in UTC, the same on replay."""
        return workflow.now()

    @cached_property
    def _lifecycle(self) -> Lifecycle:
        return lifecycle_of_this_run()

    async def _perform_as_json(self, plain: Any) -> Any:
        model = result_model(type(self))
        result = await self.perform(from_plain(input_model(type(self)), plain))
        if model is None or result is None:
            return None
        encoded = to_plain(model, result)
        if (size := len(to_json(encoded))) > _LARGEST_RESULT:
            raise ValueError(f"perform() returned {size} bytes, over the limit of 1 KiB")
        # A result that does not fit its annotation would never reach a pass.
        from_plain(model, encoded)
        return encoded

    # Handlers take any number of arguments: a count that did not match would block the workflow for good.

    @workflow.signal(name=operations.ABORT, description="Cancel, run the clean-up, and stay failed.")
    def _on_abort(self, *arguments: Any) -> None:
        self._lifecycle.abort(read_reason(arguments), force=is_flagged(arguments, "force"))

    @workflow.signal(
        name=operations.RETRY, description='Run a failed operation again. Takes "repeat" or "skip".'
    )
    def _on_retry(self, *arguments: Any) -> None:
        self._lifecycle.retry(read_once_choice(arguments))

    @workflow.signal(name=wire.SUSPEND, description="Start no step until `resume`.")
    def _on_suspend(self, *arguments: Any) -> None:
        self._lifecycle.suspend(True)

    @workflow.signal(name=wire.RESUME, description="End a suspension.")
    def _on_resume(self, *arguments: Any) -> None:
        self._lifecycle.suspend(False)

    @workflow.signal(dynamic=True)
    def _on_other_signal(self, name: str, arguments: Sequence[RawValue]) -> None:
        """The key's own signals come here, which keeps them out of the Web UI's list."""
        self._lifecycle.obey(name, arguments)

    @workflow.query(name=wire.STATUS, description="The operation's state, current step and finished steps.")
    def _on_status(self, *arguments: Any) -> dict[str, Any]:
        return self._lifecycle.status()


def input_model(operation: type[Operation[Any]]) -> TypeAdapter[Any]:
    hints = get_type_hints(operation.perform, include_extras=True)
    hint = next((hint for name, hint in hints.items() if name != "return"), Any)
    return wire.adapter(hint)


def result_model(operation: type[Operation[Any]]) -> TypeAdapter[Any] | None:
    """None unless `perform` is annotated with a result."""
    hint = get_type_hints(operation.perform, include_extras=True).get("return", type(None))
    return None if hint is type(None) else wire.adapter(hint)
