"""Kubernetes controllers that run on Temporal.

The public names are those in `__all__` here and in `longwatch.kube`, `longwatch.controllers` and
`longwatch.testing`. Everything else may change.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longwatch.core.cache import Cache
    from longwatch.core.context import Context
    from longwatch.core.declaration import Controller, Leftover, Right, Watch
    from longwatch.core.outcomes import Again, Done, Failed, Gone, Outcome, Stalled, StepFailed
    from longwatch.core.settings import Settings
    from longwatch.core.wire.operations import OperationStates
    from longwatch.worker import LongwatchPlugin
    from longwatch.workflows.key.workflow import KeyWorkflow
    from longwatch.workflows.operation.workflow import Operation

__all__ = [
    "Again",
    "Cache",
    "Context",
    "Controller",
    "Done",
    "Failed",
    "Gone",
    "KeyWorkflow",
    "Leftover",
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


# Each is imported on first use, so that `longwatch --help` loads neither Temporal nor pydantic.
_MODULES = {
    "Cache": "core.cache",
    "Context": "core.context",
    **dict.fromkeys(("Controller", "Leftover", "Right", "Watch"), "core.declaration"),
    **dict.fromkeys(("Again", "Done", "Failed", "Gone", "Outcome", "Stalled", "StepFailed"), "core.outcomes"),
    "Settings": "core.settings",
    "OperationStates": "core.wire.operations",
    "LongwatchPlugin": "worker",
    "KeyWorkflow": "workflows.key.workflow",
    "Operation": "workflows.operation.workflow",
}

# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'longwatch' has no attribute {name!r}")
        # Unlike importlib, this goes through the workflow sandbox's hook, which passes Longwatch through.
        globals()[name] = getattr(__import__(f"longwatch.{_MODULES[name]}", fromlist=[name]), name)
        return globals()[name]
