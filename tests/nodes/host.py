"""What the suite needs of the computer that runs it, and the cache of what it builds there."""

import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
from pathlib import Path

from longwatch.process.binaries import user_cache
from longwatch.process.children import Child

_DEBIAN_PACKAGES = {
    "qemu-system-x86_64": "qemu-system-x86",
    "qemu-img": "qemu-utils",
    "debootstrap": "debootstrap",
    "mke2fs": "e2fsprogs",
    "busybox": "busybox-static",
}


def problems():
    """Why the machines cannot run here, one sentence for each cause."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return ["The images are made of this computer's programs, so it must run Linux on x86-64."]
    found = []
    if os.geteuid() != 0:
        found.append("Building the machines' disk needs root.")
    missing = [package for program, package in _DEBIAN_PACKAGES.items() if not shutil.which(program)]
    if (busybox := shutil.which("busybox")) and libraries_of([busybox]):
        missing.append("busybox-static")
    if missing:
        found.append(f"Install these Debian packages: {' '.join(missing)}.")
    return found


def run(*command):
    """Run a command to its end, and return its output. A failure shows the end of that output."""
    with Child(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as child:
        output, _ = child.communicate()
    if child.returncode:
        raise RuntimeError(f"{command[0]} exited with code {child.returncode}:\n{output[-3000:]}")
    return output


def libraries_of(programs):
    """The shared libraries that the programs load."""
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    lines = [line.split() for line in listing.splitlines() if line.startswith("\t")]
    return sorted({Path(word) for words in lines for word in words if word.startswith("/")})


def cached(name, sources, build):
    """The folder that `build(folder)` filled, built again if `sources` differ. A Path counts by content."""
    key = hashlib.sha256()
    for source in sources:
        key.update(source.read_bytes() if isinstance(source, Path) else repr(source).encode())
    home = user_cache() / "longwatch" / "nodes" / name
    home.mkdir(parents=True, exist_ok=True)
    folder, staging = home / key.hexdigest()[:16], home / "staging"
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            # An interrupted debootstrap may have left /proc mounted there.
            run("rm", "-rf", "--one-file-system", staging)
            staging.mkdir()
            build(staging)
            staging.rename(folder)
    return folder
