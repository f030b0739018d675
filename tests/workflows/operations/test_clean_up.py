"""A clean-up runs to its end, and nothing else starts once it has begun."""

import ast
import asyncio
import dis
import itertools
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from types import FunctionType

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from longwatch import StepFailed
from longwatch.worker import WORKER_OPTIONS
from longwatch.workflows.operation.clean_up import is_clean_up
from tests.support import procedures
from tests.support.procedures import BODIES, CUT_SHORT, Job, act, begin, finish, gate_is_open, tidy

FLUSHED, DAY = "Wait until flushed", timedelta(days=1)


async def undo(operation, job):
    await operation.write(tidy, job)
    await operation.sleep(timedelta(milliseconds=1))
    await operation.until(gate_is_open, job, timeout=None, summary=FLUSHED)
    await operation.write(finish, job)


async def in_finally(operation, job):
    try:
        await operation.write(begin, job)
    finally:
        await undo(operation, job)


async def in_except(operation, job):
    try:
        await operation.write(begin, job)
        raise StepFailed("it broke")
    except Exception:
        await undo(operation, job)


async def in_aexit(operation, job):
    class Held:
        async def __aenter__(self):
            await operation.write(begin, job)

        async def __aexit__(self, *exception):
            await undo(operation, job)

    async with Held():
        pass


async def in_a_generator(operation, job):
    @asynccontextmanager
    async def held():
        await operation.write(begin, job)
        yield
        await undo(operation, job)

    async with held():
        pass


async def in_an_exit_stack(operation, job):
    async with AsyncExitStack() as stack:
        await operation.write(begin, job)
        stack.push_async_callback(undo, operation, job)


async def in_a_branch_with_no_step_of_its_own(operation, job):
    async def branch():
        try:
            await asyncio.gather(operation.write(begin, job))
        finally:
            await asyncio.gather(undo(operation, job))

    await asyncio.gather(branch())


FORMS = {
    "finally": in_finally,
    "no-source": FunctionType(in_finally.__code__.replace(co_filename="missing.py"), globals()),
    "except": in_except,
    "aexit": in_aexit,
    "generator": in_a_generator,
    "exit-stack": in_an_exit_stack,
    "branch": in_a_branch_with_no_step_of_its_own,
}


async def cleans_up_and_acts(operation, job):
    await FORMS[job.item](operation, job)
    await operation.write(act, job)


async def works_in_a_task_group(operation, job):
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(operation.write(begin, job))
            group.create_task(operation.sleep(DAY))
    finally:
        await operation.write(finish, job)


async def waits_on_a_plain_timer(operation, job):
    try:
        await operation.write(begin, job)
        await asyncio.sleep(DAY.total_seconds())
    finally:
        await operation.write(finish, job)


async def has_a_branch_that_fails(operation, job):
    async def drain_and_reboot():
        try:
            await operation.until(gate_is_open, Job("drained"), timeout=None)
            await operation.write(act, job, once=True)
        finally:
            await operation.write(procedures.note, Job("branch"))

    try:
        await asyncio.gather(drain_and_reboot(), operation.write(begin, job))
    finally:
        await undo(operation, job)


async def has_a_branch_that_ends_early(operation, job):
    async def slow():
        await operation.until(gate_is_open, Job("drained"), timeout=None)
        await operation.write(act, Job("slow"))

    await asyncio.gather(slow(), in_except(operation, job))


async def fails_twice(operation, job):
    try:
        await operation.write(begin, job)
        raise StepFailed("the original error")
    finally:
        await operation.until(gate_is_open, job, timeout=DAY, summary="Roll back")


BODIES |= {
    each.__name__: each
    for each in (
        *(cleans_up_and_acts, works_in_a_task_group, waits_on_a_plain_timer),
        *(has_a_branch_that_fails, has_a_branch_that_ends_early, fails_twice),
    )
}


@pytest.fixture(autouse=True)
def _replays_every_task(monkeypatch):
    monkeypatch.setitem(WORKER_OPTIONS, "max_cached_workflows", 0)


@pytest.mark.slow
@pytest.mark.promise(name="clean-up")
async def test_an_abort_spares_every_form_of_clean_up_and_takes_effect_after_it(fleet):
    await fleet.start()
    await fleet.want(FORMS, {"value": "cleans_up_and_acts"})
    for item in FORMS:
        await fleet.state(item, "running", step=FLUSHED)
        await fleet.handle(item).signal("abort")
        await fleet.state(item, "aborting")
    await fleet.open(FORMS)
    for item in FORMS:
        assert "aborted" in (await fleet.state(item, "failed"))["error"]
        assert await fleet.steps(item) == CUT_SHORT, item


@pytest.mark.parametrize("body", ["works_in_a_task_group", "waits_on_a_plain_timer"])
async def test_an_abort_ends_what_is_no_clean_up(fleet, body):
    await fleet.start()
    await fleet.want("a", {"value": body})
    await fleet.ran("a", ["begin"])
    await fleet.handle("a").signal("abort")
    assert (await fleet.state("a", "failed"))["error"] == "aborted"
    assert await fleet.steps("a") == ["begin", "finish"]


@pytest.mark.slow
@pytest.mark.promise(name="clean-up")
async def test_a_forced_abort_ends_a_clean_up_that_hangs(fleet, processes):
    await fleet.start()
    await fleet.want(["finally"], {"value": "cleans_up_and_acts"})
    await fleet.state("finally", "running", step=FLUSHED)
    forced = await processes.run("abort", "Procedure", "finally", "--force", "--reason", "it hangs")
    assert forced.stdout.startswith(
        "Procedure finally is failed: aborted: it hangs; then its clean-up was cut off"
    )
    await fleet.open(["finally"])
    await fleet.stays_quiet()
    assert await fleet.steps("finally") == ["begin", "tidy"]


@pytest.mark.promise(name="clean-up")
async def test_once_a_clean_up_has_begun_other_branches_start_only_their_own(fleet):
    await fleet.start()
    await fleet.trouble("a", "begin", "fatal")
    await fleet.want("a", {"value": "has_a_branch_that_fails"})
    await fleet.state("a", "running", step=FLUSHED)
    await fleet.open(["drained"])
    await fleet.stays_quiet()
    await fleet.open("a")
    await fleet.state("a", "failed")
    assert (await fleet.steps("a"), await fleet.steps("branch")) == (CUT_SHORT, ["note"])


async def test_a_branch_that_handles_its_own_error_leaves_the_others_alone(fleet):
    await fleet.start()
    await fleet.open("a")
    await fleet.want("a", {"value": "has_a_branch_that_ends_early"})
    await fleet.ran("a", CUT_SHORT)
    await fleet.open(["drained"])
    await fleet.state("a")
    assert await fleet.steps("slow") == ["act"]


@pytest.mark.promise(name="honest-status")
async def test_a_failure_keeps_its_first_error_and_its_finished_steps(fleet, harness):
    await fleet.start()
    await fleet.want("a", {"value": "fails_twice"})
    assert (await fleet.state("a", "running", step="Roll back"))["error"] == "the original error"
    await harness.skip_timer(procedures.Procedure, "a", "Roll back")
    error = (await fleet.state("a", "failed"))["error"]
    assert error == "the original error; then Roll back timed out waiting for the gate of a"
    await fleet.key_sees(failed="a")
    steps = (await fleet.handle("a").query("status"))["steps"]
    assert [f"{step['step']}: {step['outcome']}" for step in steps] == ["Begin: done", "Roll back: timed out"]


def block(depth):
    simple = st.sampled_from(["await x()", "pass", "return", "raise E"]).map(lambda line: ["await x()", line])
    if not depth:
        return simple

    def compound(*headers):
        bodies = st.tuples(*[block(depth - 1)] * len(headers))
        return bodies.map(
            lambda each: [
                line
                for head, body in zip(headers, each, strict=True)
                for line in (head, *(f" {one}" for one in body))
            ]
        )

    headers = [
        *(("try:", "finally:"), ("try:", "except E as e:"), ("try:", "except E:", "else:", "finally:")),
        *(
            ("async with x():",),
            ("with x():",),
            ("async for _ in x():",),
            ("while x():",),
            ("if x():", "else:"),
        ),
    ]
    statements = st.lists(st.one_of(simple, *itertools.starmap(compound, headers)), min_size=1, max_size=2)
    return statements.map(lambda each: [*itertools.chain(["await x()"], *each)])


@settings(max_examples=150, derandomize=True, deadline=None)
@given(block(3))
@example(["try:", " pass", "finally:", " await x()", "await x()"])
def test_the_compiled_code_tells_a_clean_up_as_its_source_does(lines):
    source = "\n".join(["async def perform():", *(f" {line}" for line in lines)])
    tries = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Try)]
    blocks = [each for node in tries for each in (*node.handlers, *node.finalbody)]
    expected = {line for each in blocks for line in range(each.lineno, each.end_lineno + 1)}
    code = compile(source, "generated", "exec").co_consts[0]
    for before, one in itertools.pairwise(
        each for each in dis.get_instructions(code) if each.opname in ("GET_AWAITABLE", "GET_ANEXT", "SEND")
    ):
        if one.opname == "SEND":
            is_exit = before.arg == 2
            assert is_clean_up(code, one.offset) == (is_exit or one.positions.lineno in expected), source
