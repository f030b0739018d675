"""Why a process cannot do its work. The command line prints these as one line."""

from importlib.util import find_spec


class Misconfigured(Exception):
    """Waiting will not help. The message names the cause and the fix."""


class NotUp(Exception):
    """A server is not answering, and may do so later."""


def require_extra(purpose: str, *modules: str, otherwise: str = "") -> None:
    """Raise an error that says what to install, if any of these modules of the `local` extra is missing."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise Misconfigured(
            f"{purpose} needs Longwatch's `local` extra (no module {', '.join(missing)}). "
            f"Run `pip install '.[local]'` in the Longwatch checkout. {otherwise}".strip()
        )
