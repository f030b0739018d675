"""The logic of a pass, with no server: restarts, batches, branches, suspension and moves to a new run."""

import asyncio
import random
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial

import pytest

from longwatch import StepFailed
from longwatch.core.wire.keys import Effects, Fault, PassRecord, StepResult, Verdict
from longwatch.workflows.key import schedule
from tests.workflows.paper_engine import PaperEngine

HOUR = timedelta(hours=1)


def conflicts(times=1):
    return [StepResult(stopped="stale", error="409") for _ in range(times)]


def fails(**more):
    return [StepResult(stopped="failed", error="boom", **more)]


@pytest.mark.parametrize(("times", "outcome", "rounds"), [(1, "done", 2), (2, "done", 3), (3, "failed", 3)])
async def test_a_conflict_restarts_the_pass_twice_at_most_and_each_restart_is_counted(times, outcome, rounds):
    key = PaperEngine(patch=conflicts(times))

    async def reconcile():
        await key.write("patch", await key.read("look"))

    assert (await key.run(reconcile)).outcome == outcome
    assert key.log == ["look", "patch"] * rounds
    assert (key.state.running.restarts, key.state.running.restart_reason) == (rounds - 1, "409")
    assert [one.local for one in key.dispatches] == [True, True] + [False, False] * (rounds - 1)


async def test_a_conflict_is_an_error_like_any_other_to_except_and_finally():
    key = PaperEngine(patch=conflicts())

    async def reconcile():
        try:
            await key.write("patch")
        except StepFailed:
            await key.write("undo")
            return Verdict("stalled")
        finally:
            await key.write("release")

    assert await key.run(reconcile) == Verdict("done")
    assert key.log == ["patch", "undo", "release", "patch", "release"]


@pytest.mark.parametrize("conflict", [conflicts()[0], StepResult(conflict="409")], ids=["raised", "in each"])
@pytest.mark.parametrize("wait", ["sleep", "call"])
@pytest.mark.promise(name="one-pass-at-a-time")
async def test_a_conflict_never_repeats_a_sleep_or_a_call_within_one_pass(wait, conflict):
    key = PaperEngine(patch=[conflict])

    async def reconcile():
        await (key.pause(HOUR) if wait == "sleep" else key.current.call("ticket", {}, "helpdesk", HOUR))
        await key.write("patch")

    verdict = await key.run(reconcile)
    assert (verdict.outcome, key.log.count("patch")) == ("failed", 1)
    assert verdict.message.startswith("409")
    assert "docs/write/operations.md" in verdict.message


async def test_batches_go_on_after_a_failed_one_and_the_pass_then_fails():
    batches = [StepResult(cursors={"pods": last}, more=last != "c") for last in "abc"]
    key = PaperEngine(look=batches, patch=fails())

    async def reconcile():
        await key.write("patch", await key.read("look"))

    assert await key.run(reconcile) == Verdict("failed", "boom")
    assert [request.cursors for request in key.requests[::2]] == [{}, {"pods": "a"}, {"pods": "b"}]


@pytest.mark.promise(name="one-pass-at-a-time")
async def test_the_branches_of_a_failed_gather_finish_their_step_clean_up_and_start_nothing_else():
    key = PaperEngine(fail=fails())

    async def sleeper():
        try:
            await key.pause(HOUR)
            await key.write("after the sleep")
        finally:
            await asyncio.gather(key.write("clean a"), key.write("clean b"))

    async def busy():
        try:
            await key.write("under way")
            await key.write("after the step")
        finally:
            await key.write("clean c")

    async def reconcile():
        await asyncio.gather(key.write("fail"), sleeper(), busy())

    assert await key.run(reconcile) == Verdict("failed", "boom")
    assert sorted(key.log) == ["clean a", "clean b", "clean c", "fail", "under way"]
    assert key.time - 1e9 < 10


@pytest.mark.promise(name="one-pass-at-a-time")
async def test_a_task_that_wakes_after_its_pass_has_ended_starts_no_step():
    key, gate, tasks = PaperEngine(), asyncio.Event(), []

    async def late():
        await gate.wait()
        await key.write("late")

    async def first():
        tasks.append(asyncio.create_task(late()))

    async def second():
        gate.set()
        await key.read("look")

    await key.run(first)
    await key.run(second)
    assert key.log == ["look"]
    assert tasks[0].cancelled()


async def test_a_cancellation_runs_every_clean_up_step_of_every_branch_even_while_suspended():
    key = PaperEngine()

    async def hold(name):
        try:
            await key.pause(HOUR)
        finally:
            await key.write(f"{name} 1")
            await key.write(f"{name} 2")

    async def reconcile():
        with suppress(asyncio.CancelledError):
            await asyncio.gather(hold("a"), hold("b"))

    key.state.suspended = True
    key.after(5, key.cancel)
    with pytest.raises(asyncio.CancelledError):
        await key.run(reconcile)
    assert sorted(key.log) == ["a 1", "a 2", "b 1", "b 2"]


@pytest.mark.promise(name="clean-up")
async def test_a_cancellation_between_two_runs_still_runs_the_clean_up():
    key = PaperEngine()

    async def reconcile():
        await key.write("taint")
        try:
            await key.pause(HOUR)
        finally:
            await key.write("remove taint")

    key.after(5, key.fill_the_run)
    key.between_runs = key.cancel
    with pytest.raises(asyncio.CancelledError):
        await key.run(reconcile)
    assert (key.log, key.runs, key.time - 1e9) == (["taint", "remove taint"], 2, 6)


@pytest.mark.promise(name="suspension")
async def test_a_suspension_holds_writes_and_calls_across_runs_but_not_reads():
    key, seen = PaperEngine(), []

    async def reconcile():
        await key.write("first")
        await key.read("look")
        await asyncio.gather(key.write("second"), key.current.call("ticket", {}, "helpdesk", HOUR))

    def resume():
        seen.extend(key.log)
        key.state.suspended = False

    key.after(0.5, lambda: setattr(key.state, "suspended", True))
    key.after(50, key.fill_the_run)
    key.after(100, resume)
    assert await key.run(reconcile) == Verdict("done")
    assert (seen, key.log[2:], key.runs) == (["first", "look"], ["second", "ticket"], 2)


async def test_a_sleep_keeps_its_deadline_and_reconcile_sees_the_same_in_every_run():
    key, views = PaperEngine(), []

    async def reconcile():
        key.state.details = {"soaks": key.state.details.get("soaks", 0) + 1}
        await key.write("begin")
        views.append((key.current.now(), key.state.details))
        try:
            await key.pause(HOUR)
        finally:
            await key.write("end")

    for minute in (10, 20, 30):
        key.after(minute * 60, key.fill_the_run)
    assert await key.run(reconcile) == Verdict("done")
    assert (key.log, key.runs, key.time - 1e9) == (["begin", "end"], 4, 3602)
    assert views == [views[0]] * 4
    assert key.state.details == {"soaks": 1}


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.promise(name="steps-keep-their-place")
async def test_however_a_pass_is_cut_into_runs_each_step_runs_once(seed):
    chance = random.Random(seed)
    key = PaperEngine(run_length=chance.randint(1, 5), flaky=fails())
    waits = [[chance.randint(0, 4) for _ in range(3)] for _ in range(chance.randint(2, 4))]
    places = chance.randint(1, 3)

    async def reconcile():
        turn = asyncio.Semaphore(places)

        async def branch(number):
            await key.pause(timedelta(seconds=waits[number][0]))
            async with turn:
                for wait in waits[number][1:]:
                    assert await key.write(f"step {number}", wait) == [wait]
                    await key.pause(timedelta(seconds=wait))

        with pytest.raises(StepFailed, match="boom"):
            await key.write("flaky")
        await asyncio.gather(*map(branch, range(len(waits))))
        await key.write("last")

    assert await key.run(reconcile) == Verdict("done")
    assert Counter(key.log) == {"flaky": 1, "last": 1} | {f"step {n}": 2 for n in range(len(waits))}
    assert key.runs > 1


@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_pass_that_takes_another_path_in_its_next_run_fails_before_it_repeats_a_step():
    key = PaperEngine(run_length=1)

    async def reconcile():
        await key.write("rotate", key.runs)
        await key.read("verify")

    verdict = await key.run(reconcile)
    assert (verdict.outcome, key.log) == ("failed", ["rotate"])
    assert "asked for different steps" in verdict.message


@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_pass_whose_results_are_too_large_to_carry_cleans_up_and_fails():
    key = PaperEngine(run_length=2, look=[StepResult(value="x" * 600_000) for _ in range(2)])

    async def reconcile():
        try:
            while True:
                with suppress(Exception):
                    await key.read("look")
        finally:
            await key.write("release")

    verdict = await key.run(reconcile)
    assert (verdict.outcome, key.log, key.runs) == ("failed", ["look", "look", "release"], 1)
    assert "docs/write/operations.md" in verdict.message


async def test_no_step_runs_locally_in_a_run_that_is_about_to_end():
    key = PaperEngine(run_length=4)

    async def reconcile():
        for _ in range(3):
            await key.write("patch")

    await key.run(reconcile)
    assert [one.local for one in key.dispatches] == [True, True, False]


@pytest.mark.parametrize("mistake", [lambda: sys.exit("bye"), lambda: {}["typo"]], ids=["exit", "error"])
async def test_a_mistake_in_reconcile_fails_only_the_pass(mistake):
    key = PaperEngine()

    async def reconcile():
        mistake()

    assert (await key.run(reconcile)).message in ("SystemExit: bye", "KeyError: 'typo'")
    assert key.current.mistake


@pytest.mark.parametrize(
    ("missing", "failures", "last", "outcome"),
    [
        ("own", 1, "failed", "failed"),
        ("own", 2, "failed", "gone"),
        ("watched", 2, "failed", "stalled"),
        ("watched", 0, "stalled", "stalled"),
        ("", 2, "failed", "failed"),
    ],
)
async def test_a_removed_crd_ends_the_retries(missing, failures, last, outcome):
    key = PaperEngine(look=fails(missing_crd=missing))
    key.state.failures, key.state.recent = failures, [PassRecord(1, 0, 0, [], last)]
    assert (await key.run(lambda: key.read("look"))).outcome == outcome


@pytest.mark.parametrize(("age", "known"), [(60, ["id"]), (schedule.FAULT_RENEWAL, [])])
async def test_a_lasting_faults_event_is_posted_again_after_half_an_hour(age, known):
    faults = [Fault("Pod a/b", "Bad", "it is bad")]
    key = PaperEngine(look=[StepResult(effects=Effects(faults=faults, fault_ids=["id"]))])
    key.state.faults, key.state.fault_ids, key.state.faults_posted_at = faults, ["id"], -age

    verdict = await key.run(lambda: key.read("look"))
    assert (verdict.outcome, key.requests[0].fault_ids) == ("stalled", known)
    assert schedule.with_fault_renewal(key.state, verdict, 0).after == schedule.FAULT_RENEWAL - age


@dataclass
class Found:
    node: str
    pods: list[str]
    replicas: int


async def find(ctx, node: str) -> Found: ...


async def count_pods(ctx) -> int: ...


async def drain(ctx, plan) -> None: ...


@pytest.mark.parametrize(
    ("plan", "read"),
    [
        (lambda old, number, new: old, 1),
        (lambda old, number, new: old.node, 1),
        (lambda old, number, new: old.pods.pop(), 1),
        (lambda old, number, new: replace(old, replicas=0), 1),
        (lambda old, number, new: {"built from": sorted([*new.pods, *old.pods])}, 1),
        (lambda old, number, new: new.pods.extend(old.pods) or new.pods, 1),
        (lambda old, number, new: dict.fromkeys(old.pods, 0), 1),
        (lambda old, number, new: old.pods.clear() or old.pods.extend(new.pods) or old.pods, 3),
        (lambda old, number, new: {old.node: new.node}, 3),
        (lambda old, number, new: number, 2),
        (lambda old, number, new: new, 3),
        (lambda old, number, new: new.node, 3),
        (lambda old, number, new: [new.node, old.replicas, number, True], 3),
        (lambda old, number, new: None, 3),
    ],
)
@pytest.mark.promise(name="fresh-writes")
async def test_a_plan_is_as_old_as_the_read_that_returned_it_even_if_a_later_one_is_equal(plan, read):
    found = {"node": "node-1", "pods": ["web-1"], "replicas": 3}
    key = PaperEngine(
        find=[StepResult(found), StepResult(found)], count_pods=[StepResult(7)], drain=[StepResult()]
    )
    began = key.time

    async def reconcile():
        step = partial(key.current.step, may_write=False)
        results = await step(find, ["node-1"]), await step(count_pods, []), await step(find, ["node-1"])
        await step(drain, [plan(*results)], may_write=True)

    assert (await key.run(reconcile)).outcome == "done"
    assert key.requests[-1].planned_at == began + read
