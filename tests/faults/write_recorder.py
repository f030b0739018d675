"""Records one worker's writes, to Kubernetes and elsewhere, and ends the worker right after a chosen one."""

import asyncio
import json
import re
from contextlib import asynccontextmanager
from dataclasses import dataclass

from tests.support.proxy import Proxy

OWNER = "test.longwatch/run"

_SHARED = ("nodes", "skyhooks", "managedclusters", "managedclustersets")
_BY_CHANCE = {"resourceVersion", "generation", "managedFields", "CreatorRequestId", "sequence"}
_IDS = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d{4}-\d\d-\d\dT[\d:.]+Z|srv-\w+")


def comparable(value, run):
    """`value` without what differs between two runs by chance: their names, ids, versions and times."""
    text = _IDS.sub("*", json.dumps(value)).replace(run, "RUN")
    return json.loads(text, object_hook=lambda obj: {k: obj[k] for k in sorted(obj.keys() - _BY_CHANCE)})


@dataclass(frozen=True)
class Write:
    what: str
    body: str
    # It creates, deletes or scales, so no later write makes up for it.
    lasting: bool


class WriteRecorder:
    def __init__(self, run):
        self.run, self.writes = run, []
        self.fatal = self.kill = None
        self.tripped = False
        self._turn, self._worker = asyncio.Lock(), 0

    @asynccontextmanager
    async def turn(self):
        """Writes go one at a time, so that none of a dead worker's lands after its last."""
        sender = self._worker
        async with self._turn:
            if self.tripped or sender != self._worker:
                raise ConnectionResetError
            yield

    async def landed(self, what, body, *, lasting):
        """Raises ConnectionResetError if the worker is not to hear the answer."""
        write = Write(comparable(what, self.run), json.dumps(comparable(body, self.run)), lasting)
        self.writes.append(write)
        if write == self.fatal:
            self.fatal, self.tripped = None, True
            if self.kill:
                await self.kill()
            raise ConnectionResetError

    def admit_next_worker(self):
        self._worker, self.tripped = self._worker + 1, False


class View(Proxy):
    """Lists only the cluster-scoped objects labelled as one run's, so that runs can go side by side."""

    def __init__(self, kubeconfig, run):
        super().__init__(kubeconfig)
        self._run = run

    async def _handle(self, incoming):
        if incoming.method == "GET" and incoming.path.rpartition("/")[2] in _SHARED:
            terms = filter(None, (incoming.query.get("labelSelector"), f"{OWNER}={self._run}"))
            incoming = incoming.clone(rel_url=incoming.rel_url.update_query(labelSelector=",".join(terms)))
        return await super()._handle(incoming)


class WiredView(View):
    """A view whose writes cross a recorder."""

    def __init__(self, kubeconfig, wire):
        super().__init__(kubeconfig, wire.run)
        self._wire = wire
        self.call(self._answered, after=True, verb="write", times=None)

    async def _relay(self, request, reply, faults):
        if not request.is_write:
            return await super()._relay(request, reply, faults)
        try:
            async with self._wire.turn():
                return await super()._relay(request, reply, faults)
        except ConnectionResetError:
            return reply.drop()

    async def _answered(self, request):
        if request.status >= 300:
            return
        body = request.json if request.body else {}
        if request.resource == "events":
            about = {"reason": body.get("reason"), "kind": body.get("regarding", {}).get("kind")}
            await self._wire.landed(f"{request.verb} events *", about, lasting=False)
            return
        scales = bool({"replicas", "minReplicas"} & body.get("spec", {}).keys())
        what = f"{request.verb} {request.resource} {request.name or body['metadata']['name']}"
        await self._wire.landed(what, body, lasting=scales or request.verb in ("create", "delete"))
