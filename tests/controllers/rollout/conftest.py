import pytest

from tests.controllers.rollout.fleet import Fleet
from tests.controllers.rollout.history import NODEWRIGHT, SKYHOOK


# The Job controller takes a second or two over each stage.
@pytest.fixture(
    params=[SKYHOOK, pytest.param(NODEWRIGHT, marks=pytest.mark.slow)], ids=lambda form: form.name
)
def form(request):
    return request.param


@pytest.fixture
async def fleet(stack, kube, nodes, harness, namespace, form):
    async with Fleet(stack, kube, nodes, harness, namespace, form) as made:
        yield made


@pytest.fixture
def _no_rechecks(monkeypatch):
    """Only a watch wakes a wait, so a test shows that one does without setting a short time limit."""
    monkeypatch.setattr("longwatch.activities.operation_step.RECHECK_INTERVAL", 3600)
