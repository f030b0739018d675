"""Checks the arguments of `KeyWorkflow.operate`."""

from collections.abc import Mapping
from typing import Any

from longwatch.core.wire import KeyState, Start
from longwatch.workflows import ledger as rules
from longwatch.workflows.operation import Operation, input_model


def check_request(
    start: Start, state: KeyState, operation: type[Operation[Any]], inputs: Mapping[str, Any], limit: int
) -> dict[str, rules.Wanted]:
    """Refuse a mistaken call of `operate` before it changes anything."""
    if not isinstance(operation, type) or not issubclass(operation, Operation):
        raise TypeError(f"operate() takes a subclass of Operation, not {operation!r}")
    name = operation.__name__
    if start.operations is not None and name not in start.operations:
        raise ValueError(f"{name} is not among the controller's `operations`")
    if not isinstance(limit, int) or limit < 0:
        raise ValueError(f"the limit of {name} must be a whole number from 0 up, not {limit!r}")
    wanted = rules.read_wanted(name, inputs, input_model(operation))
    others = (ledger.done for kind, ledger in state.operations.ledgers.items() if kind != name)
    if rules.record_size(wanted) + sum(map(rules.record_size, others)) > rules.LARGEST_RECORD:
        raise ValueError(f"the names of the items of {name} take over 512 KiB; spread them over more keys")
    return wanted
