"""A bare, pooled client for the API server. kopf's handlers use it too, so it imports no Longwatch."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import orjson
import yaml

Json = dict[str, Any]
Item = TypeVar("Item")

MERGE, STRATEGIC = "application/merge-patch+json", "application/strategic-merge-patch+json"
# Longwatch's own bounds: connections in a process, and writes at once in a step.
CONNECTIONS, CONCURRENCY = 64, 16


class Api:
    def __init__(self, kubeconfig: str | Path) -> None:
        config = yaml.safe_load(Path(kubeconfig).read_text())
        cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        trust = ssl.create_default_context(cafile=cluster["certificate-authority"])
        self.session = aiohttp.ClientSession(
            cluster["server"],
            connector=aiohttp.TCPConnector(ssl=trust, limit=CONNECTIONS),
            # On loopback, compression only costs time.
            headers={"Authorization": f"Bearer {user['token']}", "Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=2**20,
        )

    async def get(self, path: str, metadata_as: str = "", **query: str) -> Json:
        accept = (
            f"application/json;as={metadata_as};g=meta.k8s.io;v=v1" if metadata_as else "application/json"
        )
        return await self._call("GET", path, params=query, headers={"Accept": accept})

    async def list_metadata(self, path: str, **query: str) -> Json:
        return await self.get(path, "PartialObjectMetadataList", **query)

    async def create(self, path: str, body: Json) -> Json:
        headers = {"Content-Type": "application/json"}
        return await self._call("POST", path, data=orjson.dumps(body), headers=headers)

    async def patch(self, path: str, body: Json, content_type: str = MERGE) -> Json:
        return await self._call(
            "PATCH", path, data=orjson.dumps(body), headers={"Content-Type": content_type}
        )

    async def _call(self, method: str, path: str, **options: Any) -> Json:
        async with self.session.request(method, path, **options) as response:
            content = await response.read()
        if not response.ok:
            raise RuntimeError(f"{method} {path} answered {response.status}: {content[:500]!r}")
        answer: Json = orjson.loads(content)
        return answer


async def each(
    items: Iterable[Item], action: Callable[[Item], Awaitable[object]], concurrency: int = CONCURRENCY
) -> None:
    remaining = iter(items)

    async def work() -> None:
        for item in remaining:
            await action(item)

    await asyncio.gather(*(work() for _ in range(concurrency)))
