"""`kube.exec` against the real kubelet and containerd."""

from datetime import timedelta

import pytest

from longwatch.kube import CommandFailed, CommandResult, KubeError, Unreachable
from tests.controllers.rollout.fleet import skyhook_only
from tests.nodes.fleet import on_machines

pytestmark = [*on_machines, skyhook_only]


async def test_a_command_gives_its_output_its_exit_code_or_the_cause_of_its_failure(fleet, kube):
    await fleet.add_pod("shell", fleet.names[0])
    pod = "shell", fleet.apps
    both_streams = ["sh", "-c", 'hostname; echo "$0" >&2', "a&b=c é"]
    assert await kube.exec(*pod, both_streams) == CommandResult(0, "shell\n", "a&b=c é\n")
    assert (await kube.exec(*pod, ["seq", "50000"])).stdout.split() == [str(n + 1) for n in range(50000)]
    assert await kube.exec(*pod, ["cat"], container="main") == CommandResult(0, "", "")

    assert (await kube.exec(*pod, ["sh", "-c", "exit 3"], check=False)).exit_code == 3
    with pytest.raises(CommandFailed, match="exited with code 1") as failure:
        await kube.exec(*pod, ["cat", "/absent"])
    assert "No such file" in failure.value.result.stderr
    with pytest.raises(KubeError, match="executable file not found"):
        await kube.exec(*pod, ["absent"])
    with pytest.raises(Unreachable):
        await kube.exec(*pod, ["sleep", "600"], timeout=timedelta(seconds=3))
