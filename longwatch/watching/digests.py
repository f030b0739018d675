"""Short hashes that tell whether a key's watched objects, or a controller's code, have changed."""

import base64
import sys
from collections.abc import Iterable
from functools import cache
from hashlib import blake2b
from pathlib import Path

from longwatch.watching.routes import Routes

_BYTES = 8


async def key_digests(routes: Routes) -> dict[str, int]:
    """For each key, a hash of its name and of the watched fields of every object that maps to it now.

    This cannot be kept up event by event, because a change to one object can move others between keys.
    """
    digests: dict[str, int] = {}
    async for number, data, keys in routes.mapped_objects():
        part = _hash(b"%d %b" % (number, data))
        for key in keys:
            # A sum does not depend on the order in which the objects were seen.
            digests[key] = ((digests.get(key) or _hash(key.encode())) + part) % 256**_BYTES
    return digests


def pack(digests: Iterable[int]) -> str:
    return base64.b64encode(b"".join(digest.to_bytes(_BYTES) for digest in digests)).decode()


def unpack(packed: str) -> set[int]:
    data = base64.b64decode(packed)
    return {int.from_bytes(data[start : start + _BYTES]) for start in range(0, len(data), _BYTES)}


def code_digest(routes: Routes) -> str:
    """A hash of the controller's settings, its namespaces, and the source of its package and of ours.

    Settings count by their repr, so that not even a hash of a secret reaches Temporal.
    """
    controller = routes.controller
    code = filter(
        None, [controller.reconcile, controller.workflow, *controller.steps, *controller.operations]
    )
    # A `functools.partial` keeps its function in `func`.
    packages = {"longwatch", *(getattr(each, "func", each).__module__.partition(".")[0] for each in code)}
    parts = [controller.settings, sorted(routes.namespaces), *map(_source_digest, sorted(packages))]
    return f"{_hash(repr(parts).encode()):016x}"


@cache
def _source_digest(package: str) -> list[int]:
    """A module that is in no package counts together with the modules beside it, which it may import."""
    module = vars(sys.modules.get(package, object))
    files = [file for folder in module.get("__path__", ()) for file in Path(folder).rglob("*.py")]
    if not files and module.get("__file__"):
        files = list(Path(module["__file__"]).parent.glob("*.py"))
    return sorted(_hash(file.read_bytes()) for file in files if file.is_file())


def _hash(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=_BYTES).digest())
