"""Child processes and temporary directories that never outlive this process, even if it is killed.

Each has a guard: a shell that blocks on a pipe which only this process can write to. However this process
ends, the kernel closes the pipe and the guard cleans up. Unlike Linux's parent-death signal, that also works
on macOS, reaches grandchildren, and does not fire when the thread that started the child ends.
"""

import os
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


class _Guard:
    """Runs `script` when this process ends. It leads a process group of its own."""

    def __init__(self, script: str, *arguments: str) -> None:
        watched, self._pipe = os.pipe()
        try:
            self._shell = subprocess.Popen(
                ["/bin/sh", "-c", f"trap '' HUP INT TERM; read _; {script}", "longwatch-guard", *arguments],
                stdin=watched,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
                process_group=0,
            )
        finally:
            os.close(watched)
        self.group = self._shell.pid
        self._lock = threading.Lock()

    def dismiss(self) -> None:
        """Kill the guard and whatever is left in its group."""
        with self._lock:
            if self._shell.returncode is None:  # Until it is reaped, no other group can have this id.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.group, signal.SIGKILL)
                self._shell.wait()
                os.close(self._pipe)


class Child(subprocess.Popen[Any]):
    """A `Popen` that is killed, with its descendants, when this process ends.

    It runs outside the terminal's foreground group, so Ctrl-C reaches only the parent, which can then shut
    down in order. For that reason its stdin is empty unless given. Leaving a `with` block stops it.
    """

    def __init__(self, command: Sequence[str | os.PathLike[str]], **options: Any) -> None:
        self._guard = _Guard("kill -s KILL 0")
        options.setdefault("stdin", subprocess.DEVNULL)
        try:
            super().__init__(command, process_group=self._guard.group, **options)
        except BaseException:
            self._guard.dismiss()
            raise

    def poll(self) -> int | None:
        if (code := super().poll()) is not None:
            self._guard.dismiss()
        return code

    def wait(self, timeout: float | None = None) -> int:
        code = super().wait(timeout)
        self._guard.dismiss()
        return code

    def stop(self, grace: float = 10) -> int:
        """Send SIGTERM, then SIGKILL after `grace` seconds (at once if 0), and return the exit code."""
        if grace:
            self.terminate()
            with suppress(subprocess.TimeoutExpired):
                return self.wait(grace)
        self.kill()
        return self.wait()

    def __exit__(self, *exception: Any) -> None:
        self.stop()
        super().__exit__(*exception)


def run(
    command: Sequence[str | os.PathLike[str]],
    *,
    env: dict[str, str],
    timeout: float,
    input: str | None = None,
) -> subprocess.CompletedProcess[str]:
    """Like `subprocess.run` with captured text, but as a `Child`."""
    pipe = subprocess.PIPE
    with Child(command, env=env, stdin=pipe, stdout=pipe, stderr=pipe, text=True, errors="replace") as child:
        stdout, stderr = child.communicate(input, timeout)
    return subprocess.CompletedProcess(command, child.returncode, stdout, stderr)


@contextmanager
def temporary_directory() -> Iterator[Path]:
    """A private directory that is removed on leaving the block, or when this process ends."""
    path = tempfile.mkdtemp(prefix="longwatch-")
    # The pause gives child processes that write there the time to be killed first.
    guard = _Guard('sleep 1; rm -rf -- "$1"', path)
    try:
        yield Path(path)
    finally:
        shutil.rmtree(path, ignore_errors=True)
        guard.dismiss()
