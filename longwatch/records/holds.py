"""What an operation leaves on an object that it holds or waits for. These annotations are a stored format."""

from contextlib import suppress
from dataclasses import dataclass, field

import orjson
from pydantic import ValidationError

from longwatch.core.text import one_line
from longwatch.core.wire import adapter, encode
from longwatch.core.wire.operations import Attempt, Hold
from longwatch.kube import Conflict, Json, KindMissing, Kube, NotFound, annotations_of

# Any text here holds the object, so a person or another program can hold one too.
HELD_BY = "operation.longwatch/held-by"
AWAITED_BY = "awaited-by.operation.longwatch/"


@dataclass(frozen=True)
class Waiter:
    """Who waits for an object, and what it holds meanwhile."""

    name: str
    since: float = 0.0
    holds: list[Hold] = field(default_factory=list)

    def stored(self) -> str:
        return orjson.dumps(encode(self)).decode()


def holder_name(instance: str, attempt: Attempt) -> str:
    return f"{attempt.operation} {attempt.item} (instance {instance}, attempt {attempt.token})"


def waiter_key(attempt: Attempt) -> str:
    return AWAITED_BY + attempt.token


def holder_of(obj: Json) -> str:
    return annotations_of(obj).get(HELD_BY, "")


def waiters_of(obj: Json) -> list[Waiter]:
    marks = sorted(annotations_of(obj).items())
    return [_read_waiter(text) for key, text in marks if key.startswith(AWAITED_BY)]


async def read(kube: Kube, hold: Hold) -> Json | None:
    return await kube.get(hold.kind, hold.name, hold.namespace, metadata_only=True)


async def annotate(kube: Kube, hold: Hold, obj: Json, annotations: dict[str, str | None]) -> bool:
    """False if the object has changed since it was read."""
    patch, version = {"metadata": {"annotations": annotations}}, obj["metadata"]["resourceVersion"]
    try:
        await kube.patch(hold.kind, hold.name, hold.namespace, patch, resource_version=version)
    except (Conflict, NotFound):
        return False
    return True


async def release(kube: Kube, hold: Hold, instance: str, attempt: Attempt) -> None:
    """Remove whatever this attempt has left on the object."""
    with suppress(KindMissing):
        while obj := await read(kube, hold):
            own = [HELD_BY] if holder_of(obj) == holder_name(instance, attempt) else []
            own += annotations_of(obj).keys() & {waiter_key(attempt)}
            if not own or await annotate(kube, hold, obj, dict.fromkeys(own)):
                return


def _read_waiter(text: str) -> Waiter:
    """A waiter that is not an operation gives only its name."""
    try:
        waiter: Waiter = adapter(Waiter).validate_json(text)
    except ValidationError:
        return Waiter(one_line(text, 200))
    return waiter
