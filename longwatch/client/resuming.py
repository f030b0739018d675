"""Waking the workflows that `suspend --all` has held up, once it has ended.

This only saves time. A held workflow also tries its step again on a backoff, so one that is missed here,
because the listing lags or the command is interrupted, still carries on.
"""

import asyncio
from collections.abc import Mapping

from temporalio.client import Client

from longwatch.client.signals import signal_if_open
from longwatch.client.suspensions import Suspension, covering
from longwatch.client.visibility import memo_of, open_executions, open_operation_executions
from longwatch.core.keys import split_id
from longwatch.core.wire import RECONCILE, Cause, Wake, encode

_CONCURRENT_SIGNALS = 16


async def wake_held(
    client: Client, instance: str, controller: str, remaining: Mapping[str, Suspension], reason: str
) -> list[str]:
    """Wake the held keys of a controller, or of the instance, unless a remaining suspension covers them.

    Returns the keys that have a suspension of their own, each as `controller key`. Those stay suspended,
    because the signal that is sent here is `reconcile` and not `resume`.
    """
    held, by_hand = set(), set()
    async for execution in open_executions(client, instance, controller or None):
        name, listing = split_id(execution.id)[1], await memo_of(execution)
        if listing.state == "suspended" and not listing.held:
            by_hand.add(f"{name} {listing.key}")
        # A held key is in mid-pass. Its memo stops saying `held` while it tries its step again.
        elif (listing.running_since or listing.state == "unknown") and not covering(remaining, name):
            held.add(execution.id)
    held |= {execution.id async for execution in open_operation_executions(client, instance)}
    wake, slots = encode(Wake([Cause("resume", reason)])), asyncio.Semaphore(_CONCURRENT_SIGNALS)

    async def signal(workflow_id: str) -> None:
        async with slots:
            await signal_if_open(client, workflow_id, RECONCILE, wake)

    await asyncio.gather(*map(signal, held))
    return sorted(by_hand)
