"""Finds the controllers that the command line names."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import EntryPoint, EntryPoints, entry_points

from longwatch.cli.common.importing import import_named
from longwatch.cli.common.options import Command, option
from longwatch.core.declaration import Controller, check_together
from longwatch.core.text import explain

# What `all` means. It never grows, so that an upgrade cannot start a controller that nobody asked for.
ALL = ("cloudmap", "clusterprofile", "cordon", "intent", "skyhook", "surge")


@cache
def _entry_points() -> EntryPoints:
    return entry_points(group="longwatch.controllers")


def installed() -> list[str]:
    """The names of the built-ins, and of the controllers that other packages register. It imports none."""
    return sorted(_entry_points().names)


def built_ins() -> dict[str, Controller]:
    """This imports all of them."""
    ours = filter(_is_ours, _entry_points())
    return {point.name: _load(point) for point in sorted(ours, key=lambda point: point.name)}


def is_built_in(name: str) -> bool:
    return any(map(_is_ours, _entry_points().select(name=name)))


def _is_ours(point: EntryPoint) -> bool:
    return point.module.startswith("longwatch.")


def find_controller(name: str) -> Controller:
    """The installed controller with this name, or `module:name`. Raises ValueError if there is none."""
    if ":" in name:
        return _import_controller(name)
    points = list(_entry_points().select(name=name))
    if not points:
        raise ValueError(
            f"unknown controller {name!r}; choose {', '.join(installed())} or your own module:name"
        )
    if len(paths := sorted({point.value for point in points})) > 1:
        raise ValueError(f"several packages register a controller {name!r}; choose {' or '.join(paths)}")
    return _load(points[0])


def split_names(names: str) -> list[str]:
    given = filter(None, map(str.strip, names.split(",")))
    return [each for name in given for each in (ALL if name == "all" else [name])]


def find_controllers(names: str) -> list[Controller]:
    found = list(dict.fromkeys(map(find_controller, split_names(names))))
    check_together(found)
    return found


def controllers_option(
    read: Callable[[str], object] = find_controllers, default: str | None = None
) -> Callable[[Command], Command]:
    return option(
        "--controllers",
        type=read,
        metavar="NAMES",
        help=f"Some of {', '.join(installed())}, or module:name for your own. Separate them with commas. "
        "all means every built-in except rollout and fleet.",
        **({"default": default} if default else {"required": True}),
    )


def _load(point: EntryPoint) -> Controller:
    try:
        controller = point.load()
    except Exception as error:
        raise ValueError(
            f"cannot load the controller {point.name} from {point.value}: {explain(error)}"
        ) from None
    if not isinstance(controller, Controller) or controller.name != point.name:
        raise ValueError(f"the entry point {point.value} must be a Controller whose name is {point.name!r}")
    return controller


def _import_controller(path: str) -> Controller:
    module, name = import_named(path, "controller")
    controller = getattr(module, name, None)
    if not isinstance(controller, Controller):
        found = [key for key, value in vars(module).items() if isinstance(value, Controller)]
        raise ValueError(
            f"{module.__name__} has no Controller named {name!r}; it has: {', '.join(found) or 'none'}"
        )
    return controller
