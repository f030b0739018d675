"""The least rights that controllers need, derived from their declarations."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from longwatch.core.declaration import Controller, Right, primary_kind
from longwatch.kube import (
    CLUSTER_PROFILE,
    EVENT,
    LEASE,
    NAMESPACE,
    POD,
    POD_DISRUPTION_BUDGET,
    SECRET,
    Json,
    Kind,
)

_GROUP = "rbac.authorization.k8s.io"


def watcher_rights(controllers: Sequence[Controller]) -> list[Right]:
    return [Right(watch.kind, "list watch") for controller in controllers for watch in controller.watches]


def worker_rights(controllers: Sequence[Controller], state_namespace: str = "default") -> list[Right]:
    """The worker's rights, with each `namespace_setting` replaced by the namespace that it holds."""
    return [Right(LEASE, "get list create patch delete", namespace=state_namespace)] + [
        replace(right, namespace=getattr(one.settings, right.namespace_setting), namespace_setting=None)
        if right.namespace_setting
        else right
        for one in controllers
        for right in declared_worker_rights(one)
    ]


def member_rights(cluster_namespaces: Sequence[str]) -> list[Right]:
    """What a worker reads on its own cluster to reach others."""
    return [
        Right(kind, "get", namespace=each)
        for each in cluster_namespaces
        for kind in (CLUSTER_PROFILE, SECRET)
    ]


def declared_worker_rights(controller: Controller) -> list[Right]:
    return [*controller.rights, *_rights_of_operations(controller)]


def unwatched_kinds(controller: Controller) -> list[Kind]:
    """To list or watch Secrets shows their data, so a wait polls them unless the author granted both."""
    granted = {verb for right in controller.rights if right.kind == SECRET for verb in right.verbs.split()}
    return [] if {"list", "watch"} <= granted else [SECRET]


def _rights_of_operations(controller: Controller) -> Iterator[Right]:
    """Operations post Events, and a wait watches whatever its step read."""
    if not controller.operations:
        return
    yield Right(EVENT, "create patch")
    if primary_kind(controller) != SECRET:
        yield Right(primary_kind(controller), "get")
    for right in controller.rights:
        if right.kind != SECRET and {"get", "list"} & set(right.verbs.split()):
            yield replace(right, verbs="list watch", subresource=None)
        elif (right.kind, right.subresource) == (POD, "eviction"):
            # A refused eviction waits for its budget to change.
            yield replace(right, kind=POD_DISRUPTION_BUDGET, verbs="list watch", subresource=None, names=())


def rules(rights: Iterable[Right]) -> list[Json]:
    """One rule for each resource and set of names, in a stable order."""
    verbs: dict[tuple[str, str, tuple[str, ...]], set[str]] = defaultdict(set)
    for right in rights:
        resource = "/".join(filter(None, (right.kind.plural, right.subresource)))
        verbs[right.kind.group, resource, tuple(sorted(right.names))] |= set(right.verbs.split())
    return [
        {"apiGroups": [group], "resources": [resource], "verbs": sorted(granted)}
        | ({"resourceNames": list(names)} if names else {})
        for (group, resource, names), granted in sorted(verbs.items())
    ]


def cluster_rules(rights: Iterable[Right], namespaces: Sequence[str] = ()) -> list[Json]:
    """The ClusterRole's rules. With `namespaces`, those are only the rules that no Role can give."""
    rights = [right for right in rights if not has_own_namespace(right)]
    # Every process reads the uid of kube-system, which identifies its cluster.
    identity = Right(NAMESPACE, "get", names=["kube-system"])
    if not namespaces:
        on_namespaces = (r for r in rights if r.kind == NAMESPACE and not r.subresource and not r.names)
        is_implied = any("get" in right.verbs.split() for right in on_namespaces)
        return [*rules([] if is_implied else [identity]), *rules(rights)]
    on_own_namespaces, cluster_wide = split_cluster_scoped(rights)
    by_name = [rule | {"resourceNames": list(namespaces)} for rule in rules(on_own_namespaces)]
    return [*rules([identity]), *by_name, *rules(cluster_wide)]


def role_rules(rights: Iterable[Right], namespaces: Sequence[str] = ()) -> dict[str, list[Json]]:
    """The rules of each namespace's Role. A right that names its namespace holds only there."""
    by_namespace: dict[str, list[Right]] = defaultdict(list)
    for right in rights:
        if right.kind.namespaced:
            for namespace in [right.namespace] if right.namespace else namespaces:
                by_namespace[namespace].append(right)
    return {namespace: rules(held) for namespace, held in by_namespace.items()}


def has_own_namespace(right: Right) -> bool:
    return bool(right.namespace or right.namespace_setting)


def split_cluster_scoped(rights: Iterable[Right]) -> tuple[list[Right], list[Right]]:
    """With `--namespaces`: the rights on those Namespace objects, and the cluster-wide ones."""
    on_own_namespaces: list[Right] = []
    cluster_wide: list[Right] = []
    for right in rights:
        if right.kind == NAMESPACE and not right.names:
            for verb in right.verbs.split():
                # RBAC cannot limit `create` to names.
                (cluster_wide if verb == "create" else on_own_namespaces).append(replace(right, verbs=verb))
            # The client of such an instance lists Namespaces by getting each of its own.
            if "list" in right.verbs.split() and "watch" not in right.verbs.split():
                on_own_namespaces.append(Right(NAMESPACE, "get"))
        elif not right.kind.namespaced:
            cluster_wide.append(right)
    return on_own_namespaces, cluster_wide


def roles(name: str, rights: Sequence[Right], namespaces: Sequence[str] = ()) -> list[Json]:
    """A ClusterRole, and a Role in each namespace that needs one."""
    return [
        _object("ClusterRole", {"name": name}, rules=cluster_rules(rights, namespaces)),
        *(
            _object("Role", {"name": name, "namespace": namespace}, rules=held)
            for namespace, held in role_rules(rights, namespaces).items()
        ),
    ]


def binding(role: Json, namespace: str, service_account: str) -> Json:
    return _object(
        f"{role['kind']}Binding",
        role["metadata"],
        roleRef={"apiGroup": _GROUP, "kind": role["kind"], "name": role["metadata"]["name"]},
        subjects=[{"kind": "ServiceAccount", "namespace": namespace, "name": service_account}],
    )


def _object(kind: str, metadata: Json, **fields: object) -> Json:
    return {"apiVersion": f"{_GROUP}/v1", "kind": kind, "metadata": metadata, **fields}
