"""Works out how many replicas let a budget allow an eviction, which is called freeing it."""

import re
from bisect import bisect_left, bisect_right

from longwatch.controllers.surge.rules.plan import Obstacle, describe
from longwatch.controllers.surge.rules.scalers import maximum
from longwatch.kube import Json

UNSUPPORTED = "UnsupportedAutoscalerConfiguration"
_MOST_REPLICAS = 2**31 - 1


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


def wanted(budget: Json, primary: Json, *, start: int, allowed: int, displaced: int, other_pods: int) -> int:
    """One more replica for each displaced pod, or more if the budget needs it. Raises Obstacle.

    The result is `start` if the budget is only waiting for a pod, and more replicas would not help.
    """
    limit = maximum(primary)
    ceiling = start + allowed if limit is None else min(start + allowed, limit)
    least = max(min(start + displaced, ceiling), start)
    if frees(budget, start + other_pods):
        # The drain can finish without us. A replica that raises the budget's demand, and finds no room
        # to run, would block it for good.
        demands = [needs(budget, n + other_pods) for n in range(start, least + 1)]
        return start + bisect_right(demands, demands[0]) - 1
    counts = range(least, _MOST_REPLICAS)
    enough = least + bisect_left(counts, True, key=lambda count: frees(budget, count + other_pods))
    if enough <= ceiling:
        return enough
    need = f"the budget allows an eviction only with {enough} replicas"
    if limit is not None and limit < enough:
        raise Obstacle("AutoscalerAtMaximum", f"{need}, and {describe(primary)} allows at most {limit}")
    raise Obstacle(
        "SurgeTooSmall",
        f"{need}, and maxSurge allows at most {ceiling} replicas; raise maxSurge to {enough - start}, "
        "or loosen the budget",
    )
