"""Finds the controllers that the command line names."""

from collections.abc import Callable

import longwatch.controllers
from longwatch.cli.importing import import_named
from longwatch.cli.options import Command, option
from longwatch.core.declaration import Controller, check_together

# What `all` means. It never grows, so that an upgrade cannot start a controller that nobody asked for.
ALL = ("cloudmap", "clusterprofile", "cordon", "intent", "skyhook", "surge")


def built_in() -> dict[str, Controller]:
    return {name: getattr(longwatch.controllers, name) for name in longwatch.controllers.__all__}


def find_controller(name: str) -> Controller:
    """The built-in with this name, or the user's `module:name`. Raises ValueError if there is none."""
    if ":" in name:
        return _import_controller(name)
    if name not in built_in():
        raise ValueError(
            f"unknown controller {name!r}; choose {', '.join(built_in())} or your own module:name"
        )
    return built_in()[name]


def find_controllers(names: str) -> list[Controller]:
    found: list[Controller] = []
    for name in filter(None, map(str.strip, names.split(","))):
        found += map(find_controller, ALL if name == "all" else [name])
    found = list(dict.fromkeys(found))
    check_together(found)
    return found


def controllers_option(
    read: Callable[[str], object] = find_controllers, default: str | None = None
) -> Callable[[Command], Command]:
    return option(
        "--controllers",
        type=read,
        metavar="NAMES",
        help=f"Some of {', '.join(built_in())}, or module:name for your own. Separate them with commas. "
        "all means every built-in except rollout.",
        **({"default": default} if default else {"required": True}),
    )


def _import_controller(path: str) -> Controller:
    module, name = import_named(path, "controller")
    controller = getattr(module, name, None)
    if not isinstance(controller, Controller):
        found = [key for key, value in vars(module).items() if isinstance(value, Controller)]
        raise ValueError(
            f"{module.__name__} has no Controller named {name!r}; it has: {', '.join(found) or 'none'}"
        )
    return controller
