"""A way to the API server on which everything that a client sends arrives late."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

from longwatch.local.ports import HOST
from longwatch.local.stack import Stack


@asynccontextmanager
async def delayed_kubeconfig(stack: Stack, seconds: float) -> AsyncIterator[Path]:
    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        upstream = await asyncio.open_connection(HOST, urlsplit(stack.server).port)
        await asyncio.gather(_copy(reader, upstream[1], seconds), _copy(upstream[0], writer, 0))

    with closing(await asyncio.start_server(relay, HOST)) as server:
        path, address = stack.directory / "delayed", f"https://{HOST}:{server.sockets[0].getsockname()[1]}"
        path.write_text(stack.kubeconfig.read_text().replace(stack.server, address))
        yield path


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, seconds: float) -> None:
    with closing(writer), suppress(ConnectionError):
        while data := await reader.read(2**20):
            await asyncio.sleep(seconds)
            if not writer.is_closing():
                writer.write(data)
