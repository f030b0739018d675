"""The objects by which one stack, the hub, knows another as a member cluster."""

import base64
from collections.abc import Mapping
from pathlib import Path

import yaml

from longwatch.kube import CLUSTER_PROFILE, SECRET, Json, Kind


def inline(kubeconfig: Path) -> str:
    """The kubeconfig with its authority inside it, since one in a Secret may name no file."""
    config = yaml.safe_load(kubeconfig.read_text())
    for cluster in (entry["cluster"] for entry in config["clusters"]):
        if path := cluster.pop("certificate-authority", None):
            cluster["certificate-authority-data"] = base64.b64encode(Path(path).read_bytes()).decode()
    return yaml.safe_dump(config)


def registration(namespace: str, name: str, labels: Mapping[str, str], kubeconfig: Path) -> dict[Kind, Json]:
    """The Secret comes first, so that whoever sees the profile can reach the cluster."""
    secret = {"name": f"{name}-kubeconfig", "namespace": namespace}
    profile = {"name": name, "namespace": namespace, "labels": dict(labels)}
    objects: dict[Kind, Json] = {
        SECRET: {"metadata": secret, "stringData": {"value": inline(kubeconfig)}},
        CLUSTER_PROFILE: {"metadata": profile, "spec": {"clusterManager": {"name": "longwatch-local"}}},
    }
    return {kind: {"apiVersion": kind.api_version, "kind": kind.name, **obj} for kind, obj in objects.items()}
