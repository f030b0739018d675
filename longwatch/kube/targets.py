"""The verb and object of a request. This is the only place where names are put into a URL."""

import re
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import quote

from longwatch.kube.errors import InvalidName
from longwatch.kube.kinds import Kind

_PLAIN = re.compile(r"[A-Za-z0-9][-A-Za-z0-9._]{0,252}")
# RBAC names are not DNS names and have no limit of their own; this one keeps URLs within proxies' limits.
_LONGEST = 1024


@dataclass(frozen=True, slots=True)
class Target:
    verb: str
    kind: Kind
    namespace: str | None = None
    name: str | None = None
    subresource: str | None = None

    @property
    def resource(self) -> str:
        """The resource as RBAC messages spell it: `deployments.apps/scale`."""
        group = self.kind.group
        return _joined("/", _joined(".", self.kind.plural, group), self.subresource)

    @property
    def sends_secret(self) -> bool:
        """Whether the request carries a Secret's data, which the server's answer could quote."""
        return self.resource == "secrets" and self.verb in ("create", "update", "patch", "apply")

    def path(self) -> str:
        """The escaped URL path. Raises InvalidName for a name that would address something else."""
        path = _root(self.kind.api_version)
        if self.namespace is not None:
            path += "/namespaces/" + _segment(self.namespace, "namespace")
        path += "/" + _segment(self.kind.plural, "plural")
        if self.verb in ("list", "watch") or (self.verb == "create" and self.subresource is None):
            return path
        path += "/" + _segment(self.name, "name")
        return path if self.subresource is None else f"{path}/{_segment(self.subresource, 'subresource')}"

    def __str__(self) -> str:
        where = (
            _joined("/", self.namespace, self.name)
            if self.name
            else self.namespace and f"in {self.namespace}"
        )
        return _joined(" ", self.verb, "in pod" if self.verb == "exec" else self.resource, where)


class VersionTarget(Target):
    """The request for `/version`, which is not about an object."""

    def __init__(self) -> None:
        super().__init__("get", Kind("v1", "Version", "version", namespaced=False))

    def path(self) -> str:
        return "/version"


class DiscoveryTarget(Target):
    """The request for a group's versions, or with a version for its resources."""

    def __init__(self, group: str, version: str = "") -> None:
        super().__init__("get", Kind(f"{group}/{version}".lstrip("/"), "APIGroup", "apis", namespaced=False))

    def path(self) -> str:
        kind = self.kind
        return _root(kind.api_version) if kind.version else "/apis/" + _segment(kind.group, "API group")


def _joined(separator: str, *parts: str | None) -> str:
    return separator.join(filter(None, parts))


@lru_cache(maxsize=256)
def _root(api_version: str) -> str:
    group, slash, version = api_version.rpartition("/")
    root = "/apis/" + _segment(group, "API group") if slash else "/api"
    return f"{root}/{_segment(version, 'API version')}"


def _segment(text: object, what: str) -> str:
    if not isinstance(text, str) or not text:
        raise InvalidName(f"a {what} is needed, not {text!r:.80}")
    if _PLAIN.fullmatch(text):
        return text
    if text in (".", "..") or "/" in text or "%" in text or not text.isprintable() or len(text) > _LONGEST:
        raise InvalidName(
            f"{text!r:.80} is no legal {what}: it must be at most {_LONGEST} printable characters "
            "without '/' or '%', and not '.' or '..'"
        )
    return quote(text, safe="")
