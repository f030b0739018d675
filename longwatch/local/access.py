"""Credentials for the stack, and an environment that leads to the stack and to nothing of the user's."""

import os
import secrets
import site
from pathlib import Path

import yaml

from longwatch.kube import Json
from longwatch.local.binaries import user_cache
from longwatch.local.endpoint import Endpoint, wait_until
from longwatch.local.ports import HOST, Ports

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
        # Only another home keeps the Temporal CLI from the user's presets. Caches and packages stay shared.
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


def write_kubeconfig(path: Path, api: Endpoint, token: str) -> Path:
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


def grant(api: Endpoint, rules: list[Json], directory: Path) -> Path:
    """The kubeconfig of a new service account bound to these rules, once the authorizer has seen them."""
    name = f"longwatch-local-{secrets.token_hex(4)}"
    named = {"metadata": {"name": name}}
    accounts = "/api/v1/namespaces/kube-system/serviceaccounts"
    api.call("POST", f"/apis/{_RBAC}/v1/clusterroles", {**named, "rules": rules})
    api.call("POST", accounts, named)
    binding = {
        "roleRef": {"apiGroup": _RBAC, "kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "ServiceAccount", "namespace": "kube-system", "name": name}],
    }
    api.call("POST", f"/apis/{_RBAC}/v1/clusterrolebindings", {**named, **binding})
    if rules:
        review = {
            "spec": {"user": f"system:serviceaccount:kube-system:{name}", **_request_allowed_by(rules[0])}
        }
        reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        wait_until(lambda: api.call("POST", reviews, review)["status"]["allowed"], "the new role to apply")
    issued = api.call("POST", f"{accounts}/{name}/token", {"spec": {"expirationSeconds": 30 * 24 * 3600}})
    return write_kubeconfig(directory / f"{name}.kubeconfig", api, issued["status"]["token"])


def _request_allowed_by(rule: Json) -> Json:
    verb = rule["verbs"][0]
    if urls := rule.get("nonResourceURLs"):
        return {"nonResourceAttributes": {"verb": verb, "path": urls[0]}}
    resource, _, subresource = rule["resources"][0].partition("/")
    return {
        "resourceAttributes": {
            "verb": verb,
            "group": rule["apiGroups"][0],
            "resource": resource,
            "subresource": subresource,
            "name": (rule.get("resourceNames") or [""])[0],
        }
    }
