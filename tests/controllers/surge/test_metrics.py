# ruff: noqa: F811

import re

import pytest
from prometheus_client import REGISTRY

from longwatch.controllers.surge.rules.objects import DEGRADED_REASONS
from longwatch.dry_run.engine import dry_run
from longwatch.kube import POD_DISRUPTION_BUDGET
from longwatch.testing import eventually
from tests.controllers.cordon.objects import create_autoscaler
from tests.controllers.surge.cluster import (
    shop,  # noqa: F401
    surge,
)
from tests.support.processes import ROOT

SERIES = {
    "blocked": ("blocked_evictions_total", {}),
    "begun": ("begun_total", {}),
    "ended": ("ended_total", {}),
    "timed": ("duration_seconds_count", {}),
    "seconds": ("duration_seconds_sum", {}),
    "degraded": ("degraded_total", {"reason": "SurgeTooSmall"}),
}


def figures():
    return {
        key: REGISTRY.get_sample_value(f"longwatch_surge_{name}", labels)
        for key, (name, labels) in SERIES.items()
    }


@pytest.mark.slow
@pytest.mark.promise(name="honest-status")
async def test_a_surge_is_counted_once_whatever_is_planned_or_retried(api, shop, kube, namespace):
    before = figures()

    def risen():
        return {key: value - before[key] for key, value in figures().items() if value != before[key]}

    await shop.block(replicas=2)
    await create_autoscaler(kube, namespace)
    assert "Deployment" in str(await dry_run(surge, shop.key, kube))
    assert risen() == {}

    await shop.patch(POD_DISRUPTION_BUDGET, {"spec": {"minAvailable": 9}})
    api.fail(500, verb="patch", resource="evictionautoscalers/status")
    await shop.start(surge, kubeconfig=api.kubeconfig)
    await shop.degraded("SurgeTooSmall")
    await shop.harness.settled(surge, shop.key)
    assert risen() == {"blocked": 2, "degraded": 1}

    api.fail(409, verb="patch", resource="deployments")
    await shop.patch(POD_DISRUPTION_BUDGET, {"spec": {"minAvailable": 2}})
    await shop.surged_to(3)
    details = (await shop.harness.settled(surge, shop.key))["details"]
    assert re.fullmatch(r"20..-..-..T.*Z", details["surge began at"])
    api.fail(500, verb="patch", resource="deployments")
    await eventually(shop.evict)
    await shop.rests_at(2)
    assert (await shop.harness.settled(surge, shop.key))["details"] == {}
    counted = risen()
    assert 1 <= counted.pop("seconds") < 120
    assert counted == {"blocked": 2, "degraded": 1, "begun": 1, "ended": 1, "timed": 1}


def test_every_reason_has_a_series_from_the_start_and_a_row_in_the_docs():
    source = "".join(path.read_text() for path in (ROOT / "longwatch/controllers/surge").rglob("*.py"))
    raised = set(re.findall(r'Obstacle\(\s*"(\w+)"', source))
    assert raised - {"BudgetNameTaken", "BudgetCouldNotBeFreed"} <= set(DEGRADED_REASONS)
    pages = "".join(path.read_text() for path in (ROOT / "docs/controllers").glob("surge*.md"))
    for reason in DEGRADED_REASONS:
        assert REGISTRY.get_sample_value("longwatch_surge_degraded_total", {"reason": reason}) is not None
    assert [reason for reason in {*raised, *DEGRADED_REASONS} if f"`{reason}`" not in pages] == []
