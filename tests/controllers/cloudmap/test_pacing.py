import pytest

from longwatch.controllers.cloudmap import pacing


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    monkeypatch.setattr(pacing, "_booked_until", {})
    monkeypatch.setattr(pacing, "time", type("Clock", (), {"monotonic": lambda: 1000.0}))


def calls_within(seconds, action, setting=4):
    count = 0
    while pacing.book_turn(action, setting, 1000.001 + seconds) is not None:
        count += 1
    return count


@pytest.mark.parametrize(
    ("action", "burst", "rate"),
    [
        ("UpdateInstanceCustomHealthStatus", 240, 240),
        ("ListNamespaces", 8, 1),
        ("ListServices", 8, 1),
        ("GetService", 40, 4),
        ("CreateService", 80, 8),
        ("DeleteService", 80, 8),
        ("RegisterInstance", 80, 4),
        ("DeregisterInstance", 80, 4),
        ("GetOperation", 40, 4),
        ("ListOperations", 40, 4),
        ("ListInstances", 400, 40),
        ("GetInstancesHealthStatus", 80, 80),
    ],
)
def test_each_action_has_its_own_burst_and_rate(action, burst, rate):
    assert (calls_within(0, action), calls_within(1, action)) == (burst, rate)


def test_the_rate_setting_scales_every_action():
    assert (calls_within(10, "RegisterInstance", 2), calls_within(10, "ListServices", 2)) == (80 + 20, 8 + 5)
