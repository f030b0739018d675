"""From names on the command line to controllers."""

import os
import sys
from collections.abc import Callable
from importlib import import_module

import longwatch.controllers
from longwatch.cli.options import Command, option
from longwatch.declaration import Controller, check_together
from longwatch.text import explain


def built_in() -> dict[str, Controller]:
    return {name: getattr(longwatch.controllers, name) for name in longwatch.controllers.__all__}


def find_controller(name: str) -> Controller:
    """A built-in's name, or `module:name`. Raises ValueError naming the cause and the fix."""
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
        found += built_in().values() if name == "all" else [find_controller(name)]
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
        help=f"Some of {', '.join(built_in())}; all; or module:name for your own. Separate them with commas.",
        **({"default": default} if default else {"required": True}),
    )


def _import_controller(path: str) -> Controller:
    module_name, _, name = path.partition(":")
    if not all(part.isidentifier() for part in module_name.split(".")) or module_name.endswith(".py"):
        raise ValueError(f"{path!r} must be module:name, such as hello:controller for a file hello.py here")
    # As `python -m` does, so that a module in the current folder is found.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = import_module(module_name)
    except Exception as error:
        hint = (
            "; run from its folder or set PYTHONPATH" if getattr(error, "name", None) == module_name else ""
        )
        raise ValueError(f"cannot import {module_name}: {explain(error)}{hint}") from None
    controller = getattr(module, name, None)
    if not isinstance(controller, Controller):
        found = [key for key, value in vars(module).items() if isinstance(value, Controller)]
        raise ValueError(
            f"{module_name} has no Controller named {name!r}; it has: {', '.join(found) or 'none'}"
        )
    return controller
