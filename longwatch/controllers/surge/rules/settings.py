"""The surge controller's settings, and which namespaces take part."""

import re

from pydantic import Field, field_validator

from longwatch.controllers.eviction import ENABLE, DrainSettings, read_switch
from longwatch.controllers.surge.rules.sizing import read_override, share
from longwatch.kube import Json


class SurgeSettings(DrainSettings):
    surge_namespaces: tuple[str, ...] = Field(
        default=(), description="Namespaces that opt in without the annotation. Separate them with commas."
    )
    zero_surge_override: str = Field(
        default="", description="The maxSurge, such as 1 or 25%, for a Deployment that allows none."
    )
    surge_enabled_by_default: bool = Field(
        default=False, description="Serve every namespace that does not opt out."
    )
    surge_create_budgets: bool = Field(
        default=False,
        description="Create a PodDisruptionBudget for each Deployment that has none and allows no "
        "unavailable pod, and delete the generated ones that are no longer wanted.",
    )

    @field_validator("surge_namespaces")
    @classmethod
    def _are_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
                raise ValueError(f"{name!r:.80} is not the name of a namespace")
        return names

    @field_validator("zero_surge_override")
    @classmethod
    def _is_amount(cls, text: str) -> str:
        share(read_override(text), 1)
        return text


def is_enabled(namespace: Json | None, settings: SurgeSettings) -> bool | None:
    """True if the namespace opts in, False if it opts out, and None if it does neither.

    Raises ValueError if its annotation is neither true nor false.
    """
    if not namespace:
        return None
    annotated = read_switch(namespace, ENABLE)
    by_flag = settings.surge_enabled_by_default or namespace["metadata"]["name"] in settings.surge_namespaces
    return True if annotated is None and by_flag else annotated


def opts_in(namespace: Json | None, settings: SurgeSettings) -> bool:
    """Like `is_enabled`, for callers that leave it to the plan to report a malformed annotation."""
    try:
        return bool(is_enabled(namespace, settings))
    except ValueError:
        return False


def creates_budgets(namespace: Json | None, settings: SurgeSettings) -> bool:
    return settings.surge_create_budgets and opts_in(namespace, settings)
