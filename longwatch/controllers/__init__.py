"""The built-in controllers, for `LongwatchPlugin`. Each has a page under docs/controllers."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longwatch.controllers.cloudmap import cloudmap
    from longwatch.controllers.clusterprofile import clusterprofile
    from longwatch.controllers.cordon import cordon
    from longwatch.controllers.fleet import fleet
    from longwatch.controllers.intent import intent
    from longwatch.controllers.rollout import rollout
    from longwatch.controllers.skyhook import skyhook
    from longwatch.controllers.surge import surge

__all__ = ["cloudmap", "clusterprofile", "cordon", "fleet", "intent", "rollout", "skyhook", "surge"]


class _BuiltIns(ModuleType):
    """Imports a controller when it is first named."""

    def __getattr__(self, name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{name}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # An import would put a controller's package here, in place of the controller of the same name.
        if not (name in __all__ and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _BuiltIns
