import pytest

from longwatch.controllers.cloudmap.rules import progress as rules
from longwatch.controllers.cloudmap.rules.instances import Service
from longwatch.controllers.cloudmap.rules.objects import GATE
from longwatch.controllers.cloudmap.rules.progress import Health, Memory, Operation, Plan, Progress
from longwatch.workflows.key.details import from_details, to_details
from tests.controllers.cloudmap.objects import ADDRESS, pod


def probe(given_pod, healthy, before, now):
    probes, gates = rules.probe_gates({ADDRESS: given_pod}, [ADDRESS] if healthy else [], before, now, 20)
    return probes, [gate.open for gate in gates]


def with_gate(status):
    conditions = [{"type": "ContainersReady", "status": "True"}, {"type": GATE, "status": status}]
    return pod(gated=True, status={"conditions": conditions})


@pytest.mark.parametrize("given_pod", [with_gate("True"), pod(), pod(ready=False, gated=True)])
def test_open_undeclared_and_unready_gates_are_not_probed(given_pod):
    assert probe(given_pod, False, {"web-1": Health(False, 0)}, 100) == ({}, [])


def test_a_gate_is_written_once_its_own_result_has_held_for_the_delay():
    waiting, healthy, unhealthy = pod(gated=True), {"web-1": Health(True, 0)}, {"web-1": Health(False, 0)}
    assert probe(waiting, True, {}, 0) == (healthy, [])
    assert probe(waiting, True, healthy, 19) == (healthy, [])
    assert probe(waiting, True, healthy, 21) == (healthy, [True])
    assert probe(waiting, True, unhealthy, 21) == ({"web-1": Health(True, 21)}, [])
    assert probe(waiting, False, unhealthy, 21) == (unhealthy, [False])
    assert probe(with_gate("False"), False, unhealthy, 99) == (unhealthy, [])


def test_unread_health_keeps_the_clocks_writes_no_gate_and_is_sent_only_for_unready_pods():
    pods, before = {ADDRESS: pod(gated=True)}, {"web-1": Health(True, 0)}
    assert rules.probe_gates(pods, [], before, 99, 20, [ADDRESS]) == (before, [])
    assert rules.probe_gates(pods, [], {}, 99, 20, [ADDRESS]) == ({}, [])
    assert rules.health_to_report(pods, None, {}) == {}
    assert rules.health_to_report(pods, None, {ADDRESS: Health(False, 0)}) == {ADDRESS: True}
    assert rules.health_to_report({ADDRESS: pod(ready=False)}, None, {}) == {ADDRESS: False}


def test_gates_that_stay_shut_leave_room_for_a_healthy_pod():
    pods = {str(n): pod(str(n), name=str(n), gated=True) for n in range(rules.MOST_PROBES + 1)}
    before, _ = rules.probe_gates(pods, [], {}, 0, 20)
    (last,) = pods.keys() - before.keys()
    assert rules.probe_gates(pods, [last], before, 1, 20)[0][last] == Health(True, 1)


def test_a_recent_report_outranks_the_health_that_cloud_map_still_shows():
    shown, reported = {ADDRESS: "HEALTHY"}, {ADDRESS: Health(False, 0)}
    assert rules.health_to_report({ADDRESS: pod()}, shown, {}) == {}
    assert rules.health_to_report({ADDRESS: pod()}, {ADDRESS: "UNKNOWN"}, {}) == {ADDRESS: True}
    assert rules.health_to_report({ADDRESS: pod()}, shown, reported) == {ADDRESS: True}
    assert rules.health_to_report({ADDRESS: pod(ready=False)}, shown, reported) == {}


def test_an_older_listing_does_not_count_as_an_operations_result():
    update = Operation("op", "srv", ADDRESS, rules.digest({"a": "new"}))
    assert not update.shows_in({ADDRESS: {"a": "old"}})
    assert update.shows_in({ADDRESS: {"a": "new", "AWS_INIT_HEALTH_STATUS": "HEALTHY"}})
    removal = Operation("op", "srv", ADDRESS)
    assert (removal.shows_in({ADDRESS: {}}), removal.shows_in({})) == (False, True)


@pytest.mark.parametrize(
    ("memory", "trouble", "delay"),
    [
        (Memory(), {}, None),
        (Memory(troubled_since=0), {}, None),
        (Memory(operations=[Operation("op", "srv")]), {}, 3),
        (Memory(in_doubt=True), {}, 3),
        (Memory(), {"blocked": True}, 3),
        (Memory(), {"release": True}, 3),
        (Memory(), {"cleaning_up": True}, 3),
        (Memory(troubled_since=960), {"cleaning_up": True}, 40),
        (Memory(troubled_since=0, operations=[Operation("op", "srv")]), {"cleaning_up": True}, 3),
        (Memory(operations=[Operation("op", "srv")], unread=["srv"]), {}, None),
        (Memory(troubled_since=960), {"blocked": True}, 40),
        (Memory(troubled_since=0), {"blocked": True}, 300),
        (Memory(troubled_since=0, operations=[Operation("op", "srv")]), {"blocked": True}, 3),
        (Memory(troubled_since=960, operations=[Operation("op", "srv")]), {"failed": True}, 40),
        (Memory(probes={"a": Health(True, 999)}), {}, 3),
        (Memory(probes={"a": Health(True, 981)}), {}, 1),
        (Memory(probes={"a": Health(False, 900)}), {}, 80),
        (Memory(verify_health_at=1050), {}, 50),
    ],
)
def test_pending_work_is_polled_and_lasting_trouble_backs_off(memory, trouble, delay):
    plan = Plan(memory, poll_interval=3, gate_delay=20, **trouble)
    assert rules.next_look(plan, Progress(memory), 1000) == delay


@pytest.mark.parametrize(("id_length", "services"), [(64, 3), (255, 3), (255, 200)])
def test_the_fullest_memory_fits_a_workflows_details_and_dropped_operations_are_in_doubt(id_length, services):
    now, address = 1798186054.1234567, "2001:0db8:85a3:0000:0000:abcd:0001:{:04}".format
    memory = Memory(
        services={
            f"{n}{'s' * 127} in {'n' * 1024}": Service("s" * 64, "a" * 255, "c" * 64) for n in range(services)
        },
        operations=[Operation("o" * id_length, "s" * 24, address(0), "d" * 12, True, now)]
        * rules.MOST_OPERATIONS,
        probes={f"{n:036}": Health(False, now) for n in range(rules.MOST_PROBES)},
        reports={address(n): Health(False, now) for n in range(rules.MOST_REPORTS)},
    )
    details = rules.details_of(memory)
    kept = from_details(rules.Memory, to_details(details))
    assert (kept == memory, kept.in_doubt) == (id_length == 64, id_length == 255)
    assert (kept.probes == memory.probes) is (services == 3)
