"""One QEMU machine with systemd, containerd and the kubelet. Its network leads only to two loopback ports."""

import asyncio
import json
import os
import shlex
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import yaml

from longwatch.local.ports import HOST, Ports
from longwatch.process.children import Child
from tests.nodes.disk import BOOT_MARK
from tests.nodes.host import run
from tests.nodes.layers import write_tar

_GUEST_FILES = Path(__file__).with_name("guest")
# The guest's network is the cluster's service range, so pods reach the API server with no kube-proxy.
_NETWORK, _API_SERVER, _REGISTRY = "10.96.0.0/16", "10.96.0.1", "10.96.0.5"
# These are also in the guest's units.
_ADDRESS, _GATEWAY, _SHELL_PORT = "10.96.0.15", "10.96.0.2", 2323


class Machine:
    def __init__(self, name, folder, ports, process):
        self.name, self._folder, self._ports, self._process = name, folder, ports, process

    def console(self):
        return (self._folder / "console.log").read_text(errors="replace")

    def boots(self):
        """How often it has booted. The count comes from its console, and not from the cluster."""
        if (code := self._process.poll()) is not None:
            raise RuntimeError(f"QEMU exited with code {code}:\n{self.console()[-3000:]}")
        return self.console().count(BOOT_MARK)

    async def run(self, script):
        """Run shell commands in the guest, and return their output. A failure is an AssertionError."""
        reader, writer = await asyncio.open_connection(HOST, self._ports["shell"])
        try:
            writer.write(f'sh -ec {shlex.quote(script)} </dev/null 2>&1; echo "exit $?"; exit\n'.encode())
            output = (await asyncio.wait_for(reader.read(), 300)).decode()
        finally:
            writer.close()
        assert output.endswith("exit 0\n"), f"`{script}` failed on {self.name}: {output}"
        return output.removesuffix("exit 0\n")


@contextmanager
def running_machine(name, folder, base, spare_disk, stack, registry):
    """Power a machine on. Its Node must exist. `base` is from `base_disk`, and `spare_disk` is /dev/vdc."""
    folder.mkdir()
    ports = Ports()
    run("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", base / "disk", folder / "disk")
    write_tar(folder / "settings", _settings(stack, ports), _masked_units())
    command = _qemu(name, folder, base, spare_disk, _network(stack, registry, ports))
    try:
        with (
            (folder / "console.log").open("w") as console,
            Child(command, stdout=console, stderr=subprocess.STDOUT) as process,
        ):
            yield Machine(name, folder, ports, process)
    finally:
        ports.close()


def _qemu(name, folder, base, spare_disk, network):
    # KVM can open and yet not run the guest, and QEMU does not fall back then.
    accelerator, cpu = ("kvm", "host") if os.environ.get("NODES_KVM") == "1" else ("tcg", "Nehalem")
    kernel_arguments = "root=/dev/vda rw init=/init console=ttyS0 quiet net.ifnames=0 mitigations=off"
    return [
        *("qemu-system-x86_64", "-nodefaults", "-display", "none", "-serial", "stdio"),
        # With two emulated processors, a guest's kernel has hung for good.
        *("-accel", accelerator, "-cpu", cpu, "-smp", "1", "-m", "3072"),
        *("-kernel", base / "kernel", "-initrd", base / "initrd"),
        *("-append", f"{kernel_arguments} systemd.hostname={name}"),
        *("-drive", f"file={folder / 'disk'},if=virtio,format=qcow2,cache=unsafe"),
        *("-drive", f"file={folder / 'settings'},if=virtio,format=raw,readonly=on"),
        *("-drive", f"file={spare_disk},if=virtio,format=raw,readonly=on"),
        *("-netdev", network, "-device", "virtio-net-pci,netdev=net,romfile=", "-device", "virtio-rng-pci"),
    ]


def _network(stack, registry, ports):
    outward = {f"{_API_SERVER}:443": urlsplit(stack.server).port, f"{_REGISTRY}:80": registry.port}
    inward = {ports["kubelet"]: ports["kubelet"], ports["shell"]: _SHELL_PORT}
    return ",".join(
        [
            f"user,id=net,restrict=on,ipv6=off,net={_NETWORK},host={_GATEWAY}",
            # With a command, each of the guest's connections gets one of its own.
            *(f"guestfwd=tcp:{target}-cmd:busybox nc {HOST} {port}" for target, port in outward.items()),
            *(f"hostfwd=tcp:{HOST}:{outer}-{_ADDRESS}:{inner}" for outer, inner in inward.items()),
        ]
    )


def _settings(stack, ports):
    kubeconfig = yaml.safe_load(stack.kubeconfig.read_text())
    kubeconfig["clusters"][0]["cluster"] = {"server": f"https://{_API_SERVER}", "certificate-authority": "ca"}
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "cgroupDriver": "systemd",
        "port": ports["kubelet"],
        "makeIPTablesUtilChains": False,
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
    }
    hosts = f'server = "http://{_REGISTRY}"\n[host."http://{_REGISTRY}"]\n'
    return {
        **{str(path.relative_to(_GUEST_FILES)): path for path in _GUEST_FILES.rglob("*") if path.is_file()},
        "etc/kubernetes/ca": stack.ca_file,
        "etc/kubernetes/kubeconfig": json.dumps(kubeconfig),
        "etc/kubernetes/kubelet.json": json.dumps(kubelet),
        "etc/containerd/hosts/example.invalid/hosts.toml": hosts,
        "etc/containerd/hosts/registry.k8s.io/hosts.toml": hosts,
    }


def _masked_units():
    """These would only slow a boot down."""
    units = ("getty.target", "timers.target", "e2scrub_reap.service", "modprobe@.service")
    return {f"etc/systemd/system/{unit}": "/dev/null" for unit in units}
