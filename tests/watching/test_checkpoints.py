"""What a watcher wakes when it restarts with a checkpoint."""

import asyncio
from dataclasses import replace
from datetime import timedelta
from importlib import import_module
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from longwatch import Controller, Failed, Settings, Watch
from longwatch.client.checkpoints import checkpoint_id, read_checkpoint
from longwatch.client.visibility import open_keys
from longwatch.core.wire import Listing
from longwatch.kube import CONFIG_MAP, NAMESPACE
from longwatch.testing import eventually
from longwatch.watcher import Watcher
from longwatch.watching import checkpoints, digests
from longwatch.watching.checkpoints import FEWEST_KEYS, Gap
from longwatch.watching.routes import Routes
from longwatch.watching.sweeps import Sweeper
from tests.support.scripted import kinds

NAMES = [f"key-{number:02}" for number in range(FEWEST_KEYS + 10)]


class Tuning(Settings):
    level: int = 1


class Watchers:
    """Starts and stops a watcher beside a worker that keeps running."""

    def __init__(self, script):
        self.script, self.harness, self.task, self.log = script, script.harness, None, []

    def start(self, **options):
        self.log.clear()
        script, harness = self.script, self.harness
        self.watcher = Watcher([script.controller], script.kube, harness.client, harness.instance, **options)
        self.task = asyncio.create_task(self.watcher.run())

    async def stop(self):
        self.task.cancel()
        await asyncio.wait([self.task])

    async def logged(self, event):
        return (await eventually(lambda: [entry for entry in self.log if entry["event"] == event]))[0]

    async def settle(self):
        """Give every key a pass, and wait for the checkpoint that follows."""
        await asyncio.gather(*map(self.script.put, NAMES))
        await self.script.start(watcher=False)
        self.start()
        assert (await self.logged("saved a checkpoint"))["keys"] == len(NAMES)

    async def restart(self, **options):
        self.script.passes.clear()
        self.start(**options)
        return (await self.logged("caught up from the checkpoint"))["keys_left_alone"]

    def visited(self):
        return [seen.key.partition("/")[2] for seen in self.script.passes]

    async def listed(self, name, **wanted):
        async def shown():
            listed = open_keys(self.harness.client, self.harness.instance)
            found = [listing async for _, listing in listed if listing.key == self.script.key(name)]
            return found and wanted.items() <= vars(found[0]).items()

        await eventually(shown)


@pytest.fixture
async def watchers(script, monkeypatch):
    monkeypatch.setattr(checkpoints, "LISTING_LAG", 0.2)
    made = Watchers(script)
    with capture_logs() as made.log:
        yield made
        await made.stop()


@pytest.mark.slow
async def test_a_restart_wakes_only_the_keys_that_may_have_missed_something(script, watchers):
    async def fail_one(ctx):
        return Failed("broken") if ctx.name == "key-04" else None

    await watchers.settle()
    await watchers.stop()
    script.action = fail_one
    await script.put("key-00", n=1)
    await script.remove("key-01")
    await script.put("new")
    await script.handle("key-02").terminate()
    # This pass acts on a state that is gone again by the time that the watcher returns.
    await script.put("key-03", n=1)
    await script.harness.reconcile(script.controller, script.key("key-03"))
    await script.put("key-03")
    await script.harness.reconcile(script.controller, script.key("key-04"))
    await watchers.listed("key-03", passes=2)
    await watchers.listed("key-04", state="failing")

    assert await watchers.restart() == len(NAMES) - 5
    await eventually(lambda: set(watchers.visited()) == {*NAMES[:5], "new"})
    assert script.seen("key-00") == [{"n": "1"}]
    assert script.seen("key-01") == [None]
    assert script.seen("key-03") == [{}]


@pytest.mark.slow
async def test_a_restart_in_which_nothing_changed_writes_nothing_to_temporal(script, watchers):
    harness = script.harness
    await watchers.settle()
    await watchers.stop()
    record = harness.client.get_workflow_handle(checkpoint_id(harness.instance, "script"))
    before = (await record.describe()).run_id

    assert await watchers.restart() == len(NAMES)
    await watchers.stop()
    assert not script.passes
    assert [len(await script.signals(name)) for name in NAMES] == [1] * len(NAMES)
    assert (await record.describe()).run_id == before


@pytest.mark.slow
async def test_changed_settings_wake_every_key_and_a_changed_key_first(script, watchers):
    script.declare(settings=Tuning())
    await watchers.settle()
    await watchers.stop()
    await script.put(NAMES[-1], n=1)
    script.passes.clear()
    script.controller = script.controller.configured(level=2)
    watchers.start()
    await eventually(lambda: sorted(watchers.visited()) == NAMES)
    assert NAMES[-1] in watchers.visited()[:5]


@pytest.mark.slow
async def test_a_rolling_update_that_is_rolled_back_wakes_every_key(script, watchers, monkeypatch):
    script.declare(settings=Tuning())
    await watchers.settle()
    old_task, old_controller = watchers.task, script.controller
    # So that the old watcher has something to save when it stops.
    await script.put(NAMES[0], n=1)
    await script.saw({"n": "1"}, NAMES[0])

    # The new watcher is rolled back before it has saved a checkpoint.
    monkeypatch.setattr(checkpoints, "_QUIET_FOR", 3600)
    script.controller = old_controller.configured(level=2)
    watchers.start()
    new_task = watchers.task
    await watchers.logged("the code or the settings have changed, so every key is woken")
    await eventually(lambda: watchers.visited().count(NAMES[-1]) == 2)
    watchers.task = old_task
    await watchers.stop()

    script.controller = old_controller
    watchers.start()
    try:
        await watchers.logged("the code or the settings have changed, so every key is woken")
    finally:
        new_task.cancel()
        await asyncio.wait([new_task])


@pytest.mark.slow
async def test_sweep_at_start_and_an_unreadable_checkpoint_wake_every_key(script, watchers):
    harness = script.harness
    await watchers.settle()
    await watchers.stop()
    script.passes.clear()
    watchers.start(sweep_at_start=True)
    await eventually(lambda: sorted(watchers.visited()) == NAMES)
    await watchers.stop()

    record = checkpoint_id(harness.instance, "script")
    await harness.client.get_workflow_handle(record).terminate()
    await harness.client.start_workflow("other", "no checkpoint", id=record, task_queue=record)
    script.passes.clear()
    watchers.start()
    await watchers.logged("could not use the checkpoint")
    await eventually(lambda: sorted(watchers.visited()) == NAMES)


@pytest.mark.slow
async def test_a_restart_does_not_put_off_the_resync(script, watchers, monkeypatch):
    await watchers.settle()
    await watchers.stop()
    # Every key's pass is older than this period already, and the watcher's own timer never fires.
    monkeypatch.setattr(Sweeper, "request_resyncs", lambda _: asyncio.Event().wait())
    script.controller = replace(script.controller, resync=timedelta(seconds=2))
    assert await watchers.restart() == len(NAMES)
    assert kinds((await script.status(NAMES[0], passes=2))["recent"][0]) == ["resync"]


@pytest.mark.slow
async def test_a_shutdown_in_mid_sweep_vouches_only_for_the_keys_that_were_signalled(script, watchers):
    harness, names = script.harness, [f"key-{number:03}" for number in range(150)]
    await asyncio.gather(*map(script.put, names))
    await script.start(watcher=False)
    watchers.start()
    await eventually(lambda: len(script.passes) > 25)
    await watchers.stop()

    saved = digests.unpack((await read_checkpoint(harness.client, harness.instance, "script")).digests)
    current = await digests.key_digests(watchers.watcher._sweepers[0].routes)
    vouched_for = [key for key, digest in current.items() if digest in saved]
    assert 0 < len(vouched_for) < len(names)
    for key in vouched_for:
        assert await script.signals(key.partition("/")[2])


@pytest.mark.parametrize(
    ("listing", "spared"),
    [
        (Listing("k", "idle", last_pass=50, last_pass_ended=51), True),
        (Listing("k", "idle", last_pass=250, last_pass_ended=251), True),
        (Listing("k", "idle", last_pass=150, last_pass_ended=151), False),
        (Listing("k", "idle", last_pass=50, last_pass_ended=150), False),
        (Listing("k", "idle", last_pass=50, last_pass_ended=250), False),
        (Listing("k", "idle", last_pass=99, last_pass_ended=99.5), False),
        (Listing("k", "stalled", last_pass=50, last_pass_ended=51), False),
        # A worker of 0.1.0 does not say when a pass ended.
        (Listing("k", "idle", last_pass=50), False),
        (None, False),
    ],
)
def test_only_an_idle_key_with_no_pass_in_the_gap_is_left_alone(listing, spared):
    assert Gap(100, 200).spared(listing) == spared


async def nothing(ctx):
    return None


async def test_a_digest_follows_the_objects_that_map_to_the_key_in_any_order():
    def selected(config_map, cache):
        return ["all"] if cache.get(NAMESPACE, "chosen") else []

    watches = [Watch(CONFIG_MAP, fields=["data"], keys=selected), Watch(NAMESPACE, keys=lambda *_: [])]
    controller = Controller("digest", watches=watches, reconcile=nothing, keyed_by="name")

    async def digest(chosen=True, **values):
        routes = Routes(controller, (), SimpleNamespace())
        for name, value in values.items():
            routes.routes[0].update(
                "n", name, {"metadata": {"name": name}, "data": value, "status": id(routes)}
            )
        routes.routes[1].update("", "chosen", {"metadata": {"name": "chosen"}} if chosen else None)
        return (await digests.key_digests(routes)).get("all")

    assert await digest(a=1, b=2) == await digest(b=2, a=1)
    assert (
        len({await digest(a=1, b=2), await digest(a=2, b=1), await digest(a=1), await digest(False, a=1)})
        == 4
    )


@pytest.mark.parametrize("module", ["lone_controller", "packaged_controller.deep.main"])
def test_an_edit_beside_the_controller_changes_the_digest_of_its_code(module, tmp_path, monkeypatch):
    file = tmp_path / f"{module.replace('.', '/')}.py"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("async def reconcile(ctx): ...")
    monkeypatch.syspath_prepend(tmp_path)
    controller = Controller("code", watches=[Watch(CONFIG_MAP)], reconcile=import_module(module).reconcile)

    def digest_with(helper):
        file.with_name("helper.py").write_text(helper)
        digests._source_digest.cache_clear()
        return digests.code_digest(Routes(controller, (), SimpleNamespace()))

    assert digest_with("LIMIT = 3") == digest_with("LIMIT = 3") != digest_with("LIMIT = 5")
