"""`longwatch crd` and `longwatch new`."""

import re
import sys

import pytest
import yaml

from longwatch.cli import main
from longwatch.cli.new import _names
from tests.deploy.helpers import CHART, documents, grants, helm
from tests.support.processes import ROOT, run_own_tests


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, and returns its exit code and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run_command(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(arguments)
        printed = capsys.readouterr()
        return ended.value.code or 0, printed.out + printed.err

    yield run_command
    sys.modules.pop("shop", None)


def test_the_pages_model_gives_a_crd(run, tmp_path):
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/start/new-project.md").read_text(), re.S)[1]
    (tmp_path / "shop.py").write_text(source)
    code, output = run("crd", "shop:Pool")
    assert code == 0, output
    crd = yaml.safe_load(output)
    assert crd["metadata"]["name"] == "pools.example.com"
    columns = crd["spec"]["versions"][0]["additionalPrinterColumns"]
    assert [column["name"] for column in columns] == ["Image", "Ready", "Age"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("Pool = 1", "shop has no pydantic model named 'Pool'"),
        ("class Pool(Resource): pass", 'must have one Kind like Kind("example.com/v1", "Pool", "pools")'),
        ("K = Kind('a.b/v1', 'Pool', 'pools')\nclass Pool(Resource): spec: int | bool", "shop:Pool: spec: "),
        ("K = Kind('a.b/v1', 'Pool', 'pools')\nclass Pool(Resource): spec: 'Absent'", "not fully defined"),
    ],
)
def test_a_mistake_in_the_module_is_one_line(run, tmp_path, source, message):
    (tmp_path / "shop.py").write_text(f"from longwatch.kube import *\n{source}")
    code, output = run("crd", "shop:Pool")
    assert code
    (line,) = output.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(([name], "lower-case letters") for name in ("Shop", "../shop", "a--b", "1a", "a" * 41, "")),
        *(([name], "already uses") for name in ("class", "none", "json", "cordon", "longwatch", "spec")),
        (["mine"], "exists already"),
        *(([name, "--operation"], "already uses") for name in ("publish", "key-workflow")),
        (["shop", "--group", "shop"], "domain name"),
        (["shop", "--group", "x.k8s.io"], "reserved"),
    ],
)
def test_new_refuses_a_bad_name_and_writes_nothing(run, tmp_path, arguments, message):
    (tmp_path / "mine").mkdir()
    code, output = run("new", *arguments)
    assert (code, message in output) == (2, True), output
    assert [path.name for path in tmp_path.rglob("*")] == ["mine"]


def test_plurals_follow_the_usual_rules():
    names = ("backup-plan", "policy", "gateway", "class-b", "mesh")
    plurals = ["backupplans", "policies", "gateways", "classbs", "meshes"]
    assert [_names(name, "a.b")["plural"] for name in names] == plurals


@pytest.mark.install
def test_a_new_project_with_an_operation_passes_its_own_tests(run, tmp_path):
    assert run("new", "backup-plan", "--operation")[0] == 0
    output = run_own_tests(tmp_path / "backup-plan")
    assert re.match(r"8 passed in ", output.splitlines()[-1]), output


@pytest.mark.install
def test_a_new_projects_tests_pass_at_once_and_the_chart_takes_its_values(run, tmp_path, stack):
    assert run("new", "backup-plan", "--group", "acme.dev")[0] == 0
    project = tmp_path / "backup-plan"
    output = run_own_tests(project)
    assert re.match(r"5 passed in ", output.splitlines()[-1]), output

    rendered = helm(
        stack, "template", "x", CHART, "-f", project / "values.yaml", "-f", project / "rights.yaml"
    )
    assert rendered.returncode == 0, rendered.stderr
    assert "backup_plan.controller:controller" in rendered.stdout
    assert (None, "acme.dev", "backupplans", None, "watch") in grants(documents(rendered.stdout))
    assert "COPY backup_plan /app/backup_plan" in (project / "Dockerfile").read_text()

    stack.kubectl("apply", "-f", project / "crd.yaml")
    stack.kubectl("wait", "--for=condition=Established", "-f", project / "crd.yaml")
    stack.kubectl("apply", "-f", project / "sample.yaml")
    stack.kubectl("delete", "-f", project / "crd.yaml")
