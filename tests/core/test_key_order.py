import json
import random

import pytest

from longwatch.core.key_order import in_key_order, key_orders


def shuffled(rng, depth):
    """So few names that many dictionaries have the same keys, and some are sorted."""
    if not depth:
        return rng.choice([None, 3, "text", {}, []])
    parts = {key: shuffled(rng, depth - 1) for key in rng.sample("abc", rng.randint(2, 3))}
    return parts if rng.random() < 0.7 else list(parts.values())


@pytest.mark.parametrize("seed", range(20))
def test_each_dictionary_gets_its_own_order_back(seed):
    value = shuffled(random.Random(seed), 4)
    arrived, orders = json.loads(json.dumps([value, key_orders(value)], sort_keys=True))
    assert json.dumps(in_key_order(arrived, orders)) == json.dumps(value)


def test_the_orders_are_small_beside_the_value():
    value = {f"node-{n}.eu-west-1.internal": {"zone": "a", "kernel": "6.1"} for n in range(9999, 0, -1)}
    assert len(json.dumps(key_orders(value))) < len(json.dumps(value)) / 5
