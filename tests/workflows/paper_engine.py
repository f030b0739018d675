"""Runs the logic of a pass with no server: steps are answered by a function, and time is simulated."""

import asyncio
import heapq
import json
from datetime import UTC, datetime
from itertools import count

from longwatch.core.wire import decode, encode
from longwatch.core.wire.keys import Cause, KeyState, PassProgress, Start, StepResult, Verdict
from longwatch.workflows.key.passes import Pass

# Enough turns of the event loop for every task in these tests to run as far as it can.
_TURNS = 25


class PaperEngine:
    """An `Engine` for one key. Each step takes a simulated second, and `run_length` of them fill a run.

    Attributes:
        answers: For a step's name, the results of its next runs. A step returns its arguments after those.
        log: What began, in order.
    """

    def __init__(self, run_length=1000, **answers):
        self.answers, self.run_length = answers, run_length
        self.log, self.requests, self.dispatches = [], [], []
        self.state, self.time, self.runs = KeyState(), 1e9, 1
        self.cancelled, self.between_runs = False, lambda: None
        self._events, self._timers, self._order, self._conditions = 0, [], count(), []

    async def run(self, reconcile):
        """The verdict of one pass. `reconcile` takes no arguments, and uses `read`, `write` and `pause`."""

        async def one_round():
            return await reconcile() or Verdict("done")

        async def runs():
            self.state.running = PassProgress([Cause("event")])
            while True:
                self.current = Pass(self, Start("key"), self.state, self.state.running)
                if verdict := await self.current.run(one_round):
                    return verdict
                self.state = decode(KeyState, json.loads(json.dumps(encode(self.state))))
                self._events, self.runs = 0, self.runs + 1
                asyncio.get_running_loop().call_soon(self.between_runs)

        self.task = asyncio.create_task(runs())
        await self.advance()
        assert self.task.done(), f"the pass is blocked after {self.log}"
        return self.task.result()

    async def advance(self):
        """Run tasks, then conditions, then timers, as Temporal does, until nothing is left to run."""
        while True:
            for _ in range(_TURNS):
                await asyncio.sleep(0)
            self._conditions = [each for each in self._conditions if not each[1].done()]
            if met := [future for condition, future in self._conditions if condition()]:
                for future in met:
                    future.set_result(False)
            elif self._timers:
                at, _, fire = heapq.heappop(self._timers)
                fire(at)
            else:
                return

    def after(self, seconds, action):
        """Have something happen outside the pass."""

        def fire(at):
            self.time = at
            action()

        heapq.heappush(self._timers, (self.time + seconds, next(self._order), fire))

    def fill_the_run(self):
        self._events = self.run_length

    def cancel(self):
        self.cancelled = True
        self.task.cancel()

    def read(self, name, *arguments):
        return self.current.named_step(name, list(arguments), may_write=False, rereads=False)

    def write(self, name, plan=None):
        return self.current.named_step(name, [plan], may_write=True, rereads=False)

    def pause(self, duration):
        return self.current.sleep(duration, "")

    async def run_step(self, dispatch, request):
        self.log.append(dispatch.step)
        self.requests.append(request)
        self.dispatches.append(dispatch)
        await self._timer(1)
        self._events += 1
        answers = self.answers.get(dispatch.step)
        result = answers.pop(0) if answers else StepResult(value=request.arguments)
        result.finished_at = self.time
        return result

    async def call(self, activity, argument, task_queue, timeout):
        self.log.append(activity)
        await self._timer(1)
        return argument

    async def sleep(self, duration, summary, interrupt):
        self._conditions.append((interrupt, future := self._timer(duration.total_seconds())))
        return await future

    async def until(self, condition):
        self._conditions.append((condition, future := asyncio.Future()))
        await future

    def show_running(self):
        self.state.running.is_shown = True

    def now(self):
        return datetime.fromtimestamp(self.time, UTC)

    def is_long(self):
        return self._events >= self.run_length / 2

    def is_overgrown(self):
        return self._events >= self.run_length

    def is_cancelled(self):
        return self.cancelled

    def _timer(self, seconds):
        future = asyncio.Future()

        def fire(at):
            if not future.done():
                self.time = at
                future.set_result(True)

        heapq.heappush(self._timers, (self.time + max(seconds, 0), next(self._order), fire))
        return future
