"""fleet: takes one NodeWright or Skyhook through the clusters of a namespace, in waves."""

from longwatch import Cache, Controller, Right, Watch
from longwatch.controllers.fleet.model import FLEET_ROLLOUT, FleetRollout
from longwatch.controllers.fleet.rules.waves import APPROVED
from longwatch.controllers.fleet.workflow import FleetWorkflow, UpdateCluster
from longwatch.kube import CLUSTER_PROFILE, CLUSTER_PROFILE_V1ALPHA2, Json, key_of

__all__ = ["FLEET_ROLLOUT", "FleetRollout", "fleet"]

_PROFILES = (CLUSTER_PROFILE_V1ALPHA2, CLUSTER_PROFILE)


def _fleets_beside(profile: Json, cache: Cache) -> list[str]:
    return [key_of(each) for each in cache.list(FLEET_ROLLOUT, profile["metadata"]["namespace"])]


fleet = Controller(
    "fleet",
    watches=[
        Watch(FLEET_ROLLOUT, fields=["metadata.generation", f"metadata.annotations[{APPROVED}*]"]),
        *(
            Watch(kind, alternative=other, fields=["metadata.labels"], keys=_fleets_beside)
            for kind, other in (_PROFILES, _PROFILES[::-1])
        ),
    ],
    workflow=FleetWorkflow,
    operations=[UpdateCluster],
    rights=[
        Right(FLEET_ROLLOUT, "get"),
        Right(FLEET_ROLLOUT, "patch", subresource="status"),
        Right(CLUSTER_PROFILE, "list"),
    ],
)
