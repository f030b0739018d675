"""Controllers are found through entry points, and imported only when they are named."""

import os
import re
import subprocess
import sys

import pytest

import longwatch.controllers
from longwatch.cli.common.controllers import built_ins

SOURCE = """
from longwatch import Controller, Settings, Watch
from longwatch.kube import CONFIG_MAP

class Ours(Settings):
    greeting: str = "hello"

async def reconcile(ctx): ...

controller = Controller("greeter", watches=[Watch(CONFIG_MAP)], reconcile=reconcile, settings=Ours())
"""
REPORT = (
    "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from longwatch.cli import main; main()"
)


@pytest.fixture
def run(tmp_path):
    """Runs a command beside a user's installed package. Returns its result and the built-ins it loaded."""
    (tmp_path / "greeter.py").write_text(SOURCE)
    (folder := tmp_path / "greeter-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: greeter\nVersion: 1\n")
    points = ["greeter = greeter:controller", "misnamed = greeter:controller", "broken = absent:controller"]
    (folder / "entry_points.txt").write_text(
        "\n".join(["[longwatch.controllers]", *points, "surge = greeter:x"])
    )

    def run_(arguments):
        env = os.environ | {"PYTHONPATH": str(tmp_path)}
        command = [sys.executable, "-c", REPORT, *arguments.split()]
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
        return result, set(re.findall(r"longwatch\.(?:controllers\.(\w+)|local)", result.stdout))

    return run_


def test_every_built_in_is_registered():
    assert built_ins() == {
        name: getattr(longwatch.controllers, name) for name in longwatch.controllers.__all__
    }


def test_a_users_package_registers_a_controller_with_its_flags_and_only_what_is_named_is_imported(run):
    result, loaded = run("rbac --greeting hi --controllers greeter,skyhook")
    assert (result.returncode, result.stderr, loaded) == (0, "", {"skyhook"})
    assert "configmaps" in result.stdout


def test_the_help_of_all_on_call_commands_imports_no_built_in():
    script = """
import sys
from longwatch.cli import longwatch
import longwatch.worker as _
for name in "get describe reconcile suspend resume operations abort retry".split():
    longwatch.main([name, "--help"], standalone_mode=False)
assert not [name for name in sys.modules if name.startswith(("longwatch.controllers", "longwatch.local"))]
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, timeout=60)


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("broken", "cannot load the controller broken from absent:controller: ModuleNotFoundError"),
        ("misnamed", "must be a Controller whose name is 'misnamed'"),
        ("surge", "several packages register a controller 'surge'; choose greeter:x or longwatch."),
    ],
)
def test_a_faulty_entry_point_is_named(run, name, says):
    result, _ = run(f"rbac --controllers {name}")
    assert result.returncode == 2
    assert says in result.stderr


def test_the_list_of_commands_imports_neither_temporal_nor_pydantic():
    command = [sys.executable, "-X", "importtime", "-m", "longwatch", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert ("rollout" in done.stdout, "click" in done.stderr) == (True, True)
    assert [name for name in ("temporalio", "pydantic") if name in done.stderr] == []
