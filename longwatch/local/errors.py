"""The local stack's error, and the check for its optional packages."""

from importlib.util import find_spec


class StackError(Exception):
    """The local stack cannot do what was asked. The message names the cause and, if there is one, the fix."""


def require_extra(purpose: str, *modules: str, otherwise: str = "") -> None:
    """Raise an error that says what to install, if any of these modules of the `local` extra is missing."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise StackError(
            f"{purpose} needs Longwatch's `local` extra (no module {', '.join(missing)}). "
            f"Run `pip install '.[local]'` in the Longwatch checkout. {otherwise}".strip()
        )
