"""The signs that NVIDIA's own operator is running."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from longwatch.kube import Json, key_of, labels_of

LEASE_NAME = "3c22c1ae.nvidia.com"
DEPLOYMENT_LABEL = "control-plane=controller-manager"


def find_rival(leases: Iterable[Json], deployments: Iterable[Json], now: datetime) -> str | None:
    """What shows that it runs, or None. Without leader election it holds no Lease."""
    for lease in leases:
        spec = lease.get("spec") or {}
        renewed = spec.get("renewTime") or spec.get("acquireTime")
        lasts = timedelta(seconds=spec.get("leaseDurationSeconds") or 0)
        if spec.get("holderIdentity") and renewed and datetime.fromisoformat(renewed) + lasts > now:
            return f"it holds the Lease {key_of(lease)}"
    for deployment in deployments:
        images = [
            container.get("image", "") for container in deployment["spec"]["template"]["spec"]["containers"]
        ]
        text = " ".join([*images, *labels_of(deployment), *labels_of(deployment).values()]).lower()
        if (deployment.get("status") or {}).get("readyReplicas") and (
            "skyhook" in text or "nodewright" in text
        ):
            return f"the Deployment {key_of(deployment)} has ready replicas"
    return None
