"""What the fault proxy records, and how a fault chooses its requests."""

import asyncio
import inspect
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from longwatch.testing import eventually

_PATH = re.compile(
    r"/(?:api|apis/[^/]+)/[^/]+(?:/namespaces/[^/]+(?=/(?!status$|finalize$)))?/([^/]+)(?:/([^/]+))?(/.+)?"
)
_VERBS = {"POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}


@dataclass(eq=False)
class Request:
    method: str
    path: str
    query: dict
    headers: dict = field(repr=False)
    body: bytes = field(repr=False)
    time: float  # time.monotonic() on arrival
    client_name: str | None = None  # The common name of the client's certificate.
    status: int | None = None  # The server's or the injected one; None until there is one.
    open: bool = True

    def __post_init__(self):
        parts = _PATH.fullmatch(self.path)
        plural, self.name, subresource = parts.groups() if parts else ("", None, None)
        self.resource = plural + (subresource or "")
        reading = (
            "watch" if self.query.get("watch") == "true" else "get" if self.name or not parts else "list"
        )
        self.verb = "dry-run" if "dryRun" in self.query else _VERBS.get(self.method, reading)
        self.is_write = self.method != "GET" and self.verb != "dry-run"
        self.is_record = "/namespaces/default/leases" in self.path

    @property
    def json(self):
        return json.loads(self.body)

    def matches(self, *, verb=None, resource=None, name=None, path="", where=None, records=False):
        """`verb` is an RBAC verb, "read" (get or list) or "write"; `path` is any part of the path.

        Workers renew their records all the time, so those requests match only with `records`.
        """
        group = "write" if self.is_write else "watch" if self.verb == "watch" else "read"
        return (
            self.is_record == records
            and verb in (None, self.verb, group)
            and resource in (None, self.resource)
            and name in (None, self.name)
            and path in self.path
            and (where is None or bool(where(self)))
        )


@dataclass(eq=False)
class Fault:
    action: str
    value: object
    after: bool
    match: dict
    skip: int
    times: int | None
    hits: list = field(default_factory=list)
    released: asyncio.Event = field(default_factory=asyncio.Event)
    _matched: int = 0

    def claims(self, request):
        if self.released.is_set() or not request.matches(**self.match):
            return False
        self._matched += 1
        return self._matched > self.skip and (self.times is None or self._matched <= self.skip + self.times)

    async def reached(self, count=1, timeout=30):
        """Wait until the fault has affected `count` requests, and return the last of those."""
        await eventually(lambda: len(self.hits) >= count, timeout)
        return self.hits[count - 1]

    def release(self):
        """Let held requests continue, and affect no further request."""
        self.released.set()


class Rules:
    """The faults that a test can ask for. Each also takes `skip`, `times` and the filters of `matches`."""

    def __init__(self):
        self.faults = []

    def hold(self, *, after=False, **which):
        """Hold the request, or with `after` its answer, until `release`, even if a writer disconnects."""
        return self._add("hold", None, after, **which)

    def call(self, function: Callable, *, after=False, **which):
        """Run `function(request)`, sync or async, before the server sees it or `after` it has."""
        return self._add("call", function, after, **which)

    def fail(self, status, *, body=None, headers=None, after=False, **which):
        """Answer with `status` and a Status object, or `body`. With `after` the server acts first."""
        if body is None:
            body = json.dumps({"kind": "Status", "code": status, "message": "injected by the proxy"}).encode()
        return self._add("fail", (status, body, headers), after, **which)

    def cut(self, *, after=False, at=None, **which):
        """Hang up before the server sees the request, `after` it has, or `at` a byte of the answer."""
        return self._add("cut", at, after or at is not None, **which)

    def silence(self, *, at=0, **which):
        """Pass on the answer's headers and `at` bytes, then keep the connection open and say nothing."""
        return self._add("silence", at, True, **which)

    def rechunk(self, size, **which):
        """Send the answer in separate pieces of `size` bytes."""
        return self._add("rechunk", size, True, **which)

    def heal(self):
        """Release every fault."""
        for fault in self.faults:
            fault.release()

    def _add(self, action, value, after, *, skip=0, times=1, **match):
        inspect.signature(Request.matches).bind(None, **match)  # A misspelt filter fails here, in the test.
        self.faults.append(Fault(action, value, after, match, skip, times))
        return self.faults[-1]
