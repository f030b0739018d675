"""Workflows begun by any release must carry on under this code."""

import base64
import getpass
import json
import re
import socket
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
from temporalio import workflow
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from longwatch import Again, Controller, Gone, KeyWorkflow, LongwatchPlugin, Watch, controllers
from longwatch.activities.cordon import mark_pods, match_pods, record_evictions
from longwatch.activities.steps import step_names
from longwatch.kube import CONFIG_MAP
from longwatch.wire import Start, decode, encode
from tests.support.recorded import UsersWorkflow, act, read_data


async def unused(ctx):
    """Replay runs no step."""


FUNCTION_FORM = Controller("function-form", watches=[Watch(CONFIG_MAP)], reconcile=unused)
WORKFLOW_FORM = Controller(
    "workflow-form", watches=[Watch(CONFIG_MAP)], workflow=UsersWorkflow, steps=[read_data, act]
)
CONTROLLERS = [*(getattr(controllers, name) for name in controllers.__all__), FUNCTION_FORM, WORKFLOW_FORM]
FILES = sorted(Path(__file__).with_name("histories").glob("*/*.json"))


def load(path):
    recorded = json.loads(path.read_text())
    return WorkflowHistory.from_json(
        recorded["events"][0]["workflowExecutionStartedEventAttributes"]["workflowId"], recorded
    )


def readable(path):
    """The file's text, and that of every payload in it."""
    text = path.read_text()
    payloads = re.findall(r'"data":"([^"]+)"', text)
    return "\n".join([text, *(base64.b64decode(payload).decode(errors="replace") for payload in payloads)])


def files_of(controller):
    return [path for path in FILES if path.name.startswith(f"{controller.name}.")]


async def replay(path, chosen=CONTROLLERS):
    await Replayer(workflows=[], plugins=[LongwatchPlugin(chosen)]).replay_workflow(load(path))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
async def test_a_recorded_history_replays(path):
    await replay(path)


@pytest.mark.parametrize("controller", CONTROLLERS, ids=lambda controller: controller.name)
def test_the_histories_cover_every_step_debounce_failure_suspension_and_continue_as_new(controller):
    text = "".join(map(readable, files_of(controller)))
    wanted = ["debounce window", "retry backoff", "StepStopped", '"signalName":"suspend"', "CONTINUED_AS_NEW"]
    wanted += [f"longwatch.{controller.name}.{step}" for step in step_names(controller)]
    assert [each for each in wanted if each not in text] == []


@pytest.mark.parametrize("controller", CONTROLLERS, ids=lambda controller: controller.name)
def test_state_carried_over_continue_as_new_opens_whole(controller):
    starts = [
        load(path).events[0].workflow_execution_started_event_attributes for path in files_of(controller)
    ]
    inputs = [json.loads(start.input.payloads[0].data) for start in starts]
    carried = [stored for stored in inputs if stored["state"]]
    assert any(stored["state"].get("suspended") and stored["state"].get("pending") for stored in carried)
    assert all(_holds(encode(decode(Start, stored)), stored) for stored in carried)


def _holds(opened, stored):
    """Later releases may add fields."""
    if isinstance(stored, dict):
        return all(key in opened and _holds(opened[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(_holds, opened, stored))
    return opened == stored


def test_no_history_names_a_machine():
    for path in FILES:
        text = readable(path)
        assert not re.search(r"\d@[\w-]|/(home|Users|root|tmp|work)/|site-packages|\.py\b", text), path
        assert f"@{socket.gethostname()}" not in text
        assert f"/{getpass.getuser()}/" not in text


@workflow.defn(name="longwatch.cordon", sandboxed=False)
class ChangedCordon(KeyWorkflow):
    swapped = False

    async def reconcile(self):
        plan = await self.read(match_pods)
        if not plan.cordoned:
            return Gone()
        writes = [(mark_pods, plan.pods), (record_evictions, plan.evictions)]
        for step, items in reversed(writes) if self.swapped else writes:
            if items:
                await self.write(step, items)
        return Again(timedelta(seconds=plan.cooldown))


async def test_replay_passes_a_rewrite_that_keeps_the_steps_and_fails_one_that_swaps_them(monkeypatch):
    changed, path = [replace(controllers.cordon, workflow=ChangedCordon)], files_of(controllers.cordon)[0]
    await replay(path, changed)
    monkeypatch.setattr(ChangedCordon, "swapped", True)
    with pytest.raises(workflow.NondeterminismError):
        await replay(path, changed)
