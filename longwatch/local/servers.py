"""How each server of the stack is started, and how it shows that it is ready."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from longwatch.local.endpoint import Loopback, wait_until
from longwatch.local.errors import StackError
from longwatch.local.ports import HOST, Ports
from longwatch.process.children import Child
from longwatch.process.embedded import CACHE_SEARCH_ATTRIBUTES

CONTROLLERS = "deployment,replicaset,job,ttl-after-finished,disruption,garbagecollector,namespace"
KUBELET_READY = "watching nodes and pods"


@dataclass
class Server:
    name: str
    command: list[str]
    ready: Callable[[], bool]
    directory: Path
    env: dict[str, str] = field(repr=False)
    process: Child | None = None
    _log_start: int = 0

    @property
    def log_file(self) -> Path:
        return self.directory / f"{self.name}.log"

    def log(self) -> str:
        """What the server has written since it was last launched."""
        with self.log_file.open("rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace")

    def launch(self) -> None:
        """Start the process unless it is running, without waiting for it."""
        if self.process and self.process.poll() is None:
            return
        with self.log_file.open("ab") as log:
            self._log_start = log.tell()
            try:
                self.process = Child(self.command, env=self.env, stdout=log, stderr=subprocess.STDOUT)
            except OSError as error:
                raise StackError(f"{self.name} did not start: {error}") from None

    def wait(self) -> None:
        """Return once the server is ready, or raise with the end of its log."""
        relaunches = 0

        def up() -> bool:
            nonlocal relaunches
            assert self.process
            if (code := self.process.poll()) is None:
                return self.ready()
            # Temporal picks the ports of its inner services itself, and another process may take one first.
            if relaunches == 2 or "address already in use" not in self.log().lower():
                raise StackError(f"It exited with code {code}.")
            relaunches += 1
            self.launch()
            return False

        try:
            wait_until(up, "it")
        except StackError as error:
            tail = "\n".join(f"  {line[:400]}" for line in self.log().splitlines()[-15:])
            raise StackError(f"{self.name} did not start. {error} Its log ends:\n{tail}") from None

    def stop(self, *, kill: bool) -> None:
        if self.process:
            self.process.stop(0 if kill else 10)


def define_servers(
    binaries: dict[str, Path], directory: Path, ports: Ports, api: Loopback, env: dict[str, str]
) -> dict[str, Server]:
    """Every server of a stack, by name. None is started."""
    servers: dict[str, Server] = {}

    def define(name: str, ready: Callable[[], bool], *arguments: str) -> None:
        program = [str(binaries[name])] if name in binaries else [sys.executable, "-m"]
        servers[name] = Server(name, [*program, *arguments], ready, directory, dict(env))

    def answers(port: str, path: str, ca_file: Path | None = None) -> Callable[[], bool]:
        endpoint = Loopback(ports[port], ca_file)
        return lambda: endpoint.serves(path)

    define(
        "etcd",
        answers("etcd", "/health"),
        f"--data-dir={directory / 'etcd'}",
        f"--listen-client-urls={ports.url('etcd')}",
        f"--advertise-client-urls={ports.url('etcd')}",
        f"--listen-peer-urls={ports.url('etcd-peer')}",
        f"--initial-advertise-peer-urls={ports.url('etcd-peer')}",
        f"--initial-cluster=default={ports.url('etcd-peer')}",
        f"--quota-backend-bytes={8 * 2**30}",
        "--heartbeat-interval=20",  # Even a single member waits for an election before it serves.
        "--election-timeout=100",
    )
    # An etcd that is too old for this option ignores the variable, whereas it would refuse the flag.
    servers["etcd"].env["ETCD_UNSAFE_NO_FSYNC"] = "true"

    # The API server makes this key when it first starts. It also signs service-account tokens with it.
    key = directory / "certificates" / "apiserver.key"
    define(
        "kube-apiserver",
        lambda: api.serves("/readyz", "/api/v1/namespaces/default", "/api/v1/namespaces/kube-system"),
        f"--etcd-servers={ports.url('etcd')}",
        f"--bind-address={HOST}",
        f"--advertise-address={HOST}",
        f"--secure-port={api.port}",
        f"--cert-dir={key.parent}",
        f"--token-auth-file={directory / 'tokens.csv'}",
        "--authorization-mode=RBAC",
        "--allow-privileged=true",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-cluster-ip-range=10.96.0.0/16",
        "--endpoint-reconciler-type=none",
        # These two plugins depend on controllers that the stack does not run.
        "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        "--shutdown-watch-termination-grace-period=1s",  # Or open watches delay a stop by a minute.
    )

    for name, flags in (
        ("kube-controller-manager", [f"--controllers={CONTROLLERS}"]),
        ("kube-scheduler", []),
    ):
        define(
            name,
            answers(name, "/healthz", api.ca_file),
            f"--kubeconfig={directory / 'kubeconfig'}",
            f"--bind-address={HOST}",
            f"--secure-port={ports[name]}",
            f"--tls-cert-file={api.ca_file}",
            f"--tls-private-key-file={key}",
            "--leader-elect=false",
            "--kube-api-qps=1000",
            "--kube-api-burst=2000",
            *flags,
        )

    has_namespace, has_ui = answers("temporal-http", "/api/v1/namespaces/default"), answers("ui", "/")
    define(
        "temporal",
        lambda: has_namespace() and has_ui(),
        "server",
        "start-dev",
        f"--ip={HOST}",
        f"--port={ports['temporal']}",
        f"--http-port={ports['temporal-http']}",
        f"--metrics-port={ports['temporal-metrics']}",
        f"--ui-port={ports['ui']}",
        f"--db-filename={directory / 'temporal.db'}",
        # With these, committed data survives a killed server, though not a power cut.
        "--sqlite-pragma=journal_mode=WAL",
        "--sqlite-pragma=synchronous=OFF",
        CACHE_SEARCH_ATTRIBUTES,
    )

    define(
        "kubelet",
        lambda: KUBELET_READY in servers["kubelet"].log(),
        "longwatch.local.kubelet",
        *map(str, (directory / "kubeconfig", ports["kubelet"], api.ca_file, key)),
    )
    define("moto", answers("moto", "/moto-api/"), "moto.server", f"--host={HOST}", f"--port={ports['moto']}")
    return servers
