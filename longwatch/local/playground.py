"""A stack for use by hand, with nodes, a Cloud Map namespace, and the commands that point a shell at it."""

import json
import os
import shlex
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from longwatch.kube import Json
from longwatch.local.endpoint import Loopback
from longwatch.local.kubelet import PodRule, node
from longwatch.local.kubelet.nodes import RULES
from longwatch.local.kubelet.rules import write_rules
from longwatch.local.members import registration
from longwatch.local.stack import Stack
from longwatch.process.errors import require_extra

NODES = ("node-1", "node-2", "node-3")
CLOUD_MAP_NAMESPACE = "longwatch.local"
CLUSTER_NAMESPACE = "fleet"
LONGWATCH = (sys.executable, "-m", "longwatch")

_EXPORTED = ("KUBECONFIG", "TEMPORAL_", "LONGWATCH_")
# moto takes the service and the region from here, and checks no signature.
_AUTHORIZATION = (
    "AWS4-HMAC-SHA256 Credential=local/20300101/us-east-1/servicediscovery/aws4_request, "
    "SignedHeaders=host, Signature=0"
)


@contextmanager
def playground(crds: Path | None = None, *, aws: bool) -> Iterator[Stack]:
    """A running stack with three nodes. Inside the block, SIGTERM is a KeyboardInterrupt as Ctrl-C is."""
    if aws:
        # Checked here because the stack would check only after it has downloaded its programs.
        require_extra("The local stack", "moto", "flask", "flask_cors")
    numbers = (signal.SIGINT, signal.SIGTERM)
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        with Stack(crds, aws=aws) as stack:
            _create(stack, map(node, NODES))
            if aws:
                call_cloud_map(stack, "CreateHttpNamespace", {"Name": CLOUD_MAP_NAMESPACE})
            yield stack
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def members_of(hub: Stack, count: int, crds: Path | None) -> Iterator[dict[str, Stack]]:
    """More stacks with three nodes each. On the hub, the first is labelled staging and the rest prod."""
    with ExitStack() as running:
        members = {}
        for number in range(1, count + 1):
            name, env = f"member-{number}", "staging" if number == 1 else "prod"
            members[name] = stack = running.enter_context(Stack(crds))
            _create(stack, [*map(_rebooting_node, NODES), _namespace("nodewright")])
            objects = registration(CLUSTER_NAMESPACE, name, {"env": env}, stack.kubeconfig).values()
            _create(hub, [_namespace(CLUSTER_NAMESPACE), *objects] if number == 1 else objects)
        yield members


def _rebooting_node(name: str) -> Json:
    """It reboots when a rollout asks for that, as with NVIDIA's agent."""
    rule = PodRule(
        pod="*-interrupt-reboot-*", container="interrupt", reboot=True, reboot_marker="$SKYHOOK_RESOURCE_ID"
    )
    manifest = node(name)
    manifest["metadata"]["annotations"] = {RULES: write_rules([rule])}
    return manifest


def _namespace(name: str) -> Json:
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}


def _create(stack: Stack, objects: Iterable[Json]) -> None:
    items = {"apiVersion": "v1", "kind": "List", "items": list(objects)}
    stack.kubectl("create", "--validate=false", "-f", "-", input=json.dumps(items))


def call_cloud_map(stack: Stack, operation: str, request: Json) -> Json:
    """Call moto without the AWS SDK, which would read the user's profile."""
    return Loopback(int(stack.aws_endpoint.rpartition(":")[2])).call(
        "POST",
        "/",
        request,
        authorization=_AUTHORIZATION,
        content_type="application/x-amz-json-1.1",
        x_amz_target=f"Route53AutoNaming_v20170314.{operation}",
    )


def directions(stack: Stack, *, aws: bool) -> str:
    """Where the stack is, and what to paste into another shell to use it."""
    script = stack.directory / "env"
    lines = _shell_lines(stack, aws)
    script.write_text("".join(f"{line}\n" for line in lines))
    return "\n".join(
        [
            f"Kubeconfig  {stack.kubeconfig}",
            f"Temporal    {stack.temporal_address}",
            f"Web UI      {stack.ui_url}",
            f"Nodes       {', '.join(NODES)}",
            *([f"Cloud Map   {stack.aws_endpoint}, namespace {CLOUD_MAP_NAMESPACE}"] if aws else []),
            "",
            f"In another terminal, run `. {shlex.quote(str(script))}` or paste:",
            "",
            *(f"  {line}" for line in lines),
        ]
    )


def _shell_lines(stack: Stack, aws: bool) -> list[str]:
    programs = stack.directory / "bin"
    programs.mkdir(exist_ok=True)
    for name in ("kubectl", "temporal"):
        (programs / name).symlink_to(stack.binary(name).absolute())
    launcher = programs / "longwatch"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(LONGWATCH)} "$@"\n')
    launcher.chmod(0o755)
    env, prefixes = stack.env(), (*_EXPORTED, *(["AWS_"] if aws else []))
    # The user's other variables, such as TEMPORAL_API_KEY or AWS_PROFILE, would point clients elsewhere.
    conflicting = sorted(name for name in os.environ if name.startswith(prefixes) and name not in env)
    return [
        *([f"unset {shlex.join(conflicting)}"] if conflicting else []),
        *(f"export {name}={shlex.quote(value)}" for name, value in env.items() if name.startswith(prefixes)),
        f'export PATH={shlex.quote(str(programs))}:"$PATH"',
    ]
