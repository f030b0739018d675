"""Installing Longwatch as users do, in clean environments outside the checkout."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.processes import ROOT


def run(*command, cwd, **env):
    clean = {key: value for key, value in os.environ.items() if not key.startswith(("LONGWATCH_", "PYTHON"))}
    result = subprocess.run(command, cwd=cwd, env=clean | env, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def pip(folder, *arguments):
    code, output = run(folder / "venv/bin/python", "-m", "pip", "--quiet", *arguments, cwd=folder)
    assert code == 0, output


@dataclass(frozen=True)
class Release:
    python: Path
    source: Path


def unpack_release(version, commit, folder):
    code, output = run("git", "archive", "--prefix=source/", "-o", folder / "source.tar", commit, cwd=ROOT)
    if code:
        pytest.fail(
            f"Release {version} is commit {commit}, which this checkout lacks. "
            f"In a shallow clone, run `git fetch --unshallow`. git said: {output}",
            pytrace=False,
        )
    code, output = run("tar", "-xf", "source.tar", cwd=folder)
    assert code == 0, output
    return folder / "source"


def source_of_0_2_0(folder):
    """A command that runs in the returned folder is 0.2.0's, with this version's dependencies."""
    return unpack_release("0.2.0", "13b6c81", folder)


def install_release(version, commit, folder):
    """Install what a commit of this repository holds, with the dependencies that it pinned."""
    source = unpack_release(version, commit, folder)
    code, output = run(sys.executable, "-m", "venv", "venv", cwd=folder)
    assert code == 0, output
    pip(folder, "install", "--no-compile", "--constraint", "source/requirements-dev.txt", "./source[aws]")
    assert run(folder / "venv/bin/longwatch", "--version", cwd=folder) == (0, f"{version}\n")
    return Release(folder / "venv/bin/python", source)
