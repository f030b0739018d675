import re
import shutil

import pytest

from tests.support.processes import ROOT, run_own_tests


@pytest.mark.install
@pytest.mark.parametrize("example", ["website", "maintenance"])
def test_an_examples_own_tests_pass_in_a_clean_directory(tmp_path, example):
    folder = shutil.copytree(ROOT / "examples" / example, tmp_path / example)
    output = run_own_tests(folder)
    assert re.match(r"\d+ passed in ", output.splitlines()[-1]), output
