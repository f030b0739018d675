"""The Debian disk, kernel and initial RAM disk that every machine starts from."""

import shutil
import sys
from pathlib import Path

from longwatch.process import binaries
from tests.nodes.host import cached, run

RELEASE = "bookworm"
PACKAGES = (
    "busybox-static,containerd,containernetworking-plugins,dbus,iproute2,iptables,kmod,"
    "linux-image-cloud-amd64,procps,runc,systemd,systemd-sysv,udev,zstd"
)
KUBELET = f"kubernetes-node=={binaries.PACKAGES['kube-apiserver'].version}"
BOOT_MARK = "The machine boots."
# The settings come from a second disk, so that a change to them needs no new build.
INIT = f"""#!/bin/sh
echo '{BOOT_MARK}'
[ -e /var/lib/kubelet ] || tar -xf /dev/vdb -C / --no-overwrite-dir
exec /lib/systemd/systemd
"""


def base_disk():
    """A folder with the files `disk`, `kernel` and `initrd`."""
    return cached("disk", [Path(__file__), KUBELET], _build)


def _build(folder):
    root = folder / "root"
    run("debootstrap", "--variant=minbase", f"--include={PACKAGES}", RELEASE, root, _mirror())
    _download_kubelet(folder / "conda", root / "usr/bin/kubelet")
    (root / "init").write_text(INIT)
    (root / "init").chmod(0o755)
    shutil.rmtree(root / "var/cache/apt")
    # These two are copies of the host's. The kernel's arguments name the machine.
    (root / "etc/hostname").unlink(missing_ok=True)
    (root / "etc/resolv.conf").write_text("")
    for name, pattern in {"kernel": "vmlinuz-*", "initrd": "initrd.img-*"}.items():
        [found] = (root / "boot").glob(pattern)
        found.rename(folder / name)
    run("mke2fs", "-q", "-t", "ext4", "-E", "lazy_itable_init=0", "-d", root, folder / "disk", "16G")
    run("rm", "-rf", "--one-file-system", root, folder / "conda")


def _mirror():
    mirrors = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not mirrors:
        raise RuntimeError("apt knows no mirror of Debian. Run `apt-get update` on a Debian computer.")
    return mirrors[0]


def _download_kubelet(folder, target):
    script = Path(binaries.__file__).with_name("download.py")
    run(sys.executable, "-P", script, folder, KUBELET)
    shutil.copy(folder / "prefix/bin/kubelet", target)
