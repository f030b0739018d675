"""`longwatch operations OPERATION ITEM`."""

import json

import pytest

from longwatch.cli.common.one_operation import say_operation
from longwatch.client.operations import Seen
from longwatch.core.wire.operations import OperationListing
from longwatch.testing import eventually
from tests.support.procedures import BACK, REBOOTS, WAIT, Procedure


async def shown(processes, item):
    result = await processes.run("operations", "Procedure", item, "-o", "json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def outcomes(entry):
    return [(step["step"], step["outcome"]) for step in entry["steps"]]


async def test_one_operation_is_shown_with_its_steps_and_from_its_memo_without_a_worker(fleet, processes):
    await fleet.open("a")
    await fleet.want("a", REBOOTS)
    await fleet.start()

    async def says_what_it_waits_for():
        return (await fleet.state("a", "running", step=BACK))["waiting_for"]

    await eventually(says_what_it_waits_for)
    text = (await processes.run("operations", "Procedure", "a")).stdout
    for line in (
        f"Key:         fleet/{fleet.key()}",
        "State:       running",
        f"Step:        {BACK}",
        "Waiting for: the gate of a-back",
        "Once begun:  Reboot",
    ):
        assert line in text.splitlines()
    header, *rows = text.partition("Finished steps:\n")[2].splitlines()
    assert header.split() == ["STEP", "STARTED", "TOOK", "OUTCOME"]
    assert [(row.split("   ")[0], row.split()[-1]) for row in rows] == [
        (step, "done") for step in ("Begin", WAIT, "Reboot")
    ]

    await fleet.harness.stop()
    alone = await processes.run("operations", "Procedure", "a")
    assert alone.returncode == 0
    assert f"Step:        {BACK}" in alone.stdout
    assert "Its finished steps are unknown: no worker is polling" in alone.stdout


async def test_a_once_step_is_shown_as_begun_while_it_runs(fleet, processes):
    await fleet.open("a")
    await fleet.trouble("a", "reboot", "hang")
    await fleet.want("a", REBOOTS)
    await fleet.start()
    await fleet.ran("a", ["begin", "reboot"])
    # The first comes from the memo, and the second from a worker.
    for entry in (await fleet.state("a", "running"), await shown(processes, "a")):
        assert (entry["step"], entry["once"]) == ("Reboot", ["Reboot"])


async def test_failed_done_and_terminated_operations_keep_their_steps(fleet, processes):
    await fleet.open("ab")
    await fleet.trouble("b", "act", "fatal")
    await fleet.want("abc")
    await fleet.start()
    await fleet.key_sees(done="a", failed="b")
    await fleet.waits("c")
    await fleet.handle("c").terminate()

    done, failed, terminated = [await shown(processes, item) for item in "abc"]
    assert (done["state"], len(done["steps"]), done["once"]) == ("done", 5, ["Act"])
    assert "result" not in done
    assert (failed["state"], failed["error"]) == ("failed", "Act failed: act is broken")
    assert ("Act", "failed") in outcomes(failed)
    assert (terminated["state"], outcomes(terminated)) == ("failed", [("Begin", "done")])
    assert "terminated" in terminated["error"]


async def test_a_watch_of_one_operation_prints_each_change_as_a_line(fleet, processes):
    await fleet.want("a")
    await fleet.start()
    await fleet.waits("a")
    watching = processes.spawn("operations", "Procedure", "a", "--watch", "-o", "json")

    def entries():
        return [json.loads(line) for line in watching.log_file.read_text().split("\n")[:-1]]

    await eventually(entries)
    await fleet.open("a")
    await eventually(lambda: entries()[-1]["state"] == "done")
    assert [len(entries()[index]["steps"]) for index in (0, -1)] == [1, 5]


async def test_an_unknown_operation_and_a_filter_are_refused(processes):
    missing = await processes.run("operations", "Procedure", "z")
    assert (missing.returncode, missing.stdout) == (1, "")
    assert "has no operation Procedure z" in missing.stderr
    filtered = await processes.run("operations", "Procedure", "z", "--state", "failed")
    assert (filtered.returncode, "does not go with ITEM" in filtered.stderr) == (2, True)


@pytest.mark.parametrize(
    ("result", "line"), [(False, "false"), (0, "0"), ({"boot": "a\x1b[2J"}, r'boot: "a\e[2J"')]
)
def test_a_result_is_shown_and_no_text_controls_the_terminal(capsys, result, line):
    listing = OperationListing("fleet", "a", "Procedure", "a", error="bad\x1b[2J\nState: done")
    step = {"step": "Go\x1b[2J", "started_at": "then", "seconds": 1.5, "outcome": "done"}
    entry = Seen("id", listing, True, 0, "run").as_json() | {"steps": [step], "result": result, "holds": []}
    say_operation(entry, header=False)
    printed = capsys.readouterr().out
    assert f"\nResult:\n  {line}\n\nFinished steps:\nGo [2J   then   1s500ms   done\n" in printed
    assert "Error:       bad [2J State: done\n" in printed


@pytest.mark.slow
async def test_steps_are_unknown_where_the_workers_cannot_replay_them(fleet, processes, monkeypatch):
    await fleet.open("a")
    await fleet.want("ab")
    await fleet.start()
    await fleet.state("a")
    # It says that it is done one workflow task before it closes.
    await fleet.handle("a").result()
    await fleet.waits("b")
    await fleet.harness.stop()
    monkeypatch.setattr(Procedure, "change", "unpatched")
    await fleet.start()
    await fleet.handle("b").signal("resume")
    await fleet.state("b", "stuck", timeout=60)

    done, stuck = [await shown(processes, item) for item in "ab"]
    assert [(one["state"], one["steps"]) for one in (done, stuck)] == [("done", None), ("stuck", None)]
    assert "cannot answer the status query" in done["steps_unknown"]
    assert "is stuck" in stuck["steps_unknown"]
