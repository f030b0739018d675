"""Real `longwatch` processes, for tests of the command line and of crashes."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from longwatch.process.children import Child
from longwatch.testing import eventually

ROOT = Path(__file__).parents[2]


class Process:
    def __init__(self, child, log_file):
        self.child, self.log_file = child, log_file

    def lines(self, event=None):
        """The JSON log so far, or its lines with this message."""
        lines = [
            json.loads(line) for line in self.log_file.read_text().split("\n")[:-1] if line.startswith("{")
        ]
        return [line for line in lines if event in (None, line["event"])]

    async def logs(self, event, timeout=60):
        def found():
            ended = self.child.poll() is not None
            if ended and not self.lines(event):
                raise RuntimeError(f"it ended before logging {event!r}:\n{self.log_file.read_text()}")
            return self.lines(event)

        return await eventually(found, timeout)

    async def kill(self):
        await asyncio.to_thread(self.child.stop, 0)

    async def terminate(self):
        return await asyncio.to_thread(self.child.stop, 40)


class Processes:
    """Starts commands on the local stack as the instance of `harness`, whose methods then read their keys."""

    def __init__(self, stack, instance, directory, python=sys.executable):
        self.env = stack.env() | {"LONGWATCH_INSTANCE": instance}
        self.started, self.python = [], python
        self._directory, self._cleanup = directory, ExitStack()

    def spawn(self, *arguments, env=None, module="longwatch", cwd=ROOT):
        log_file = self._directory / f"{len(self.started)}-{arguments[0].strip('-')}.log"
        output = self._cleanup.enter_context(log_file.open("w"))
        command = [self.python, "-m", module, *map(str, arguments)]
        child = Child(command, env=self.env | (env or {}), cwd=cwd, stdout=output, stderr=output)
        self._cleanup.callback(child.stop, 0)
        self.started.append(Process(child, log_file))
        return self.started[-1]

    async def start(self, *arguments, **options):
        """Start `run`, `watcher` or `worker`, and wait until it is ready."""
        process = self.spawn(*arguments, **options)
        await process.logs("ready")
        return process

    async def run(self, *arguments, env=None, cwd=ROOT, timeout=60):
        """Run a command to its end, and return its CompletedProcess."""
        return await asyncio.to_thread(
            subprocess.run,
            [self.python, "-m", "longwatch", *map(str, arguments)],
            env=self.env | (env or {}),
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    def close(self):
        self._cleanup.close()
        # pytest shows this only for a test that failed.
        for process in self.started:
            print(f"--- {process.log_file.name}\n{process.log_file.read_text()[-6000:]}")


def run_own_tests(folder):
    """Run a project's tests as its user would, and return pytest's output once they have passed."""
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("LONGWATCH_", "PYTEST_"))
    }
    command = [sys.executable, "-m", "pytest", "-q"]
    with Child(
        command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        output, _ = run.communicate(timeout=200)
    assert run.returncode == 0, output
    return output


@pytest.fixture
def processes(stack, harness, tmp_path):
    made = Processes(stack, harness.instance, tmp_path)
    yield made
    made.close()
