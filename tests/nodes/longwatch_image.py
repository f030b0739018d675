"""An image like that of deploy/Dockerfile, made with no container engine and no base image.

It has this computer's Python on busybox. The packages, their paths and the settings are the Dockerfile's.
An emulated machine needs many minutes to pull 800 MB, so the largest layer reaches it as a disk.
"""

import json
import os
import shutil
import sys
import sysconfig
import tomllib
from pathlib import Path

from longwatch.process.binaries import find_binary
from tests.nodes.host import cached, libraries_of, run
from tests.nodes.images import busybox_layer
from tests.nodes.layers import image_of, write_tar
from tests.support.processes import ROOT

REPOSITORY = "example.invalid/longwatch"
_PYTHON = Path(sys.executable).resolve()
_VENV = "opt/longwatch"
_PACKAGES = f"{_VENV}/lib/python{sysconfig.get_python_version()}/site-packages"
_PROJECT, _PINS = ROOT / "pyproject.toml", ROOT / "requirements-dev.txt"
_MAKERS = (Path(__file__), str(_PYTHON), sys.version)
_PLACEHOLDER = "runtime-placeholder"
_UNUSED = ("site-packages", "test", "config-*", "*.opt-?.pyc", "idlelib", "ensurepip", "*tkinter*")


def runtime_disk():
    """A file system with Python, the dependencies and Temporal."""
    project = tomllib.loads(_PROJECT.read_text())["project"]
    needs = [*project["dependencies"], *project["optional-dependencies"]["aws"]]
    temporal = find_binary("temporal")

    def build(folder):
        _add_runtime(folder / "root", needs, temporal)
        run("chmod", "-R", "a+rX", folder / "root")
        run("mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", folder / "root", folder / "disk", "4G")
        shutil.rmtree(folder / "root")

    return cached("runtime", [*_MAKERS, _PINS, needs, temporal], build) / "disk"


def longwatch_image(folder):
    """The image, in which one small layer keeps the place of `runtime_disk`."""
    runtime = write_tar(folder / "runtime.tar", {_PLACEHOLDER: ""})
    venv = write_tar(
        folder / "venv.tar",
        {f"{_VENV}/pyvenv.cfg": f"home = {_PYTHON.parent}\n"},
        {f"{_VENV}/bin/python": str(_PYTHON)},
    )
    return image_of([busybox_layer(folder), runtime, _package_layer(), venv], **_settings())


async def install_image(machine):
    """Pull the image, and mount the runtime's disk over the layer that keeps its place, in every boot."""
    await machine.run(f"""
        ctr --namespace=k8s.io images pull --hosts-dir=/etc/containerd/hosts {REPOSITORY}:latest >/dev/null
        for found in /var/lib/containerd/*.overlayfs/snapshots/*/fs/{_PLACEHOLDER}; do
            echo "/dev/vdc ${{found%/*}} ext4 ro" >>/etc/fstab
        done
        mount --all
    """)


def _settings():
    """What the last stage of the Dockerfile sets."""
    last_stage = (ROOT / "deploy/Dockerfile").read_text().rpartition("\nFROM ")[2]
    given = dict(line.split(" ", 1) for line in last_stage.splitlines() if " " in line)
    return {
        "Env": given["ENV"].replace("$PATH", "/usr/local/bin:/usr/bin:/bin").split(),
        "WorkingDir": given["WORKDIR"],
        "User": given["USER"],
        "Entrypoint": json.loads(given["ENTRYPOINT"]),
        "Cmd": json.loads(given["CMD"]),
    }


def _package_layer():
    def build(folder):
        _add_package(folder / "root")
        run("tar", "--create", "--mode=a+rX", "--file", folder / "layer.tar", "-C", folder / "root", "opt")
        shutil.rmtree(folder / "root")

    source = sorted(p for p in (ROOT / "longwatch").rglob("*") if p.is_file() and p.suffix != ".pyc")
    names = [str(path.relative_to(ROOT)) for path in source]
    return cached("package", [*_MAKERS, _PROJECT, names, *source], build) / "layer.tar"


def _add_runtime(root, needs, temporal):
    library = Path(sysconfig.get_path("stdlib"))
    shutil.copytree(library, _inside(root, library), ignore=shutil.ignore_patterns(*_UNUSED))
    _install(root, "--constraint", _PINS, *needs)
    shutil.copy(temporal, _inside(root, "/usr/local/bin/temporal"))
    for path in [_PYTHON, *libraries_of([_PYTHON, temporal, *root.rglob("*.so")])]:
        if not path.is_relative_to(root):
            shutil.copy(path, _inside(root, path))


def _add_package(root):
    _install(root, "--no-deps", ROOT)
    script = (root / _PACKAGES / "bin/longwatch").read_text().partition("\n")[2]
    command = _inside(root, f"/{_VENV}/bin/longwatch")
    command.write_text(f"#!/{_VENV}/bin/python\n{script}")
    command.chmod(0o755)


def _install(root, *arguments):
    run(sys.executable, "-m", "pip", "install", "--quiet", "--target", root / _PACKAGES, *arguments)


def _inside(root, path):
    target = root / os.path.relpath(path, "/")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target
