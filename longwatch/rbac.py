"""The least rights that controllers need, derived from their declarations."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from longwatch.declaration import Controller, Right
from longwatch.kube import NAMESPACE, Json

_GROUP = "rbac.authorization.k8s.io"


def watcher_rights(controllers: Sequence[Controller]) -> list[Right]:
    return [Right(watch.kind, "list watch") for controller in controllers for watch in controller.watches]


def worker_rights(controllers: Sequence[Controller]) -> list[Right]:
    return [right for controller in controllers for right in controller.rights]


def rules(rights: Iterable[Right]) -> list[Json]:
    """One rule for each resource, in a stable order."""
    verbs: dict[tuple[str, str], set[str]] = defaultdict(set)
    for right in rights:
        resource = "/".join(filter(None, (right.kind.plural, right.subresource)))
        verbs[right.kind.group, resource] |= set(right.verbs.split())
    return [
        {"apiGroups": [group], "resources": [resource], "verbs": sorted(verbs[group, resource])}
        for group, resource in sorted(verbs)
    ]


def cluster_rules(rights: Iterable[Right], namespaces: Sequence[str] = ()) -> list[Json]:
    """The ClusterRole's rules: all of them, or for a limited instance those that no Role can give."""
    rights = list(rights)
    # Work carries the uid of kube-system as the identity of its cluster.
    identity = _by_name([Right(NAMESPACE, "get")], ["kube-system"])
    if not namespaces:
        implied = any(r.kind == NAMESPACE and not r.subresource and "get" in r.verbs.split() for r in rights)
        return [*([] if implied else identity), *rules(rights)]
    named, unnamed = split_cluster_scoped(rights)
    return [*identity, *_by_name(named, namespaces), *rules(unnamed)]


def split_cluster_scoped(rights: Iterable[Right]) -> tuple[list[Right], list[Right]]:
    """A limited instance's rights on its own Namespace objects, and those that stay cluster-wide."""
    named: list[Right] = []
    unnamed: list[Right] = []
    for right in rights:
        if right.kind == NAMESPACE:
            for verb in right.verbs.split():
                # RBAC cannot tell the name of an object that is yet to be created.
                (unnamed if verb == "create" else named).append(
                    Right(NAMESPACE, verb, subresource=right.subresource)
                )
            # A limited client answers a plain list of Namespaces with one get for each of its own.
            if "list" in right.verbs.split() and "watch" not in right.verbs.split():
                named.append(Right(NAMESPACE, "get"))
        elif not right.kind.namespaced:
            unnamed.append(right)
    return named, unnamed


def roles(name: str, rights: Sequence[Right], namespaces: Sequence[str] = ()) -> list[Json]:
    """A ClusterRole, and a Role in each of `namespaces`."""
    within = rules(right for right in rights if right.kind.namespaced)
    return [
        _object("ClusterRole", {"name": name}, rules=cluster_rules(rights, namespaces)),
        *(_object("Role", {"name": name, "namespace": each}, rules=within) for each in namespaces if within),
    ]


def binding(role: Json, namespace: str, service_account: str) -> Json:
    return _object(
        f"{role['kind']}Binding",
        role["metadata"],
        roleRef={"apiGroup": _GROUP, "kind": role["kind"], "name": role["metadata"]["name"]},
        subjects=[{"kind": "ServiceAccount", "namespace": namespace, "name": service_account}],
    )


def _by_name(rights: Iterable[Right], names: Sequence[str]) -> list[Json]:
    return [rule | {"resourceNames": list(names)} for rule in rules(rights)]


def _object(kind: str, metadata: Json, **fields: object) -> Json:
    return {"apiVersion": f"{_GROUP}/v1", "kind": kind, "metadata": metadata, **fields}
