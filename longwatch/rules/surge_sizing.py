"""How many replicas free a budget, or why none can."""

import re
from bisect import bisect_left, bisect_right

from longwatch.kube import Json
from longwatch.rules.surge_marks import maximum

UNSUPPORTED = "UnsupportedAutoscalerConfiguration"


class Obstacle(Exception):
    """Why there can be no surge: the reason and message of the Degraded condition."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason, self.message = reason, message


def share(amount: int | str, total: int) -> int:
    """A number as it stands, or a percentage of `total` rounded up. Raises ValueError for anything else."""
    if isinstance(amount, int) and amount >= 0:
        return amount
    if isinstance(amount, str) and re.fullmatch(r"[0-9]{1,9}%", amount):
        return -(-total * int(amount[:-1]) // 100)
    raise ValueError(f"{amount!r:.40} is neither a count such as 1 nor a percentage such as 25%")


def read_override(text: str) -> int | str:
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else text or 0


def allowance(deployment: Json, start: int, override: str) -> int:
    """The most replicas that may be added to `start`. Raises Obstacle if the Deployment allows none."""
    strategy = deployment["spec"].get("strategy") or {}
    recreates = strategy.get("type") == "Recreate"
    amount = 0 if recreates else (strategy.get("rollingUpdate") or {}).get("maxSurge", "25%")
    try:
        amount = amount if share(amount, 100) else read_override(override)
    except ValueError as error:
        raise Obstacle("InvalidSurgeConfiguration", f"the Deployment's maxSurge {error}") from None
    if not share(amount, 100):
        cause = "strategy is Recreate" if recreates else "maxSurge is 0"
        raise Obstacle(UNSUPPORTED, f"the Deployment's {cause}; change that, or set --zero-surge-override")
    return share(amount, start)


def needs(budget: Json, pods: int) -> int:
    """How many of this many pods the budget wants healthy."""
    spec = budget["spec"]
    if spec.get("maxUnavailable") is not None:
        return max(pods - share(spec["maxUnavailable"], pods), 0)
    return share(spec.get("minAvailable") or 0, pods)


def frees(budget: Json, pods: int) -> bool:
    """Whether the budget allows an eviction once it covers this many pods, all healthy."""
    return pods > needs(budget, pods)


def wanted(budget: Json, lever: Json, *, start: int, allowed: int, displaced: int, other_pods: int) -> int:
    """One more replica for each displaced pod, or more if the budget needs it. Raises Obstacle.

    It is `start` itself where the budget only waits for a pod, and more replicas would not shorten the wait.
    """
    spec, limit = budget["spec"], maximum(lever)
    if spec.get("maxUnavailable") in (0, "0%") or spec.get("minAvailable") == "100%":
        field = "minAvailable" if spec.get("maxUnavailable") is None else "maxUnavailable"
        raise Obstacle(
            "BudgetAllowsNoDisruption",
            f"the budget's {field}: {spec[field]} allows no eviction at any number of replicas",
        )
    ceiling = start + allowed if limit is None else min(start + allowed, limit)
    least = max(min(start + displaced, ceiling), start)
    if frees(budget, start + other_pods):
        # The drain can finish without us. A replica that raises the budget's demand, and finds no room
        # to run, would block it for good.
        demands = [needs(budget, n + other_pods) for n in range(start, least + 1)]
        return start + bisect_right(demands, demands[0]) - 1
    if ceiling > start and frees(budget, ceiling + other_pods):
        return least + bisect_left(range(least, ceiling), True, key=lambda n: frees(budget, n + other_pods))
    if ceiling < start + allowed:
        raise Obstacle(
            "AutoscalerAtMaximum",
            f"{lever['kind']} {lever['metadata']['name']} allows at most {limit} replicas, "
            "which is too few to free the budget",
        )
    raise Obstacle(
        "SurgeTooSmall", f"maxSurge allows at most {ceiling} replicas, which is too few to free the budget"
    )
