import pytest
import yaml

from longwatch.local.definitions import OWN_CRDS, read_crds
from longwatch.local.errors import StackError
from tests.support.suites import read_upstream_crds

# All that decides whether the server takes a value, and what it stores.
CONSTRAINTS = (
    *("type", "format", "default", "nullable", "required", "enum"),
    *("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems", "x-kubernetes-list-map-keys"),
)


def fields(schema, path=""):
    """The constraints of every field, by path."""
    found = {path: {key: schema[key] for key in CONSTRAINTS if key in schema}}
    for key in {"required", "enum"} & schema.keys():
        found[path][key] = set(schema[key])
    children = {f".{name}": child for name, child in schema.get("properties", {}).items()}
    children |= {"[]": schema.get("items"), ".*": schema.get("additionalProperties")}
    for step, child in children.items():
        if isinstance(child, dict):
            found |= fields(child, path + step)
    return found


def identity(crd):
    spec = crd["spec"]
    names = {key: spec["names"].get(key) for key in ("kind", "plural", "shortNames", "categories")}
    versions = [(v["name"], v["served"], v["storage"], v.get("subresources")) for v in spec["versions"]]
    return spec["group"], spec["scope"], names, versions


@pytest.mark.upstream
def test_our_crds_have_the_names_scopes_versions_and_field_types_of_the_upstream_ones(pytestconfig):
    ours, theirs = {c["metadata"]["name"]: c for c in read_crds(OWN_CRDS)}, read_upstream_crds(pytestconfig)
    del ours["fleetrollouts.fleet.longwatch"]  # No other project has this kind.
    assert ours.keys() == theirs.keys() - {"meshes.appmesh.k8s.aws"}
    # Open Cluster Management's copy of this CRD predates v1alpha2, which ours also serves.
    profiles = ours["clusterprofiles.multicluster.x-k8s.io"]["spec"]
    assert profiles["versions"].pop()["name"] == "v1alpha2"
    for name, crd in ours.items():
        assert identity(crd) == identity(theirs[name])
        for versions in zip(crd["spec"]["versions"], theirs[name]["spec"]["versions"], strict=True):
            own, upstream = (fields(version["schema"]["openAPIV3Schema"], name) for version in versions)
            assert own == {path: upstream.get(path) for path in own}


def test_a_folder_may_hold_other_files_and_documents(tmp_path):
    crd = read_crds(OWN_CRDS)[0]
    (tmp_path / "all.yml").write_text(yaml.safe_dump_all([None, {"kind": "Kustomization"}, crd]))
    (tmp_path / "README.md").write_text("{")
    assert read_crds(tmp_path) == [crd]


@pytest.mark.parametrize("text", ["{", "kind: CustomResourceDefinition"])
def test_a_broken_file_is_named(tmp_path, text):
    (tmp_path / "broken.yaml").write_text(text)
    with pytest.raises(StackError, match=r"broken\.yaml"):
        read_crds(tmp_path)
