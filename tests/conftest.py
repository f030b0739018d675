import pytest

from longwatch.testing import harness, kube, member_stacks, members, namespace, nodes, stack  # noqa: F401
from tests.support.ports import embedded_port, ports  # noqa: F401
from tests.support.procedures import fleet  # noqa: F401
from tests.support.processes import processes  # noqa: F401
from tests.support.proxy import Proxy
from tests.support.scripted import Copies, Script


@pytest.fixture
def script(kube, namespace, harness):  # noqa: F811
    return Script(kube, namespace, harness)


@pytest.fixture
async def api(stack):  # noqa: F811
    """A fault proxy before the API server. Name it before `harness`, so that it outlives the controllers."""
    async with Proxy(stack.kubeconfig) as proxy:
        yield proxy


@pytest.fixture
def copies(script):
    return Copies(script)
