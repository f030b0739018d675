import asyncio
import json

import pytest
from temporalio.client import WorkflowHistory

from longwatch.client.replay import read_history
from longwatch.client.signals import signal_with_start
from longwatch.controllers import cordon, surge
from tests.cli.changing import CHANGED, CHANGING, changing
from tests.cli.obedient import NO_TEMPORAL, PUPPET, error_line, listed_as, puppet, put
from tests.support.processes import ROOT
from tests.support.replaying import replay_errors

RECORDED = ROOT / "tests/release/histories/0.1.0/cordon.1.json"


@pytest.mark.promise(name="upgrades")
async def test_replay_names_each_open_workflow_that_would_get_stuck_and_writes_nothing(
    stack, kube, namespace, harness, processes, tmp_path
):
    await harness.start(changing, puppet, watcher=False)
    key = await put(kube, namespace, "a", text="one", write="b")
    for controller in (changing, puppet):
        await harness.reconcile(controller, key)
    await harness.stop()
    await signal_with_start(harness.client, harness.instance, puppet, "not/run", "reconcile", "")
    await listed_as(harness, "idle", "idle", "pending")
    changed_id, *others = [
        f"{harness.instance}/{one}" for one in (f"changing/{key}", "puppet/not/run", f"puppet/{key}")
    ]
    saved = await asyncio.to_thread(stack.temporal, "workflow", "show", "-w", changed_id, "-o", "json")
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/one.json").write_text(saved.stdout)

    async def history_lengths():
        handles = map(harness.client.get_workflow_handle, [changed_id, *others])
        return [(await handle.describe()).history_length for handle in handles]

    before, both = await history_lengths(), f"--controllers={CHANGING},{PUPPET}"
    same, changed, dropped, from_file = await asyncio.gather(
        processes.run("replay", both),
        processes.run("replay", both, env=CHANGED),
        processes.run("replay", "--controllers", CHANGING, "-o", "json"),
        processes.run("replay", both, tmp_path / "saved", env=CHANGED | NO_TEMPORAL),
    )

    assert (error_line(same, 0), same.stdout) == ("Replayed 3 workflows, and none would get stuck.", "")
    for result, total in ((changed, "3 workflows"), (from_file, "1 workflow")):
        (line,) = result.stdout.splitlines()
        assert line.startswith(f"stuck: {changed_id}: ")
        assert "Nondeterminism error" in line
        assert error_line(result).startswith(f"longwatch: 1 of {total} would get stuck")
    assert dropped.returncode == 1
    results = {one["workflow_id"]: one["result"] for one in json.loads(dropped.stdout)}
    assert results == {changed_id: "ok"} | dict.fromkeys(others, "stuck")
    assert json.loads(dropped.stdout)[-1]["error"].startswith(
        "Workflow class longwatch.puppet is not registered"
    )
    assert await history_lengths() == before


async def test_replay_never_passes_in_silence_when_it_has_nothing_to_check(processes, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.json").write_text("{}")
    no_workflow, no_file, no_history = await asyncio.gather(
        processes.run("replay", "--controllers", "cordon"),
        processes.run("replay", "--controllers", "cordon", tmp_path / "empty"),
        processes.run("replay", "--controllers", "cordon", RECORDED, tmp_path / "notes.json"),
    )
    assert "has no open workflow, so nothing was checked" in error_line(no_workflow, 0)
    assert "empty holds no .json file" in error_line(no_file, 2)
    assert "notes.json is not a history" in error_line(no_history)


async def test_a_run_that_holds_only_its_start_is_checked_too():
    recorded = read_history(RECORDED)
    just_started = WorkflowHistory(recorded.workflow_id, recorded.events[:1])
    assert await replay_errors([just_started], [cordon]) == []
    [error] = await replay_errors([just_started], [surge])
    assert "not registered" in error


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_history_is_read_in_whatever_encoding_a_shell_gave_it(tmp_path, encoding):
    (tmp_path / "h.json").write_text(RECORDED.read_text(), encoding=encoding, newline="\r\n")
    assert read_history(tmp_path / "h.json") == read_history(RECORDED)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"events": []}', '{"events": [{}]}', "[" * 100_000, "\0\1"], ids=len
)
def test_a_file_that_is_no_history_is_named(tmp_path, text):
    (tmp_path / "h.json").write_text(text)
    with pytest.raises(ValueError, match=r"h\.json is not a history"):
        read_history(tmp_path / "h.json")
