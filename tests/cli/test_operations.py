import json

import pytest
import yaml

from longwatch.testing import eventually
from tests.support.procedures import CUT_SHORT, WAIT, WHOLE


@pytest.mark.slow
async def test_operations_and_describe_show_each_state_step_and_what_is_awaited(fleet, processes):
    await fleet.start()
    await fleet.open("a")
    await fleet.trouble("b", "begin", "fatal")
    await fleet.want("abc")
    await fleet.key_sees(done="a", failed="b", running="c")

    async def listed():
        found = json.loads((await processes.run("operations", "-o", "json")).stdout)
        assert [
            (one["item"], one["state"], one["step"], one["waiting_for"], one["error"]) for one in found
        ] == [
            ("a", "done", "", "", ""),
            ("b", "failed", "", "", "Begin failed: begin is broken"),
            ("c", "running", WAIT, "the gate of c", ""),
        ]
        return found

    assert {one["key"] for one in await eventually(listed)} == {fleet.key()}
    header, row = (await processes.run("operations", "Procedure", "--state", "running")).stdout.splitlines()
    assert header.split()[:6] == ["OPERATION", "ITEM", "KEY", "STATE", "STEP", "AGE"]
    assert row.split()[:4] == ["Procedure", "c", f"fleet/{fleet.key()}", "running"]
    assert row.endswith("the gate of c")
    described = (await processes.run("describe", "fleet", fleet.key())).stdout
    assert "the gate of c" in described.partition("Operations:")[2]
    assert "Procedure" not in (await processes.run("get", "-o", "json")).stdout.replace(
        "Procedure b: Begin", ""
    )


async def test_watch_prints_each_change_as_a_line(fleet, processes):
    await fleet.start()
    watching = processes.spawn("operations", "--watch", "-o", "json")

    def states():
        return [json.loads(line)["state"] for line in watching.log_file.read_text().split("\n")[:-1]]

    await fleet.want("a")
    await eventually(lambda: "running" in states())
    await fleet.open("a")
    await eventually(lambda: states()[-1] == "done")


async def test_a_watch_whose_listing_times_out_names_the_timeout_that_was_given(processes):
    failed = await processes.run("operations", "--watch", "--timeout", "1ms")
    assert (failed.returncode, failed.stderr) == (1, "longwatch: timed out after 1ms\n")


@pytest.mark.slow
async def test_abort_keeps_the_place_until_it_is_released_and_retry_runs_it_again(fleet, processes):
    await fleet.start()
    await fleet.want("ab", limit=1)
    await fleet.waits("a")
    refused = await processes.run("retry", "Procedure", "a")
    assert (refused.returncode, refused.stderr) == (
        1,
        "longwatch: Procedure a is running; only a failed one can be retried\n",
    )
    aborted = await processes.run("abort", "Procedure", "a", "--reason", "wrong\x1b[2J kernel")
    assert aborted.stdout.startswith("Procedure a is failed: aborted: wrong [2J kernel\nIt keeps its place")
    assert await fleet.steps("a") == CUT_SHORT
    await fleet.key_sees(failed="a", waiting="b")

    await fleet.open("ab")
    assert (await processes.run("abort", "Procedure", "a", "--release")).returncode == 0
    await fleet.key_sees(failed="a", done="b")
    assert (await processes.run("retry", "Procedure", "a")).returncode == 0
    await fleet.ran("a", CUT_SHORT + WHOLE)
    assert "has no operation Procedure z" in (await processes.run("abort", "Procedure", "z")).stderr


async def test_plan_shows_which_operations_would_start_and_where_it_stops(fleet, processes):
    await fleet.want("abc", {"value": "v2"}, limit=2)
    planned = (await processes.run("plan", "tests.support.procedures:controller", fleet.key())).stdout
    assert [line for line in planned.splitlines() if line.startswith("Would")] == [
        "Would start Procedure a",
        "Would start Procedure b",
    ]
    assert "    value: v2\n" in planned
    assert "Procedure: 1 more would wait" in planned
    assert "does not predict" in planned
    assert await fleet.records() == []


@pytest.mark.parametrize(("items", "notes"), [("", 0), ("a", 1)])
async def test_plan_counts_no_waiting_operations_when_there_are_none(fleet, processes, items, notes):
    await fleet.want(items)
    planned = await processes.run("plan", "tests.support.procedures:controller", fleet.key())
    assert planned.returncode == 0
    assert "would wait" not in planned.stdout
    assert planned.stdout.count("Note: Procedure: This assumes") == planned.stdout.count("Note:") == notes


async def test_an_operation_that_was_started_by_hand_is_not_blamed_on_a_codec(fleet, harness, processes):
    await harness.client.start_workflow("Procedure", id=fleet.handle("a").id, task_queue=harness.instance)

    async def listed():
        result = await processes.run("operations")
        assert "started by hand" in result.stdout
        return result

    result = await eventually(listed)
    assert (result.returncode, result.stderr) == (0, "")
    filtered = await processes.run("operations", "--state", "failed", "-o", "json")
    assert (filtered.returncode, json.loads(filtered.stdout)) == (0, [])
    for command in ("operations", "abort"):
        refused = await processes.run(command, "Procedure", "a")
        assert refused.returncode == 1
        assert "started by hand" in refused.stderr
        assert "codec" not in refused.stderr


async def test_rbac_lets_the_worker_watch_what_it_reads_and_post_events(processes):
    printed = await processes.run(
        "rbac", "--controllers", "tests.support.procedures:controller", "--process", "worker"
    )
    rules = {
        rule["resources"][0]: rule["verbs"] for rule in next(yaml.safe_load_all(printed.stdout))["rules"]
    }
    assert rules["configmaps"] == ["create", "get", "list", "watch"]
    assert rules["events"] == ["create", "patch"]
