"""What the clusterprofile controller leaves behind. Others read its profiles, so they stay."""

from collections import Counter
from collections.abc import AsyncIterator

from longwatch import Leftover, Settings
from longwatch.controllers.clusterprofile.rules import PROFILE, PROFILE_V1ALPHA2, is_ours
from longwatch.kube import KindMissing, Kube


async def leftovers(kube: Kube, _: Settings) -> AsyncIterator[Leftover]:
    for kind in (PROFILE_V1ALPHA2, PROFILE):
        try:
            profiles = await kube.list(kind)
        except KindMissing:
            continue
        counts = Counter(profile["metadata"]["namespace"] for profile in profiles if is_ours(profile))
        for namespace, count in counts.items():
            yield Leftover(
                f"ClusterProfiles in {namespace} ({count}): their health is no longer updated; "
                "delete them, or let Open Cluster Management take them over"
            )
        return
