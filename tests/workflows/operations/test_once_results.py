"""A result that does not fit its record is never taken for None."""

from dataclasses import replace

import pytest

from longwatch import Context
from tests.support import procedures


@pytest.mark.slow
@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_step_whose_result_was_too_large_to_record_cannot_be_skipped(fleet, monkeypatch):
    async def act(ctx: Context, job: procedures.Job) -> str | None:
        await procedures.run_step(ctx, job, "act")
        return "x" * 200_000

    async def notes_its_result(operation, job):
        result = await operation.write(act, job, once=True)
        await operation.write(procedures.note, procedures.Job(job.item, type(result).__name__))

    monkeypatch.setitem(procedures.BODIES, "large", notes_its_result)
    controller = replace(procedures.controller, steps=[procedures.read_wants, act, procedures.note])
    await fleet.harness.start(controller, namespaces=[fleet.namespace])
    await fleet.trouble("a", "note", "fatal")
    await fleet.want("a", {"value": "large"})
    await fleet.key_sees(failed="a")
    await fleet.trouble("a", "note", "")

    await fleet.harness.retry(procedures.Procedure, "a", once="skip")
    assert "its result was too large to record" in (await fleet.state("a", "failed"))["error"]
    assert await fleet.steps("a") == ["act", "note"]

    await fleet.harness.retry(procedures.Procedure, "a", once="repeat")
    await fleet.state("a", "done")
