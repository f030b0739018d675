"""A Kubernetes control plane and a Temporal server, started and stopped as one."""

import fcntl
import os
import secrets
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from longwatch.kube import Json
from longwatch.local import access
from longwatch.local.definitions import OWN_CRDS, install_crds, read_crds
from longwatch.local.endpoint import Loopback
from longwatch.local.errors import StackError
from longwatch.local.ports import HOST, Ports
from longwatch.local.servers import Server, define_servers
from longwatch.process import children
from longwatch.process.binaries import find_binaries, find_binary
from longwatch.process.errors import require_extra

_PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "temporal")


class Stack:
    """Real servers on free loopback ports, with a simulated kubelet and no nodes.

    It does not use the user's kube context, Temporal profile or AWS account. The servers end on `close`,
    or when this process ends. The attributes are set by `start`.

    Args:
        crds: The folder of CRDs to install. The default is `$LONGWATCH_CRDS`, else Longwatch's own.
        aws: Start moto with the other servers, instead of on first use of `aws_endpoint`.
        directory: Where to keep state and logs, which a later stack can resume from. The default is a
            temporary directory, removed with the stack.
    """

    directory: Path
    kubeconfig: Path
    server: str
    token: str
    ca_file: Path
    temporal_address: str
    ui_url: str

    def __init__(self, crds: Path | None = None, *, aws: bool = False, directory: Path | None = None) -> None:
        self._crds = Path(crds or os.environ.get("LONGWATCH_CRDS") or OWN_CRDS)
        self._aws = aws
        self._kept_directory = directory
        self._servers: dict[str, Server] = {}
        self._binaries: dict[str, Path] = {}
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self) -> Self:
        """Return once every server is ready. A failure raises `StackError` and leaves nothing running."""
        if self._servers:
            raise StackError("This stack is already running.")
        crds = read_crds(self._crds)
        self._binaries = find_binaries(*_PROGRAMS)
        try:
            self._prepare()
            early = ["etcd", "kube-apiserver", "temporal", "kubelet", *(["moto"] if self._aws else [])]
            self._launch(*early)
            self._wait("etcd", "kube-apiserver")
            self._launch("kube-scheduler")
            install_crds(self._api, crds)
            # Started any earlier, the garbage collector would take 30 s to notice the CRDs.
            self._launch("kube-controller-manager")
            self._wait(*early, "kube-scheduler", "kube-controller-manager")
        except BaseException:
            self.close()
            raise
        return self

    def close(self) -> None:
        """End every server. Safe to call twice."""
        self._servers = {}
        self._cleanup.close()

    @property
    def aws_endpoint(self) -> str:
        """The URL of moto, which stands in for AWS Cloud Map. It is started on first use."""
        if self._server("moto").process is None:
            self.start_again("moto")
        return self._ports.url("moto")

    def env(self) -> dict[str, str]:
        """The environment for a child process whose Kubernetes, Temporal and AWS clients use this stack."""
        return access.environment(self.directory, self._ports)

    def binary(self, name: str) -> Path:
        if name not in self._binaries:
            self._binaries[name] = find_binary(name)
        return self._binaries[name]

    def kubectl(
        self, *args: str | Path, input: str | None = None, check: bool = True, timeout: float = 60
    ) -> subprocess.CompletedProcess[str]:
        """Run kubectl as the admin. With `check`, a failure raises `CalledProcessError` with its stderr."""
        return self._run("kubectl", args, input, check, timeout)

    def temporal(
        self, *args: str | Path, input: str | None = None, check: bool = True, timeout: float = 60
    ) -> subprocess.CompletedProcess[str]:
        """Run the Temporal CLI, as `kubectl` runs kubectl."""
        return self._run("temporal", args, input, check, timeout)

    def kubeconfig_for(self, rules: list[Json], namespaced: Mapping[str, list[Json]] | None = None) -> Path:
        """The kubeconfig of a new account with these ClusterRole rules, and Role rules by namespace."""
        with self._api.kept_open() as api:
            return access.grant(api, rules, namespaced or {}, self.directory)

    def stop(self, server: str, *, kill: bool = False) -> None:
        """Stop one server with SIGTERM, or SIGKILL. It keeps its state and its port."""
        self._server(server).stop(kill=kill)

    def start_again(self, server: str) -> None:
        """Start a stopped server, and return once it is ready."""
        self._launch(server)
        self._wait(server)

    def compact(self) -> None:
        """Discard etcd's history, so that a list continued from before now is answered with 410."""
        etcd = Loopback(self._ports["etcd"])
        # After this write, every revision that a client has seen is old. The key is "local" in base64.
        revision = etcd.call("POST", "/v3/kv/put", {"key": "bG9jYWw="})["header"]["revision"]
        etcd.call("POST", "/v3/kv/compaction", {"revision": revision, "physical": True})

    def _prepare(self) -> None:
        self.directory = self._claim_directory()
        self._ports = Ports()
        self._cleanup.callback(self._ports.close)
        self.server = self._ports.url("kube-apiserver", "https")
        self.temporal_address = f"{HOST}:{self._ports['temporal']}"
        self.ui_url = self._ports.url("ui")
        self.token = secrets.token_hex(24)
        self.ca_file = self.directory / "certificates" / "apiserver.crt"
        self._api = Loopback(self._ports["kube-apiserver"], self.ca_file, self.token)
        access.write_private(self.directory / "tokens.csv", f"{self.token},admin,admin,system:masters\n")
        self.kubeconfig = access.write_kubeconfig(self.directory / "kubeconfig", self._api, self.token)
        self._servers = define_servers(self._binaries, self.directory, self._ports, self._api, self.env())
        for server in self._servers.values():
            # Both databases recover from a kill, and a graceful stop takes seconds.
            self._cleanup.callback(server.stop, kill=True)

    def _claim_directory(self) -> Path:
        chosen = self._kept_directory or self._cleanup.enter_context(children.temporary_directory())
        directory = Path(chosen).absolute()
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = self._cleanup.enter_context((directory / "lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StackError(f"Another local stack is running in {directory}.") from None
        except OSError as error:
            raise StackError(f"The local stack cannot keep its state in {directory}: {error}") from None
        return directory

    def _server(self, name: str) -> Server:
        if not self._servers:
            raise StackError("This stack is not running.")
        if name not in self._servers:
            raise StackError(f"The local stack has no server {name!r}. It has {', '.join(self._servers)}.")
        return self._servers[name]

    def _launch(self, *names: str) -> None:
        if "moto" in names:
            require_extra("The stand-in for AWS", "moto", "flask", "flask_cors")
        for name in names:
            self._server(name).launch()

    def _wait(self, *names: str) -> None:
        for name in names:
            self._server(name).wait()

    def _run(
        self, program: str, args: tuple[str | Path, ...], input: str | None, check: bool, timeout: float
    ) -> subprocess.CompletedProcess[str]:
        result = children.run([self.binary(program), *args], env=self.env(), input=input, timeout=timeout)
        if check and result.returncode:
            error = subprocess.CalledProcessError(
                result.returncode, result.args, result.stdout, result.stderr
            )
            error.add_note(result.stderr.strip())
            raise error
        return result
