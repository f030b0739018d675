"""One list and watch, shared by every route that wants the same kind and selectors."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass

import structlog

from longwatch.kube import NAMESPACE, Json, Kind, Kube, informer
from longwatch.process import metrics
from longwatch.watching.outage import Outage
from longwatch.watching.routes import Route, selection_of

# Even a watch with no events hears from the server, because it is reopened at least every 90 s.
_DEAD_AFTER_SILENCE = 200.0

log = structlog.get_logger()


@dataclass(frozen=True)
class Source:
    kind: Kind
    # One of the namespaces that the instance is limited to, or "" for the whole cluster.
    scope: str
    label_selector: str | None
    field_selector: str | None

    def __str__(self) -> str:
        resource = ".".join(filter(None, (self.kind.plural, self.kind.group)))
        return f"{resource} in {self.scope}" if self.scope else resource

    def covers(self, namespace: str, name: str) -> bool:
        return not self.scope or self.scope == (namespace if self.kind.namespaced else name)


class Feed:
    """`on_listed` is called after each list, and is told whether a resync asked for that list."""

    def __init__(self, source: Source, on_listed: "Callable[[Feed, bool], None]") -> None:
        self.source, self._on_listed = source, on_listed
        self.routes: list[Route] = []
        self.listed = False
        self.absent = False
        self.resyncing = False
        self._restart: asyncio.Timeout | None = None
        self._heard_at = time.monotonic()
        self._outage = Outage()
        # During a list: for each route, the known names that the list has not shown yet.
        self._unseen: list[dict[str, set[str]]] = []

    async def run(self, kube: Kube) -> None:
        source, selector = self.source, selection_of(self.routes[0].watch)
        metrics.WATCH_AGE.labels(source.kind.plural, source.scope, selector).set_function(self._age)
        while True:
            self._restart = restart = asyncio.timeout(None)
            try:
                async with restart:
                    await self._follow(kube)
            except TimeoutError:
                if not restart.expired():
                    raise

    def resync(self) -> None:
        """List again, in case the watch has missed something without any error."""
        if self._restart and self.listed and not self.resyncing:
            self.resyncing = True
            self._restart.reschedule(0)

    async def _follow(self, kube: Kube) -> None:
        source = self.source
        fields = [source.field_selector] if source.field_selector else []
        if source.scope and not source.kind.namespaced:
            fields.append(f"metadata.name={source.scope}")
        events = informer.follow(
            kube,
            source.kind,
            namespace=source.scope if source.scope and source.kind.namespaced else None,
            labels=source.label_selector,
            fields=",".join(fields) or None,
            metadata_only=all(route.metadata_only for route in self.routes),
        )
        async with aclosing(events):
            async for event in events:
                self._handle(event)

    def problem(self) -> str | None:
        """Why this feed makes the watcher unready. A missing CRD does not: it only idles controllers."""
        if not self.listed or self._outage.is_lasting():
            return f"watch on {self.source}: {self._outage.error or 'not listed yet'}"
        if self._age() > _DEAD_AFTER_SILENCE:
            return f"watch on {self.source}: nothing heard for {self._age():.0f} s"
        return None

    def _age(self) -> float:
        return 0 if self.absent else time.monotonic() - self._heard_at

    def _handle(self, event: informer.Event) -> None:
        match event:
            case informer.Changed(obj) | informer.Deleted(obj):
                for route in self.routes:
                    route.update(*_identity(obj), obj if isinstance(event, informer.Changed) else None)
            case informer.ListStarted():
                self._begin_list()
                return
            case informer.Listed(objects):
                self._take_page(objects)
                self._heard_at = time.monotonic()
                return
            case informer.ListDone():
                self._end_list(absent=False)
                # An outage ends only when a watch opens: the server may allow lists and refuse watches.
                return
            case informer.KindAbsent():
                self._begin_list()
                self._end_list(absent=True)
            case informer.Interrupted(error):
                if self._outage.note(str(error)):
                    log.warning("watch interrupted, retrying", watch=str(self.source), error=str(error))
                return
        self._heard_at = time.monotonic()
        if self._outage.end():
            log.info("watch restored", watch=str(self.source))

    def _begin_list(self) -> None:
        self._unseen = [route.store.names() for route in self.routes]

    def _take_page(self, objects: Iterable[Json]) -> None:
        for obj in objects:
            namespace, name = _identity(obj)
            for route, unseen in zip(self.routes, self._unseen, strict=True):
                if namespace in unseen:
                    unseen[namespace].discard(name)
                route.update(namespace, name, obj)

    def _end_list(self, *, absent: bool) -> None:
        for route, unseen in zip(self.routes, self._unseen, strict=True):
            for namespace, names in unseen.items():
                for name in names:
                    if self.source.covers(namespace, name):
                        route.update(namespace, name, None)
        self._unseen, self.listed, self.absent = [], True, absent
        self._heard_at = time.monotonic()
        for_resync, self.resyncing = self.resyncing, False
        self._on_listed(self, for_resync)


def share_feeds(
    routes: Iterable[Route], namespaces: tuple[str, ...], on_listed: Callable[[Feed, bool], None]
) -> list[Feed]:
    feeds: dict[Source, Feed] = {}
    for route in routes:
        watch = route.watch
        limited = namespaces and (watch.kind.namespaced or watch.kind == NAMESPACE)
        for scope in namespaces if limited else [""]:
            source = Source(watch.kind, scope, watch.label_selector, watch.field_selector)
            feeds.setdefault(source, Feed(source, on_listed)).routes.append(route)
    return list(feeds.values())


def _identity(obj: Json) -> tuple[str, str]:
    return obj["metadata"].get("namespace", ""), obj["metadata"]["name"]
