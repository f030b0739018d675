"""Keeps the answers to operations' cached lists up to date from a watch, so a repeat needs no request."""

import asyncio
from dataclasses import dataclass, field

import orjson

from longwatch.activities.shared_watches import Change, SharedWatches, Subscription
from longwatch.kube import SECRET, Json, key_of
from longwatch.kube.reading import Page, Read, version_of

# Less than the time between a wait's rechecks, so that those reach the server even if a watch hangs.
_LIFETIME = 25.0
_MOST_OBJECTS = 200


@dataclass
class _Answer:
    # As JSON, because a caller may change what it is given.
    objects: dict[str, bytes]
    version: str
    subscription: Subscription = field(init=False)

    def update(self, change: Change, is_selected: bool) -> None:
        self.version = version_of(change.object) or ""
        if is_selected:
            self.objects[change.key] = orjson.dumps(change.object)
        else:
            self.objects.pop(change.key, None)

    def discard(self) -> None:
        self.subscription.close()


class CachedLists:
    def __init__(self, shared: SharedWatches) -> None:
        self._shared = shared
        self._answers: dict[Read, _Answer] = {}

    def recall(self, read: Read) -> Page | None:
        if not (answer := self._answers.get(read)) or not answer.subscription.is_live:
            return None
        return Page([orjson.loads(each) for _, each in sorted(answer.objects.items())], answer.version)

    def keep(self, read: Read, objects: list[Json]) -> None:
        if read.kind == SECRET or len(objects) > _MOST_OBJECTS or not (read.version or "").isdecimal():
            return
        if older := self._answers.get(read):
            older.discard()
        answer = _Answer({key_of(each): orjson.dumps(each) for each in objects}, read.version or "")
        answer.subscription, self._answers[read] = Subscription(read, answer.update, answer.discard), answer
        self._shared.subscribe(answer.subscription)
        asyncio.get_running_loop().call_later(_LIFETIME, self._expire, read, answer)

    def _expire(self, read: Read, answer: _Answer) -> None:
        answer.discard()
        if self._answers.get(read) is answer:
            del self._answers[read]
