"""Works out how to reach the cluster of a ClusterProfile. Neither the profile nor its Secret is trusted."""

import base64
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pydantic
from pydantic import Field

from longwatch.kube.auth.kubeconfig import KubeContext, context_in, is_true
from longwatch.kube.errors import ConfigError
from longwatch.kube.kinds import Json
from longwatch.kube.resources import Model, as_json

_LARGEST_KUBECONFIG = 128 * 1024
_EXTENSIONS = "clusterprofiles.multicluster.x-k8s.io/exec/"
# None of these fields names a file or a program.
_ADDRESS = {"server", "certificate-authority-data", "tls-server-name", "proxy-url", "disable-compression"}
_ADDRESS |= {"insecure-skip-tls-verify", "extensions"}
_INLINE = {"token", "client-certificate-data", "client-key-data", "username", "password", "extensions"}


class _Variable(Model):
    name: str
    value: str = ""


class _Exec(Model):
    api_version: Literal["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"]
    command: str = Field(min_length=1)
    args: list[str] = Field(default_factory=list)
    env: list[_Variable] = Field(default_factory=list)
    provide_cluster_info: bool = False
    install_hint: str = "install it, or correct `command` in the provider file"


class Provider(Model):
    name: str
    exec_config: _Exec
    args_policy: Literal["", "Ignore", "Append"] = Field("", alias="profileSourcedCLIArgsPolicy")
    env_policy: Literal["", "Ignore", "AppendIfNotExists", "Replace"] = Field(
        "", alias="profileSourcedEnvVarsPolicy"
    )


class _ProviderFile(Model):
    providers: list[Provider]


def read_providers(path: str | os.PathLike[str]) -> list[Provider]:
    try:
        # An editor on Windows may have saved it with a byte order mark.
        return _ProviderFile.model_validate_json(Path(path).read_text("utf-8-sig")).providers
    except OSError as error:
        fault = str(error.strerror)
    except UnicodeError:
        fault = "its encoding must be UTF-8"
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        fault = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
    raise ConfigError(f"cannot read the provider file {path}: {fault}")


def from_provider(profile: Json, providers: Sequence[Provider]) -> KubeContext | None:
    """By the first provider of the file that the profile also has, if there is one."""
    status = profile.get("status") or {}
    entries = (*(status.get("credentialProviders") or ()), *(status.get("accessProviders") or ()))
    offered = {entry["name"]: entry.get("cluster") or {} for entry in entries}
    if not (provider := next((each for each in providers if each.name in offered), None)):
        return None
    origin = f"the profile's provider {provider.name!r}"
    cluster = {name: value for name, value in offered[provider.name].items() if name in _ADDRESS and value}
    _check_tls(cluster, origin)
    return KubeContext(origin, cluster, {"exec": _plugin(provider, cluster, origin)}, inherits_proxy=False)


def from_secret(secret: Json) -> KubeContext:
    """By the kubeconfig in the key `value`, as Cluster API writes it. This opens no file."""
    origin = f"Secret {secret['metadata']['namespace']}/{secret['metadata']['name']}"
    if not (content := base64.b64decode((secret.get("data") or {}).get("value") or "")):
        raise ConfigError(f"{origin} has no kubeconfig in its key `value`")
    if len(content) > _LARGEST_KUBECONFIG:
        raise ConfigError(f"the kubeconfig in {origin} is over {_LARGEST_KUBECONFIG // 1024} KiB")
    context = context_in(content, origin)
    for name in sorted(map(str, (context.cluster.keys() - _ADDRESS) | (context.user.keys() - _INLINE))):
        # In a mangled file, a field's name can be a credential.
        field = f"`{name}`" if re.fullmatch(r"[a-z-]{1,30}|tokenFile", name) else "an unknown field"
        raise ConfigError(f"{context.origin} has {field}, but only inline credentials are accepted")
    _check_tls(context.cluster, context.origin)
    if not context.user.keys() & {"token", "client-certificate-data", "username"}:
        raise ConfigError(f"{context.origin} has no token and no client-certificate-data")
    return KubeContext(context.origin, context.cluster, context.user, inherits_proxy=False)


def _check_tls(cluster: Json, origin: str) -> None:
    if is_true(cluster.get("insecure-skip-tls-verify")):
        raise ConfigError(f"{origin} has `insecure-skip-tls-verify`; give certificate-authority-data instead")
    if not str(cluster.get("server", "")).lower().startswith("https://"):
        raise ConfigError(f"the `server` of {origin} must begin with https://")


def _plugin(provider: Provider, cluster: Json, origin: str) -> Json:
    """The provider's plugin, with what its policies let this one profile add."""
    extensions = {each.get("name"): each.get("extension") for each in cluster.get("extensions", ())}
    config = provider.exec_config
    args, env = list(config.args), {each.name: each.value for each in config.env}
    if provider.args_policy == "Append":
        if not isinstance(more := extensions.get(f"{_EXTENSIONS}additional-args") or [], list):
            raise ConfigError(f"the additional-args of {origin} must be a list")
        args += more
    if provider.env_policy in ("AppendIfNotExists", "Replace"):
        if not isinstance(more := extensions.get(f"{_EXTENSIONS}additional-envs") or {}, dict):
            raise ConfigError(f"the additional-envs of {origin} must be a map")
        env = env | more if provider.env_policy == "Replace" else more | env
    return as_json(config) | {"args": args, "env": [{"name": n, "value": v} for n, v in env.items()]}
