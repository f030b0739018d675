"""A real watcher and a real worker behind fault proxies, and the faults that are injected into them."""

import asyncio
import json
import signal
from contextlib import suppress

from tests.controllers.cloudmap.aws_proxy import Refusal

ROLES = ("watcher", "worker")
_EXPIRED = json.dumps({"type": "ERROR", "object": {"kind": "Status", "code": 410, "reason": "Expired"}})


class Chaos:
    def __init__(self, processes, api, aws, flags, note):
        self._processes, self._api, self._aws, self._flags, self._note = processes, api, aws, flags, note
        self._running, self._lost_answers = {}, 0
        self._answer, aws._answer = aws._answer, self._answer_or_lose
        for role in ROLES:
            self._spawn(role)

    async def ready(self):
        for role in ROLES:
            await self._running[role].logs("ready", 120)

    async def kill(self, role):
        """Kill a process. A worker is killed just after its next write, if one comes soon: the worst time."""
        victim = self._running[role]
        if role == "worker":
            written = asyncio.Event()

            async def strike(_):
                await victim.kill()
                written.set()

            fault = self._api.call(strike, after=True, verb="write")
            with suppress(TimeoutError):
                await asyncio.wait_for(written.wait(), 2)
            fault.release()
        await victim.kill()
        self._note(f"SIGKILL the {role}")
        self._spawn(role)

    async def disturb(self, rng):
        api, times, after = self._api, rng.randint(1, 3), rng.random() < 0.5
        verb, status = rng.choice(("read", "write")), rng.choice((429, 500, 503))
        fault = rng.choice(("cut", "cut", "fail", "cut watches", "expire watches", "lose AWS's answers"))
        self._note(f"{fault}: {verb=} {times=} {after=} {status=}")
        if fault == "cut":
            api.cut(verb=verb, after=after, times=times)
        elif fault == "fail":
            api.fail(status, verb=verb, after=after, times=times)
        elif fault == "lose AWS's answers":
            self._lost_answers += times
        else:
            # A watcher that is dead or starting has no open watch.
            with suppress(AssertionError, ConnectionError):
                if fault == "cut watches":
                    api.cut_watches()
                else:
                    await api.inject(f"{_EXPIRED}\n".encode())

    def relent(self):
        self._api.heal()
        self._lost_answers = 0

    def died_unaided(self):
        return [
            process.log_file.name
            for process in self._processes.started
            if process.child.poll() != (None if process in self._running.values() else -signal.SIGKILL)
        ]

    def _spawn(self, role):
        flags = (*self._flags, f"--kubeconfig={self._api.kubeconfig}")
        self._running[role] = self._processes.spawn(role, *flags, env={"AWS_ENDPOINT_URL": self._aws.url})

    async def _answer_or_lose(self, action, request):
        answer = await self._answer(action, request)
        if self._lost_answers and not action.startswith(("List", "Get")):
            self._lost_answers -= 1
            raise Refusal("InternalFailure", status=500)
        return answer
