"""The operation that takes one node through one object's packages."""

import re
from dataclasses import replace
from datetime import timedelta

from temporalio import workflow

from longwatch import Operation, StepFailed
from longwatch.controllers.rollout.activities.drain import cordon, drained, protected_pods_ended, uncordon
from longwatch.controllers.rollout.activities.gates import soak_moved_on, window_opened
from longwatch.controllers.rollout.activities.stages import complete, interrupt, run_stages, stage_ended
from longwatch.controllers.rollout.messages import Next, Soak, Visit, Work

# A stage that keeps failing would fill the history. After this many rounds the pass starts a new operation.
_MOST_ROUNDS = 200
# A timeline names the stages, and leaves out their Jobs.
_DETAILS = re.compile(r" \(.*?\)")
_SOAK_STEPS = {"starting": "Wait until healthy", "soaking": "Soak", "failed": "Halt after a failed soak"}


@workflow.defn(name="longwatch.rollout.UpdateNode", sandboxed=False)
class UpdateNode(Operation[Visit]):
    """Cordon, wait, drain, run the stages, interrupt, and uncordon.

    The node's annotations say which of these is next, so that NVIDIA's tools can steer the work and a new
    operation can take it over. Packages that depend on each other can need several interrupts.

    There is no clean-up: a node that stops halfway stays cordoned until it completes or is released.
    """

    async def perform(self, visit: Visit) -> None:
        if workflow.patched("give-way"):
            await self.give_way(summary="Give way to nodes under way")
        due = await self.write(run_stages, Work(visit), summary="Start stages")
        work = Work(visit, due.order)
        for _ in range(_MOST_ROUNDS):
            match due.action:
                case "window":
                    await self.until(window_opened, visit, due, timeout=None, summary="Wait for the window")
                case "drain":
                    await self.write(cordon, visit, summary="Cordon")
                    await self.until(
                        protected_pods_ended, visit, due, timeout=None, summary="Wait for protected pods"
                    )
                    await self._drain(visit, due)
                case "wait":
                    what = _DETAILS.sub("", due.waiting_for) or "stages"
                    await self.until(stage_ended, visit, due, timeout=None, summary=f"Wait for {what}")
                    if due.interrupt_follows:
                        due = await self.write(interrupt, work, summary="Interrupt if the stage succeeded")
                        continue
                case "interrupt":
                    due = await self.write(interrupt, work, summary="Interrupt")
                    continue
                case "uncordon":
                    await self.write(uncordon, visit, summary="Uncordon")
                    if due.soaks:
                        await self._soak(visit)
                    await self.write(complete, visit, summary="Mark the node complete")
                    return
                case "stop":
                    return
            due = await self.write(run_stages, work, summary="Record results and start stages")

    async def _soak(self, visit: Visit) -> None:
        soak = Soak()
        while soak.phase != "over":
            # The timeout only makes the wait look again at the moment when the soak should end.
            timeout = timedelta(seconds=soak.seconds_left) if soak.seconds_left else None
            summary = _SOAK_STEPS[soak.phase]
            try:
                soak = await self.until(soak_moved_on, visit, soak, timeout=timeout, summary=summary) or soak
            except StepFailed as error:
                if not error.timed_out:
                    raise
                soak = replace(soak, seconds_left=None)

    async def _drain(self, visit: Visit, due: Next) -> None:
        left = due.drain and due.drain.seconds_left
        timeout = timedelta(seconds=left) if left and left > 0 else None
        try:
            await self.until(drained, visit, due, timeout=timeout, summary="Drain")
        except StepFailed as error:
            # `run_stages` reports the timeout. The node carries on if it empties later.
            if not error.timed_out:
                raise
