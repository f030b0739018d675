"""The operation that takes one node through one object's packages."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import timedelta

from temporalio import workflow

from longwatch import Context, Operation, StepFailed
from longwatch.controllers.rollout import old_runs
from longwatch.controllers.rollout.activities.drain import protected_pods_ended, uncordon
from longwatch.controllers.rollout.activities.gates import soak_moved_on
from longwatch.controllers.rollout.activities.phases import await_gates, await_stages, drain_node
from longwatch.controllers.rollout.activities.stages import complete, run_stages
from longwatch.controllers.rollout.messages import MOST_ROUNDS, Next, Soak, Visit, Work

_SOAK_STEPS = {"starting": "Wait until healthy", "soaking": "Soak", "failed": "Halt after a failed soak"}


@workflow.defn(name="longwatch.rollout.UpdateNode", sandboxed=False)
class UpdateNode(Operation[Visit]):
    """Cordon, drain, apply, config, reboot, check, uncordon and soak.

    The node's annotations say which of these is next, so that NVIDIA's tools can steer the work and a new
    operation can take it over. Packages that depend on each other can need several interrupts.

    There is no clean-up: a node that stops halfway stays cordoned until it completes or is released.
    """

    async def perform(self, visit: Visit) -> None:
        if not workflow.patched("a-step-for-each-phase"):
            return await old_runs.perform(self, visit, self._soak)
        due = await self.write(run_stages, Work(visit), summary="Cordon if needed")
        for _ in range(MOST_ROUNDS):
            match due.action:
                case "window":
                    due = await self._see_through(await_gates, visit, due, "Wait for the gates")
                case "drain":
                    if due.drain and due.drain.is_held:
                        summary = "Wait for protected pods"
                        await self.until(protected_pods_ended, visit, due, timeout=None, summary=summary)
                    due = await self._see_through(drain_node, visit, due, "Drain")
                case "wait":
                    due = await self._see_through(await_stages, visit, due, due.title or "Wait for stages")
                case "uncordon":
                    if due.soaks:
                        await self.write(uncordon, visit, summary="Uncordon")
                        await self._soak(visit)
                    return await self.write(complete, visit, summary="Complete" if due.soaks else "Uncordon")
                case _:
                    break
        return None

    async def _see_through(
        self,
        phase: Callable[[Context, Visit, Next], Awaitable[Next | None]],
        visit: Visit,
        due: Next,
        summary: str,
    ) -> Next:
        """Wait for a phase to end. Its step then records the result, and starts what follows."""
        seconds = due.drain.seconds_left if due.drain else due.seconds_left
        timeout = timedelta(seconds=seconds) if seconds and seconds > 0 else None
        try:
            following = await self.until(phase, visit, due, timeout=timeout, summary=summary)
        except StepFailed as error:
            if not error.timed_out:
                raise
            return await self.write(run_stages, Work(visit, due.order), summary="Report the delay")
        if following.action == "retry":
            # A wait would retry a refused write for ever. A step fails the operation in time.
            return await self.write(run_stages, Work(visit, due.order), summary="Try again")
        return following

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
