"""Follows the registrations and deregistrations that Cloud Map carries out asynchronously."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from longwatch.controllers.cloudmap.aws import CloudMap, Deferred
from longwatch.controllers.cloudmap.rules.instances import Attributes, Service
from longwatch.controllers.cloudmap.rules.progress import LIST_LAG, Operation


@dataclass
class Polled:
    """What became of one service's operations. Each failure is paired with Cloud Map's explanation."""

    unfinished: list[Operation] = field(default_factory=list)
    succeeded: list[Operation] = field(default_factory=list)
    failed: list[tuple[Operation, str]] = field(default_factory=list)

    def pending(self, instances: Mapping[str, Attributes]) -> list[Operation]:
        """The unfinished operations, and recent successes that the list of instances does not show yet."""
        recent = [each for each in self.succeeded if time.time() - (each.succeeded_at or 0) < LIST_LAG]
        return self.unfinished + [each for each in recent if not each.shows_in(instances)]


async def poll(aws: CloudMap, service: Service, known: list[Operation], *, ids_lost: bool) -> Polled:
    """Ask about each known operation by its id.

    ListOperations pages through all of the account's operations before it filters them, so it is called only
    if there may be an operation whose id was lost.
    """
    by_id = {operation.id: operation for operation in known}
    listed = await aws.unfinished_operations(service) if ids_lost else []
    polled = Polled([by_id.pop(id, Operation(id, service.id)) for id in listed])

    async def ask(operation: Operation) -> None:
        try:
            answer = await aws.operation(service, operation.id)
        except Deferred:
            # It goes to the front, so that the next pass asks about it first.
            polled.unfinished.insert(0, operation)
            return
        match answer:
            case {"Status": "FAIL", **found}:
                polled.failed.append((operation, f"{found.get('ErrorCode')}: {found.get('ErrorMessage')}"))
            case {"Status": "SUCCESS"}:
                polled.succeeded.append(replace(operation, succeeded_at=time.time()))
            case {"Status": _}:
                polled.unfinished.append(operation)

    polled.succeeded += [operation for operation in by_id.values() if operation.succeeded_at]
    await asyncio.gather(*(ask(operation) for operation in by_id.values() if not operation.succeeded_at))
    return polled
