import os
from pathlib import Path

import pytest

from longwatch.testing import harness, kube, namespace, stack  # noqa: F401
from tests.support.processes import processes  # noqa: F401
from tests.support.proxy import Proxy
from tests.support.scripted import Copies, Script

# The projects' own CRDs are the stricter test, where a copy lies beside the checkout.
UPSTREAM_CRDS = Path(__file__).parents[2] / "shared" / "upstream" / "crds"
if UPSTREAM_CRDS.is_dir():
    os.environ.setdefault("LONGWATCH_CRDS", str(UPSTREAM_CRDS))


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
