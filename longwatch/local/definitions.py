"""Reads a folder of CustomResourceDefinitions and installs them."""

from pathlib import Path
from urllib.parse import quote

import yaml

from longwatch.kube import Json
from longwatch.kube.yaml_loader import Loader
from longwatch.local.endpoint import Loopback, wait_until
from longwatch.local.errors import StackError

OWN_CRDS = Path(__file__).with_name("crds")
_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"


def read_crds(folder: Path) -> list[Json]:
    """The CRDs in a folder's YAML and JSON files. Other documents, such as a kustomization, are skipped."""
    if not folder.is_dir():
        raise StackError(f"The folder of CRDs, {folder}, does not exist.")
    crds = []
    for file in sorted(path for path in folder.iterdir() if path.suffix in (".yaml", ".yml", ".json")):
        try:
            documents = list(yaml.load_all(file.read_bytes(), Loader))
        except (OSError, yaml.YAMLError) as error:
            raise StackError(f"Could not read {file}: {error}") from None
        for document in documents:
            match document:
                case {"kind": "CustomResourceDefinition", "metadata": {"name": str()}}:
                    crds.append(document)
                case {"kind": "CustomResourceDefinition"}:
                    raise StackError(f"A CRD in {file} has no metadata.name.")
    return crds


def install_crds(api: Loopback, crds: list[Json]) -> None:
    """Apply the CRDs, and wait until discovery lists them, since the garbage collector reads it."""
    for crd in crds:
        name = quote(crd["metadata"]["name"], safe="")
        path = f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}?fieldManager=longwatch-local"
        api.call("PATCH", f"{path}&force=true", crd, content_type="application/apply-patch+yaml")

    def discovered() -> set[str]:
        return {
            f"{resource['resource']}.{group['metadata']['name']}"
            for group in api.call("GET", "/apis", accept=_DISCOVERY)["items"]
            for version in group["versions"]
            for resource in version.get("resources", [])
        }

    served = {crd["metadata"]["name"] for crd in crds if any(v["served"] for v in crd["spec"]["versions"])}
    wait_until(lambda: served <= discovered(), "the API server to serve the CRDs")
