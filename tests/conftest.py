import os
from pathlib import Path

from longwatch.testing import harness, kube, namespace, stack  # noqa: F401
from tests.support.processes import processes  # noqa: F401

# The projects' own CRDs are the stricter test, where a copy lies beside the checkout.
UPSTREAM_CRDS = Path(__file__).parents[2] / "shared" / "upstream" / "crds"
if UPSTREAM_CRDS.is_dir():
    os.environ.setdefault("LONGWATCH_CRDS", str(UPSTREAM_CRDS))
