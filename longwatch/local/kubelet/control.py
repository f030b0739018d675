"""How a test makes simulated nodes and directs them. Each call sets an annotation, as kubectl can."""

import asyncio
import uuid
from collections.abc import Callable, Iterable, Mapping

from longwatch.kube import NODE, Json, Kube, annotations_of
from longwatch.local.endpoint import TIMEOUT
from longwatch.local.errors import StackError
from longwatch.local.kubelet import nodes
from longwatch.local.kubelet.rules import PodRule, read_rules, write_rules


def node(name: str, labels: Mapping[str, str] | None = None) -> Json:
    """The manifest of a node that the simulated kubelet looks after."""
    labels = {"kubernetes.io/hostname": name, **(labels or {}), nodes.LABEL: nodes.SIMULATED}
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}}


class Nodes:
    """Makes simulated nodes, directs their pods and reboots them. The `nodes` fixture makes it."""

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._added: list[str] = []

    async def add(
        self,
        name: str | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        rules: Iterable[PodRule] = (),
        reboot_seconds: float = 1,
        reboot_kind: nodes.RebootKind = "plain",
        shutdown_seconds: float = 1,
        notice_seconds: float = nodes.NOTICE,
    ) -> str:
        """Create a node, and return its name once it is Ready.

        Args:
            reboot_seconds: How long the node is down in each reboot.
            reboot_kind: `plain`, `graceful`, `graceful-unreported`, `slow-shutdown` or `delayed`.
            shutdown_seconds: How long the kubelet outlives the request for a reboot, in a `graceful`,
                `slow-shutdown` or `delayed` one.
            notice_seconds: How long the node can be down before it reads `Unknown`.
        """
        if reboot_kind not in nodes.REBOOT_KINDS:
            raise ValueError(
                f"reboot_kind must be one of {', '.join(nodes.REBOOT_KINDS)}, not {reboot_kind!r}"
            )
        name = name or f"node-{uuid.uuid4().hex[:8]}"
        manifest = node(name, labels)
        manifest["metadata"]["annotations"] = {
            nodes.RULES: write_rules(rules),
            nodes.REBOOT_SECONDS: str(reboot_seconds),
            nodes.REBOOT_KIND: reboot_kind,
            nodes.SHUTDOWN_SECONDS: str(shutdown_seconds),
            nodes.NOTICE_SECONDS: str(notice_seconds),
        }
        await self._kube.create(NODE, manifest)
        self._added.append(name)
        await self._wait(name, lambda found: nodes.RULES_READ in found)
        return name

    async def direct(self, name: str, *rules: PodRule) -> None:
        """Replace a node's rules, and return once they are in force. They apply to running pods too."""
        text = write_rules(rules)
        await self._annotate(name, nodes.RULES, text)
        await self._wait(name, lambda found: found.get(nodes.RULES_READ) == read_rules(text)[1])

    async def reboot(self, name: str) -> None:
        """Begin a reboot, and return once the kubelet has taken the request."""
        await self._annotate(name, nodes.REBOOT, "now")
        await self._wait(name, lambda found: found.get(nodes.REBOOT) != "now")

    async def set_reboot_seconds(self, name: str, seconds: float) -> None:
        """Set how long a reboot lasts, one under way included. With `math.inf` the node stays down."""
        await self._annotate(name, nodes.REBOOT_SECONDS, str(seconds))

    async def reboots(self, name: str) -> int:
        """How many reboots the node has come back from."""
        return nodes.reboots_of(await self._get(name))

    async def _close(self) -> None:
        """Delete the nodes that `add` made, and with them their pods."""
        while self._added:
            await self._kube.delete(NODE, self._added.pop())

    async def _get(self, name: str) -> Json:
        if (found := await self._kube.get(NODE, name)) is None:
            raise StackError(f"There is no node {name}.")
        return found

    async def _annotate(self, name: str, key: str, value: str) -> None:
        await self._kube.patch(NODE, name, None, {"metadata": {"annotations": {key: value}}})

    async def _wait(self, name: str, seen: Callable[[Mapping[str, str]], bool]) -> None:
        try:
            async with asyncio.timeout(TIMEOUT):
                while not seen(annotations_of(await self._get(name))):  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
        except TimeoutError:
            label = f"{nodes.LABEL}={nodes.SIMULATED}"
            raise StackError(f"The simulated kubelet did not answer. Has {name} the label {label}?") from None
