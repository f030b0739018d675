"""What a person asks of one operation, and waiting for its effect."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from temporalio.client import WorkflowContinuedAsNewError, WorkflowFailureError
from temporalio.service import RPCError, RPCStatusCode

from longwatch.client.operations import STUCK_ABORTED, RemoteOperation, Seen, operation_from_memo
from longwatch.client.signals import RPC_TIMEOUT
from longwatch.core.text import one_line
from longwatch.core.wire import encode
from longwatch.core.wire.operations import (
    ABORT,
    CANCEL,
    ENDED,
    NO_INPUT,
    RETRY,
    UNDER_WAY,
    Cancellation,
    News,
    OnceChoice,
    once_question,
)
from longwatch.kube.backoff import Backoff

# Takes what the person should know if they stop waiting from now on, such as that their signal has arrived.
Note = Callable[[str], None]

_ABORTABLE = (*UNDER_WAY, "retrying")


class Refused(Exception):
    """The operation does not exist, or its state does not allow what was asked."""


class Unreadable(Refused):
    """The operation's memo needs a codec that this client lacks."""


async def find(remote: RemoteOperation) -> Seen:
    seen = await remote.look()
    if not seen:
        raise Refused(
            f"instance {remote.instance} has no operation {remote}; `longwatch operations` lists them"
        )
    if seen.is_unreadable:
        raise Unreadable(f"cannot read {remote}")
    if seen.listing.state == "unknown":
        raise Refused(f"cannot read {remote}: {seen.listing.error}")
    return seen


async def abort(remote: RemoteOperation, reason: str, *, force: bool, note: Note) -> Seen:
    """Abort it and wait for its clean-up. Returns it as failed, or as stuck if it had to be terminated."""
    seen = await find(remote)
    # A failed one is signalled too, since otherwise a change of its input would run it again.
    if seen.is_open and seen.listing.state in (*_ABORTABLE, "failed"):
        argument = {"reason": one_line(reason, 200), "force": force}
        await remote.handle.signal(ABORT, argument, rpc_timeout=RPC_TIMEOUT)
        note(
            "Temporal has kept the abort signal; `longwatch operations` shows the clean-up, "
            "and --force ends it"
        )
        seen = await _wait(remote, lambda now: now.listing.state not in _ABORTABLE)
        note("")
    if seen.listing.state in ENDED:
        raise Refused(f"{remote} has ended already ({seen.listing.state})")
    if seen.listing.state == "stuck":
        await remote.handle.terminate(reason=STUCK_ABORTED, rpc_timeout=RPC_TIMEOUT)
        await _tell_key(remote, seen, "terminated", STUCK_ABORTED)
    return seen


async def cancel(remote: RemoteOperation, reason: str, grace: timedelta) -> Seen:
    """Cancel it in its key's name. Returns this attempt at its end, even if the key has started another."""
    seen = await find(remote)
    if seen.listing.state not in UNDER_WAY:
        raise Refused(f"{remote} is {seen.listing.state}; only one that is under way can be cancelled")
    run = remote.client.get_workflow_handle(seen.workflow_id, run_id=seen.run_id)
    cancellation = Cancellation(one_line(reason, 120), time.time() + grace.total_seconds())
    await run.signal(CANCEL, args=[seen.listing.key, encode(cancellation)], rpc_timeout=RPC_TIMEOUT)
    try:
        with suppress(WorkflowFailureError):
            await run.result(follow_runs=False)
    except WorkflowContinuedAsNewError as failed:
        # A failed operation waits for its retry in a new run.
        run = remote.client.get_workflow_handle(seen.workflow_id, run_id=failed.new_execution_run_id)
    return await operation_from_memo(await run.describe(rpc_timeout=RPC_TIMEOUT))


async def release(remote: RemoteOperation, aborted: Seen) -> None:
    """Free its place under its key's limit."""
    await _tell_key(remote, aborted, "released")


async def retry(remote: RemoteOperation, once: OnceChoice | None, *, note: Note) -> Seen:
    """Ask for another attempt, and return that attempt once its key has started it."""
    seen = await find(remote)
    if seen.listing.state not in ("failed", "retrying"):
        raise Refused(f"{remote} is {seen.listing.state}; only a failed one can be retried")
    _check_choice(remote, seen, once)
    if seen.is_open:
        await remote.handle.signal(RETRY, args=[once] if once else [], rpc_timeout=RPC_TIMEOUT)
    else:
        await _tell_key(remote, seen, "terminated", seen.listing.error)
        await _tell_key(remote, seen, "retry", once=once or "")
    note("the request stands, and the key serves it once it has a place and is not suspended")
    now = await _wait(
        remote, lambda now: now.listing.token != seen.listing.token or bool(now.listing.once and not once)
    )
    note("")
    if now.listing.token == seen.listing.token:
        # Only its record knew of these steps.
        _check_choice(remote, now, once)
    if now.listing.error == NO_INPUT:
        raise Refused(f"{remote} did not start: {NO_INPUT}")
    return now


def _check_choice(remote: RemoteOperation, seen: Seen, once: OnceChoice | None) -> None:
    if seen.listing.once and not once:
        question = one_line(once_question(seen.listing.once))
        raise Refused(f"{remote} was not retried: {question}, with --once repeat or --once skip")


async def _wait(remote: RemoteOperation, condition: Callable[[Seen], bool]) -> Seen:
    pauses = Backoff(0.05, 0.5)
    while not condition(seen := await find(remote)):
        await pauses.wait()
    return seen


async def _tell_key(
    remote: RemoteOperation, seen: Seen, news: News, error: str = "", once: OnceChoice = ""
) -> None:
    try:
        await remote.tell_key(seen.listing, news, error, once)
    except RPCError as failure:
        if failure.status != RPCStatusCode.NOT_FOUND:
            raise
        key = f"{seen.listing.controller} {seen.listing.key}"
        raise Refused(
            f"the key of {remote} has no open workflow; run `longwatch reconcile {key}` and try again"
        ) from None
