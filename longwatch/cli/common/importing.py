"""Importing the user's own code, which the command line names as `module:name`."""

import os
import sys
from importlib import import_module
from types import ModuleType

from longwatch.core.text import explain


def import_named(path: str, example: str) -> tuple[ModuleType, str]:
    """Import the module of `module:name`, and return it with the name. Raises ValueError with the cause.

    `example` is a typical name, for the message.
    """
    module_name, _, name = path.partition(":")
    is_module = all(part.isidentifier() for part in module_name.split("."))
    if not is_module or module_name.endswith(".py") or not name:
        raise ValueError(f"{path!r} must be module:name, such as hello:{example} for a file hello.py here")
    # Like `python -m`, this finds a module in the current folder.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return import_module(module_name), name
    except Exception as error:
        is_missing = getattr(error, "name", None) == module_name
        hint = "; run from its folder or set PYTHONPATH" if is_missing else ""
        raise ValueError(f"cannot import {module_name}: {explain(error)}{hint}") from None
