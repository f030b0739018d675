"""The gauges of keys and operations by state."""

import asyncio
import math
import time

import pytest
from prometheus_client import REGISTRY
from structlog.testing import capture_logs
from temporalio.client import Client

from longwatch.client.suspensions import record_change
from longwatch.core.keys import workflow_id
from longwatch.core.wire import MEMO, SUSPEND
from longwatch.core.wire.keys import KEY_STATES
from longwatch.core.wire.operations import ENDED, OPERATION_STATES, operation_id
from longwatch.testing import eventually
from longwatch.watching import gauges, stuck
from tests.deploy.gateway import Gateway
from tests.monitoring.monitored import fail_workflow_tasks, moods, wish


@pytest.fixture(autouse=True)
def _frequent_counts(monkeypatch):
    monkeypatch.setattr(gauges, "SHORTEST_INTERVAL", 0.3)
    monkeypatch.setattr(stuck, "CHECK_INTERVAL", 0.3)


def scrape(harness, name):
    """The values of one of the instance's metrics, by state."""
    samples = [sample for family in REGISTRY.collect() for sample in family.samples if sample.name == name]
    ours = [sample for sample in samples if sample.labels["task_queue"] == harness.instance]
    assert {sample.labels.get("controller", "moods") for sample in ours} <= {"moods"}
    return {sample.labels.get("state"): sample.value for sample in ours}


async def shows(harness, name, **numbers):
    """Wait until the states have these numbers, and every other state has a series at zero."""
    every = KEY_STATES if name == "longwatch_keys" else set(OPERATION_STATES) - set(ENDED)

    def check():
        assert scrape(harness, name) == dict.fromkeys(every, 0) | numbers
        return True

    await eventually(check)


async def test_the_gauges_follow_keys_and_operations_through_their_states(kube, namespace, harness):
    await wish(kube, namespace, a="idle", b="idle", c="failing", d="stalled", e="operating")
    await harness.start(moods, namespaces=[namespace])
    await shows(harness, "longwatch_keys", idle=2, failing=1, stalled=2)
    await shows(harness, "longwatch_open_operations", running=1, failed=1)

    await wish(kube, namespace, c="idle")
    key = workflow_id(harness.instance, "moods", f"{namespace}/e")
    await harness.client.get_workflow_handle(key).signal(SUSPEND)
    await shows(harness, "longwatch_keys", idle=3, stalled=1, suspended=1)

    await record_change(harness.client, harness.instance, SUSPEND, "moods", "")
    await shows(harness, "longwatch_keys", suspended=5)
    await harness.stop()
    assert scrape(harness, "longwatch_keys") == scrape(harness, "longwatch_states_known") == {}


@pytest.mark.promise(name="honest-status")
async def test_stuck_and_unreadable_workflows_are_not_counted_as_healthy(kube, namespace, harness):
    async def start_by_hand(its_id, memo):
        await harness.client.start_workflow("Any", id=its_id, task_queue=harness.instance, memo=memo)

    instance = harness.instance
    await harness.start(moods, namespaces=[namespace], worker=False)
    await wish(kube, namespace, a="idle")
    await start_by_hand(operation_id(instance, "Chore", "stuck"), {})
    await shows(harness, "longwatch_keys", pending=1)
    await fail_workflow_tasks(harness, workflows=2)
    await shows(harness, "longwatch_open_operations", stuck=1)

    await wish(kube, namespace, b="idle")
    await start_by_hand(workflow_id(instance, "moods", "garbled"), {MEMO: 7})
    await start_by_hand(workflow_id(instance, "moods", "novel"), {MEMO: {"key": "novel", "state": "novel"}})
    await start_by_hand(workflow_id(instance, "undeclared", "a"), {MEMO: {"key": "a", "state": "idle"}})
    await start_by_hand(operation_id(instance, "Chore", "garbled"), {MEMO: 7})
    await shows(harness, "longwatch_keys", stuck=1, pending=1, unknown=2)
    await shows(harness, "longwatch_open_operations", stuck=1, unknown=1)


async def test_stuck_is_not_shown_as_zero_if_temporal_cannot_tell(namespace, harness, monkeypatch):
    # Temporal refuses this as a server that lacks TemporalReportedProblems refuses the real query.
    monkeypatch.setattr(stuck, "_STUCK", "NoSuchAttribute IS NOT NULL")
    await harness.start(moods, namespaces=[namespace], worker=False)
    assert "stuck" not in await eventually(lambda: scrape(harness, "longwatch_keys"))
    assert math.isnan(scrape(harness, "longwatch_workflows_stuck")[None])


@pytest.mark.slow
@pytest.mark.promise(name="honest-status")
async def test_a_count_that_is_out_of_date_is_withdrawn(stack, harness):
    async with Gateway(stack.temporal_address) as gateway:
        client = await Client.connect(gateway.address)
        task = asyncio.create_task(gauges.StateGauges(client, harness.instance, [moods], lambda: True).run())
        try:
            await asyncio.sleep(0)
            assert scrape(harness, "longwatch_states_known") == {None: 0}
            await shows(harness, "longwatch_keys")
            with capture_logs() as logs:
                gateway.cut()
                await eventually(lambda: logs)
            assert logs[0]["event"] == "could not count keys and operations, retrying"
            await eventually(lambda: scrape(harness, "longwatch_states_known") == {None: 0})
            assert scrape(harness, "longwatch_keys") == scrape(harness, "longwatch_open_operations") == {}
            gateway.restore()
            await shows(harness, "longwatch_keys")
        finally:
            task.cancel()


@pytest.mark.promise(name="no-needless-work")
async def test_scrapes_cause_no_requests_and_more_keys_are_counted_less_often(
    kube, namespace, harness, monkeypatch
):
    counted_at, real = [], gauges.open_executions

    def noting(*arguments):
        counted_at.append(time.monotonic())
        return real(*arguments)

    def scrape_until_counted_thrice():
        scrape(harness, "longwatch_keys")
        return len(counted_at) >= 3

    monkeypatch.setattr(gauges, "open_executions", noting)
    monkeypatch.setattr(gauges, "WORKFLOWS_PER_SECOND", 4)
    await wish(kube, namespace, a="idle", b="idle", c="idle", d="idle")
    await harness.start(moods, namespaces=[namespace], worker=False)
    await asyncio.sleep(0.5)
    assert counted_at == [], "nobody has scraped yet"

    await shows(harness, "longwatch_keys", pending=4)
    del counted_at[:-1]
    await eventually(scrape_until_counted_thrice)
    assert counted_at[2] - counted_at[1] >= 1
