"""The state of many keys at once, from everything that Temporal knows without asking a worker."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from temporalio.client import Client, WorkflowExecution
from temporalio.service import RPCError

from longwatch.client.backlog import describe_queue
from longwatch.client.keys import explain_stuck
from longwatch.client.stuck import stuck_among
from longwatch.client.suspensions import Suspension, read_suspensions, state_under
from longwatch.client.visibility import UNREADABLE, memo_of
from longwatch.core.keys import split_id
from longwatch.core.wire.keys import Listing


@dataclass(frozen=True)
class ListedKey:
    instance: str
    controller: str
    workflow_id: str
    listing: Listing
    # What to do about a stuck key.
    remedy: str = ""

    @property
    def is_unreadable(self) -> bool:
        return self.listing.state == "unknown" and self.listing.error == UNREADABLE


@dataclass(frozen=True)
class InstanceState:
    """What applies to all the keys of an instance."""

    suspensions: Mapping[str, Suspension]
    has_no_worker: bool = False
    # How many seconds the oldest workflow task has waited for a worker.
    backlog_age: float = 0.0


async def instance_state(client: Client, instance: str) -> InstanceState:
    state = InstanceState(await read_suspensions(client, instance))
    # Listing keys is still useful to someone who may not describe the task queue.
    with suppress(RPCError):
        queue = await describe_queue(client, instance)
        waited = queue.stats.approximate_backlog_age.ToTimedelta().total_seconds()
        backlog_age = waited if queue.stats.approximate_backlog_count else 0.0
        state = replace(state, has_no_worker=not queue.pollers, backlog_age=backlog_age)
    return state


async def listed_keys(
    client: Client, executions: list[WorkflowExecution], instances: Mapping[str, InstanceState]
) -> list[ListedKey]:
    """The keys of these workflows, sorted. The state is the memo's, unless the key is stuck or suspended."""
    # A workflow that continues as new between two pages of a list appears twice.
    executions = list({execution.id: execution for execution in executions}.values())
    causes = await stuck_among(client, executions)
    keys = []
    for execution in executions:
        instance, controller, _ = split_id(execution.id)
        listing, remedy = await memo_of(execution), ""
        if execution.id in causes:
            cause, remedy = explain_stuck(controller, listing.key, causes[execution.id])
            listing = replace(listing, state="stuck", error=cause)
        state = state_under(instances[instance].suspensions, controller, listing.state)
        listing = replace(listing, state=state)
        keys.append(ListedKey(instance, controller, execution.id, listing, remedy))
    return sorted(keys, key=lambda one: (one.instance, one.controller, one.listing.key))
