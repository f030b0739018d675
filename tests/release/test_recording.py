"""`make histories`: records each workflow type through debounce, failure, suspension and continue-as-new."""

import asyncio
import json
import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from longwatch import Gone, Stalled, controllers
from longwatch.controllers.fleet.workflow import UpdateCluster
from longwatch.controllers.rollout.operation import UpdateNode
from longwatch.core.keys import workflow_id
from longwatch.core.wire.operations import operation_id
from longwatch.kube import CONFIG_MAP, POD, annotations_of
from longwatch.testing import eventually
from tests.controllers.cloudmap.objects import world  # noqa: F401
from tests.controllers.fleet.conftest import hub  # noqa: F401
from tests.controllers.fleet.hub import PATIENCE, wave
from tests.controllers.rollout.fleet import REBOOT, Fleet, fail, hold, package
from tests.controllers.rollout.history import NODEWRIGHT, SKYHOOK
from tests.faults.scenarios import ClusterProfileScenario, CordonScenario, SkyhookScenario, SurgeScenario
from tests.faults.scenarios_outside import (
    CloudMapScenario,
    IntentScenario,
    bench,  # noqa: F401
    cloud_bench,  # noqa: F401
)
from tests.release.recorded import UsersWorkflow, act, read_data
from tests.release.users_composition import CANCEL, DECLARATION, ComposedOperation
from tests.release.users_operation import SLEEP, STEPS, WAIT, OperatingWorkflow, UsersOperation
from tests.release.versions import HISTORIES, VERSION

pytestmark = pytest.mark.record

FOLDER = HISTORIES / VERSION
WINDOW = timedelta(seconds=1)


@pytest.mark.parametrize(
    "kind",
    [
        CloudMapScenario,
        ClusterProfileScenario,
        CordonScenario,
        IntentScenario,
        SkyhookScenario,
        SurgeScenario,
    ],
)
async def test_record_a_built_in(cloud_bench, kind):  # noqa: F811
    async with cloud_bench.set_up(kind) as scenario:
        scenario.controller, stages = replace(scenario.controller, window=WINDOW), scenario.stages()
        summary = await anext(stages)
        await scenario.begin()
        await scenario.reaches(summary)
        first_run = await disturb(scenario.harness, scenario.controller, scenario.key, scenario.api)
        for number in range(2, scenario.length + 1):
            await scenario.reaches(await anext(stages), gone=scenario.ends and number == scenario.length)
        await save(scenario.harness, scenario.controller, scenario.key, first_run)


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


async def test_record_operations_at_each_kind_of_step(api, kube, harness, script):
    gate = dict.fromkeys(("done", "asleep"), "open") | dict.fromkeys(("failed", "retried"), "broken")
    waiting = ("waiting", "suspended", "resumed", "aborted", "unwanted")
    tasks = dict.fromkeys((*gate, *waiting), "") | {"asleep": "sleepy", "timed-out": "impatient"}

    async def set_gate(**more):
        gate.update(more)
        await kube.apply(
            CONFIG_MAP, {"metadata": {"name": "gate", "namespace": script.namespace}, "data": gate}
        )

    async def reach(state, *items, step=None):
        for item in items:
            await harness.operation(UsersOperation, item, state, step=step)

    async def signal(item, name):
        own_id = operation_id(harness.instance, "UsersOperation", item)
        await harness.client.get_workflow_handle(own_id).signal(name)

    script.declare(
        "operating", workflow=OperatingWorkflow, operations=[UsersOperation], steps=STEPS, window=WINDOW
    )
    await set_gate()
    await script.start(kubeconfig=api.kubeconfig)
    await script.put(**tasks)
    await reach("done", "done")
    await reach("failed", "failed", "retried", "timed-out")
    await reach("running", "asleep", step=SLEEP)
    await reach("running", *waiting, step=WAIT)
    first_run = (await script.handle().describe()).raw_info.first_run_id
    await disturb(harness, script.controller, script.key(), api)
    await reach("running", *waiting, step=WAIT)

    for item in ("suspended", "resumed"):
        await signal(item, "suspend")
        await reach("suspended", item)
    await set_gate(resumed="open", retried="open")
    await signal("resumed", "resume")
    await harness.retry(UsersOperation, "retried", once="repeat")
    await signal("aborted", "abort")
    await reach("done", "resumed", "retried")
    await reach("failed", "aborted")
    del tasks["unwanted"]
    await script.put(**tasks)
    await reach("cancelled", "unwanted")
    await harness.reconcile(script.controller, script.key())
    await save(harness, script.controller, script.key(), first_run)


async def test_record_operations_that_compose(api, kube, harness, script):
    """`waiter` waits for the hold of `cancelled`. The key's deletion ends `dismissed`."""
    waiting = ("cancelled", "cut-off", "dismissed")
    holds = {item: f"for-{item}" for item in ("done", "undone", *waiting)}
    gate = {"done": "open", "waiter": "open", "undone": "broken"}

    async def put(name, data):
        await kube.apply(
            CONFIG_MAP, {"metadata": {"name": name, "namespace": script.namespace}, "data": data}
        )

    async def reach(state, *items, step=None):
        for item in items:
            await harness.operation(ComposedOperation, item, state, step=step, timeout=90)

    async def is_awaited():
        held = await kube.get(CONFIG_MAP, holds["cancelled"], script.namespace)
        return any(name.startswith("awaited-by.") for name in annotations_of(held))

    script.declare("composing", window=WINDOW, **DECLARATION)
    await asyncio.gather(put("gate", gate), *(put(name, {}) for name in holds.values()))
    await script.start(kubeconfig=api.kubeconfig)
    await script.put(**holds)
    await reach("done", "done")
    await reach("failed", "undone")
    await reach("running", *waiting, step=WAIT)
    first_run = (await script.handle().describe()).raw_info.first_run_id
    await disturb(harness, script.controller, script.key(), api)
    await reach("running", *waiting, step=WAIT)

    await put("gate", gate | {"undone": "open"})
    await harness.retry(ComposedOperation, "undone", once="repeat")
    holds["waiter"] = holds["cancelled"]
    await script.put(**holds)
    await eventually(is_awaited)
    await script.put(**holds, **{f"{CANCEL}cancelled": 600, f"{CANCEL}cut-off": 10})
    await reach("cancelled", "cancelled")
    await reach("failed", "cut-off")
    await reach("done", "undone", "waiter")
    await harness.reconcile(script.controller, script.key())
    await script.remove()
    await script.handle().result()
    assert "a" not in await script.names()
    await save(harness, script.controller, script.key(), first_run)


@pytest.mark.timeout(600)
async def test_record_a_fleet(api, harness, hub, processes):  # noqa: F811
    """The first cluster halts, is retried and soaks. The second is approved, and left in its soak."""
    controller, scope = replace(controllers.fleet, window=WINDOW), [hub.namespace]
    await hub.add("staging", "staging", hold("apply"))
    await hub.add("prod", "prod")
    await harness.start(controller, namespaces=scope, cluster_namespaces=scope, kubeconfig=api.kubeconfig)
    await hub.create(wave("staging", soak="2s"), wave("prod", soak="1h", approval=True))
    await harness.operation(UpdateCluster, hub.item("staging"), "running", step="Roll out", timeout=PATIENCE)
    key = harness.client.get_workflow_handle(workflow_id(harness.instance, "fleet", hub.key))
    first_run = (await key.describe()).raw_info.first_run_id
    await disturb(harness, controller, hub.key, api)

    await hub.direct("staging", fail("apply"))
    await hub.reaches("halted", staging="failed")
    await hub.direct("staging")

    async def has_recovered():
        return (await hub.object_on("staging"))["status"]["status"] == "complete"

    await eventually(has_recovered, PATIENCE)
    await harness.retry(UpdateCluster, hub.item("staging"))
    await hub.reaches("awaiting-approval", staging="done")
    approval = await processes.run("fleet", "approve", hub.key)
    assert approval.returncode == 0, approval.stderr
    await harness.operation(UpdateCluster, hub.item("prod"), "running", step="Soak", timeout=PATIENCE)
    await save(harness, controller, hub.key, first_run)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("form", [SKYHOOK, NODEWRIGHT], ids=lambda form: form.name)
async def test_record_a_rollout(stack, kube, nodes, harness, namespace, processes, form):
    """The first node meets every wait, and the second is aborted and retried, and left in its soak."""
    closed = f"{datetime.now(UTC) + timedelta(days=3):%a} 02:00-06:00 Europe/Berlin"

    async def set_options(**values):
        annotations = {f"rollout.longwatch/{name}": value for name, value in values.items()}
        await fleet.patch(form.kind, "demo", {"metadata": {"annotations": annotations}})

    async def reach(node, step, state="running"):
        await harness.operation(UpdateNode, f"demo/{node}", state, step=step, timeout=90)

    async with Fleet(stack, kube, nodes, harness, namespace, form) as fleet:
        one, two = await fleet.add_nodes(2, hold("config", "base"))
        # A node with no protected pod would go first.
        await fleet.add_pod("training-too", two, metadata={"labels": {"app": "training"}})
        for pod in ("training", "web"):
            await fleet.add_pod(pod, one)
        await fleet.protect("web")
        demo = await fleet.create(
            packages={"base": package(), "kernel": package(interrupt=REBOOT, dependsOn={"base": "1.0.0"})},
            interruptionBudget={"count": 1},
            podNonInterruptLabels={"matchLabels": {"app": "training"}},
            # Only a NodeWright has this field.
            **({"drainConfig": {"timeout": "3s"}} if form is NODEWRIGHT else {}),
        )
        await set_options(approval="first-batch", soak="3s")
        api, controller = await fleet.proxy(), replace(fleet.controller, window=WINDOW)
        await harness.start(controller, kubeconfig=api.kubeconfig)
        await demo.starts(one, "config", "base")
        key = harness.client.get_workflow_handle(workflow_id(harness.instance, "rollout", "all"))
        first_run = (await key.describe()).raw_info.first_run_id

        await set_options(window=closed)
        await fleet.direct(one)
        await reach(one, "Wait for the gates")
        await set_options(window=None)
        await reach(one, "Wait for protected pods")
        await kube.delete(POD, "training", fleet.apps)
        await (demo.nodes_read("erroring", one) if form is NODEWRIGHT else demo.reports("DrainBlocked"))
        await kube.delete(POD, "web", fleet.apps)
        await demo.reports("AwaitingApproval")

        await set_options(soak="1h")
        await kube.delete(POD, "training-too", fleet.apps)
        approval = await processes.run("rollout", "approve", "demo")
        assert approval.returncode == 0, approval.stderr
        await demo.starts(two, "config", "base")
        await disturb(harness, controller, "all", api)
        operation = harness.client.get_workflow_handle(
            operation_id(harness.instance, "UpdateNode", f"demo/{two}")
        )
        await operation.signal("abort")
        await demo.reports("OperationFailed")
        await fleet.release()
        await operation.signal("retry")
        await reach(two, "Soak")
        await save(harness, controller, "all", first_run, f"rollout.{form.name}")


async def test_record_an_interrupt_that_follows_its_stage(stack, kube, nodes, harness, namespace):
    async with Fleet(stack, kube, nodes, harness, namespace, SKYHOOK) as fleet:
        [node] = await fleet.add_nodes(1, hold("config"))
        await fleet.create(packages={"kernel": package(interrupt=REBOOT)})
        await harness.start(fleet.controller)
        await harness.operation(UpdateNode, f"demo/{node}", "running", step="Config kernel")
        key = harness.client.get_workflow_handle(workflow_id(harness.instance, "rollout", "all"))
        first_run = (await key.describe()).raw_info.first_run_id
        await fleet.release()
        await harness.operation(UpdateNode, f"demo/{node}", "done")
        await save(harness, fleet.controller, "all", first_run, "rollout.awaited-stage")


async def test_record_a_rollout_that_only_looks_for_edits(stack, kube, nodes, harness, namespace):
    async with Fleet(stack, kube, nodes, harness, namespace, SKYHOOK) as fleet:
        await harness.start(fleet.controller)
        await harness.reconcile(fleet.controller, "all")
        key = harness.client.get_workflow_handle(workflow_id(harness.instance, "rollout", "all"))
        first_run = (await key.describe()).raw_info.first_run_id
        passes = (await key.query("status"))["passes"]
        await key.signal("reconcile", {"causes": [{"kind": "event"}]})

        async def has_looked():
            return (await key.query("status"))["passes"] > passes

        await eventually(has_looked)
        await save(harness, fleet.controller, "all", first_run, "rollout.no-object")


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


async def save(harness, controller, key, run, name=None):
    """Save the key's runs from `run` on, and every run of each operation that those started."""
    name = name or controller.name
    FOLDER.mkdir(parents=True, exist_ok=True)
    for stale in FOLDER.glob(f"{name}.*.json"):
        stale.unlink()
    keys = await _runs(harness, workflow_id(harness.instance, controller.name, key), run)
    files = {name: keys}
    for event in (event for history in keys for event in history.events):
        child = event.child_workflow_execution_started_event_attributes.workflow_execution
        if child.workflow_id:
            item = re.sub(r"^test-\w+-", "node-", child.workflow_id.rpartition("/")[2])
            files.setdefault(f"{name}.{item}", []).extend(
                await _runs(harness, child.workflow_id, child.run_id)
            )
    for stem, histories in files.items():
        for number, history in enumerate(histories, 1):
            events = [
                json.dumps(_anonymous(event), separators=(",", ":"))
                for event in history.to_json_dict()["events"]
            ]
            text = '{"events":[\n' + ",\n".join(events) + "\n]}\n"
            (FOLDER / f"{stem}.{number}.json").write_text(text.replace(harness.client.identity, "recorder"))


async def _runs(harness, own_id, run):
    histories = []
    while run:
        histories.append(await harness.client.get_workflow_handle(own_id, run_id=run).fetch_history())
        run = (
            histories[-1].events[-1].workflow_execution_continued_as_new_event_attributes.new_execution_run_id
        )
    return histories


def _anonymous(value):
    """Without what names the recording machine, and without bulk that replay ignores."""
    if isinstance(value, dict):
        dropped = ("identity", "stackTrace", "taskId", "requestId", "workerVersion", "binaryChecksum")
        return {key: _anonymous(child) for key, child in value.items() if key not in dropped}
    return [_anonymous(item) for item in value] if isinstance(value, list) else value
