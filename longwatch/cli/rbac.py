"""`longwatch rbac`."""

import re
from collections.abc import Sequence

import click
import yaml

from longwatch.cli.choosing import controllers_option, find_controller, find_controllers
from longwatch.cli.options import instance_option, namespaces_option, option
from longwatch.declaration import Controller, Right
from longwatch.kube import NAMESPACE, Json
from longwatch.rbac import binding, roles, rules, split_cluster_scoped, watcher_rights, worker_rights

_RIGHTS = {"watcher": watcher_rights, "worker": worker_rights}


def _by_given_name(names: str) -> dict[str, Controller]:
    """The chart knows a user's controller only as `module:name`."""
    paths = {find_controller(name): name for name in map(str.strip, names.split(",")) if ":" in name}
    return {paths.get(controller, controller.name): controller for controller in find_controllers(names)}


def _service_account(value: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"([a-z0-9-]{1,63})[:/]([a-z0-9.-]{1,253})", value)):
        raise ValueError(f"{value!r} must be NAMESPACE:NAME, as in longwatch:longwatch-worker")
    return match[1], match[2]


@click.command()
@controllers_option(_by_given_name)
@option(
    "--process",
    type=click.Choice(["run", *_RIGHTS]),
    default="run",
    help="The command that gets the rights. run needs those of both others.",
)
@namespaces_option
@option(
    "--service-account", type=_service_account, metavar="NAMESPACE:NAME", help="Also bind the roles to it."
)
@instance_option
@click.option(
    "--helm-values",
    is_flag=True,
    help="Print values for the Helm chart instead, which picks from them itself.",
)
def rbac(
    controllers: dict[str, Controller],
    process: str,
    namespaces: tuple[str, ...] | None,
    service_account: tuple[str, str] | None,
    instance: str,
    helm_values: bool,
) -> None:
    """Print the least rights that the controllers need. Reads no cluster.

    The roles are named after the instance. With --namespaces each of those gets a Role, and the ClusterRole
    covers only cluster-scoped kinds.

    \b
    longwatch rbac --controllers cordon --service-account ops:longwatch | kubectl apply -f -
    """
    if helm_values:
        declared = {
            name: {half: _by_scope(rights_of([controller])) for half, rights_of in _RIGHTS.items()}
            for name, controller in controllers.items()
        }
        click.echo("# Written by `longwatch rbac --helm-values` from the controllers' declarations.")
        click.echo(_yaml([{"rbac": {"declared": declared}}]), nl=False)
        return
    chosen = list(controllers.values())
    rights = [r for half, rights_of in _RIGHTS.items() if process in (half, "run") for r in rights_of(chosen)]
    objects = roles(instance if process == "run" else f"{instance}-{process}", rights, namespaces or ())
    if service_account:
        objects += [binding(role, *service_account) for role in objects]
    click.echo(_yaml(objects), nl=False)


def _by_scope(rights: Sequence[Right]) -> Json:
    named, unnamed = split_cluster_scoped(rights)
    scopes = {
        "cluster": rules(unnamed),
        # On Namespace objects: by name for a limited instance, and else on all of them.
        "ownNamespaces": rules(named),
        "allNamespaces": rules(right for right in rights if right.kind == NAMESPACE),
        "namespaced": rules(right for right in rights if right.kind.namespaced),
    }
    return {scope: found for scope, found in scopes.items() if found}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Kubernetes' parser reads more as a number or a boolean than this one does, such as `y` and `1e3`.
        ambiguous = data.lower() in ("y", "n") or data[:1].isdigit()
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="'" if ambiguous else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def _yaml(documents: list[Json]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=110)
