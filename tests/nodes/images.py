"""The small images that the machines run: the agent, a package, a workload and the pause container."""

import json
import os
import shutil
from pathlib import Path

from tests.nodes.host import run
from tests.nodes.layers import image_of, read_saved_image, write_tar

AGENT_VARIABLE = "NODES_AGENT_IMAGE"
_SCRIPTS = Path(__file__).with_name("scripts")
_STAGES = ("apply", "config", "post-interrupt", "upgrade", "uninstall")
_IDLE = ["/bin/sh", "-c", "trap 'exit 0' TERM; sleep 2147483647 & wait"]
# Busybox's shell prefers its own cp to one on the path, and that replaces a symbolic link only with -f.
# A package's second stage copies the links of a ConfigMap's volume over those of the first.
_PACKAGE_SHELL = """#!/bin/ash
exec /bin/ash -c 'cp() { command cp -f "$@"; }; '"$2"
"""
_PATCH_THE_HOST = "echo patched $(cat /proc/sys/kernel/random/boot_id) >>/var/log/maintenance"


def small_images(folder):
    """The images by repository. Their layers are written to `folder`."""
    base = busybox_layer(folder)
    return {
        "pause": image_of([base], Entrypoint=_IDLE),
        "web": image_of([base], Cmd=_IDLE),
        "agent": _agent(folder, base),
        "package": image_of([base, write_tar(folder / "package.tar", _package_files())]),
        "patch": image_of([base], Cmd=["nsenter", "--target=1", "--mount", "sh", "-c", _PATCH_THE_HOST]),
    }


def busybox_layer(folder):
    links = {f"bin/{name}": "busybox" for name in run("busybox", "--list").split() if name != "busybox"}
    return write_tar(folder / "busybox.tar", {"bin/busybox": Path(shutil.which("busybox"))}, links)


def _agent(folder, base):
    if archive := os.environ.get(AGENT_VARIABLE):
        if not Path(archive).is_file():
            raise RuntimeError(f"{AGENT_VARIABLE} must name a file that `docker save` wrote, not {archive}.")
        return read_saved_image(archive, folder)
    layer = write_tar(folder / "agent.tar", {"agent": _SCRIPTS / "agent.sh"})
    return image_of([base, layer], Entrypoint=["/agent"])


def _package_files():
    modes = [stage + suffix for stage in _STAGES for suffix in ("", "-check")]
    # The stand-in finds a script by its name. NVIDIA's agent needs this list of them.
    step = {"arguments": [], "returncodes": [0], "on_host": True, "idempotence": True, "upgrade_step": False}
    config = {
        "schema_version": "v1",
        "package_name": "package",
        "package_version": "1.0.0",
        "expected_config_files": [],
        "modes": {mode: [{"name": mode, "path": f"{mode}.sh", "env": {}, **step}] for mode in modes},
    }
    files = {f"skyhook-package/skyhook_dir/{mode}.sh": _SCRIPTS / "stage.sh" for mode in modes}
    return files | {"skyhook-package/config.json": json.dumps(config), "bin/sh": _PACKAGE_SHELL}
