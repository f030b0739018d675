import asyncio
import random
from collections import Counter

import pytest

from longwatch.kube import CONFIG_MAP, slots
from longwatch.kube.slots import Caller, Slots
from longwatch.testing import eventually
from tests.kube.objects import config_maps, names


class Requests:
    """Requests that stay open until they are cancelled."""

    def __init__(self, count):
        self.slots, self.tasks, self.started = Slots(count), [], []

    async def send(self, *callers):
        self.tasks += [asyncio.create_task(self._hang(Caller(*caller))) for caller in callers]
        await settle()

    async def _hang(self, caller):
        async with self.slots.take(caller):
            self.started.append("".join(caller))
            await asyncio.Future()


async def settle():
    for _ in range(3):
        await asyncio.sleep(0)


async def test_a_controller_leaves_slots_for_others_and_callers_take_turns(monkeypatch):
    monkeypatch.setattr(slots, "SLOW", 3600)
    requests = Requests(4)
    await requests.send(*["a1"] * 6, "a2", "a2", "b1", "b1")
    assert requests.started == ["a1", "a1", "a1", "b1"]
    for task in requests.tasks[:3]:
        task.cancel()
        await settle()
    assert requests.started[4:] == ["a1", "b1", "a2"]


@pytest.mark.promise(name="isolation")
async def test_a_hung_key_ends_up_with_one_request_open_and_blocks_no_other(monkeypatch):
    monkeypatch.setattr(slots, "SLOW", 0)
    requests = Requests(64)
    await requests.send(*(("a", str(key)) for key in range(500) for _ in range(4)))
    async with asyncio.timeout(5):
        for caller in (Caller("b", "1"), Caller("a", "healthy")):
            async with requests.slots.take(caller):
                pass
    opened = Counter(requests.started)
    assert len(opened) == 500
    assert opened.total() <= 500 + 48


async def test_no_slot_is_lost_whenever_requests_are_cancelled(monkeypatch):
    monkeypatch.setattr(slots, "SLOW", 3600)
    requests, chance = Requests(4), random.Random(1)
    for _ in range(200):
        await requests.send((chance.choice("ab"), chance.choice("123")))
        for task in chance.choices(requests.tasks[-8:], k=chance.randrange(3)):
            task.cancel()
            await asyncio.sleep(0)
    for task in requests.tasks:
        task.cancel()
    await settle()
    requests.started.clear()
    await requests.send(*[("", "")] * 5)
    assert len(requests.started) == 4


@pytest.mark.promise(name="isolation")
async def test_keys_whose_writes_hang_starve_no_other_key_or_controller(proxy, proxied, namespace):
    held = proxy.hold(verb="create", times=None, where=lambda request: b'"hung-' in request.body)
    hung = asyncio.gather(
        *(
            config_maps(
                proxied._on_behalf_of("a", str(key)), namespace, *(f"hung-{key}-{n}" for n in range(16))
            )
            for key in range(8)
        )
    )
    await held.reached(48)
    for controller in "ab":
        view = proxied._on_behalf_of(controller, "healthy")
        wanted = [f"{controller}-{n}" for n in range(4)]
        assert names(await asyncio.wait_for(config_maps(view, namespace, *wanted), 20)) == wanted
    await eventually(lambda: len(held.hits) == 48 + 5)  # Three keys took the share; the others have one each.
    held.release()
    await hung
    assert len(await proxied.list(CONFIG_MAP, namespace)) == 8 * 16 + 8
