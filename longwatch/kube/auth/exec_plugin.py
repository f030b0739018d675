"""Runs a kubeconfig's exec credential plugin, with a deadline, and reports why it failed."""

import asyncio
import base64
import contextlib
import math
import os
import re
import signal
import tempfile
from datetime import datetime
from subprocess import DEVNULL, PIPE
from typing import IO

import orjson

from longwatch.kube.auth.endpoint import Endpoint, memory_folder
from longwatch.kube.auth.kubeconfig import KubeContext, is_true
from longwatch.kube.errors import ConfigError
from longwatch.kube.kinds import Json

TIMEOUT = 30.0
_VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")
# What to hide in a plugin's error output: a labelled secret, or a long word with a digit in it.
_SECRET_LIKE = re.compile(
    r"(?i)((?:token|secret|password|key)\w*\"?\s*[=:]\s*\"?|bearer\s+)[^\s\"]{8,}"
    r"|(?<![\w+/=.~-])(?=[\w+/=.~-]*\d)[\w+/=.~-]{32,}"
)


class Plugin:
    def __init__(self, context: KubeContext, endpoint: Endpoint) -> None:
        spec = context.user["exec"]
        what = f"the exec plugin of {context.origin}"
        if not spec.get("command") or spec.get("apiVersion") not in _VERSIONS:
            raise ConfigError(f"{what} needs a command, and apiVersion {' or '.join(_VERSIONS)}")
        if spec.get("interactiveMode") == "Always":
            raise ConfigError(
                f"{what} needs a terminal: log in first, and set interactiveMode to IfAvailable"
            )
        try:
            self._command = [str(word) for word in [spec["command"]] + (spec.get("args") or [])]
            self._env = {str(item["name"]): str(item.get("value") or "") for item in spec.get("env") or ()}
        except (TypeError, KeyError):
            raise ConfigError(
                f"{what} needs `args` as a list, and `env` as a list of name and value"
            ) from None
        self.name = self._command[0]
        self._hint = spec.get("installHint") or "install it, or correct `command` in the kubeconfig"
        request: Json = {"interactive": False}
        if is_true(spec.get("provideClusterInfo")):
            request["cluster"] = _cluster_info(context, endpoint)
        info = {"apiVersion": spec["apiVersion"], "kind": "ExecCredential", "spec": request}
        self._env["KUBERNETES_EXEC_INFO"] = orjson.dumps(info).decode()

    async def run(self) -> tuple[str | None, bytes | None, float]:
        """The token, the client certificate with its key, and when they expire."""
        # A plugin may leave a tunnel running with its stderr. A pipe would then never end, and closing the
        # pipe could kill the tunnel, so stderr goes to a file.
        with tempfile.TemporaryFile("a+b", dir=memory_folder()) as stderr:
            output = await self._output(stderr)
        try:
            status = orjson.loads(output)["status"]
            token, expiry = str(status.get("token") or ""), status.get("expirationTimestamp")
            chain = status.get("clientCertificateData")
            certificate = f"{chain}\n{status['clientKeyData']}".encode() if chain else None
            if token or certificate:
                return token, certificate, datetime.fromisoformat(expiry).timestamp() if expiry else math.inf
        except (ValueError, KeyError, TypeError, AttributeError):
            pass
        raise self._failure("printed no valid ExecCredential with a token, or a certificate and its key")

    async def _output(self, stderr: IO[bytes]) -> bytes:
        try:
            process = await asyncio.create_subprocess_exec(
                *self._command,
                env=os.environ | self._env,
                stdin=DEVNULL,
                stdout=PIPE,
                stderr=stderr,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise ConfigError(f"cannot run exec plugin {self.name}: {cause}; {self._hint}") from None
        try:
            async with asyncio.timeout(TIMEOUT):
                output, _ = await process.communicate()
        except (TimeoutError, asyncio.CancelledError) as error:
            # Plugins are often shell wrappers, so kill the whole process group.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.communicate(), 1)
            if isinstance(error, TimeoutError):
                raise self._failure(f"did not finish in {TIMEOUT:g} s") from None
            raise
        if process.returncode:
            raise self._failure(f"exited with status {process.returncode}: {self._redacted(stderr)}")
        return output

    def _redacted(self, stderr: IO[bytes]) -> str:
        stderr.seek(max(stderr.seek(0, os.SEEK_END) - 8192, 0))
        text = stderr.read(8192).decode(errors="replace")
        given = [*self._env.values(), *(word.rpartition("=")[2] for word in self._command[1:])]
        for value in given:
            if len(value) >= 12 and not value.startswith("-"):
                text = text.replace(value, "[hidden]")
        return _SECRET_LIKE.sub(r"\1[hidden]", text).strip()[-400:] or "it gave no reason"

    def _failure(self, fault: str) -> ConfigError:
        return ConfigError(f"exec plugin {self.name} {fault}; run it by hand, and log in again if it asks")


def _cluster_info(context: KubeContext, endpoint: Endpoint) -> Json:
    info: Json = {
        key: context.cluster[key]
        for key in ("server", "tls-server-name", "proxy-url")
        if key in context.cluster
    }
    if endpoint.insecure:
        info["insecure-skip-tls-verify"] = True
    if endpoint.authority:
        info["certificate-authority-data"] = base64.b64encode(endpoint.authority).decode()
    for extension in context.cluster.get("extensions", ()):
        if isinstance(extension, dict) and extension.get("name") == "client.authentication.k8s.io/exec":
            info["config"] = extension.get("extension")
    return info
