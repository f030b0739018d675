"""The scenes of `longwatch demo`. Each claim that they print has been checked against the running servers."""

import asyncio
import signal
import time
from contextlib import suppress

from rich.console import Console

from longwatch.local.definitions import OWN_CRDS
from longwatch.local.demo import bad_update, kernel, tour
from longwatch.local.demo.stage import Stage
from longwatch.local.playground import directions, playground
from longwatch.local.stack import Stack


def play(*, keep: bool) -> None:
    """Run the demo. Raises StackError if a claim does not hold."""
    console, began = Console(highlight=False, markup=False, emoji=False, soft_wrap=True), time.monotonic()
    console.print("Starting Kubernetes and Temporal on 127.0.0.1. Only the kubelet is simulated.")
    with playground(OWN_CRDS, aws=True) as stack:
        asyncio.run(_perform(stack, console, began, keep))


async def _perform(stack: Stack, console: Console, began: float, keep: bool) -> None:
    # asyncio's handler for Ctrl-C cancels this task alone, which then stops the others in order.
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGINT))
    async with Stage.set(stack, console) as stage, tour.planner(stage) as records:
        await kernel.update(stage)
        await bad_update.stops(stage)
        await tour.cluster_profiles(stage)
        await tour.skyhooks(stage)
        await tour.intents(stage, records)
        await tour.cloud_map(stage)
        stage.heading(f"All {stage.claims} claims held, in {time.monotonic() - began:.0f} s")
        if not keep:
            stage.say("With --keep it stays up, so that you can see the timelines in Temporal's Web UI.")
            return
        console.print(f"{directions(stack, aws=True)}\n\nCtrl-C stops everything.")
        with suppress(asyncio.CancelledError):  # From here on, Ctrl-C is the normal way to end.
            await asyncio.Event().wait()
