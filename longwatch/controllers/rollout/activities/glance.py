"""The short look that tells a pass whether it needs to list the fleet."""

import asyncio
import hashlib
from collections.abc import Iterable

from longwatch import Context
from longwatch.controllers.rollout.activities.reads import list_if_served, read_rival
from longwatch.controllers.rollout.rules.spec.kinds import FORMS
from longwatch.kube import Json


async def is_unchanged(ctx: Context, seen: str) -> bool:
    """Whether the objects still have this `digest`, and NVIDIA's operator is still away."""
    lists = (list_if_served(ctx.kube, form.kind, metadata_only=True) for form in FORMS.values())
    rival, listed = await asyncio.gather(read_rival(ctx.kube), asyncio.gather(*lists))
    return not rival and seen == digest(obj for found in listed for obj in found or ())


def digest(objects: Iterable[Json]) -> str:
    versions = sorted((obj["metadata"]["uid"], obj["metadata"]["resourceVersion"]) for obj in objects)
    return hashlib.sha256(repr(versions).encode()).hexdigest()[:16]
