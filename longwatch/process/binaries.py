"""Finds the programs of the embedded Temporal and the local stack, and installs the missing ones."""

import fcntl
import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from longwatch.process import children
from longwatch.process.errors import Misconfigured, require_extra


@dataclass(frozen=True)
class Package:
    """A conda-forge package. `oldest` is the oldest release of its programs that is taken from PATH."""

    name: str
    version: str
    oldest: tuple[int, int]
    programs: tuple[str, ...]
    version_arguments: tuple[str, ...] = ("--version",)
    version_label: str = ""  # What precedes the version that counts, in the program's output.


_DOWNLOAD = Path(__file__).with_name("download.py")
_KUBERNETES_SERVERS = ("kube-apiserver", "kube-controller-manager", "kube-scheduler")
PACKAGES = {
    program: package
    for package in (
        Package("etcd", "3.4.16", (3, 4), ("etcd",)),
        Package("kubernetes-server", "1.34.3", (1, 33), _KUBERNETES_SERVERS),
        Package("kubernetes-client", "1.34.3", (1, 33), ("kubectl",), ("version", "--client")),
        # conda-forge's build calls itself 0.0.0-DEV, so the version of the server inside it is what counts.
        Package("temporalio-cli", "1.7.0", (1, 31), ("temporal",), version_label="Server "),
        Package("kubernetes-helm", "3.19.0", (3, 12), ("helm",), ("version", "--short")),
        # This build has no promtool. It reports Go's version and not its own, which still shows that it runs.
        Package("prometheus", "2.34.0", (2, 34), ("prometheus",)),
    )
    for program in package.programs
}


def find_binary(name: str) -> Path:
    """The path of a working program: from `KUBEBUILDER_ASSETS`, `PATH`, the cache or conda-forge."""
    return find_binaries(name)[name]


def find_binaries(*names: str) -> dict[str, Path]:
    """Like `find_binary`, with one download for all that are missing."""
    if unknown := [name for name in names if name not in PACKAGES]:
        raise Misconfigured(f"The local stack has no program {unknown[0]!r}. It has {', '.join(PACKAGES)}.")
    found = {name: _supplied(name) or _cached(name) for name in names}
    if missing := [name for name, path in found.items() if not path.exists()]:
        _install(missing)
    return found


def version_of(name: str, path: Path) -> tuple[int, int] | None:
    """The major and minor version that the program reports, or None if it does not run."""
    with children.temporary_directory() as home:
        # Some wrappers of kubectl first ask the current cluster for its version, so give them no cluster.
        env = {"PATH": os.environ.get("PATH", ""), "HOME": str(home), "KUBERNETES_MASTER": "127.0.0.1:0"}
        try:
            result = children.run([path, *PACKAGES[name].version_arguments], env=env, timeout=30)
        except (OSError, subprocess.TimeoutExpired):
            return None
    match = re.search(PACKAGES[name].version_label + r"(\d+)\.(\d+)\.\d+", result.stdout)
    return (int(match[1]), int(match[2])) if match and result.returncode == 0 else None


def _supplied(name: str) -> Path | None:
    if assets := os.environ.get("KUBEBUILDER_ASSETS"):
        if not Path(assets).is_dir():
            raise Misconfigured(f"KUBEBUILDER_ASSETS names {assets}, which is not a folder. Fix or unset it.")
        if (path := Path(assets, name).absolute()).exists():
            if version_of(name, path) is None:
                raise Misconfigured(f"{path} does not run here. Replace it, or unset KUBEBUILDER_ASSETS.")
            return path
    if on_path := shutil.which(name):
        path = Path(on_path).absolute()
        if (version_of(name, path) or (0, 0)) >= PACKAGES[name].oldest:
            return path
    return None


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()


def _cache() -> Path:
    return user_cache() / "longwatch" / f"{sys.platform}-{platform.machine()}"


def _cached(name: str) -> Path:
    return _cache() / f"{PACKAGES[name].name}-{PACKAGES[name].version}" / name


def _wanted(name: str) -> str:
    return "{} {}{}.{}".format(name, PACKAGES[name].version_label, *PACKAGES[name].oldest)


def _install(names: list[str]) -> None:
    wanted = ", ".join(_wanted(name) for name in names)
    supply = f"You can also put {wanted} or later on PATH, or in a folder named by KUBEBUILDER_ASSETS."
    require_extra(f"Downloading {', '.join(names)}", "rattler", otherwise=supply)
    try:
        _cache().mkdir(parents=True, exist_ok=True)
        with (_cache() / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if packages := {PACKAGES[name] for name in names if not _cached(name).exists()}:
                _download(packages)
    except (OSError, Misconfigured) as error:
        raise Misconfigured(
            f"Could not install {', '.join(names)} from conda-forge into {_cache()}: {error}\n{supply}"
        ) from None


def _download(packages: set[Package]) -> None:
    """Download, test and then rename each program, so that an interruption leaves no partial file."""
    staging = _cache() / "staging"
    shutil.rmtree(staging, ignore_errors=True)
    specs = sorted(f"{package.name}=={package.version}" for package in packages)
    print(f"Downloading {', '.join(specs)} from conda-forge, once.", file=sys.stderr, flush=True)
    # A process of its own keeps rattler's threads and event loop out of the caller's.
    command: list[str | Path] = [sys.executable, "-P", _DOWNLOAD, staging, *specs]
    try:
        with children.Child(command, stdout=subprocess.PIPE, text=True) as child:
            failure, _ = child.communicate()
        if child.returncode:
            raise Misconfigured(failure.strip() or f"the download ended with code {child.returncode}")
        for name in (name for package in packages for name in package.programs):
            program = staging / "prefix" / "bin" / name
            if version_of(name, program) is None:
                raise Misconfigured(f"its {name} does not run on this machine")
            _cached(name).parent.mkdir(exist_ok=True)
            program.replace(_cached(name))
    finally:
        shutil.rmtree(staging, ignore_errors=True)
