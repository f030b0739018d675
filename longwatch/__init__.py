"""Kubernetes controllers that run on Temporal.

The public names are those in `__all__` here and in `longwatch.kube`, `longwatch.controllers` and
`longwatch.testing`. Everything else may change.
"""

from typing import TYPE_CHECKING, Any

from longwatch.activities.context import Context
from longwatch.declaration import Controller, Right, Watch
from longwatch.outcomes import Again, Done, Failed, Gone, Outcome, Stalled
from longwatch.settings import Settings
from longwatch.watching.store import Cache
from longwatch.workflows.base import KeyWorkflow
from longwatch.workflows.passes import StepFailed

if TYPE_CHECKING:
    from longwatch.worker import LongwatchPlugin

__all__ = [
    "Again",
    "Cache",
    "Context",
    "Controller",
    "Done",
    "Failed",
    "Gone",
    "KeyWorkflow",
    "LongwatchPlugin",
    "Outcome",
    "Right",
    "Settings",
    "Stalled",
    "StepFailed",
    "Watch",
]


def __getattr__(name: str) -> Any:
    # Importing it up front would make `python -m longwatch.worker` run that module twice.
    if name == "LongwatchPlugin":
        from longwatch.worker import LongwatchPlugin

        return LongwatchPlugin
    raise AttributeError(f"module 'longwatch' has no attribute {name!r}")
