import asyncio
import random
from contextlib import suppress

import pytest

from longwatch.kube import CONFIG_MAP, shared_reads
from longwatch.kube.shared_reads import SharedReads
from tests.kube.objects import config_maps


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(shared_reads, "LONGEST_WAIT", 3600)


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.promise(name="fresh-writes")
async def test_no_caller_gets_an_answer_from_before_it_asked(seed):
    reads, chance, sent, answered = SharedReads(), random.Random(seed), [], []

    async def some_turns(most):
        for _ in range(chance.randrange(most)):
            await asyncio.sleep(0)

    async def ask(what):
        async def send():
            sent.append(what)
            number = len(sent)
            await some_turns(30)
            if chance.random() < 0.2:
                raise ConnectionError
            return what, number

        sent_before = len(sent)
        with suppress(ConnectionError):
            answered.append((what, sent_before, *await reads.read(what, send)))

    tasks = []
    for _ in range(300):
        tasks.append(asyncio.create_task(ask(chance.choice("ab"))))
        await some_turns(3)
        if chance.random() < 0.3:
            chance.choice(tasks[-10:]).cancel()
    await asyncio.wait(tasks)
    assert all(task.cancelled() or not task.exception() for task in tasks)
    assert all(about == what and number > sent_before for what, sent_before, about, number in answered)
    assert len(sent) < len(answered) / 2


@pytest.mark.usefixtures("patient")
@pytest.mark.promise(name="fresh-writes")
async def test_callers_behind_a_read_share_the_next_request_and_each_gets_its_own_copy(
    kube, proxy, proxied, namespace
):
    await config_maps(kube, namespace, "a")
    held = proxy.hold(after=True, verb="get")
    first = asyncio.create_task(proxied.get(CONFIG_MAP, "a", namespace))
    await held.reached()
    await kube.patch(CONFIG_MAP, "a", namespace, {"data": {"edited": "yes"}})
    others = asyncio.gather(*(proxied.get(CONFIG_MAP, "a", namespace) for _ in range(20)))
    await proxied.list(CONFIG_MAP, namespace)
    held.release()
    assert "data" not in await first
    assert [each.pop("data") for each in await others] == [{"edited": "yes"}] * 20
    assert len(proxy.seen(verb="get")) == 2


@pytest.mark.promise(name="fresh-writes")
async def test_a_read_that_hangs_does_not_hold_up_the_same_read_of_another_caller(
    kube, proxy, proxied, namespace
):
    [made] = await config_maps(kube, namespace, "a")
    held = proxy.hold(verb="get")
    hung = asyncio.create_task(proxied.get(CONFIG_MAP, "a", namespace))
    await held.reached()
    assert await proxied.get(CONFIG_MAP, "a", namespace) == made
    assert not hung.done()
    held.release()
    await hung
