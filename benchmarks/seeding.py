"""Filling a cluster in seconds: the API server stores one template, and its copies go straight to etcd."""

import asyncio
import uuid
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping, Sequence

import aiohttp

from benchmarks.bare import Json
from benchmarks.bench import Bench
from benchmarks.observing import PATIENCE
from benchmarks.results import require
from longwatch.kube import NAMESPACE, NODE, Kind

Blanks = Mapping[str, int | str]

_COPIES_PER_TRANSACTION = 100


def path(kind: Kind, namespace: str | None = None, *rest: str) -> str:
    root = f"/apis/{kind.api_version}" if kind.group else "/api/v1"
    return "/".join([root, *(["namespaces", namespace] if namespace else []), kind.plural, *rest])


def fill(template: bytes, blanks: Blanks) -> bytes:
    """Replace each blank with text of its own length, since protobuf stores lengths. Numbers are padded."""
    for blank, value in blanks.items():
        text = str(value).zfill(len(blank)) if isinstance(value, int) else value
        if len(text) != len(blank):
            raise ValueError(f"{text!r} does not fit the blank {blank!r}")
        template = template.replace(blank.encode(), text.encode())
    return template


async def create(bench: Bench, kind: Kind, obj: Json) -> Json:
    """Through the API server, with its status if it has one."""
    namespace, name = obj["metadata"].get("namespace"), obj["metadata"]["name"]
    typed = {"apiVersion": kind.api_version, "kind": kind.name, **obj}
    created = await bench.api.create(path(kind, namespace), typed)
    if "status" in obj:
        return await bench.api.patch(path(kind, namespace, name, "status"), {"status": obj["status"]})
    return created


async def create_namespaces(bench: Bench, *names: str) -> None:
    for name in names:
        await create(bench, NAMESPACE, {"metadata": {"name": name}})


async def copy(
    bench: Bench,
    kind: Kind,
    template: Json,
    numbers: Sequence[int],
    blanks: Callable[[int], Blanks],
    *,
    watched: bool = False,
) -> list[str]:
    """Store a copy of `template` for each number, and return their keys once the API server has them all.

    Kubernetes never gives two objects one version, and a watch that resumes among such skips the rest.
    So while they are `watched`, each gets a transaction of its own.
    """
    per_transaction = 1 if watched else _COPIES_PER_TRANSACTION
    metadata = (await create(bench, kind, template))["metadata"]
    key = "/".join(metadata[part] for part in ("namespace", "name") if part in metadata).encode()
    keys = [fill(key, blanks(number)) for number in numbers]
    prefix = _prefix(kind)
    async with aiohttp.ClientSession(bench.etcd_url, raise_for_status=True) as etcd:
        removed = await _call(etcd, "deleterange", {"key": _text(prefix + key), "prev_kv": True})
        require(removed.get("prev_kvs"), f"etcd does not keep {kind.plural} under {prefix.decode()}")
        stored = b64decode(removed["prev_kvs"][0]["value"])
        for start in range(0, len(keys), per_transaction):
            puts = []
            for index in range(start, min(start + per_transaction, len(keys))):
                value = fill(stored, {metadata["uid"]: str(uuid.uuid4()), **blanks(numbers[index])})
                puts.append({"request_put": {"key": _text(prefix + keys[index]), "value": _text(value)}})
            written = await _call(etcd, "txn", {"success": puts})
    await _until_cached(bench, kind, int(written["header"]["revision"]))
    return [key.decode() for key in keys]


async def remove_all(bench: Bench, *kinds: Kind) -> None:
    async with aiohttp.ClientSession(bench.etcd_url, raise_for_status=True) as etcd:
        for prefix in map(_prefix, kinds):
            # "0" is the character after "/".
            await _call(etcd, "deleterange", {"key": _text(prefix), "range_end": _text(prefix[:-1] + b"0")})


async def _until_cached(bench: Bench, kind: Kind, revision: int) -> None:
    """Not by a watch, which the API server may drop in such a flood."""
    query = {"resourceVersion": "0", "fieldSelector": "metadata.name=none"}
    async with asyncio.timeout(5 * PATIENCE):
        while True:
            cached = await bench.api.list_metadata(path(kind), **query)
            if int(cached["metadata"]["resourceVersion"]) >= revision:
                return
            await asyncio.sleep(0.2)


def _prefix(kind: Kind) -> bytes:
    is_custom = "." in kind.group
    folder = "minions" if kind == NODE else f"{kind.group}/{kind.plural}" if is_custom else kind.plural
    return f"/registry/{folder}/".encode()


def _text(data: bytes) -> str:
    return b64encode(data).decode()


async def _call(etcd: aiohttp.ClientSession, verb: str, request: Json) -> Json:
    async with etcd.post(f"/v3/kv/{verb}", json=request) as response:
        answer: Json = await response.json()
    return answer
