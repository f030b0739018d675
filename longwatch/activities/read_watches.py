"""Watches on whatever a step read, so that a wait looks again as soon as one of those objects changes."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable

import structlog

from longwatch.kube import Kind, Kube, informer, reading
from longwatch.kube.errors import Expired
from longwatch.kube.reader import Read

# Past this many reads of one kind in one namespace, a single watch covers them all.
_NARROW_WATCHES = 8

log = structlog.get_logger()


class ReadWatches:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._tasks: dict[Read, asyncio.Task[None]] = {}
        # The resourceVersion of each kind's last event.
        self._heard: dict[Kind, str] = {}
        self.changed = asyncio.Event()

    def follow(self, reads: Collection[Read]) -> None:
        """Watch these reads and no others. Raises what ended an earlier watch, which never ends otherwise."""
        if any(map(self._is_behind_its_watch, reads)):
            self.changed.set()
        wanted = _merged(reads)
        for read, task in list(self._tasks.items()):
            if task.done():
                task.result()
            if read not in wanted:
                self._tasks.pop(read).cancel()
        for read in wanted - self._tasks.keys():
            self._tasks[read] = asyncio.create_task(self._watch(read))

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def _is_behind_its_watch(self, read: Read) -> bool:
        """A cached list may lack the change that woke the wait, and no second event would come for it."""
        answered, heard = read.version or "", self._heard.get(read.kind, "")
        # An aggregated API server may use resourceVersions that are not numbers.
        return read.cached and answered.isdecimal() and heard.isdecimal() and int(answered) < int(heard)

    async def _watch(self, read: Read) -> None:
        last_error = ""
        async for event in informer.follow(
            self._kube,
            read.kind,
            namespace=read.namespace,
            labels=read.labels,
            fields=read.fields,
            metadata_only=True,
            since=read.version,
        ):
            if isinstance(event, informer.Changed | informer.Deleted):
                self._heard[read.kind] = reading.version_of(event.object) or ""
                self.changed.set()
            # A list counts as a change, since an object may have changed between the step and this list.
            elif isinstance(event, informer.ListDone):
                # Versions may have gone back, as after a restore of etcd.
                self._heard.pop(read.kind, None)
                self.changed.set()
            # An object that has not changed for long is too old to watch from, and then a list follows.
            elif isinstance(event, informer.Interrupted) and not isinstance(event.error, Expired):
                if str(event.error) != last_error:
                    log.warning(
                        "cannot watch what a wait read, so it looks only every 30 s", error=str(event.error)
                    )
                last_error = str(event.error)


def _merged(reads: Iterable[Read]) -> set[Read]:
    groups: dict[Read, set[Read]] = defaultdict(set)
    for read in reads:
        groups[Read(read.kind, read.namespace)].add(read)
    return {read for whole, group in groups.items() for read in _covering(whole, group)}


def _covering(whole: Read, group: set[Read]) -> set[Read]:
    """`whole` has no resourceVersion, so its watch begins with a list. A single read is spared that."""
    return {whole} if len(group) > (1 if whole in group else _NARROW_WATCHES) else group
