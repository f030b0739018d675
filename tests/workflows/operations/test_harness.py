"""`Harness.abort`, `retry` and `cancel`."""

from datetime import timedelta

import pytest

from tests.support.procedures import BACK, CUT_SHORT, REBOOTS, WHOLE, Procedure
from tests.workflows.operations.composing import Change, changes  # noqa: F401


@pytest.mark.slow
async def test_a_test_can_abort_release_and_retry_an_operation(fleet, harness):
    await fleet.want("ab", limit=1)
    await fleet.start()
    await fleet.waits("a")
    with pytest.raises(AssertionError, match="only a failed one can be retried"):
        await harness.retry(Procedure, "a")
    aborted = await harness.abort(Procedure, "a", reason="wrong kernel")
    assert (aborted["state"], aborted["error"]) == ("failed", "aborted: wrong kernel")
    assert await fleet.steps("a") == CUT_SHORT
    await fleet.key_sees(failed="a", waiting="b")

    await harness.abort(Procedure, "a", release=True)
    await fleet.waits("b")
    with pytest.raises(AssertionError, match="timed out after 5 s of waiting for Procedure a"):
        await harness.retry(Procedure, "a", timeout=5)
    await fleet.state("a", "retrying")
    await harness.abort(Procedure, "a", release=True)
    await fleet.open("b")
    await fleet.state("b")
    assert (await harness.retry(Procedure, "a"))["state"] == "running"
    await fleet.open("a")
    await fleet.ran("a", CUT_SHORT + WHOLE)
    with pytest.raises(AssertionError, match=r"Procedure b has ended already \(done\)"):
        await harness.abort(Procedure, "b")
    with pytest.raises(AssertionError, match="has no operation Procedure z"):
        await harness.abort(Procedure, "z")


async def test_a_test_can_force_an_abort_and_must_choose_for_a_once_step(fleet, harness):
    await fleet.open("a")
    await fleet.want("a", REBOOTS)
    await fleet.start()
    await fleet.state("a", "running", step=BACK)
    await harness.abort(Procedure, "a", force=True)
    assert await fleet.steps("a") == ["begin", "reboot"]
    with pytest.raises(AssertionError, match="its once step Reboot has begun"):
        await harness.retry(Procedure, "a")
    with pytest.raises(ValueError, match="once must be"):
        await harness.retry(Procedure, "a", once=True)

    await fleet.open(["a-back"])
    await harness.retry(Procedure, "a", once="skip")
    await fleet.ran("a", ["begin", "reboot", "begin", "note", "finish"])


async def test_a_test_can_cancel_an_operation_and_cut_off_its_clean_up(changes, harness):  # noqa: F811
    await changes.want("a")
    await changes.start()
    await changes.waits("a")
    cancelled = await harness.cancel(Change, "a", reason="drill", grace=timedelta(hours=1))
    assert (cancelled["state"], cancelled["error"]) == ("cancelled", "aborted: drill")
    # Its key still wants it.
    await changes.ran("a", ["one", "two", "undo-two", "undo-one", "one", "two"])
    assert await changes.reasons("a") == {"drill"}

    await changes.trouble("a", "undo-two", "hang")
    cut_off = await harness.cancel(Change, "a", reason="drill", grace=timedelta())
    assert (cut_off["state"], "cut off when its grace period ended" in cut_off["error"]) == ("failed", True)
    await changes.key_sees(failed="a")
    with pytest.raises(AssertionError, match="Change a is failed; only one that is under way"):
        await harness.cancel(Change, "a", reason="drill", grace=timedelta())
    with pytest.raises(ValueError, match="must be a timedelta"):
        await harness.cancel(Change, "a", reason="drill", grace=5)
