"""Turns the server's refusals into typed errors that are safe to log."""

import re

import orjson

from longwatch.kube import errors
from longwatch.kube.kinds import Json
from longwatch.kube.targets import Target

REPLACED = "the object was deleted and created again: its uid differs"
_BY_CODE: dict[int, type[errors.ApiError]] = {
    400: errors.Invalid,
    401: errors.Unauthorized,
    403: errors.Forbidden,
    409: errors.Conflict,
    410: errors.Expired,
    413: errors.Invalid,
    422: errors.Invalid,
}
# A patch that does not decode comes back with the whole patched object quoted.
_ECHO = re.compile(r'(Invalid value: )"(?:\{|map\[)(?:[^"\\]|\\.)*"')
# Messages that are known to quote none of a Secret's data. Any other, such as a webhook's, might.
_SAFE_ABOUT_SECRETS = re.compile(
    r'(secrets|namespaces) "[^"]*" (not found|already exists'
    r"|is forbidden: (User .* cannot \w+ resource|exceeded quota|unable to create new content).*)"
    r"|Operation cannot be fulfilled on .*|Unauthorized"
)
_UNTYPED = re.compile(r"failed to create typed patch object \(.*?\): ")


def refusal(target: Target, code: int, body: bytes) -> errors.ApiError:
    """The error for an HTTP answer, which may come from a proxy and be anything."""
    try:
        status = orjson.loads(body)
    except orjson.JSONDecodeError:
        status = None
    if isinstance(status, dict) and status.get("kind") == "Status":
        return from_status(target, code, status)
    text = body[:200].decode(errors="replace").strip()
    if code == 404 and text == "404 page not found":
        return from_status(target, code, {"reason": "NotFound", "message": text})
    # A 404 from a proxy does not show that the object or its kind is absent, so it is a plain ApiError.
    return _error(_BY_CODE.get(code, errors.ApiError), target, code, "", _message(target, text, []))


def from_status(target: Target, code: int, status: Json) -> errors.ApiError:
    """The error for a Status object."""
    reason = str(status.get("reason") or "")
    details = status["details"] if isinstance(status.get("details"), dict) else {}
    causes = [cause for cause in details.get("causes") or () if isinstance(cause, dict)]
    message = _message(target, str(status.get("message") or ""), causes)
    error = _BY_CODE.get(code, errors.ApiError)
    if code == 404:
        error = errors.NotFound if details.get("name") else errors.KindMissing
    elif code == 500 and _UNTYPED.match(str(status.get("message"))):
        # This is how the server refuses an apply that has an unknown field, or a value of the wrong type.
        error, message = errors.Invalid, _UNTYPED.sub("", message)
    elif code == 409 and reason == "AlreadyExists":
        error = errors.AlreadyExists
    elif code == 422 and target.verb != "create" and any(c.get("field") == "metadata.uid" for c in causes):
        error, message = errors.Conflict, REPLACED
    refused = _error(error, target, code, reason, message)
    if target.subresource == "eviction":
        refused._causes = {str(c.get("reason")): errors.condense(str(c.get("message"))) for c in causes}
    return refused


def _message(target: Target, message: str, causes: list[Json]) -> str:
    if target.sends_secret and not _SAFE_ABOUT_SECRETS.fullmatch(message):
        fields = "".join(f"{cause.get('field')}: {cause.get('reason')}; " for cause in causes)
        message = f"{fields}the server's message is withheld, as it may quote the Secret"
    return errors.condense(_ECHO.sub(r"\1...", message))


def _error(
    error: type[errors.ApiError], target: Target, code: int, reason: str, message: str
) -> errors.ApiError:
    text = f"cannot {target}: {message or 'no reason given'} (HTTP {code})"
    if error is errors.KindMissing:
        text = (
            f"cannot {target}: the server does not serve {target.resource} at {target.kind.version}; "
            "install a CustomResourceDefinition that has it"
        )
    elif error is errors.Unauthorized:
        text = (
            f"cannot {target}: the server refused the credentials (HTTP 401); log in again or renew the token"
        )
    elif error is errors.Forbidden and re.search(r"cannot \w+ resource", message):
        verb = {"apply": "patch", "exec": "get and create"}.get(target.verb, target.verb)
        text += f"; grant {verb} on {target.resource} in a Role or ClusterRole"
    refused = error(text, code, reason, message)
    if isinstance(refused, errors.KindMissing) and target.subresource is None:
        refused.kind = target.kind
    return refused
