"""Keeps the order of dictionaries in a step's result, which Temporal's JSON converter would sort.

`operate` starts items in the order of a dictionary that usually comes from a step.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Any

# Maps an order, as the keys' ranks in "2 0 1", to the numbers of the dictionaries that have it. That is much
# smaller than the keys themselves. Dictionaries are numbered as they appear in the sorted JSON.
KeyOrders = dict[str, list[int]]


def key_orders(value: Any) -> KeyOrders:
    """The orders of the dictionaries in plain JSON that are not sorted."""
    orders = defaultdict(list)
    for number, found in enumerate(_dictionaries_in(value)):
        ranks = {key: rank for rank, key in enumerate(sorted(found))}
        if list(ranks) != list(found):
            orders[" ".join(str(ranks[key]) for key in found)].append(number)
    return dict(orders)


def in_key_order(value: Any, orders: KeyOrders) -> Any:
    by_number, numbers = {number: order for order, having in orders.items() for number in having}, count()

    def restore(part: Any) -> Any:
        if isinstance(part, dict):
            order = by_number.get(next(numbers))
            items = [(key, restore(part[key])) for key in sorted(part)]
            return dict([items[int(rank)] for rank in order.split()] if order else items)
        return [restore(item) for item in part] if isinstance(part, list) else part

    return restore(value) if orders else value


def _dictionaries_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = [value[key] for key in sorted(value)]
    for part in value if isinstance(value, list) else ():
        yield from _dictionaries_in(part)
