"""Histories that 0.1.0 wrote in the cases where its passes behaved differently. They must still replay."""

from pathlib import Path

import pytest
from temporalio import workflow
from temporalio.worker import Replayer

from longwatch import Controller, LongwatchPlugin, Watch
from longwatch.kube import CONFIG_MAP
from longwatch.workflows.key import dispatch, old_runs
from tests.release.test_replay import load
from tests.workflows.pass_cases import Cases, act, annotate, look

FOLDER = Path(__file__).with_name("histories-0.1.0")
FILES = sorted(FOLDER.glob("*.json"))
assert FILES


async def replay(path, monkeypatch):
    if path.name.startswith(("soak", "shards")):
        # These were recorded with the same low limit, to keep them small.
        monkeypatch.setattr(dispatch, "_RUN_EVENTS_IN_MID_PASS", 40)
    cases = Controller("script", watches=[Watch(CONFIG_MAP)], workflow=Cases, steps=[act, look, annotate])
    await Replayer(workflows=[], plugins=[LongwatchPlugin([cases])]).replay_workflow(load(path))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
@pytest.mark.promise(name="upgrades")
async def test_a_pass_that_0_1_0_ran_differently_replays(path, monkeypatch):
    await replay(path, monkeypatch)


@pytest.mark.parametrize("name", ["alerts", "hosts", "taint", "zones"])
async def test_it_replays_only_because_the_engine_keeps_the_old_behaviour(name, monkeypatch):
    monkeypatch.setattr(old_runs.TemporalEngine, "upgraded", lambda _: True)
    with pytest.raises(workflow.NondeterminismError):
        await replay(FOLDER / f"{name}.1.json", monkeypatch)
