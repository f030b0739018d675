"""Says at start-up what an old Temporal or Kubernetes server lacks."""

import re
from collections.abc import Collection
from datetime import timedelta

import structlog
from temporalio.api.workflowservice.v1 import GetSystemInfoRequest
from temporalio.client import Client
from temporalio.service import RPCError

from longwatch.kube import Kube, KubeError
from longwatch.process.errors import Misconfigured

Features = dict[tuple[int, int], str]

# What a server lacks if it is older than each version.
_TEMPORAL_NEEDS: Features = {
    (1, 23): "STARTS_WITH in list filters, without which Longwatch cannot find its workflows",
}
_TEMPORAL_WANTS: Features = {
    (1, 28): "task queue statistics, so wake-ups are not held back for busy workers and no backlog is shown",
    (1, 31): "task priorities by default (matching.useNewMatcher), so failing keys can delay healthy ones",
}
_KUBERNETES_WANTS: Features = {
    (1, 19): "events.k8s.io/v1, so no Event is posted",
    (1, 21): "policy/v1 PodDisruptionBudgets",
    (1, 22): "policy/v1 Evictions and stable server-side apply",
    (1, 23): "autoscaling/v2, which the surge controller needs",
}
_ROLLOUT_WANTS: Features = {
    (1, 26): "podFailurePolicy in Jobs, so an eviction uses up the retries of a rollout's stage",
    (1, 29): "podReplacementPolicy in Jobs, so two pods of a rollout's stage can overlap on a host",
}

log = structlog.get_logger()


async def check_versions(kube: Kube, client: Client, controllers: Collection[str] = ()) -> None:
    """Warn about an old server. Raises Misconfigured if Temporal is too old to work at all."""
    wants = _KUBERNETES_WANTS | (_ROLLOUT_WANTS if "rollout" in controllers else {})
    try:
        _warn_if_old("Kubernetes", await kube._server_version(), wants)
    except KubeError as error:
        log.warning("could not read a server's version", server="Kubernetes", error=str(error))
    try:
        info = await client.workflow_service.get_system_info(
            GetSystemInfoRequest(), timeout=timedelta(seconds=10)
        )
    except RPCError as error:
        log.warning("could not read a server's version", server="Temporal", error=error.status.name)
        return
    if lacks := missing(info.server_version, _TEMPORAL_NEEDS):
        raise Misconfigured(
            f"Temporal {info.server_version} lacks {lacks}; upgrade it to {_newest(_TEMPORAL_WANTS)} or later"
        )
    _warn_if_old("Temporal", info.server_version, _TEMPORAL_WANTS)


def missing(version: str, features: Features) -> str:
    """What a server of this version lacks. A version that cannot be read is not taken to be old."""
    found = re.match(r"v?([1-9]\d*)\.(\d+)", version)
    if not found:
        return ""
    return "; ".join(text for since, text in features.items() if (int(found[1]), int(found[2])) < since)


def _warn_if_old(server: str, version: str, features: Features) -> None:
    if lacks := missing(version, features):
        log.warning(
            "a server is older than Longwatch supports",
            server=server,
            version=version,
            supported_from=_newest(features),
            lacks=lacks,
        )


def _newest(features: Features) -> str:
    return "{}.{}".format(*max(features))
