"""Follows whatever a step read, so that a wait looks again as soon as one of those objects changes."""

import asyncio
from collections.abc import Collection

from longwatch.activities.shared_watches import SharedWatches, Subscription
from longwatch.kube import Kind
from longwatch.kube.reading import Read


class ReadWatches:
    def __init__(self, shared: SharedWatches, unwatched: Collection[Kind] = ()) -> None:
        self._shared, self._unwatched = shared, unwatched
        self._subscriptions: dict[Read, Subscription] = {}
        self.changed = asyncio.Event()

    def follow(self, reads: Collection[Read]) -> None:
        """Follow these reads and no others."""
        earlier, self._subscriptions = self._subscriptions, {}
        for read in (each for each in reads if each.kind not in self._unwatched):
            # A read with a version starts afresh, since a cached list may lack the change that woke the wait.
            if read.version is None and read in earlier:
                self._subscriptions[read] = earlier.pop(read)
            else:
                self._subscriptions[read] = Subscription(
                    read, lambda *_: self.changed.set(), self.changed.set
                )
                self._shared.subscribe(self._subscriptions[read])
        for subscription in earlier.values():
            subscription.close()

    def close(self) -> None:
        self.follow(())
