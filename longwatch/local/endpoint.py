"""Just enough synchronous HTTP to set the stack up. It ignores proxy settings and reaches only loopback."""

import http.client
import json
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from longwatch.kube import Json
from longwatch.local.errors import StackError
from longwatch.local.ports import HOST

PATIENCE = 120  # Seconds. Only a fault takes this long, even on a busy machine.


@dataclass(frozen=True)
class Endpoint:
    port: int
    ca_file: Path | None = None
    token: str | None = field(default=None, repr=False)

    def call(self, method: str, path: str, body: Json | None = None, **headers: str) -> Json:
        """The answer's JSON, or {} for another type of answer. Raises `StackError` unless it succeeded."""
        headers = {"content-type": "application/json"} | {k.replace("_", "-"): v for k, v in headers.items()}
        if self.token:
            headers["authorization"] = f"Bearer {self.token}"
        try:
            connection = self._connection()
            try:
                connection.request(method, path, json.dumps(body, default=str) if body else None, headers)
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
            finally:
                connection.close()
        except (OSError, http.client.HTTPException) as error:
            raise StackError(f"{method} {path} on {HOST}:{self.port} failed: {error}") from None
        answer: Json = json.loads(text) if "json" in response.getheader("content-type", "") else {}
        if response.status >= 300:
            raise StackError(f"{method} {path} failed ({response.status}): {answer.get('message', text)}")
        return answer

    def serves(self, *paths: str) -> bool:
        try:
            for path in paths:
                self.call("GET", path)
        except StackError:
            return False
        return True

    def _connection(self) -> http.client.HTTPConnection:
        if self.ca_file is None:
            return http.client.HTTPConnection(HOST, self.port, timeout=30)
        context = ssl.create_default_context(cafile=self.ca_file)
        return http.client.HTTPSConnection(HOST, self.port, timeout=30, context=context)


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise StackError(f"Waited {PATIENCE} s for {what}.")
        time.sleep(0.05)
