"""The projects among 0.2.0's examples pass their own tests, unchanged, on this version."""

import re

import pytest

from tests.release.installing import source_of_0_2_0
from tests.support.processes import run_own_tests

pytestmark = [pytest.mark.install, pytest.mark.promise(name="upgrades")]


@pytest.mark.parametrize("example", ["website", "maintenance"])
def test_an_example_of_0_2_0_passes_its_own_tests(tmp_path, example):
    output = run_own_tests(source_of_0_2_0(tmp_path) / "examples" / example)
    assert re.match(r"4 passed in ", output.splitlines()[-1]), output
