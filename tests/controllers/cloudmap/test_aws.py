"""Cloud Map as AWS runs it: slow and failing operations, paging, throttling, health and gates."""

import asyncio
import logging
import time

import pytest

from longwatch.controllers.cloudmap import aws as cloudmap_aws
from longwatch.controllers.cloudmap import pacing, writes
from longwatch.controllers.cloudmap.rules.objects import CloudMapSettings
from longwatch.testing import eventually
from tests.controllers.cloudmap.aws_proxy import Refusal
from tests.controllers.cloudmap.objects import (
    pod_status,
    world,  # noqa: F401
)

# ruff: noqa: F811


def refusing(times, code, status=400):
    refusals = [Refusal(code, status=status)] * times
    return lambda *_: refusals and refusals.pop()


@pytest.mark.slow
async def test_the_finalizer_outlasts_pending_operations_even_those_of_a_lost_workflow(world, harness):
    aws = world.aws
    await world.begin_a_registration()
    assert (await world.run())["message"].endswith("operations pending: 1")
    assert len(aws.sent("RegisterInstance")) == 1

    await harness.client.get_workflow_handle(f"{harness.instance}/cloudmap/{world.namespace}/web").terminate()
    await world.delete(wait=False)
    assert (await world.run())["outcome"] == "again"
    await aws.finish()
    await eventually(lambda: aws.sent("DeregisterInstance") and aws.pending())
    assert (await world.run())["outcome"] == "again"
    assert await world.get()

    aws.refuse["DeleteService"] = refusing(1, "ResourceInUse")
    await aws.finish()
    await world.until(lambda status: status["state"] == "gone")
    assert not await world.get()
    assert not await world.service()
    assert len(aws.sent("DeregisterInstance")) == 1


@pytest.mark.slow
async def test_a_failed_operation_is_reported_and_a_late_listing_is_waited_for(world):
    aws = world.aws
    await world.begin_a_registration()
    await aws.finish("FAIL")
    expected = f"could not register 10.0.0.1 at web in {world.namespace}: INTERNAL_FAILURE: Route 53 is busy"
    await world.until(lambda status: any(expected in record["message"] for record in status["recent"]))

    (again,) = await eventually(aws.pending)
    await aws.finish(show=False)
    await world.remove_pod("web-1")
    assert (await world.run())["message"].endswith("operations pending: 1")
    aws.holding = False
    await aws.carry_out(again.action, again.request)
    await world.holds()


async def test_known_operations_are_polled_by_id_and_survive_an_exhausted_rate_limit(world, monkeypatch):
    aws = world.aws
    await world.begin_a_registration()
    aws.calls.clear()
    await world.run()
    assert {request["OperationId"] for request in aws.sent("GetOperation")} == set(aws.operations)

    monkeypatch.setattr(pacing, "_booked_until", {("GetOperation", 1000): time.monotonic() + 3600})
    assert (await world.run())["message"].endswith("operations pending: 1")
    pacing._booked_until.clear()
    await aws.finish()
    assert (await world.run())["outcome"] == "done"
    assert not aws.sent("ListOperations")


async def test_paging_throttling_and_one_refused_instance_lose_nothing(world):
    aws = world.aws
    await world.add_service("first")
    await world.add_service("second")
    await world.add_service("web")
    addresses = [f"10.0.0.{number}" for number in range(1, 6)]
    for address in [*addresses, "10.0.0.9"]:
        await world.pod(f"web-{address[-1]}", address)
    await world.node()
    aws.page_size, throttle = 2, refusing(3, "ThrottlingException")
    aws.refuse["ListNamespaces"] = refusing(1, "RequestLimitExceeded")
    aws.refuse["ListInstances"] = refusing(1, "InternalFailure", 500)
    aws.refuse["RegisterInstance"] = lambda request, _: (
        Refusal("InvalidInput", "not this one") if request["InstanceId"] == "10.0.0.9" else throttle()
    )
    await world.start(watcher=False)
    record = await world.run()
    assert (record["outcome"], record["message"]) == (
        "failed",
        "CloudMapError: RegisterInstance failed: InvalidInput: not this one",
    )
    assert set(await world.instances()) == set(addresses)
    attempts = [request for request in aws.sent("RegisterInstance") if request["InstanceId"] in addresses]
    assert (len(attempts), len({request["CreatorRequestId"] for request in attempts})) == (8, 5)

    await world.remove_pod("web-9")
    await world.remove_pod("web-5")
    await world.settled()
    assert set(await world.instances()) == set(addresses[:4])
    assert not aws.sent("CreateService")


async def test_more_pods_than_operations_allowed_in_flight_all_get_their_turn(world, monkeypatch):
    monkeypatch.setattr(writes, "MOST_OPERATIONS", 2)
    await world.node()
    for number in range(3):
        await world.pod(f"web-{number}", f"10.0.0.{number}")
    world.aws.holding = True
    await world.start(watcher=False)
    await world.run()
    await world.run()
    assert len(world.aws.pending()) == 2
    world.aws.holding = False
    await world.aws.finish()
    await world.holds("10.0.0.0", "10.0.0.1", "10.0.0.2")


@pytest.mark.promise(name="fresh-writes")
async def test_an_instance_whose_pod_recovers_after_the_plan_is_not_deregistered(world):
    await world.node()
    await world.pod("web-1", "10.0.0.1")
    await world.start(watcher=False)
    await world.run()
    await world.at_rest()
    await world.relabel("web-1", app="gone")

    async def recover():
        await world.relabel("web-1", app="web")

    # The plan reads Cloud Map after the pods.
    world.aws.before["ListInstances"] = recover
    assert (await world.run())["outcome"] == "again"
    await world.at_rest()
    assert not world.aws.sent("DeregisterInstance")


async def test_custom_health_follows_readiness_for_registered_pods_only(world):
    await world.node()
    await world.pod("web-1", "10.0.0.1")
    await world.pod("never-ready", "10.0.0.2", ready=False)
    await world.start(enable_custom_health_check=True)
    await world.holds("10.0.0.1")
    assert world.aws.sent("CreateService")[0]["HealthCheckCustomConfig"] == {"FailureThreshold": 1}
    await world.settled()

    def reports():
        sent = world.aws.sent("UpdateInstanceCustomHealthStatus")
        return [(request["InstanceId"], request["Status"]) for request in sent]

    await world.set_status("web-1", pod_status("10.0.0.1", ready=False))
    await eventually(reports)
    await world.set_status("web-1", pod_status("10.0.0.1"))
    await eventually(lambda: len(reports()) > 1)
    await world.settled()
    assert reports() == [("10.0.0.1", "UNHEALTHY"), ("10.0.0.1", "HEALTHY")]
    assert not world.aws.sent("DeregisterInstance")

    await world.set_status("web-1", {"phase": "Failed"})
    await world.holds()


@pytest.mark.slow
async def test_a_gate_opens_once_its_instance_has_been_steady_across_churn_and_a_restart(world):
    await world.node()
    await world.pod("web-1", "10.0.0.1", gated=True)
    world.aws.holding = True
    await world.start(watcher=False, cloudmap_gate_delay="0s")
    await world.run()
    assert await world.gate("web-1") == "False"

    await world.harness.stop()
    world.aws.holding = False
    await world.aws.finish()
    began = time.time()
    await world.start(watcher=False, cloudmap_gate_delay="1500ms")

    async def churn_until_open():
        await world.relabel("web-1", churn=str(time.time_ns()))
        await world.run()
        return await world.gate("web-1") == "True"

    await eventually(churn_until_open)
    assert time.time() - began >= 1.5
    await world.at_rest()


@pytest.mark.promise(name="credentials")
async def test_no_credential_or_signed_request_reaches_a_log_an_error_or_the_history(
    world, harness, monkeypatch, caplog, capfd
):
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"):
        monkeypatch.setenv(f"AWS_{name}", f"canary-{name}")
    caplog.set_level(logging.DEBUG)
    quoted = []

    def quote_the_request(_, headers):
        quoted.append(f"The canonical string should have been {dict(headers)}")
        return Refusal("InvalidSignatureException", quoted[-1])

    world.aws.refuse["ListNamespaces"] = quote_the_request
    await world.node()
    await world.start(watcher=False)
    assert "InvalidSignatureException: check the worker's AWS" in (await world.run())["message"]
    assert "canary" in quoted[0]
    # The HTTP library refuses this header, and quotes it.
    monkeypatch.setenv("AWS_SESSION_TOKEN", "canary\ntoken")
    assert "ListNamespaces failed" in (await world.run())["message"]

    handle = harness.client.get_workflow_handle(f"{harness.instance}/cloudmap/{world.namespace}/web")
    history = b"".join(event.SerializeToString() for event in (await handle.fetch_history()).events)
    assert b"InvalidSignatureException" in history
    assert b"canary" not in history
    assert "canary" not in f"{caplog.text} {capfd.readouterr()} {await world.status()}"


class Step:
    def settings(self, _):
        return CloudMapSettings()


async def test_equal_lists_share_a_call_but_none_takes_an_answer_from_before_it_asked(world, monkeypatch):
    monkeypatch.setattr(pacing, "_booked_until", {})
    aws, name, late = cloudmap_aws.CloudMap(Step()), world.namespace, []
    loop = asyncio.get_running_loop()

    def ask_again(*_):
        if not late:
            late.append(asyncio.run_coroutine_threadsafe(aws.namespaces(name), loop))

    world.aws.refuse["ListNamespaces"] = ask_again
    first, *others = [asyncio.create_task(aws.namespaces(name)) for _ in range(100)]
    await asyncio.sleep(0)
    first.cancel()
    answers = await asyncio.gather(*others)
    assert answers == [await asyncio.wrap_future(late[0])] * 99
    assert len(world.aws.sent("ListNamespaces")) == 2


async def test_calls_beyond_the_rate_wait_their_turn_and_those_too_far_off_are_not_sent(world, monkeypatch):
    monkeypatch.setitem(pacing.LIMITS, "ListNamespaces", (4, 1))
    monkeypatch.setattr(cloudmap_aws, "_PATIENCE", 0.6)
    monkeypatch.setattr(pacing, "_booked_until", {})

    aws, began = cloudmap_aws.CloudMap(Step()), time.monotonic()
    results = await asyncio.gather(*(aws.namespaces(f"n{n}") for n in range(10)), return_exceptions=True)
    assert time.monotonic() - began >= 0.5
    assert results[:3] == [[]] * 3
    assert isinstance(results[-1], cloudmap_aws.Deferred)
    assert len(world.aws.calls) == results.count([])
