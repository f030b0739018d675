"""A command's connection to Temporal, its time limit, and turning each failure into one line."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import TypeVar

import click
from temporalio.client import Client
from temporalio.service import RPCError

from longwatch.cli.common.options import Command, combined, instance_option, option, positive_duration
from longwatch.cli.common.plugins import CODEC_ADVICE, chosen_plugins, temporal_plugin_option
from longwatch.client.keys import Ended, Stuck, Suspended, Unanswered, Undecodable
from longwatch.client.steering import Refused, Unreadable
from longwatch.core.text import format_duration
from longwatch.process.connections import connect_temporal

T = TypeVar("T")

# For every command that talks to Temporal. The command's function gets only `instance`.
temporal_options = combined(instance_option, temporal_plugin_option)


def timeout_option(default: str) -> Callable[[Command], Command]:
    return option(
        "--timeout", type=positive_duration, metavar="DURATION", default=default, help="How long to wait."
    )


def run_within(timeout: timedelta | None, work: Awaitable[T]) -> T:
    """Run a command that needs no Temporal, and fail it at its --timeout."""
    try:
        return asyncio.run(asyncio.wait_for(work, timeout.total_seconds() if timeout else None))
    except TimeoutError:
        raise click.ClickException(f"timed out after {format_duration(timeout or timedelta())}") from None


class Session:
    """Runs a command's requests.

    The command keeps `note_on_failure` up to date with what the user should know if it fails at that point,
    such as whether their signal arrived. That text is added to the error message.
    """

    client: Client

    def __init__(self, timeout: timedelta) -> None:
        self._timeout = timeout
        self.note_on_failure = ""

    def note(self, text: str) -> None:
        self.note_on_failure = text

    def run(self, conversation: Callable[[], Awaitable[T]], *, endless: bool = False) -> T:
        """An `endless` conversation applies the timeout to each of its requests by itself."""
        try:
            return asyncio.run(self._run(conversation, endless))
        except Unreadable as error:
            problem = f"{error}; {CODEC_ADVICE}"
        except (Ended, Refused, Suspended) as error:
            raise click.ClickException(str(error)) from None
        except Stuck as error:
            problem = f"{error}; {error.remedy}"
        except Undecodable as error:
            problem = f"{error}; {CODEC_ADVICE}"
        except Unanswered as error:
            problem = str(error)
        except TimeoutError:
            problem = f"timed out after {format_duration(self._timeout)}"
        except RPCError as error:
            address = self.client.service_client.config.target_host
            problem = f"Temporal at {address} failed a call: {error.status.name} {error.message}"
        raise click.ClickException("; ".join(filter(None, (problem, self.note_on_failure))))

    async def _run(self, conversation: Callable[[], Awaitable[T]], endless: bool) -> T:
        self.client = await connect_temporal(plugins=chosen_plugins())
        async with asyncio.timeout(None if endless else self._timeout.total_seconds()):
            return await conversation()
