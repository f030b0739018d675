"""Finds the cluster and the user as kubectl does.

The `kubernetes` library's loader lets the last file's current-context win, and reads KUBECONFIG when it is
imported. It could pick another cluster than kubectl does, so the files are read here.
"""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import orjson
import yaml

from longwatch.kube.errors import ConfigError
from longwatch.kube.kinds import Json
from longwatch.kube.yaml_loader import Excessive, Loader

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_PATHS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_TEXTS = (
    *_PATHS,
    "certificate-authority-data",
    "client-certificate-data",
    "client-key-data",
    "token",
    "username",
    "password",
    "server",
    "proxy-url",
    "tls-server-name",
    "as",
    "as-uid",
    "cluster",
    "user",
    "namespace",
)
_SHAPES = dict.fromkeys(_TEXTS, str) | {
    "exec": dict,
    "auth-provider": dict,
    "as-groups": list,
    "as-user-extra": dict,
    "extensions": list,
}


@dataclass(frozen=True)
class KubeContext:
    """A kubeconfig's `cluster` and `user` entries, with absolute paths. `origin` names them in errors."""

    origin: str
    cluster: Json = field(repr=False)
    user: Json = field(repr=False)
    namespace: str = "default"
    # Where the user is defined, for an auth-provider to save its tokens.
    user_file: Path | None = None
    user_name: str = ""
    # Whether HTTPS_PROXY applies where the cluster has no proxy-url.
    inherits_proxy: bool = True


class _TextLoader(Loader):
    """Leaves scalars as text, so that a context named `no` or `2024-01-01` keeps its name."""


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def is_true(value: object) -> bool:
    return str(value).lower() in ("true", "yes", "y", "on")


def load_context(kubeconfig: str | os.PathLike[str] | None, context: str | None) -> KubeContext:
    """Use the given file, else those in KUBECONFIG, else ~/.kube/config, else the pod's service account."""
    listed = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    if kubeconfig:
        paths = [Path(os.path.expanduser(kubeconfig))]
    else:
        paths = [Path(part) for part in listed.split(os.pathsep) if part and os.path.exists(part)]
    files = [(path, _read(path)) for path in paths]
    name = context or next((str(f["current-context"]) for _, f in files if f.get("current-context")), "")
    contexts, clusters, users = (_merged(files, section) for section in ("context", "cluster", "user"))
    # To kubectl, a name that is left out is the empty name, so unnamed entries refer to each other.
    if "" in clusters:
        contexts.setdefault("", {})
    if not name and name not in contexts and not kubeconfig and (in_cluster := _in_cluster()):
        return in_cluster
    if not files:
        raise ConfigError(
            f"no kubeconfig at {listed}, and no service account: set KUBECONFIG or pass --kubeconfig"
        )

    where = "kubeconfig " + os.pathsep.join(map(str, paths))
    if name not in contexts:
        fault = f"has no context {name!r}" if name else "sets no current-context"
        names = ", ".join(sorted(filter(None, contexts)))
        fix = f"pass --context with one of {names}" if names else "it defines none by name, so add one"
        raise ConfigError(f"{where} {fault}: {fix}")
    chosen = _chosen(name, contexts[name], clusters, users, where)
    user_file = next(
        (file[0].resolve() for file in files if chosen.user_name in _merged([file], "user")), None
    )
    return replace(chosen, user_file=user_file)


def context_in(content: bytes, source: str) -> KubeContext:
    """The current context of a kubeconfig that is not a file."""
    document = _document(content, source)
    contexts, clusters, users = (
        _merged([(source, document)], each) for each in ("context", "cluster", "user")
    )
    if (name := str(document.get("current-context") or "")) not in contexts:
        raise ConfigError(f"kubeconfig {source} needs a current-context that is one of its contexts")
    return _chosen(name, contexts[name], clusters, users, source)


def _chosen(name: str, context: Json, clusters: Json, users: Json, where: str) -> KubeContext:
    origin = f"context {name!r} of {where}" if name else f"the unnamed context of {where}"
    cluster, user = context.get("cluster", ""), context.get("user", "")
    if cluster not in clusters:
        raise ConfigError(
            f"{origin} names cluster {cluster!r}, which is not defined: add it under `clusters`"
        )
    if user and user not in users:
        raise ConfigError(f"{origin} names user {user!r}, who is not defined: add it under `users`")
    namespace = context.get("namespace", "default")
    return KubeContext(origin, clusters[cluster], users.get(user, {}), namespace, user_name=user)


def read_user(path: Path, name: str) -> Json:
    """A user's entry as it is now. Empty if it has gone, or came from a pipe, which can be read only once."""
    return _merged([(path, _read(path))], "user").get(name, {}) if os.path.isfile(path) else {}


def update_auth_provider(path: Path, user: str, settings: dict[str, str]) -> None:
    """Save settings in a user's auth-provider. As with kubectl, the file loses its comments."""
    # kubectl does not write while this file exists. Renaming it means that no reader sees half a kubeconfig.
    lock = Path(f"{path}.lock")
    try:
        with open(lock, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as new:
            try:
                # Opening it for writing respects a file that was made read-only.
                with path.open("r+b") as old:
                    new.write(_with_settings(old.read(), user, settings))
                    owner = os.fstat(old.fileno())
                new.flush()
                os.fsync(new.fileno())
                os.chown(lock, owner.st_uid, owner.st_gid)
                shutil.copymode(path, lock)
                lock.replace(path)
            except BaseException:
                lock.unlink()
                raise
    except OSError as error:
        raise ConfigError(f"cannot write kubeconfig {path}: {error}") from None
    except (yaml.YAMLError, ValueError, LookupError):
        raise ConfigError(f"cannot write kubeconfig {path}: it has changed, or is not valid YAML") from None


def _with_settings(content: bytes, user: str, settings: dict[str, str]) -> bytes:
    """Edits nodes and not values, so that every other scalar keeps its spelling, and JSON stays JSON."""

    def fields(node: Any) -> dict[str, Any]:
        yaml.constructor.SafeConstructor().flatten_mapping(node)
        return {key.value: value for key, value in node.value}

    def text(value: str) -> yaml.ScalarNode:
        return yaml.ScalarNode("tag:yaml.org,2002:str", value, style='"')

    documents = list(yaml.compose_all(content, Loader))
    entries = map(fields, fields(documents[0])["users"].value)
    [entry] = [each for each in entries if each.get("name", text("")).value == user]
    config = fields(fields(entry["user"])["auth-provider"])["config"]
    config.value = [pair for pair in config.value if pair[0].value not in settings]
    config.value += [(text(key), text(value)) for key, value in settings.items()]
    return yaml.serialize_all(documents, width=2**30, allow_unicode=True, encoding="utf-8")


def _in_cluster() -> KubeContext | None:
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT")
    if not host or not port or not os.path.exists(SERVICE_ACCOUNT / "token"):
        return None
    cluster = {
        "server": f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        "certificate-authority": str(SERVICE_ACCOUNT / "ca.crt"),
        "disable-compression": True,
    }
    user, own = {"tokenFile": str(SERVICE_ACCOUNT / "token")}, SERVICE_ACCOUNT / "namespace"
    namespace = own.read_text().strip() if own.exists() else "default"
    return KubeContext("the pod's service account", cluster, user, namespace)


def _read(path: Path) -> Json:
    try:
        content = path.read_bytes()
    except OSError as error:
        fix = "give --kubeconfig one readable file, or list several in KUBECONFIG"
        raise ConfigError(f"cannot read kubeconfig {path}: {error.strerror}; {fix}") from None
    return _document(content, path)


def _document(content: bytes, path: Path | str) -> Json:
    try:
        document = _decode(content)
    except Excessive as error:
        raise ConfigError(f"cannot read kubeconfig {path}: {error}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The parser's own message quotes the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        place = (
            f"line {mark.line + 1}, column {mark.column + 1}" if mark else "its encoding, which must be UTF-8"
        )
        raise ConfigError(f"kubeconfig {path} is not valid YAML or JSON: check {place}") from None
    if document is None:
        return {}
    if not isinstance(document, dict) or document.get("kind") not in (None, "", "Config"):
        raise ConfigError(
            f"{path} is not a kubeconfig: it must be of kind Config, with clusters and contexts"
        )
    return document


def _decode(content: bytes) -> Any:
    try:
        # libyaml refuses some valid JSON, such as an escaped surrogate pair.
        return orjson.loads(content.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError:
        return next(yaml.load_all(content, _TextLoader), None)


def _merged(files: Sequence[tuple[Path | str, Json]], section: str) -> dict[str, Json]:
    """The entries of a section, by name. The first file to define a name wins, with no merging."""
    merged: dict[str, Json] = {}
    for path, document in files:
        entries = document.get(f"{section}s") or []
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise ConfigError(f"kubeconfig {path}: `{section}s` must be a list of entries with a name")
        names = [str(entry.get("name") or "") for entry in entries]
        for name, entry in zip(names, entries, strict=True):
            if names.count(name) > 1:
                raise ConfigError(f"kubeconfig {path} defines {section} {name!r} twice: remove one")
            merged.setdefault(name, _checked(entry.get(section) or {}, path, f"{section} {name!r}"))
    return merged


def _checked(entry: object, path: Path | str, what: str) -> Json:
    if not isinstance(entry, dict):
        raise ConfigError(f"kubeconfig {path}: {what} must be a map")
    entry = {key: value for key, value in entry.items() if value not in (None, "")}
    for key, shape in _SHAPES.items():
        if key in entry and not isinstance(entry[key], shape):
            expected = {str: "text", dict: "a map", list: "a list"}[shape]
            raise ConfigError(f"kubeconfig {path}: `{key}` of {what} must be {expected}")
    folder = os.path.dirname(os.path.abspath(path))
    entry |= {key: os.path.join(folder, entry[key]) for key in _PATHS if key in entry}
    command = str(entry.get("exec", {}).get("command") or "")
    if os.sep in command:
        entry["exec"] = {**entry["exec"], "command": os.path.join(folder, command)}
    return entry
