import pytest

from tests.controllers.rollout.history import NODEWRIGHT, SKYHOOK
from tests.nodes import host

pytest.register_assert_rewrite("tests.nodes.fleet", "tests.nodes.workload")

from tests.nodes.cluster import running_cluster  # noqa: E402
from tests.nodes.fleet import MachineFleet, Machines  # noqa: E402


@pytest.fixture(scope="session")
def cluster():
    if problems := host.problems():
        pytest.fail(" ".join(problems), pytrace=False)
    with running_cluster() as running:
        yield running


@pytest.fixture(scope="session")
def stack(cluster):
    return cluster.stack


@pytest.fixture(params=[SKYHOOK, NODEWRIGHT], ids=lambda form: form.name)
def form(request):
    return request.param


@pytest.fixture
async def fleet(cluster, kube, harness, namespace, form):
    async with MachineFleet(
        cluster.stack, kube, Machines(cluster.machines), harness, namespace, form
    ) as made:
        yield made
