"""Takes and keeps the objects that an operation holds.

A hold is in the operation's record before it is on the object, and leaves the object first. So whatever ends
the record also finds all that there is to release.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from longwatch.core.outcomes import StepFailed
from longwatch.core.text import first_and_count, one_line
from longwatch.core.wire.operations import Attempt, Hold, Milestones
from longwatch.kube import Forbidden, Json, KindMissing, Kube, OutOfScope, annotations_of
from longwatch.records import holds
from longwatch.records import operations as rules
from longwatch.records.holds import HELD_BY, Waiter
from longwatch.records.store import Store


@dataclass(frozen=True)
class Holder:
    """One step's view of its operation's holds. `held` are those of the blocks that enclose the step."""

    kube: Kube
    store: Store
    attempt: Attempt
    reached: Milestones
    held: list[Hold]

    @property
    def _name(self) -> str:
        return holds.holder_name(self.store.instance, self.attempt)

    async def take(self, hold: Hold, since: float) -> str:
        """Take the object if it is free. Otherwise say on it that we wait, and return what for."""
        while obj := await holds.read(self.kube, hold):
            holder, key = holds.holder_of(obj), holds.waiter_key(self.attempt)
            if holder in ("", self._name):
                if await self._write(hold, obj, {HELD_BY: self._name, key: None}):
                    return ""
            elif key in annotations_of(obj):
                await self._fail_in_a_deadlock(hold, obj)
                return f"{hold}, which is held by {one_line(holder, 200)}"
            else:
                await self._write(hold, obj, {key: Waiter(self._name, since, self.held).stored()})
        raise StepFailed(f"{hold} does not exist")

    async def keep(self) -> None:
        """A restore of Temporal or a person may have ended a hold. An object that is gone needs none."""
        for hold in self.held:
            while (obj := await holds.read(self.kube, hold)) and holds.holder_of(obj) != self._name:
                if holder := holds.holder_of(obj):
                    raise StepFailed(f"{hold} is now held by {one_line(holder, 200)}")
                if await self._write(hold, obj, {HELD_BY: self._name}):
                    break

    async def let_go(self, hold: Hold) -> None:
        await self.store.change(self.attempt, partial(rules.without_hold, attempt=self.attempt, hold=hold))

    async def who_waits(self) -> str:
        found = [
            f"{waiter.name} waits for {hold}" for hold in self.held for waiter in await self._waiters(hold)
        ]
        return first_and_count(found, len(found)) if found else ""

    async def _write(self, hold: Hold, obj: Json, annotations: dict[str, str | None]) -> bool:
        await self.store.change(
            self.attempt,
            lambda record: rules.with_hold(rules.advanced(record, self.attempt, self.reached), hold),
        )
        is_written = await holds.annotate(self.kube, hold, obj, annotations)
        # The record may have ended in between, and then nothing else would release the object.
        if is_written and (self.attempt.token, hold) not in rules.held(await self.store.get(self.attempt)):
            await holds.release(self.kube, hold, self.store.instance, self.attempt)
            return False
        return is_written

    async def _fail_in_a_deadlock(self, wanted: Hold, obj: Json) -> None:
        """Each waiter in the circle finds it, and they agree that the one that came last gives up."""
        own = next((waiter for waiter in holds.waiters_of(obj) if waiter.name == self._name), None)
        if own and (others := await self._circle(wanted, self.held, {own.name}, own)):
            names = " and ".join(waiter.name for waiter in others)
            raise StepFailed(f"deadlock over {wanted}: this operation and {names} wait for each other")

    async def _circle(self, wanted: Hold, held: list[Hold], seen: set[str], own: Waiter) -> list[Waiter]:
        """A chain of earlier waiters that leads from one of `held` to the holder of `wanted`."""
        for hold in held:
            for waiter in await self._waiters(hold):
                if waiter.name in seen or (waiter.since, waiter.name) > (own.since, own.name):
                    continue
                seen.add(waiter.name)
                if wanted in waiter.holds:
                    return [waiter]
                if rest := await self._circle(wanted, waiter.holds, seen, own):
                    return [waiter, *rest]
        return []

    async def _waiters(self, hold: Hold) -> list[Waiter]:
        # Another controller's operation can hold what this one may not read.
        with suppress(Forbidden, OutOfScope, KindMissing):
            if obj := await holds.read(self.kube, hold):
                return holds.waiters_of(obj)
        return []
