import os
import re
import shutil
import subprocess
import sys

import pytest

from longwatch.local.processes import Child
from tests.support.processes import ROOT


@pytest.mark.install
def test_the_operators_own_tests_pass_in_a_clean_directory(tmp_path):
    folder = shutil.copytree(ROOT / "examples/website", tmp_path / "website")
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("LONGWATCH_", "PYTEST_"))
    }
    command = [sys.executable, "-m", "pytest", "-q"]
    with Child(
        command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        output, _ = run.communicate(timeout=200)
    assert run.returncode == 0, output
    assert re.match(r"\d+ passed in ", output.splitlines()[-1]), output
