"""The least rights that controllers need, derived from their declarations."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from longwatch.declaration import Controller, Right
from longwatch.kube import Json

# Work carries the uid of kube-system as the identity of its cluster.
_IDENTITY = {
    "apiGroups": [""],
    "resources": ["namespaces"],
    "resourceNames": ["kube-system"],
    "verbs": ["get"],
}


def watcher_rights(controllers: Sequence[Controller]) -> list[Right]:
    return [Right(watch.kind, "list watch") for controller in controllers for watch in controller.watches]


def worker_rights(controllers: Sequence[Controller]) -> list[Right]:
    return [right for controller in controllers for right in controller.rights]


def cluster_rules(rights: Iterable[Right]) -> list[Json]:
    verbs: dict[tuple[str, str], set[str]] = defaultdict(set)
    for right in rights:
        resource = "/".join(filter(None, (right.kind.plural, right.subresource)))
        verbs[right.kind.group, resource] |= set(right.verbs.split())
    rules = [
        {"apiGroups": [group], "resources": [resource], "verbs": sorted(verbs[group, resource])}
        for group, resource in sorted(verbs)
    ]
    return rules if "get" in verbs.get(("", "namespaces"), ()) else [_IDENTITY, *rules]
