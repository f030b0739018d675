import pytest

from longwatch.kube import Kube
from tests.kube.objects import install, new_kind
from tests.support.proxy import Proxy


@pytest.fixture
async def proxy(stack):
    async with Proxy(stack.kubeconfig) as started:
        yield started


@pytest.fixture
async def proxied(proxy):
    """An admin client whose requests pass through `proxy`."""
    async with await Kube.connect(proxy.kubeconfig) as client:
        yield client


@pytest.fixture(scope="session")
def _installed():
    return []


@pytest.fixture
async def widgets(kube, _installed):
    """A custom kind with the status and scale subresources."""
    if not _installed:
        _installed.append(await install(kube, new_kind()))
    return _installed[0]
