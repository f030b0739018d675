"""The client's errors. Each one's text is a single line, with no credential and no request body."""

from longwatch.kube.kinds import Kind


def condense(text: str, limit: int = 600) -> str:
    """Make a server's or a program's message one printable line of at most `limit` characters."""
    words = " ".join("".join(c if c.isprintable() else " " for c in text[: limit * 4]).split())
    return words if len(words) <= limit else words[: limit - 3] + "..."


class KubeError(Exception):
    """The base of every error that the client raises."""

    cluster = ""  # The name that was given to `ctx.cluster`, if the error comes from such a client.

    def __init__(self, text: str) -> None:
        super().__init__(condense(text, 1000))


class ConfigError(KubeError):
    """The kubeconfig is missing or unusable, or its credentials could not be obtained."""


class Unreachable(KubeError):
    """No complete answer arrived. If the request was a write, the server may or may not have made it."""


class Unreadable(KubeError):
    """An answer is not what was asked for, or an object does not fit its model."""


class InvalidName(KubeError):
    """A name or namespace cannot be part of a URL path. Nothing was sent."""


class OutOfScope(KubeError):
    """The request is for a namespace that the client was not given. Nothing was sent."""


class ApiError(KubeError):
    """The server refused. `status` is the HTTP code; `reason` and `message` are the server's."""

    def __init__(self, text: str, status: int = 0, reason: str = "", message: str = "") -> None:
        super().__init__(text)
        self.status = status
        self.reason = reason
        self.message = message
        self._causes: dict[str, str] = {}  # The messages of `details.causes`, by their reason.


class NotFound(ApiError):
    """The object, or the namespace to create it in, does not exist."""


class KindMissing(ApiError):
    """The server does not serve the kind or subresource. This says nothing about the object."""

    kind: Kind | None = None  # The kind that is not served, or None if only a subresource is missing.


class Conflict(ApiError):
    """The object is no longer the one that was read."""


class AlreadyExists(Conflict):
    """The name is taken."""


class Expired(ApiError):
    """The server no longer has the resource version that was asked for."""


class Invalid(ApiError):
    """The request or the object is malformed, so sending it again will not help."""


class Forbidden(ApiError):
    """RBAC or admission refused the request."""


class Unauthorized(ApiError):
    """The server does not accept the credentials, even after a refresh."""
