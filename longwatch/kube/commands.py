"""Reads a command's output and exit code from the WebSocket of `pods/exec`."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from longwatch.kube import reading
from longwatch.kube.errors import KubeError, Unreachable, Unreadable
from longwatch.kube.refusals import from_status
from longwatch.kube.targets import Target

# Each message begins with the number of its channel. Version 5 adds only a way to close the input.
PROTOCOL = "v4.channel.k8s.io"
_STDOUT, _STDERR, _STATUS = b"\1", b"\2", b"\3"
_LARGEST_OUTPUT = 8 * 2**20


@dataclass(frozen=True)
class CommandResult:
    """What `Kube.exec` returns. The output is read as UTF-8."""

    exit_code: int
    stdout: str = field(repr=False)
    stderr: str = field(repr=False)


class CommandFailed(KubeError):
    """A command exited with a code other than 0. Its output may hold secrets, so only `result` has it."""

    def __init__(self, text: str, result: CommandResult) -> None:
        super().__init__(text)
        self.result = result


def query(command: Sequence[str], container: str | None) -> list[tuple[str, str]]:
    chosen = [("container", container)] if container else []
    return [*(("command", word) for word in command), *chosen, ("stdout", "true"), ("stderr", "true")]


async def collect(target: Target, frames: AsyncIterator[bytes]) -> CommandResult:
    """Wait for the command's end, also if its output is too large to keep."""
    channels, size = {_STDOUT: bytearray(), _STDERR: bytearray(), _STATUS: bytearray()}, 0
    async for frame in frames:
        channel, data = frame[:1], frame[1:]
        size += len(data) if channel != _STATUS else 0
        if channel in channels and (channel == _STATUS or size <= _LARGEST_OUTPUT):
            channels[channel] += data
    if not channels[_STATUS]:
        raise Unreachable(f"cannot {target}: the connection ended before the command's exit code came")
    code = _exit_code(target, bytes(channels[_STATUS]))
    if size > _LARGEST_OUTPUT:
        raise Unreadable(f"cannot {target}: the command exited with code {code}, but printed over 8 MiB")
    return CommandResult(code, *(channels[one].decode(errors="replace") for one in (_STDOUT, _STDERR)))


def _exit_code(target: Target, content: bytes) -> int:
    status = reading.decode(target, content)
    if status.get("status") == "Success":
        return 0
    for cause in (status.get("details") or {}).get("causes") or ():
        if cause.get("reason") == "ExitCode":
            return int(cause["message"])
    raise from_status(target, status.get("code") or 500, status)
