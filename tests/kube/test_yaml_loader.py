"""Every reader of users' YAML limits what aliases repeat."""

import io

import pytest
import yaml

from longwatch.cli import main
from longwatch.cli.rollout.manifests import read_manifests
from longwatch.kube import ConfigError
from longwatch.kube.auth.kubeconfig import load_context
from longwatch.local.definitions import read_crds
from longwatch.local.errors import StackError
from longwatch.local.kubelet.rules import read_rules

HEAD = "apiVersion: nodewright.nvidia.com/v1alpha1\nkind: NodeWright\nmetadata: {name: a}\n"


def nested(first, around):
    """Anchors nine wide and nine deep. The last is `a9`."""
    levels = (f"a{n}: &a{n} {around % ', '.join([f'*a{n - 1}'] * 9)}\n" for n in range(1, 10))
    return f"a0: &a0 {first}\n{''.join(levels)}"


BOMBS = {
    "items": nested("null", "{kind: List, items: [%s]}") + "kind: List\nitems: [*a9]\n",
    "a value": nested("x", "[%s]") + HEAD + "spec: {nodeSelectors: {matchLabels: {a: *a9}}}\n",
    "merges": nested("{a: b}", "{<<: [%s]}"),
    "a long text": f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 1000}]\n",
    "a cycle": HEAD + "spec: &a {a: *a}\n",
}
each_bomb = pytest.mark.parametrize("text", BOMBS.values(), ids=BOMBS)


@each_bomb
@pytest.mark.promise(name="bad-input")
def test_preview_refuses_excessive_aliasing_in_one_line(tmp_path, capsys, text):
    (tmp_path / "bomb.yaml").write_text(text)
    with pytest.raises(SystemExit, match="1"):
        main(["rollout", "preview", f"-f{tmp_path}/bomb.yaml", f"--kubeconfig={tmp_path}/absent"])
    [line] = capsys.readouterr().err.splitlines()
    assert "excessive aliasing at line" in line


@each_bomb
def test_so_do_the_readers_of_kubeconfigs_crds_and_pod_rules(tmp_path, text):
    (tmp_path / "bomb.yaml").write_text(text)
    with pytest.raises(ConfigError, match="excessive aliasing at line"):
        load_context(tmp_path / "bomb.yaml", None)
    with pytest.raises(StackError, match=r"bomb\.yaml: .*excessive aliasing at line"):
        read_crds(tmp_path)
    rules, receipt = read_rules(text)
    assert (rules, "excessive aliasing at line" in receipt) == ((), True)


def test_the_limit_is_for_all_the_documents_of_a_file():
    document = f"{HEAD}spec: {{a: &a {'x' * 10_000}, b: [{'*a, ' * 100}]}}\n---\n"
    assert len(read_manifests(io.BytesIO(document.encode() * 2))) == 2
    with pytest.raises(ValueError, match="excessive aliasing"):
        read_manifests(io.BytesIO(document.encode() * 10))


def test_deep_nesting_is_refused(tmp_path):
    text = "- " * 900
    (tmp_path / "deep.yaml").write_text(text)
    with pytest.raises(ValueError, match="nested too deeply"):
        read_manifests(io.BytesIO(text.encode()))
    with pytest.raises(ConfigError, match="nested too deeply"):
        load_context(tmp_path / "deep.yaml", None)
    with pytest.raises(StackError, match="nested too deeply"):
        read_crds(tmp_path)
    assert "nested too deeply" in read_rules(text)[1]


def test_ordinary_anchors_and_merges_work():
    packages = "".join(f"    p{n}: {{<<: *base, version: *version, n: {n}}}\n" for n in range(200))
    base = f"&base {{version: &version 1.0.0, configMap: {{a: {'x' * 5000}}}}}"
    text = f"{HEAD}spec:\n  packages:\n    base: {base}\n{packages}"
    assert read_manifests(io.BytesIO(text.encode())) == [yaml.safe_load(text)]


def test_an_anchor_may_be_defined_again_as_for_kubectl():
    [found] = read_manifests(io.BytesIO(f"{HEAD}spec: {{a: [&x 1, *x, &x 2, *x]}}".encode()))
    assert found["spec"] == {"a": [1, 1, 2, 2]}
