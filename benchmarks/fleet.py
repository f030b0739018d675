"""What a FleetRollout costs its hub, with 20 and with 200 profiles.

`python -m benchmarks.fleet` starts a hub and one member, to which every profile leads. The member runs
`rollout` on one node. The hub is one `longwatch run`. It exits with 1 if a target is missed.
"""

import asyncio
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import yaml

from benchmarks import machine
from benchmarks.processes import Process
from longwatch.controllers.fleet import FLEET_ROLLOUT
from longwatch.kube import NAMESPACE, Kube
from longwatch.local.members import registration
from longwatch.local.playground import LONGWATCH, members_of
from longwatch.local.stack import Stack

EXAMPLE = Path(__file__).parent.parent / "examples" / "manifests" / "fleet.yaml"
SIZES, MOST_MIB, MOST_GROWTH = (20, 200), 300, 1.3
# The first has every cluster's operation, connections and watches open together.
WAVES = {"all at once": {"maxConcurrent": 1000, "soak": "20s"}, "10 at a time": {"maxConcurrent": 10}}


def launch(stack: Stack, name: str, *flags: str) -> Process:
    command = [*LONGWATCH, "run", f"--instance={name}", *flags]
    return Process(name, command, stack.env(), stack.directory / f"{name}.log")


async def measure(
    hub: Stack, member: Stack, size: int, wave: dict[str, object]
) -> tuple[float, float, float]:
    """The seconds until it is complete, the hub's CPU seconds for each cluster, and its peak MiB."""
    namespace, manifest = f"fleet-{time.time_ns()}", yaml.safe_load(EXAMPLE.read_text())
    manifest["metadata"]["namespace"], manifest["spec"]["template"]["metadata"]["name"] = namespace, namespace
    manifest["spec"]["waves"] = [{"name": "all", "selector": {}, **wave}]
    async with await Kube.connect(hub.kubeconfig) as kube:
        await kube.create(NAMESPACE, {"metadata": {"name": namespace}})
        for number in range(size):
            for kind, obj in registration(namespace, f"cluster-{number}", {}, member.kubeconfig).items():
                await kube.create(kind, obj)
        flags = "--controllers=fleet", f"--namespaces={namespace}", f"--cluster-namespaces={namespace}"
        process = launch(hub, namespace, *flags)
        try:
            await process.ready()
            began, idle = time.perf_counter(), process.cpu_seconds()
            await kube.create(FLEET_ROLLOUT, manifest)

            def is_complete() -> bool:
                return any(each.get("message") == "Every wave is done." for each in process.passes)

            await process.until("that every wave is done", is_complete, 900)
            cpu = (process.cpu_seconds() - idle) / size
            return time.perf_counter() - began, cpu, machine.mebibytes(process.pid, peak=True)
        finally:
            process.stop()


def main() -> int:
    is_met = True
    with ExitStack() as running:
        hub = running.enter_context(Stack())
        [member] = running.enter_context(members_of(hub, 1, None)).values()
        flags = "--controllers=rollout", "--rollout-agent-image=example.invalid/agent:1"
        running.callback(launch(member, "member", *flags).stop)
        for title, wave in WAVES.items():
            found = [asyncio.run(measure(hub, member, size, wave)) for size in SIZES]
            for size, (seconds, cpu, peak) in zip(SIZES, found, strict=True):
                print(f"{title}, {size} profiles: {seconds:.0f} s, {cpu:.3f} s of CPU each, {peak:.0f} MiB")
            is_met &= found[1][1] <= MOST_GROWTH * found[0][1] and found[1][2] < MOST_MIB
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
