import asyncio
from contextlib import ExitStack

import pytest

from longwatch.activities import traffic
from longwatch.activities.traffic import Traffic

NEVER = 600


@pytest.fixture
def set_seconds(monkeypatch):
    def set_(**seconds):
        for name, value in seconds.items():
            monkeypatch.setattr(traffic, name, value)

    return set_


async def let_through(turns, seconds):
    await asyncio.wait(turns.values(), timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    return "".join(item for item, turn in turns.items() if turn.done())


def queue_up(road, items):
    return {item: asyncio.create_task(road.give_way(item)) for item in items}


async def test_operations_go_on_in_order_and_only_as_many_as_there_is_room_for(set_seconds):
    set_seconds(HANDOVER=NEVER, LONGEST_HOLD=NEVER, LONGEST_BURST=0)
    road = Traffic()
    turns = queue_up(road, "abcd")
    assert await let_through(turns, 30) == "ab"
    del turns["a"], turns["b"]
    with road.attempt("b"):
        assert await let_through(turns, 0.1) == ""
    assert await let_through(turns, 30) == "c"
    turns["d"].cancel()


async def test_a_steady_stream_of_busy_operations_does_not_starve_the_queue(set_seconds):
    set_seconds(LONGEST_HOLD=NEVER, LONGEST_BURST=0)
    road = Traffic()
    with ExitStack() as attempts:
        for item in "ab":
            attempts.enter_context(road.attempt(item))
        set_seconds(LONGEST_HOLD=0.01)
        assert await let_through(queue_up(road, "c"), 30) == "c"


async def test_a_burst_of_arrivals_holds_the_queue_but_only_for_a_while(set_seconds):
    set_seconds(HANDOVER=NEVER, LONGEST_BURST=NEVER)
    turns = queue_up(Traffic(), "a")
    assert await let_through(turns, 0.1) == ""
    turns["a"].cancel()

    set_seconds(LONGEST_BURST=0.01)
    assert await let_through(queue_up(Traffic(), "b"), 30) == "b"


async def test_an_operation_whose_next_step_goes_to_another_worker_stops_counting(set_seconds):
    set_seconds(HANDOVER=0.01, LONGEST_HOLD=NEVER)
    turns = queue_up(Traffic(), "abcde")
    _, waiting = await asyncio.wait(turns.values(), timeout=30)
    assert not waiting
