import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from longwatch.process import binaries
from longwatch.process.binaries import find_binary
from longwatch.process.errors import Misconfigured


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBEBUILDER_ASSETS", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def no_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)


def program(folder, script):
    folder.mkdir(exist_ok=True)
    (folder / "helm").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "helm").chmod(0o755)
    return folder / "helm"


def test_kubebuilder_assets_come_before_path(tmp_path, monkeypatch, no_extra):
    on_path, asset = (program(tmp_path / folder, "echo v3.19.0") for folder in ("path", "assets"))
    assert find_binary("helm") == on_path
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(asset.parent))
    assert find_binary("helm") == asset


@pytest.mark.parametrize("script", ["echo v3.2.0", "echo v3.19.0; exit 1", "echo something else"])
def test_an_old_or_broken_program_on_path_is_passed_over(tmp_path, no_extra, script):
    program(tmp_path / "path", script)
    with pytest.raises(
        Misconfigured, match=r"`local` extra.*helm 3\.12 or later on PATH.*KUBEBUILDER_ASSETS"
    ):
        find_binary("helm")


def test_temporal_on_path_is_judged_by_its_server(tmp_path, no_extra):
    def temporal(output):
        return program(tmp_path / "path", f"echo '{output}'").rename(tmp_path / "path" / "temporal")

    from_conda_forge = temporal("temporal version 0.0.0-DEV (Server 1.31.0, UI 2.49.1)")
    assert find_binary("temporal") == from_conda_forge
    temporal("temporal version 1.5.1 (Server 1.29.1, UI 2.42.1)")
    with pytest.raises(Misconfigured, match=r"temporal Server 1\.31 or later"):
        find_binary("temporal")


def test_broken_kubebuilder_assets_are_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(tmp_path / "assets"))
    with pytest.raises(Misconfigured, match="assets, which is not a folder"):
        find_binary("helm")
    program(tmp_path / "assets", "exit 1")
    with pytest.raises(Misconfigured, match="assets/helm does not run"):
        find_binary("helm")


def test_an_unknown_program_is_refused_with_the_choices():
    with pytest.raises(Misconfigured, match=r"no program 'docker'.*kubectl"):
        find_binary("docker")


class TestInstalling:
    """A script stands in for the download, so that these need no network."""

    @pytest.fixture
    def download(self, tmp_path, monkeypatch):
        def use(script):
            (tmp_path / "download.py").write_text(f"import pathlib, sys\n{script}")

        monkeypatch.setattr(binaries, "_DOWNLOAD", tmp_path / "download.py")
        return use

    @pytest.fixture
    def unpack(self, tmp_path):
        return f"""
folder = pathlib.Path(sys.argv[1], "prefix", "bin")
folder.mkdir(parents=True)
pathlib.Path({str(program(tmp_path / "package", "echo v3.19.0"))!r}).rename(folder / "helm")
"""

    def test_two_at_once_download_once_despite_the_remains_of_an_interrupted_install(self, download, unpack):
        (binaries._cache() / "staging" / "prefix" / "bin").mkdir(parents=True)
        download(unpack)
        with ThreadPoolExecutor() as pool:
            [path] = set(pool.map(find_binary, ["helm"] * 4))
        assert os.access(path, os.X_OK)
        assert sorted(entry.name for entry in binaries._cache().iterdir()) == [path.parent.name, "lock"]

    def test_a_failed_download_caches_nothing_and_says_how_to_supply_the_program(self, download, unpack):
        download(f"{unpack}print('No candidates were found'); sys.exit(1)")
        with pytest.raises(Misconfigured, match=r"No candidates were found\n.*helm 3\.12 or later on PATH"):
            find_binary("helm")
        assert not list(binaries._cache().rglob("helm"))
