"""Where the recorded histories are, and which folder this code's belong in."""

import tomllib

from tests.support.processes import ROOT

HISTORIES = ROOT / "tests/release/histories"
# Not the installed version, which lags until a reinstall and would then name the folder of a release.
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
