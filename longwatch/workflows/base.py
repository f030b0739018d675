"""The class that a controller's workflow inherits."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from temporalio import workflow
from temporalio.common import RawValue

from longwatch import wire
from longwatch.outcomes import Outcome
from longwatch.records import verdict_of
from longwatch.workflows.details import from_details, to_details
from longwatch.workflows.inputs import read_reason, read_wake
from longwatch.workflows.loop import Loop
from longwatch.workflows.passes import Pass, default_summary

if TYPE_CHECKING:
    from longwatch.activities.context import Context

Result = TypeVar("Result")
Argument = TypeVar("Argument")
Memory = TypeVar("Memory")


class KeyWorkflow:
    """The long-lived workflow of one key. Subclass it, add `@workflow.defn`, and write `reconcile`.

    The base class supplies `run`, the signals and the query. It runs one pass at a time, debounces and
    backs off on durable timers, and continues as new. `reconcile` is workflow code: it orders steps and
    does no I/O, and a change to that order needs `workflow.patched` while workflows are open.
    Attributes set on `self` are lost at continue-as-new; keep what matters with `remember`.
    A subclass may add queries, but no `run`, signal or update: a pass acts only on what it reads.
    """

    _pass: Pass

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

        It is called again within the same pass when a plan went stale or was capped by `Context.batch`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define reconcile()")

    @property
    def key(self) -> str:
        """The key that this workflow serves."""
        return self._pass.start.key

    @property
    def causes(self) -> frozenset[str]:
        """Why this pass runs: any of event, start, relist, resync, manual, resume, timer and retry.

        The causes of a failed pass stay until one succeeds.
        """
        return frozenset(cause.kind for cause in self._pass.progress.causes)

    def remember(self, value: object) -> None:
        """Keep a dataclass, model or dict in place of the last, until the key is gone.

        It stands even if the pass then fails, and `status` shows it as `details`. An object that is deleted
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
        1 MiB, and never Secret data. `slow` marks a step that often takes seconds, so that it runs as an
        ordinary activity instead of a local one. `summary` is Markdown for the Web UI.
        Raises `StepFailed` if the step raised.
        """
        result: Result = await self._pass.step(step, arguments, may_write=False, slow=slow, summary=summary)
        return result

    async def write(
        self,
        step: "Callable[[Context, Argument], Awaitable[Result]]",
        plan: Argument,
        *,
        rereads: bool = False,
        slow: bool = False,
        summary: str = "",
    ) -> Result:
        """Run a step that writes what the latest `read` planned. Otherwise like `read`.

        It starts no write once that plan is 30 s old: the pass begins again instead. A step that deletes,
        deregisters or scales down must read its grounds again and pass `rereads=True`, which counts the
        30 s from that step's own last read.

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
        """Wait on a durable timer. Wake-ups meanwhile cause one more pass after this one.

        If several hundred signals arrive first, the pass begins again in a new run. `remember` the
        deadline if the wait must not start over then.
        """
        await self._pass.sleep(duration, summary)

    def now(self) -> datetime:
        """The current time in UTC, the same on replay."""
        return self._pass.engine.now()

    @cached_property
    def _loop(self) -> Loop:
        return Loop()

    async def _run_round(self, current: Pass) -> wire.Verdict:
        self._pass = current
        return verdict_of(await self.reconcile())

    # Handlers take any number of arguments: a count that did not match would block the workflow for good.

    @workflow.signal(name=wire.RECONCILE, description="Run a pass. The input is an optional reason.")
    def _on_reconcile(self, *arguments: Any) -> None:
        self._loop.wake(*read_wake(arguments))

    @workflow.signal(name=wire.SUSPEND, description="Start no pass until `resume`.")
    def _on_suspend(self, *arguments: Any) -> None:
        self._loop.suspend(True)

    @workflow.signal(name=wire.RESUME, description="End a suspension and run a pass.")
    def _on_resume(self, *arguments: Any) -> None:
        self._loop.suspend(False)
        self._loop.wake([wire.Cause("resume", read_reason(arguments))])

    @workflow.signal(dynamic=True)
    def _on_unknown_signal(self, name: str, arguments: Sequence[RawValue]) -> None:
        """Drop it. With no handler, the SDK would keep it in memory."""

    @workflow.query(name=wire.STATUS, description="The key's state, next deadline and recent passes.")
    def _on_status(self, *arguments: Any) -> dict[str, Any]:
        return self._loop.status()


def _check_members(cls: type[KeyWorkflow]) -> None:
    """A handler that raised, or met an argument that it could not take, would block the workflow for good."""
    if "run" in vars(cls):
        raise TypeError(f"{cls.__name__} must not define run(): put the pass in reconcile()")
    for base in set(cls.__mro__) - {KeyWorkflow}:
        for name, member in vars(base).items():
            if hasattr(member, "__temporal_signal_definition") or hasattr(member, "_defn"):
                raise TypeError(
                    f"{cls.__name__}.{name} cannot handle a signal or an update: "
                    "put the request in a watched object, where a pass can read it"
                )
