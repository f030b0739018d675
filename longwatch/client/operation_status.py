"""What only a worker can tell of an operation: the answer to its `status` query."""

from temporalio.client import WorkflowQueryFailedError, WorkflowQueryRejectedError
from temporalio.service import RPCError, RPCStatusCode

from longwatch.client.keys import ASK_AGAIN, Unanswered, Undecodable, unless_unanswered
from longwatch.client.operations import RemoteOperation, Seen
from longwatch.client.signals import RPC_TIMEOUT
from longwatch.client.visibility import PAUSED
from longwatch.core.text import one_line
from longwatch.core.wire import STATUS
from longwatch.kube import Json
from longwatch.kube.backoff import Backoff


async def ask_status(remote: RemoteOperation) -> Json:
    """The answer to `status`, which reflects every earlier signal. Raises Unanswered."""

    async def check() -> None:
        if seen := await remote.look():
            _check_can_answer(remote, seen)

    return await unless_unanswered(_query(remote), remote.handle, remote.client, remote.instance, check)


async def in_detail(remote: RemoteOperation, seen: Seen) -> Json:
    """The operation's entry with its finished steps. Without an answer, `steps_unknown` says why."""
    entry = seen.as_json() | {"holds": seen.listing.holds if seen.is_open else []}
    try:
        _check_can_answer(remote, seen)
        status = await ask_status(remote)
    except Unanswered as error:
        return entry | {"steps": None, "steps_unknown": str(error)}
    # A workflow that was terminated still answers that it is running, so only an open one is believed.
    if seen.is_open:
        entry |= {"error": status["error"], "holds": status.get("holds", [])}
        if (status["state"], status["step"]) != (entry["state"], entry["step"]):
            since = status["since"] or entry["since"]
            entry |= {"state": status["state"], "step": status["step"], "since": since, "waiting_for": ""}
    # A worker of 0.2.0 does not report `once`.
    entry |= {"once": status.get("once", entry["once"]), "steps": status["steps"]}
    return entry if status.get("result") is None else entry | {"result": status["result"]}


def _check_can_answer(remote: RemoteOperation, seen: Seen) -> None:
    if seen.listing.state == "stuck":
        raise Unanswered(f"{remote} is stuck until the workers run code that can replay it")
    if seen.listing.error == PAUSED:
        raise Unanswered(f"{remote} cannot answer while {PAUSED}")


async def _query(remote: RemoteOperation) -> Json:
    pauses = Backoff(0.1, 0.5)
    while True:
        try:
            status: Json = await remote.handle.query(STATUS, rpc_timeout=RPC_TIMEOUT)
            return status
        except (WorkflowQueryFailedError, WorkflowQueryRejectedError) as error:
            raise _refusal(remote, error) from None
        except RPCError as error:
            if error.status not in ASK_AGAIN:
                raise
            if error.status == RPCStatusCode.FAILED_PRECONDITION:
                # A workflow that was closed before it first ran never becomes ready.
                seen = await remote.look()
                if not seen or not seen.is_open:
                    raise _refusal(remote, error) from None
        except Exception as error:
            # The SDK raises KeyError for an unknown encoding, and a codec may raise anything.
            raise Undecodable(f"the status of {remote}", error) from None
        await pauses.wait()


def _refusal(remote: RemoteOperation, error: Exception) -> Unanswered:
    return Unanswered(f"{remote} cannot answer the status query: {one_line(str(error), 200)}")
