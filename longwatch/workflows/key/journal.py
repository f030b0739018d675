"""Lets a pass outlast a workflow run without repeating anything.

Temporal limits the length of a run's history, and a coroutine cannot be carried into the next run. So the
next run calls `reconcile` from the top, and the steps that had finished are answered from this journal.
"""

import hashlib
import json
from collections import deque
from datetime import UTC, datetime
from typing import Any

import orjson

from longwatch.core.wire import LARGEST_PAYLOAD, encode
from longwatch.core.wire.keys import JournalEntry, KeyState, SavedRound
from longwatch.workflows.key.engine import Engine


def entry_key(name: str, arguments: Any) -> str:
    """Identifies a step and its arguments in a few bytes."""
    options = orjson.OPT_NON_STR_KEYS | orjson.OPT_SORT_KEYS
    return hashlib.sha256(orjson.dumps([name, arguments], default=repr, option=options)).hexdigest()[:16]


class Journal:
    """The results of one round's steps, calls and sleeps, in the order in which they finished."""

    def __init__(self, engine: Engine, state: KeyState, saved: SavedRound | None) -> None:
        self._engine, self._state = engine, state
        self._round = saved or SavedRound(engine.now().timestamp(), state.details)
        self._unread = deque(self._round.entries)
        self._wanted: set[str] = set()
        self._clock = saved.began_at if saved else None
        self._complete = True
        # `reconcile` must recall what it recalled the first time. It then remembers the same again.
        self._latest_details, state.details = state.details, self._round.details

    @property
    def is_replaying(self) -> bool:
        return bool(self._unread)

    def now(self) -> datetime:
        """The time, which during a replay is what it was at the same point in the earlier run."""
        return self._engine.now() if self._clock is None else datetime.fromtimestamp(self._clock, UTC)

    async def take(self, key: str) -> JournalEntry | None:
        """The entry for `key`, once the entries before it have been taken by their own branches.

        None if there is no such entry. If `is_replaying` still holds then, `reconcile` has taken a different
        path than in the earlier run.
        """
        unread, wanted = self._unread, self._wanted
        if unread:
            wanted.add(key)
            try:
                # This is checked only when every branch is waiting, so one entry is handed out at a time.
                await self._engine.until(
                    lambda: not unread or unread[0].key == key or unread[0].key not in wanted
                )
            finally:
                wanted.discard(key)
        entry = unread.popleft() if unread and unread[0].key == key else None
        self._clock = entry.at if entry else None
        return entry

    def add(self, key: str, value: Any) -> None:
        self._round.entries.append(JournalEntry(key, self._engine.now().timestamp(), value))

    def note_gap(self) -> None:
        """Something ended without a result, so a replay could not follow the same path."""
        self._complete = False

    def stop_replaying(self) -> None:
        self._unread.clear()
        self._state.details = self._latest_details

    def save(self) -> SavedRound | None:
        """What the next run needs. None if that is incomplete, not JSON, or too large to carry."""
        try:
            size = len(json.dumps([entry.value for entry in self._round.entries], allow_nan=False))
        except (TypeError, ValueError):
            return None
        size += len(self._round.entries) * len(
            json.dumps(encode(JournalEntry(entry_key("", ""), 1e9 / 7, 0)))
        )
        if not self._complete or size > LARGEST_PAYLOAD:
            return None
        return SavedRound(self._round.began_at, self._round.details, list(self._round.entries))

    def clear(self) -> None:
        """Free the results, since a worker keeps thousands of idle workflows in memory."""
        self._round.entries = []
