"""Reads collections page by page, for both the client and the informer."""

import asyncio
import math
import re
import time
from collections.abc import AsyncGenerator, Collection, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

import orjson

from longwatch.kube.errors import Expired, KubeError, Unreadable
from longwatch.kube.kinds import SECRET, Json, Kind
from longwatch.kube.metadata import key_of
from longwatch.kube.resources import M, parse
from longwatch.kube.selectors import Selector, field_query
from longwatch.kube.targets import Target

if TYPE_CHECKING:
    from longwatch.kube.transport import Transport

_LIST_ATTEMPTS = 3
FIRST_PAGE = 200
# Every page costs the server a scan of what remains, and costs us about 15 times its size in memory.
# So pages grow only for a list that would otherwise take more than _PAGES of them.
_PAGE_BYTES, _LARGEST_PAGE_BYTES = 768 * 1024, 2 * 2**20
_PAGES = 128
_COUNT_AFTER_PAGES = 8
_LARGEST_PAGE = 10_000
# A little more than the server's own limit of 60 s, so that its explanation arrives first.
_TIMEOUT = 65.0
# orjson stops at 1,024 levels, and the API server at 10,000.
_DEEP = 1000
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]|[^\s"\[\]{},:]+', re.DOTALL)


@dataclass(frozen=True)
class Page:
    objects: list[Json]
    resource_version: str


def selection(
    labels: str | Selector | Mapping[str, str] | None, fields: str | Mapping[str, str] | None
) -> dict[str, str]:
    if isinstance(labels, Mapping):
        labels = Selector.parse({"matchLabels": dict(labels)})
    query = {"labelSelector": str(labels or ""), "fieldSelector": field_query(fields or "")}
    return {key: value for key, value in query.items() if value}


def accept(metadata_only: bool, shape: str = "PartialObjectMetadata") -> str:
    # Aggregated APIs may not offer the short form, so the full one stays acceptable.
    return (
        f"application/json;as={shape};g=meta.k8s.io;v=v1,application/json"
        if metadata_only
        else "application/json"
    )


def decode(target: Target, content: bytes) -> Json:
    decoded = _parse(content) or _parse_deep(content)
    if not isinstance(decoded, dict):
        raise Unreadable(
            f"cannot {target}: the answer is not a JSON object; check that the URL is an API server's"
        )
    return decoded


def version_of(answer: Json) -> str | None:
    return (answer.get("metadata") or {}).get("resourceVersion")


def _parse(content: bytes) -> object:
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:
        return None


def _parse_deep(content: bytes) -> object:
    """Parse slowly what is nested too deeply for orjson, so that one object cannot break a whole list."""
    levels: list[list[Any]] = [[]]
    is_deep = False
    try:
        for token in _TOKEN.findall(content):
            if token in (b"[", b"{"):
                levels.append([])
                is_deep |= len(levels) > _DEEP
                continue
            value = levels.pop() if token in (b"]", b"}") else orjson.loads(token)
            if token == b"}":
                value = dict(zip(value[::2], value[1::2], strict=True))
            levels[-1].append(value)
        [[whole]] = levels
    except (ValueError, TypeError, IndexError):
        return None
    # This checks less than orjson, which must have had another reason to refuse a shallow answer.
    return whole if is_deep else None


def typed(kind: Kind, obj: Json) -> Json:
    """Set apiVersion and kind, which the server omits in list items and replaces in metadata-only answers."""
    obj["apiVersion"], obj["kind"] = kind.api_version, kind.name
    return obj


async def snapshot(
    transport: "Transport",
    target: Target,
    query: dict[str, str],
    model: type[M] | None,
    metadata_only: bool,
    cached: bool,
    memory: "ListMemory | None",
) -> "tuple[list[Any], Read]":
    """All selected objects as of one moment, and that read. A list that expires halfway begins again."""
    selectors = query.get("labelSelector"), query.get("fieldSelector")
    read = Read(target.kind, target.namespace, *selectors, cached=cached, asked_at=time.monotonic())
    memory = memory if cached and not metadata_only else None
    found: list[Any] = []
    keys: list[str] = []
    secrets: list[Json] = []

    def take(page: Page) -> Read:
        found.extend(page.objects if model is None else [parse(model, obj) for obj in page.objects])
        keys.extend(map(key_of, page.objects if read.labels else ()))
        secrets.extend(page.objects if target.kind == SECRET else ())
        return replace(read, version=page.resource_version or None, keys=keys, secrets=secrets)

    if memory and (kept := memory.recall(read)):
        return found, take(kept)
    attempt = 1
    while True:
        del found[:], keys[:]
        listing = pages(transport, target, query, metadata_only=metadata_only, cached=cached)
        try:
            async with aclosing(listing):
                async for page in listing:
                    answered = take(page)
            if memory and len(page.objects) == len(found):
                memory.keep(answered, page.objects)
            return found, answered
        except Expired:
            if attempt == _LIST_ATTEMPTS:
                raise
            attempt += 1


async def pages(
    transport: "Transport",
    target: Target,
    query: dict[str, str],
    *,
    metadata_only: bool,
    cached: bool = False,
    timeout: float = _TIMEOUT,
) -> AsyncGenerator[Page]:
    """Yield the pages of one consistent list. The next page is fetched while the caller handles this one."""

    async def fetch(position: dict[str, str]) -> bytes:
        media = accept(metadata_only, "PartialObjectMetadataList")
        return await transport.request(target, query | position, accept=media, timeout=min(timeout, _TIMEOUT))

    content = await fetch({"resourceVersion": "0"} if cached else {"limit": str(FIRST_PAGE)})
    listed = stored = number = 0
    while True:
        page, token = _page(target, content)
        if not token:
            yield page
            return
        listed += len(page.objects)
        if (number := number + 1) == _COUNT_AFTER_PAGES:
            stored = await _count_stored(transport, target, min(timeout, _TIMEOUT))
        limit = _page_limit(len(page.objects) / len(content), max(listed, stored))
        ahead = asyncio.create_task(fetch({"limit": str(limit), "continue": token}))
        try:
            del content
            await asyncio.sleep(0)
            yield page
            del page
            content = await ahead
        finally:
            if not ahead.cancel() and not ahead.cancelled():
                ahead.exception()


def _page_limit(objects_per_byte: float, objects: int) -> int:
    fewest, most = objects_per_byte * _PAGE_BYTES, objects_per_byte * _LARGEST_PAGE_BYTES
    limit = min(max(objects / _PAGES, fewest), most)
    return min(max(int(limit), 50), _LARGEST_PAGE)


async def list_metadata(
    transport: "Transport", target: Target, query: dict[str, str], timeout: float | None = None
) -> Json:
    """The `metadata` of a list, for the price of one object. It is empty if the answer has none."""
    media = accept(True, "PartialObjectMetadataList")
    content = await transport.request(target, query | {"limit": "1"}, accept=media, timeout=timeout)
    metadata = decode(target, content).get("metadata")
    return metadata if isinstance(metadata, dict) else {}


async def _count_stored(transport: "Transport", target: Target, timeout: float) -> int:
    """About how many objects the list scans, or 0. The server counts only for a request with no selector."""
    try:
        return int((await list_metadata(transport, target, {}, timeout)).get("remainingItemCount") or 0)
    except KubeError:
        return 0


def _page(target: Target, content: bytes) -> tuple[Page, str | None]:
    answer = decode(target, content)
    try:
        objects = [typed(target.kind, obj) for obj in answer["items"] or ()]
        return Page(objects, answer["metadata"].get("resourceVersion", "")), answer["metadata"].get(
            "continue"
        )
    except (KeyError, TypeError, AttributeError):
        # Treating it as an empty list would make every object look deleted.
        raise Unreadable(f"cannot {target}: the answer is not a list of objects") from None


@dataclass(frozen=True)
class Read:
    """The objects that one request asked about, described so that a watch can follow them."""

    kind: Kind
    namespace: str | None
    labels: str | None = None
    fields: str | None = None
    # The resourceVersion of the answer, if it had one. A watch from there misses no later change.
    version: str | None = field(default=None, compare=False)
    cached: bool = False
    # When the request began, by the monotonic clock.
    asked_at: float = field(default=-math.inf, compare=False)
    # The objects that a label selector found. They can leave the selection without being deleted.
    keys: Collection[str] = field(default=(), compare=False)
    # Empty for the worker's own cluster.
    cluster: str = ""
    # The Secrets in the answer, whose values a dry run hides.
    secrets: Collection[Json] = field(default=(), compare=False, repr=False)

    @classmethod
    def of_object(cls, kind: Kind, name: str, namespace: str | None) -> "Read":
        fields = selection(None, {"metadata.name": name})["fieldSelector"]
        return cls(kind, namespace, fields=fields, asked_at=time.monotonic())


class ListMemory(Protocol):
    """Answers cached lists in place of the server."""

    def recall(self, read: Read) -> Page | None: ...

    def keep(self, read: Read, objects: list[Json]) -> None: ...
