"""The class that an operation inherits."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, Generic, TypeVar, get_type_hints

from pydantic import TypeAdapter
from temporalio import workflow
from temporalio.common import RawValue

from longwatch.core import operations, wire
from longwatch.core.context import Context
from longwatch.core.declaration import OperationBase
from longwatch.core.signatures import from_plain
from longwatch.workflows.inputs import read_reason
from longwatch.workflows.operation_life import Life

Input = TypeVar("Input")
Result = TypeVar("Result")
Argument = TypeVar("Argument")

_STEP_TIMEOUT = timedelta(minutes=10)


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
            return await self._life.run(
                arguments, lambda plain: self.perform(from_plain(input_model(type(self)), plain))
            )

        run.__module__, run.__qualname__ = cls.__module__, f"{cls.__name__}.run"
        cls.run = workflow.run(run)  # type: ignore[attr-defined]

    async def perform(self, input: Input, /) -> None:
        """Carry out the procedure. The annotation of `input` says how it is decoded.

        Any exception fails the operation. An abort raises `asyncio.CancelledError` at the current step,
        unless that step is in a `finally` block: those always run to their end.
        """
        raise NotImplementedError(f"{type(self).__name__} must define perform()")

    @property
    def item(self) -> str:
        """The item that this operation works on."""
        return self._life.start.item

    @property
    def key(self) -> str:
        """The key whose pass started this operation. Its steps get the same key in their `Context`."""
        return self._life.start.key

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
        result: Result = await self._life.steps.run(step, arguments, "read", timeout, summary)
        return result

    async def write(
        self,
        step: Callable[[Context, Argument], Awaitable[Result]],
        argument: Argument,
        *,
        once: bool = False,
        timeout: timedelta = _STEP_TIMEOUT,
        summary: str = "",
    ) -> Result:
        """Run a step that writes. Otherwise like `read`.

        The step reads what it depends on, and does nothing if it finds its work done, because a crash can
        make it run again before it has finished. With `once`, it is never tried twice: an error is final,
        and the loss of its worker raises `StepFailed` with `timed_out` set, since it may have run.
        """
        mode: Any = "once" if once else "write"
        result: Result = await self._life.steps.run(step, [argument], mode, timeout, summary)
        return result

    async def until(
        self,
        step: Callable[..., Awaitable[Result | None]],
        *arguments: Any,
        timeout: timedelta | None,
        summary: str = "",
    ) -> Result:
        """Run a step until its result is true, and return that result. The step may write.

        It runs again when anything changes that it read through `ctx.kube`, and every 30 s. The history does
        not grow meanwhile. Raises `StepFailed` with `timed_out` set after `timeout`, which stands still
        while the operation is suspended. A `timeout` of None waits without limit.
        """
        result: Result = await self._life.steps.run(step, arguments, "until", timeout, summary)
        return result

    async def sleep(self, duration: timedelta, *, summary: str = "Sleep") -> None:
        """Wait on a durable timer."""
        await self._life.steps.sleep(duration, summary)

    async def give_way(self, *, summary: str = "Give way to operations under way") -> None:
        """Wait until a worker has room beside the operations of this kind that are running steps.

        Call it before the work begins. A large batch then starts at the pace that the servers allow, and does
        not slow down the items that are under way. Operations that wait or sleep hold nobody up.
        """
        await self._life.steps.give_way(summary)

    def now(self) -> datetime:
        """The current time in UTC, the same on replay."""
        return workflow.now()

    @cached_property
    def _life(self) -> Life:
        return Life()

    # Handlers take any number of arguments: a count that did not match would block the workflow for good.

    @workflow.signal(name=operations.ABORT, description="Cancel, run the clean-up, and stay failed.")
    def _on_abort(self, *arguments: Any) -> None:
        self._life.abort(read_reason(arguments))

    @workflow.signal(name=operations.RETRY, description="Run a failed operation again.")
    def _on_retry(self, *arguments: Any) -> None:
        self._life.retry()

    @workflow.signal(name=wire.SUSPEND, description="Start no step until `resume`.")
    def _on_suspend(self, *arguments: Any) -> None:
        self._life.suspend(True)

    @workflow.signal(name=wire.RESUME, description="End a suspension.")
    def _on_resume(self, *arguments: Any) -> None:
        self._life.suspend(False)

    @workflow.signal(dynamic=True)
    def _on_other_signal(self, name: str, arguments: Sequence[RawValue]) -> None:
        """The key's own signals come here, which keeps them out of the Web UI's list."""
        self._life.obey(name, arguments)

    @workflow.query(name=wire.STATUS, description="The operation's state, current step and finished steps.")
    def _on_status(self, *arguments: Any) -> dict[str, Any]:
        return self._life.status()


def input_model(operation: type[Operation[Any]]) -> TypeAdapter[Any]:
    hints = get_type_hints(operation.perform, include_extras=True)
    hint = next((hint for name, hint in hints.items() if name != "return"), Any)
    return wire.adapter(hint)
