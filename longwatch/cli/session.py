"""One short conversation with Temporal, in which every failure ends as one line."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import TypeVar

import click
from temporalio.client import Client
from temporalio.service import RPCError

from longwatch.cli.options import Command, option, positive_duration
from longwatch.connections import connect_temporal
from longwatch.durations import format_duration
from longwatch.remote import Ended, Suspended, Unanswered

T = TypeVar("T")


def timeout_option(default: str) -> Callable[[Command], Command]:
    return option(
        "--timeout", type=positive_duration, metavar="DURATION", default=default, help="How long to wait."
    )


class Session:
    """`standing` is what stays true if the command fails from here on, and is added to its message."""

    client: Client

    def __init__(self, timeout: timedelta) -> None:
        self._timeout = timeout
        self.standing = ""

    def run(self, conversation: Callable[[], Awaitable[T]]) -> T:
        try:
            return asyncio.run(self._run(conversation))
        except (Ended, Suspended) as error:
            raise click.ClickException(str(error)) from None
        except Unanswered as error:
            problem = str(error)
        except TimeoutError:
            problem = f"timed out after {format_duration(self._timeout)}"
        except RPCError as error:
            address = self.client.service_client.config.target_host
            problem = f"Temporal at {address} failed a call: {error.status.name} {error.message}"
        raise click.ClickException("; ".join(filter(None, (problem, self.standing))))

    async def _run(self, conversation: Callable[[], Awaitable[T]]) -> T:
        self.client = await connect_temporal()
        async with asyncio.timeout(self._timeout.total_seconds()):
            return await conversation()
