"""Seeing from outside that work is done: through a watch, and in the servers' own request counts."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager

import orjson
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.bare import Api, Json
from benchmarks.results import NotDone, require

PATIENCE = 180.0


class Sightings:
    """When each object, by `name` or `namespace/name`, first arrived in the state that was asked for."""

    def __init__(self, api: Api, path: str, done: Callable[[Json], object], query: dict[str, str]) -> None:
        self.times: dict[str, float] = {}
        self._api, self._path, self._done, self._query = api, path, done, query
        self._missing: set[str] = set()
        self._error = ""
        self.progress = asyncio.Event()

    async def last_of(self, keys: Collection[str]) -> float:
        """Wait for all of these, and return the `perf_counter` reading at the last."""
        self._missing = set(keys) - self.times.keys()
        try:
            while self._missing:
                require(not self._error, self._error)
                self.progress.clear()
                await asyncio.wait_for(self.progress.wait(), PATIENCE)
        except TimeoutError:
            count, example = len(self._missing), min(self._missing)
            raise NotDone(f"{count} of {len(keys)} in {self._path} never got there, as {example}") from None
        return max(self.times[key] for key in keys)

    async def follow(self, version: str) -> None:
        try:
            while True:  # The server ends a watch that falls behind.
                query = {**self._query, "watch": "true", "resourceVersion": version}
                async with self._api.session.get(self._path, params=query, raise_for_status=True) as stream:
                    self.progress.set()
                    async for line in stream.content:
                        version = self._see(orjson.loads(line))
        except Exception as error:
            self._error = f"the watch on {self._path} failed: {error!r}"
            self.progress.set()

    def _see(self, event: Json) -> str:
        obj = event["object"]
        require(event["type"] != "ERROR", obj.get("message", ""))
        metadata = obj["metadata"]
        if event["type"] != "DELETED" and self._done(obj):
            key = "/".join(metadata[part] for part in ("namespace", "name") if part in metadata)
            self.times.setdefault(key, time.perf_counter())
            self._missing.discard(key)
            if not self._missing:
                self.progress.set()
        return str(metadata["resourceVersion"])


@asynccontextmanager
async def watching(
    api: Api, path: str, done: Callable[[Json], object] = bool, **query: str
) -> AsyncIterator[Sightings]:
    """Only what changes from now on is seen."""
    now = await api.list_metadata(path, limit="1")
    sightings = Sightings(api, path, done, query)
    task = asyncio.create_task(sightings.follow(now["metadata"]["resourceVersion"]))
    try:
        await sightings.progress.wait()
        yield sightings
    finally:
        task.cancel()
        await asyncio.wait([task])


def counts_by(exposition: str, metric: str, label: str, **wanted: str) -> Counter[str]:
    """One Prometheus counter, summed by a label over the series that have the `wanted` labels."""
    lines = "\n".join(line for line in exposition.splitlines() if line.startswith(metric + "{"))
    counts: Counter[str] = Counter()
    for family in text_string_to_metric_families(lines):
        for sample in family.samples:
            if wanted.items() <= sample.labels.items():
                counts[sample.labels[label]] += int(sample.value)
    return counts
