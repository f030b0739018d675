"""`Harness.abort` and `Harness.retry`."""

import pytest

from tests.support.procedures import BACK, CUT_SHORT, REBOOTS, WHOLE, Procedure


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
    with pytest.raises(AssertionError, match="timed out after 1 s of waiting for Procedure a"):
        await harness.retry(Procedure, "a", timeout=1)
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
