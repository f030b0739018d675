"""Workflows begun by any release must carry on under this code."""

import base64
import getpass
import json
import re
import socket
from dataclasses import replace
from datetime import timedelta

import pytest
from temporalio import workflow
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from longwatch import Again, Controller, Gone, KeyWorkflow, LongwatchPlugin, Watch, controllers
from longwatch.activities.runner import step_names
from longwatch.controllers.cordon.activities import mark_pods, match_pods, record_evictions
from longwatch.controllers.rollout import old_runs
from longwatch.core.wire import decode, encode
from longwatch.core.wire.keys import Start
from longwatch.core.wire.operations import OperationStart
from longwatch.kube import CONFIG_MAP
from tests.release.recorded import UsersWorkflow, act, read_data
from tests.release.users_composition import DECLARATION
from tests.release.users_operation import STEPS, OperatingWorkflow, UsersOperation
from tests.release.versions import HISTORIES, VERSION


async def unused(ctx):
    """Replay runs no step."""


FUNCTION_FORM = Controller("function-form", watches=[Watch(CONFIG_MAP)], reconcile=unused)
WORKFLOW_FORM = Controller(
    "workflow-form", watches=[Watch(CONFIG_MAP)], workflow=UsersWorkflow, steps=[read_data, act]
)
OPERATING = Controller(
    "operating",
    watches=[Watch(CONFIG_MAP)],
    workflow=OperatingWorkflow,
    operations=[UsersOperation],
    steps=STEPS,
)
COMPOSING = Controller("composing", watches=[Watch(CONFIG_MAP)], **DECLARATION)
_FIRST = ("cloudmap", "clusterprofile", "cordon", "intent", "skyhook", "surge")
# The controllers whose histories are recorded, by the release that added them.
ADDED_IN = {
    "0.1.0": [*(getattr(controllers, name) for name in _FIRST), FUNCTION_FORM, WORKFLOW_FORM],
    "0.2.0": [controllers.rollout, OPERATING],
    "0.3.0": [controllers.fleet, COMPOSING],
}
CONTROLLERS = [controller for added in ADDED_IN.values() for controller in added]
VERSIONS = sorted(folder.name for folder in HISTORIES.iterdir())
FILES = sorted(HISTORIES.glob("*/*.json"))
assert FILES


def controllers_of(version):
    def numbers(text):
        return [int(part) for part in text.split(".")]

    return [each for since, added in ADDED_IN.items() if numbers(since) <= numbers(version) for each in added]


for_each_controller = pytest.mark.parametrize(
    ("version", "controller"),
    [pytest.param(v, each, id=f"{v}/{each.name}") for v in VERSIONS for each in controllers_of(v)],
)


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


def files_of(version, name):
    """A key's runs are `<name>.<run>.json`, and those of its operations `<name>.<item>.<run>.json`."""
    files = sorted((HISTORIES / version).glob(f"{name}.*.json"))
    assert files, f"{version} has no history of {name}"
    return files


def input_of(path):
    return json.loads(load(path).events[0].workflow_execution_started_event_attributes.input.payloads[0].data)


async def replay(path, chosen):
    await Replayer(workflows=[], plugins=[LongwatchPlugin(chosen)]).replay_workflow(load(path))


def test_this_version_has_recorded_histories():
    assert VERSION in VERSIONS, f"run `make histories`, and commit tests/release/histories/{VERSION}"
    assert {each.name for each in controllers_of(VERSION)} >= set(controllers.__all__)


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
@pytest.mark.promise(name="upgrades")
async def test_a_recorded_history_replays(path):
    await replay(path, controllers_of(path.parent.name))


def steps_run_by(version, controller):
    steps = {*step_names(controller)}
    if controller is not controllers.rollout:
        return steps
    if version == "0.2.0":
        return steps - {"await_gates", "drain_node", "await_stages", "is_unchanged"}
    return steps - {step.__name__ for step in old_runs.STEPS}


@for_each_controller
def test_the_histories_cover_every_step_debounce_failure_suspension_and_continue_as_new(version, controller):
    text = "".join(map(readable, files_of(version, controller.name)))
    wanted = ["debounce window", "retry backoff", "StepStopped", '"signalName":"suspend"', "CONTINUED_AS_NEW"]
    wanted += [f"longwatch.{controller.name}.{step}" for step in sorted(steps_run_by(version, controller))]
    assert [each for each in wanted if each not in text] == []


@for_each_controller
@pytest.mark.promise(name="upgrades")
def test_state_carried_over_continue_as_new_opens_whole(version, controller):
    inputs = list(map(input_of, files_of(version, controller.name)))
    carried = [stored for stored in inputs if stored.get("state")]
    assert any(stored["state"].get("suspended") and stored["state"].get("pending") for stored in carried)
    assert all(_holds(encode(decode(Start, stored)), stored) for stored in carried)
    if controller.operations:
        ledgers = [each for one in carried for each in one["state"]["operations"]["ledgers"].values()]
        assert any(ledger["open"] for ledger in ledgers)
        operations = [stored for stored in inputs if "operation" in stored]
        assert any(stored["error"] for stored in operations)
        assert all(_holds(encode(decode(OperationStart, stored)), stored) for stored in operations)


def _of_nodes(gates, reboot):
    nodes = {
        "node-00": [gates, "Wait for protected pods", "Drain", reboot, "Soak", '"state":"done"'],
        "node-01": ['"state":"suspended"', '"signalName":"abort"', '"signalName":"retry"', "Soak"],
    }
    return {f"rollout.{form}.{node}": nodes[node] for form in ("Skyhook", "NodeWright") for node in nodes}


# What the histories of each item show.
SHOWN = {
    "operating.done": [*(f'"mode":"{mode}"' for mode in ("read", "write", "until", "once")), "TIMER_FIRED"],
    "operating.waiting": ['"mode":"until"', "longwatch.hold"],
    "operating.asleep": ["TIMER_STARTED"],
    "operating.timed-out": ["timed out", "operating.tidy", '"state":"failed"'],
    "operating.suspended": ['"signalName":"suspend"', "ACTIVITY_TASK_CANCEL_REQUESTED"],
    "operating.resumed": ['"signalName":"resume"', '"state":"done"'],
    "operating.aborted": ['"state":"aborting"', "operating.tidy", '"state":"failed"'],
    "operating.failed": ["it is broken", '"state":"failed"'],
    "operating.retried": ['"state":"retrying"', "longwatch.restart", '"state":"done"'],
    "operating.unwanted": ["longwatch.dismiss", "operating.tidy", '"state":"cancelled"'],
    "composing.done": ["composing.give-way", "the result of done", '"state":"done"'],
    "composing.undone": ["it is broken", "composing.undo", '"state":"failed"', '"state":"done"'],
    "composing.waiter": ["for-cancelled", '"state":"done"'],
    "composing.cancelled": ["a test", "composing.undo", '"state":"cancelled"'],
    "composing.cut-off": ["a test", "composing.undo", "TIMER_FIRED", '"state":"failed"'],
    "composing.dismissed": ["longwatch.dismiss", "composing.undo", '"state":"cancelled"'],
    "fleet.staging": ["its rollout has halted", '"signalName":"retry"', "End the soak", '"state":"done"'],
    "fleet.prod": ["Write the template", "Roll out", "Soak"],
}
ROLLOUT_SHOWN_BY_0_2_0 = _of_nodes("Wait for the window", "Interrupt") | {
    "rollout.gave-way.node-00": ["longwatch.rollout.give-way", "TASK_CANCEL_REQUESTED", '"state":"done"'],
    "rollout.awaited-stage.node-00": ["Interrupt if the stage succeeded", '"state":"done"'],
}
ROLLOUT_SHOWN = _of_nodes("Wait for the gates", "Reboot") | {
    "rollout.awaited-stage.node-00": ["Config kernel", "Reboot", '"state":"done"'],
}


@pytest.mark.parametrize("version", VERSIONS)
def test_the_histories_cover_each_kind_of_step_of_an_operation(version):
    names = {controller.name for controller in controllers_of(version)}
    known = SHOWN | (ROLLOUT_SHOWN_BY_0_2_0 if version == "0.2.0" else ROLLOUT_SHOWN)
    expected = {name: shown for name, shown in known.items() if name.partition(".")[0] in names}
    operations = [path for path in FILES if path.parent.name == version and "operation" in input_of(path)]
    assert {path.stem.rpartition(".")[0] for path in operations} == expected.keys()
    for name, shown in expected.items():
        text = "".join(map(readable, files_of(version, name)))
        assert [each for each in shown if each not in text] == [], name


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
    changed, path = [replace(controllers.cordon, workflow=ChangedCordon)], files_of("0.1.0", "cordon")[0]
    await replay(path, changed)
    monkeypatch.setattr(ChangedCordon, "swapped", True)
    with pytest.raises(workflow.NondeterminismError):
        await replay(path, changed)
