"""What the metrics and the log say about requests. Neither holds a credential or a body."""

import logging
import re
from collections.abc import Iterable

import structlog
from prometheus_client import Counter
from yarl import URL

from longwatch.kube.errors import condense
from longwatch.kube.targets import Target

_REQUESTS = Counter("longwatch_kube_requests", "Requests to the API server.", ["verb", "resource", "code"])
# Debug lines go through `logging`, because structlog prints them in a program that has not configured it.
_debug_log = logging.getLogger("longwatch.kube")
_log = structlog.get_logger("longwatch.kube")
# One warning as RFC 7234 writes it: code 299, the sender, and quoted text. A proxy may join several.
_WARNING = re.compile(r'299 \S+ "((?:[^"\\]|\\.)*)"')
_WARNINGS_REMEMBERED = 1000


def record(target: Target, url: URL, code: int | str, seconds: float) -> None:
    """Count one attempt at a request, and log it at debug level."""
    _REQUESTS.labels(target.verb, target.resource, code).inc()
    if _debug_log.isEnabledFor(logging.DEBUG):
        fields = {"verb": target.verb, "path": url.raw_path_qs, "code": code, "seconds": round(seconds, 4)}
        _debug_log.debug("request", extra=fields)


class Warnings:
    """Logs each distinct `Warning` header once. They announce deprecated APIs and ignored fields."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], None] = {}

    def log(self, target: Target, headers: Iterable[str]) -> None:
        for quoted in (found for header in headers for found in _WARNING.findall(header)):
            text = condense(re.sub(r"\\(.)", r"\1", quoted))
            if target.sends_secret:
                text = "its text is withheld, as it may quote the Secret"
            if (target.resource, text) in self._seen:
                continue
            if len(self._seen) == _WARNINGS_REMEMBERED:
                del self._seen[next(iter(self._seen))]
            self._seen[target.resource, text] = None
            _log.warning(
                "the API server sent a warning", verb=target.verb, resource=target.resource, text=text
            )
