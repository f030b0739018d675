"""Flags that several commands share. Every flag is also LONGWATCH_<FLAG>."""

import os
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import click

from longwatch.core.keys import check_instance
from longwatch.kube import parse_duration

Command = TypeVar("Command", bound=Callable[..., Any])


def variable_of(flag: str) -> str:
    return "LONGWATCH_" + flag.removeprefix("--").replace("-", "_").upper()


def option(flag: str, *aliases: str, **attributes: Any) -> Callable[[Command], Command]:
    attributes.setdefault("show_default", "default" in attributes)
    return click.option(flag, *aliases, envvar=variable_of(flag), **attributes)


class _NeverEmpty(click.Option):
    """Passes an empty variable on to be refused.

    click would treat it as unset, and the default would then pick another instance or every namespace.
    """

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        return os.environ.get(str(self.envvar))


def combined(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def positive_duration(value: str | timedelta) -> timedelta:
    duration = parse_duration(value) if isinstance(value, str) else value
    if not duration:
        raise ValueError("it must be longer than zero")
    return duration


def some_choices(choices: tuple[str, ...]) -> Callable[[str], tuple[str, ...]]:
    """The type of a flag that takes some of `choices`, with commas between them."""

    def read(text: str) -> tuple[str, ...]:
        chosen = tuple(word.strip() for word in text.split(","))
        if wrong := [word for word in chosen if word not in choices]:
            raise ValueError(f"{wrong[0]!r} is not one of {', '.join(choices)}")
        return chosen

    return read


def _instance(value: str) -> str:
    check_instance(value)
    return value


def _namespaces(value: str | tuple[str, ...]) -> tuple[str, ...]:
    if not isinstance(value, str):
        return value
    names = tuple(dict.fromkeys(name.strip() for name in value.split(",")))
    # This also refuses an empty list, as from an unset shell variable, which must not mean every namespace.
    for name in names:
        if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
            raise ValueError(f"{name!r} is not the name of a namespace")
    return names


def _namespace(value: str) -> str:
    if "," in value:
        raise ValueError(f"{value!r} is not the name of a namespace")
    return _namespaces(value)[0]


def state_namespace_option(default: str) -> Callable[[Command], Command]:
    return option(
        "--state-namespace",
        cls=_NeverEmpty,
        type=_namespace,
        metavar="NAME",
        help=f"Where Leases record suspensions and operations. By default {default}.",
    )


instance_option = option(
    "--instance",
    cls=_NeverEmpty,
    type=_instance,
    metavar="NAME",
    default="longwatch",
    help="The task queue, and the prefix of workflow ids. One per cluster.",
)
namespaces_option = option(
    "--namespaces",
    cls=_NeverEmpty,
    type=_namespaces,
    metavar="A,B",
    help="Limit the instance to these namespaces.",
)
kubeconfig_options = combined(
    option(
        "--kubeconfig", metavar="FILE", help="By default KUBECONFIG, ~/.kube/config or the pod's account."
    ),
    option("--context", metavar="NAME", help="The kubeconfig context. By default the current one."),
)
cluster_options = combined(kubeconfig_options, namespaces_option)
cluster_namespaces_option = option(
    "--cluster-namespaces",
    type=_namespaces,
    metavar="A,B",
    help="Let steps reach the clusters whose ClusterProfiles are in these namespaces. By default none.",
)
provider_file_option = option(
    "--clusterprofile-provider-file",
    metavar="FILE",
    help="The credential plugin of each access provider. Without one, the Secret <name>-kubeconfig is used.",
)
logging_options = combined(
    option("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info"),
    option(
        "--log-encoding",
        type=click.Choice(["auto", "console", "json"]),
        default="auto",
        help="auto is console on a terminal and json elsewhere.",
    ),
)
