"""Client-side rate limits for Cloud Map: a token bucket for each action, shared by the whole process."""

import time

# The value of --cloudmap-rate at which the rates below apply. Another value scales them all.
USUAL_RATE = 4

# Calls a second, and burst. AWS publishes no limits for these actions, so these are the ones that its App
# Mesh controller keeps to.
LIMITS = {
    "ListNamespaces": (1, 8),
    "ListServices": (1, 8),
    "GetService": (4, 40),
    "CreateService": (8, 80),
    "DeleteService": (8, 80),
    "ListInstances": (40, 400),
    "RegisterInstance": (4, 80),
    "DeregisterInstance": (4, 80),
    "GetOperation": (4, 40),
    "UpdateInstanceCustomHealthStatus": (240, 240),
    "GetInstancesHealthStatus": (80, 80),
    # That controller never calls this action, so it takes the limit of GetOperation.
    "ListOperations": (4, 40),
}

_booked_until: dict[tuple[str, float], float] = {}


def book_turn(action: str, setting: float, deadline: float) -> float | None:
    """Reserve one call at the given --cloudmap-rate, and return how many seconds to wait before making it.

    Returns None and reserves nothing if the wait would end after `deadline`, a `time.monotonic()` value.
    """
    usual, burst = LIMITS[action]
    rate, now = usual * setting / USUAL_RATE, time.monotonic()
    turn = max(_booked_until.get((action, setting), -float("inf")), now - burst / rate) + 1 / rate
    if turn > max(now, deadline):
        return None
    _booked_until[action, setting] = turn
    return max(turn - now, 0)
