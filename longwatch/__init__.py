"""Kubernetes controllers that run on Temporal.

The public names are those in `__all__` here and in `longwatch.kube`, `longwatch.controllers` and
`longwatch.testing`. Everything else may change.
"""

from typing import TYPE_CHECKING, Any

from longwatch.core.cache import Cache
from longwatch.core.context import Context
from longwatch.core.declaration import Controller, Right, Watch
from longwatch.core.operations import OperationStates
from longwatch.core.outcomes import Again, Done, Failed, Gone, Outcome, Stalled, StepFailed
from longwatch.core.settings import Settings
from longwatch.workflows.base import KeyWorkflow
from longwatch.workflows.operation import Operation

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
    "Operation",
    "OperationStates",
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
