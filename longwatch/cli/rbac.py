"""`longwatch rbac`, which prints the roles that controllers need."""

import re
from collections.abc import Sequence

import click

from longwatch.cli.common.controllers import controllers_option, find_controller, find_controllers
from longwatch.cli.common.options import (
    cluster_namespaces_option,
    instance_option,
    namespaces_option,
    option,
    state_namespace_option,
)
from longwatch.cli.common.output import manifest_yaml
from longwatch.cli.common.setting_flags import WithSettings, configured, flag_of
from longwatch.core.declaration import Controller, Right
from longwatch.core.rbac import (
    binding,
    declared_worker_rights,
    has_own_namespace,
    member_rights,
    roles,
    rules,
    split_cluster_scoped,
    watcher_rights,
    worker_rights,
)
from longwatch.kube import NAMESPACE, Json


def _by_given_name(names: str) -> dict[str, Controller]:
    """The controllers by the names that the chart's values use, which is `module:name` for a user's."""
    paths = {find_controller(name): name for name in map(str.strip, names.split(",")) if ":" in name}
    return {paths.get(controller, controller.name): controller for controller in find_controllers(names)}


def _service_account(value: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"([a-z0-9-]{1,63})[:/]([a-z0-9.-]{1,253})", value)):
        raise ValueError(f"{value!r} must be NAMESPACE:NAME, as in longwatch:longwatch-worker")
    return match[1], match[2]


@click.command(cls=WithSettings)
@controllers_option(_by_given_name)
@option(
    "--process",
    type=click.Choice(["run", "watcher", "worker"]),
    default="run",
    help="The command that gets the rights. run needs those of the watcher and the worker.",
)
@namespaces_option
@option(
    "--service-account", type=_service_account, metavar="NAMESPACE:NAME", help="Also bind the roles to it."
)
@state_namespace_option("the service account's namespace, or else `default`")
@cluster_namespaces_option
@instance_option
@click.option(
    "--helm-values",
    is_flag=True,
    help="Print the rights as values for the Helm chart instead.",
)
def rbac(
    controllers: dict[str, Controller],
    process: str,
    namespaces: tuple[str, ...] | None,
    service_account: tuple[str, str] | None,
    state_namespace: str | None,
    cluster_namespaces: tuple[str, ...] | None,
    instance: str,
    helm_values: bool,
) -> None:
    """Print the least rights that the controllers need. Reads no cluster.

    The roles are named after the instance. With --namespaces, each of those namespaces gets a Role, and the
    ClusterRole covers only cluster-scoped kinds. A right that holds in one namespace gets a Role there, so
    pass any setting that names such a namespace, such as --rollout-namespace.

    \b
    longwatch rbac --controllers cordon --service-account ops:longwatch | kubectl apply -f -
    """
    chosen = configured(list(controllers.values()), to_run=False)
    if helm_values:
        declared = {
            name: {
                "watcher": _by_scope(one, watcher_rights([one])),
                "worker": _by_scope(one, declared_worker_rights(one)),
            }
            for name, one in zip(controllers, chosen, strict=True)
        }
        click.echo("# Written by `longwatch rbac --helm-values` from the controllers' declarations.")
        click.echo(manifest_yaml([{"rbac": {"declared": declared}}]), nl=False)
        return
    state_namespace = state_namespace or (service_account[0] if service_account else "default")
    rights = [
        *(watcher_rights(chosen) if process != "worker" else ()),
        *(worker_rights(chosen, state_namespace) if process != "watcher" else ()),
        *(member_rights(cluster_namespaces or ()) if process != "watcher" else ()),
    ]
    objects = roles(instance if process == "run" else f"{instance}-{process}", rights, namespaces or ())
    if service_account:
        objects += [binding(role, *service_account) for role in objects]
    click.echo(manifest_yaml(objects), nl=False)


def _by_scope(controller: Controller, rights: Sequence[Right]) -> Json:
    """The rules in groups, from which the chart builds its roles once it knows the namespaces and flags."""
    on_own_namespaces, cluster_wide = split_cluster_scoped(rights)
    places = dict.fromkeys((r.namespace, r.namespace_setting) for r in rights if has_own_namespace(r))
    scopes = {
        "cluster": rules(cluster_wide),
        # The rights on Namespace objects: the first for an instance with --namespaces, the second without.
        "ownNamespaces": rules(on_own_namespaces),
        "allNamespaces": rules(right for right in rights if right.kind == NAMESPACE),
        "namespaced": rules(r for r in rights if r.kind.namespaced and not has_own_namespace(r)),
        "inOneNamespace": [
            {
                "namespace": getattr(controller.settings, setting) if setting else namespace,
                **({"flag": flag_of(setting).removeprefix("--")} if setting else {}),
                "rules": rules(
                    r for r in rights if (r.namespace, r.namespace_setting) == (namespace, setting)
                ),
            }
            for namespace, setting in places
        ],
    }
    return {scope: found for scope, found in scopes.items() if found}
