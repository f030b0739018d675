"""`make histories`: records each workflow type through debounce, failure, suspension and continue-as-new."""

import asyncio
import json
from dataclasses import replace
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path

import pytest

from longwatch import Gone, Stalled
from longwatch.keys import workflow_id
from longwatch.testing import eventually
from tests.support.cloudmap import world  # noqa: F401
from tests.support.lives import ClusterProfileLife, CordonLife, SkyhookLife, SurgeLife
from tests.support.lives_outside import CloudMapLife, IntentLife, bench, cloud_bench  # noqa: F401
from tests.support.recorded import UsersWorkflow, act, read_data

pytestmark = pytest.mark.record

FOLDER = Path(__file__).with_name("histories") / version("longwatch")
WINDOW = timedelta(seconds=1)


@pytest.mark.parametrize(
    "kind", [CloudMapLife, ClusterProfileLife, CordonLife, IntentLife, SkyhookLife, SurgeLife]
)
async def test_record_a_built_in(cloud_bench, kind):  # noqa: F811
    async with cloud_bench.born(kind) as life:
        life.controller, stages = replace(life.controller, window=WINDOW), life.stages()
        summary = await anext(stages)
        await life.begin()
        await life.reaches(summary)
        first_run = await disturb(life.harness, life.controller, life.key, life.api)
        for number in range(2, life.length + 1):
            await life.reaches(await anext(stages), gone=life.ends and number == life.length)
        await save(life.harness, life.controller, life.key, first_run)


async def test_record_the_function_form(api, harness, script):
    async def outlast_the_workflow_task(_):
        script.action = None
        await asyncio.sleep(9)
        return Stalled("something is wrong")

    async def gone(_):
        return Gone()

    script.declare("function-form", window=WINDOW)
    script.action = outlast_the_workflow_task
    await script.start(kubeconfig=api.kubeconfig)
    await script.put()
    await script.status(state="stalled")
    first_run = await disturb(harness, script.controller, script.key(), api)
    script.action = gone
    await script.remove()
    await script.handle().result()
    await save(harness, script.controller, script.key(), first_run)


async def test_record_the_workflow_form_with_a_wait_and_an_exception(api, harness, script):
    script.declare("workflow-form", workflow=UsersWorkflow, steps=[read_data, act], window=WINDOW)
    await script.start(kubeconfig=api.kubeconfig)
    await script.put(pause="long")
    await script.status(state="failing")
    first_run = (await script.handle().describe()).raw_info.first_run_id
    await script.put(pause=1)
    await script.status(state="idle", details={"pause": "1"})
    await disturb(harness, script.controller, script.key(), api)
    await script.remove()
    await script.handle().result()
    await save(harness, script.controller, script.key(), first_run)


async def disturb(harness, controller, key, api):
    """Debounce, fail, retry, suspend, roll over and resume. Returns the id of the run that it began in."""
    handle = harness.client.get_workflow_handle(workflow_id(harness.instance, controller.name, key))
    first_run = (await handle.describe()).run_id

    async def recovered():
        return not (await harness.status(controller, key))["failures"]

    async def rolled_over():
        await asyncio.gather(*(handle.signal("filler") for _ in range(20)))
        return (await handle.describe()).run_id != first_run

    await harness.reconcile(controller, key)
    refusal = api.fail(403, verb="read", times=None)
    assert (await harness.reconcile(controller, key))["recent"][0]["outcome"] == "failed"
    refusal.release()
    await eventually(recovered)
    await handle.signal("suspend")
    await handle.signal("reconcile", "while suspended")
    await eventually(rolled_over)
    await handle.signal("resume")
    await harness.reconcile(controller, key)
    return first_run


async def save(harness, controller, key, run):
    own_id, number = workflow_id(harness.instance, controller.name, key), 1
    FOLDER.mkdir(parents=True, exist_ok=True)
    while run:
        history = await harness.client.get_workflow_handle(own_id, run_id=run).fetch_history()
        events = [
            json.dumps(_anonymous(event), separators=(",", ":")) for event in history.to_json_dict()["events"]
        ]
        text = '{"events":[\n' + ",\n".join(events) + "\n]}\n"
        (FOLDER / f"{controller.name}.{number}.json").write_text(
            text.replace(harness.client.identity, "recorder")
        )
        run = history.events[-1].workflow_execution_continued_as_new_event_attributes.new_execution_run_id
        number += 1


def _anonymous(value):
    """Without what names the recording machine, and without bulk that replay ignores."""
    if isinstance(value, dict):
        dropped = ("identity", "stackTrace", "taskId", "requestId", "workerVersion", "binaryChecksum")
        return {key: _anonymous(child) for key, child in value.items() if key not in dropped}
    return [_anonymous(item) for item in value] if isinstance(value, list) else value
