"""The local stack's error."""

from longwatch.process.errors import Misconfigured


class StackError(Misconfigured):
    """The local stack cannot do what was asked. The message names the cause and, if there is one, the fix."""
