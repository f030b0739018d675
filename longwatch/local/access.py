"""Credentials for the stack, and an environment that points at it instead of the user's own servers."""

import os
import secrets
import site
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

import yaml

from longwatch.kube import Json
from longwatch.local.endpoint import Loopback, wait_until
from longwatch.local.ports import HOST, Ports
from longwatch.process.binaries import user_cache

_USERS_OWN = ("AWS_", "BOTO_", "ETCD_", "HELM_", "KUBE", "LONGWATCH_", "MOTO_", "TEMPORAL_")
_RBAC = "rbac.authorization.k8s.io"


def environment(directory: Path, ports: Ports) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name == "KUBEBUILDER_ASSETS" or not name.startswith(_USERS_OWN)
    }
    unproxied = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), HOST]))
    return inherited | {
        # The Temporal CLI reads presets from HOME whatever else is set. Caches and packages stay shared.
        "HOME": str(directory),
        "XDG_CONFIG_HOME": str(directory / ".config"),
        "XDG_CACHE_HOME": str(user_cache()),
        "PYTHONUSERBASE": site.getuserbase(),
        "KUBECONFIG": str(directory / "kubeconfig"),
        "KUBECACHEDIR": str(directory / "kubectl-cache"),
        "KUBERC": "off",
        "TEMPORAL_ADDRESS": f"{HOST}:{ports['temporal']}",
        "TEMPORAL_CONFIG_FILE": os.devnull,
        "LONGWATCH_UI_URL": ports.url("ui"),
        "AWS_ENDPOINT_URL": ports.url("moto"),
        "AWS_ACCESS_KEY_ID": "local",
        "AWS_SECRET_ACCESS_KEY": "local",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "NO_PROXY": unproxied,
        "no_proxy": unproxied,
    }


def write_private(path: Path, text: str) -> None:
    path.unlink(missing_ok=True)
    path.touch(mode=0o600, exist_ok=False)
    path.write_text(text)


def write_kubeconfig(path: Path, api: Loopback, token: str) -> Path:
    name = "longwatch-local"
    cluster = {"server": f"https://{HOST}:{api.port}", "certificate-authority": str(api.ca_file)}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": {"token": token}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "current-context": name,
    }
    write_private(path, yaml.safe_dump(config))
    return path


def grant(api: Loopback, rules: list[Json], namespaced: Mapping[str, list[Json]], directory: Path) -> Path:
    """Make a service account with these rules, and return its kubeconfig once the API server applies them."""
    name = f"longwatch-local-{secrets.token_hex(4)}"
    accounts = "/api/v1/namespaces/kube-system/serviceaccounts"
    api.call("POST", accounts, {"metadata": {"name": name}})
    for namespace, its_rules in {"": rules, **namespaced}.items():
        _bind(api, name, namespace, its_rules)
    issued = api.call("POST", f"{accounts}/{name}/token", {"spec": {"expirationSeconds": 30 * 24 * 3600}})
    return write_kubeconfig(directory / f"{name}.kubeconfig", api, issued["status"]["token"])


def _bind(api: Loopback, account: str, namespace: str, rules: list[Json]) -> None:
    named, kind = {"metadata": {"name": account}}, "Role" if namespace else "ClusterRole"
    scope = f"/apis/{_RBAC}/v1" + (f"/namespaces/{quote(namespace, safe='')}" if namespace else "")
    api.call("POST", f"{scope}/{kind.lower()}s", {**named, "rules": rules})
    binding = {
        "roleRef": {"apiGroup": _RBAC, "kind": kind, "name": account},
        "subjects": [{"kind": "ServiceAccount", "namespace": "kube-system", "name": account}],
    }
    api.call("POST", f"{scope}/{kind.lower()}bindings", {**named, **binding})
    if rules:
        user = f"system:serviceaccount:kube-system:{account}"
        review = {"spec": {"user": user, **_request_allowed_by(rules[0], namespace)}}
        reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        wait_until(lambda: api.call("POST", reviews, review)["status"]["allowed"], "the new role to apply")


def _request_allowed_by(rule: Json, namespace: str) -> Json:
    verb = rule["verbs"][0]
    if urls := rule.get("nonResourceURLs"):
        return {"nonResourceAttributes": {"verb": verb, "path": urls[0]}}
    resource, _, subresource = rule["resources"][0].partition("/")
    return {
        "resourceAttributes": {
            "verb": verb,
            "namespace": namespace,
            "group": rule["apiGroups"][0],
            "resource": resource,
            "subresource": subresource,
            "name": (rule.get("resourceNames") or [""])[0],
        }
    }
