"""A small synchronous HTTP client for the set-up. It ignores proxy settings and reaches only loopback."""

import http.client
import json
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from longwatch.kube import Json
from longwatch.local.errors import StackError
from longwatch.local.ports import HOST

TIMEOUT = 120  # Seconds. Even on a busy machine, a wait this long means that something is broken.


@dataclass(frozen=True)
class Loopback:
    port: int
    ca_file: Path | None = None
    token: str | None = field(default=None, repr=False)
    _kept: http.client.HTTPConnection | None = None

    @contextmanager
    def kept_open(self) -> Iterator[Self]:
        """A copy whose calls share one connection. A TLS handshake costs more than most calls."""
        with closing(self._connection()) as connection:
            yield replace(self, _kept=connection)

    def call(self, method: str, path: str, body: Json | None = None, **headers: str) -> Json:
        """The answer's JSON, or {} for another type of answer. Raises `StackError` unless it succeeded."""
        headers = {"content-type": "application/json"} | {k.replace("_", "-"): v for k, v in headers.items()}
        if self.token:
            headers["authorization"] = f"Bearer {self.token}"
        try:
            with nullcontext(self._kept) if self._kept else closing(self._connection()) as connection:
                connection.request(method, path, json.dumps(body, default=str) if body else None, headers)
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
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
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            raise StackError(f"Waited {TIMEOUT} s for {what}.")
        time.sleep(0.05)
