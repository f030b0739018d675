"""What the scenes share: narration, checked claims, kubectl and Longwatch's processes."""

import asyncio
import shlex
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Self

from rich.console import Console
from temporalio.client import Client

from longwatch.client.keys import read_status
from longwatch.core.text import one_line
from longwatch.kube import Json, Kube
from longwatch.local.errors import StackError
from longwatch.local.playground import LONGWATCH
from longwatch.local.stack import Stack
from longwatch.process.children import Child

MANIFESTS = Path(__file__).parent
COOLDOWN = "3s"
PLANNER_QUEUE = "planner"
_SETTINGS = (
    f"--cooldown={COOLDOWN}",
    f"--planner-task-queue={PLANNER_QUEUE}",
    "--rollout-agent-image=registry.example.com/agent:1.0.0",
)
_PATIENCE = 120.0


class Stage:
    def __init__(
        self, stack: Stack, kube: Kube, client: Client, console: Console, cleanup: ExitStack
    ) -> None:
        self.stack, self.kube, self.client = stack, kube, client
        self.claims = 0
        self._console, self._cleanup = console, cleanup
        self._logs: list[Path] = []

    @classmethod
    @asynccontextmanager
    async def set(cls, stack: Stack, console: Console) -> AsyncIterator[Self]:
        client = await Client.connect(stack.temporal_address)
        async with await Kube.connect(stack.kubeconfig) as kube:
            with ExitStack() as cleanup:
                yield cls(stack, kube, client, console, cleanup)

    def heading(self, text: str) -> None:
        self._console.print(f"\n{text}", style="bold")

    def say(self, text: str, style: str = "") -> None:
        self._console.print(f"  {text}", style=style)

    def claim(self, text: str, seen: object, expected: object = True) -> None:
        """Print `text` if what was seen is what was expected, and otherwise end the demo."""
        if seen != expected:
            self.say(f"FAILED  {text}", "bold red")
            for log in self._logs:
                for line in log.read_text(errors="replace").splitlines()[-5:]:
                    self.say(f"{log.stem}: {one_line(line, 400)}", "dim")
            raise StackError(f"a claim did not hold: {text} (expected {expected!r}, saw {seen!r})")
        self.claims += 1
        self.say(f"ok  {text}", "green")

    async def claim_soon(
        self, text: str, look: Callable[[], Awaitable[object]], expected: object = True
    ) -> None:
        self.claim(text, await _watch_for(look, expected), expected)

    def spawn(self, name: str, *command: str | Path) -> tuple[Child, Path]:
        log = self.stack.directory / f"{name}.log"
        with log.open("w") as output:
            child = Child(command, env=self.stack.env(), stdout=output, stderr=subprocess.STDOUT)
        self._cleanup.callback(child.stop, 0)
        self._logs.append(log)
        return child, log

    async def start(self, role: str, name: str) -> Child:
        """Start `longwatch watcher` or `longwatch worker`, and wait until it is ready."""
        arguments = [role, "--controllers=all,rollout"]
        self.say(f"$ longwatch {' '.join(arguments)} &", "cyan")
        child, log = self.spawn(name, *LONGWATCH, *arguments, *_SETTINGS)

        async def settled() -> bool:
            return child.poll() is not None or '"ready"' in log.read_text()

        if not await _watch_for(settled, True) or child.poll() is not None:
            self.claim(f"the {role} starts", False)
        return child

    async def longwatch(self, *arguments: str, shown: bool = True) -> str:
        """Run a command to its end in the folder of the manifests, and return what it printed."""
        if shown:
            self.say(f"$ longwatch {shlex.join(arguments)}", "cyan")
        command, env = [*LONGWATCH, *arguments], self.stack.env()
        result = await asyncio.to_thread(
            subprocess.run, command, env=env, cwd=MANIFESTS, capture_output=True, text=True, timeout=_PATIENCE
        )
        if result.returncode:
            raise StackError(f"longwatch {shlex.join(arguments)} failed: {result.stderr}")
        for line in filter(None, result.stdout.splitlines() if shown else ()):
            self.say(f"  {line}")
        return result.stdout

    async def apply(self, manifest: str) -> None:
        text = (MANIFESTS / f"{manifest}.yaml").read_text()
        await self.kubectl("create", "--validate=false", "-f", "-", input=text, shown=False)

    def start_kubectl(self, name: str, *arguments: str) -> tuple[Child, Path]:
        self._show(arguments)
        return self.spawn(name, self.stack.binary("kubectl"), *arguments)

    async def kubectl(self, *arguments: str, input: str | None = None, shown: bool = True) -> None:
        if shown:
            self._show(arguments)
        result = await asyncio.to_thread(self.stack.kubectl, *arguments, input=input, check=False)
        if result.returncode:
            raise StackError(f"kubectl {arguments[0]} failed: {result.stderr}")

    async def idle(self, controller: str, key: str) -> Json:
        """Wait until the key has no pass running or due, and return its status."""
        status: Json = {}

        async def is_idle() -> bool:
            status.update(await read_status(self.client, "longwatch", controller, key) or {})
            return bool(status.get("recent")) and not status["running"] and not status["pending"]

        if not await _watch_for(is_idle, True):
            self.claim(f"{controller} {key} becomes idle", False)
        return status

    async def explain(self, controller: str, key: str, last: int = 1) -> None:
        """Show what caused the key's latest passes, preferring those that wrote something."""
        status = await self.idle(controller, key)
        self.say(f"Why longwatch/{controller}/{key} ran, from its `status` query:")
        passes = [each for each in status["recent"] if each["write_count"]] or status["recent"]
        for each in reversed(passes[:last]):
            causes = "; ".join(cause["reason"] or cause["kind"] for cause in each["causes"])
            self.say(f"  pass {each['number']}: {one_line(causes, 200)}", "dim")
            writes = [write for write in each["writes"] if " Event " not in write]
            if outcome := ", ".join(writes) or each["message"]:
                self.say(f"    -> {one_line(outcome, 200)}", "dim")

    def _show(self, arguments: tuple[str, ...]) -> None:
        self.say(f"$ kubectl {shlex.join(arguments)}", "cyan")


async def exit_code(child: Child) -> int | None:
    """The child's exit code, or None if it is still running after two minutes."""

    async def ended() -> bool:
        return child.poll() is not None

    await _watch_for(ended, True)
    return child.poll()


async def _watch_for(look: Callable[[], Awaitable[object]], expected: object) -> object:
    deadline = time.monotonic() + _PATIENCE
    while (seen := await look()) != expected and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return seen
