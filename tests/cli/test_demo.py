import asyncio
import io
import re
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from rich.console import Console

from longwatch.local.demo.stage import Stage
from longwatch.local.endpoint import Loopback
from longwatch.local.errors import StackError
from longwatch.process.children import Child
from longwatch.testing import eventually
from tests.release.test_walkthroughs import blocks, follow
from tests.support.processes import ROOT


@pytest.mark.install
@pytest.mark.timeout(480)
async def test_every_claim_holds_and_keep_stays_up_until_it_is_stopped(tmp_path):
    log, command = tmp_path / "log", [sys.executable, "-m", "longwatch", "demo", "--keep"]
    with log.open("w") as output, Child(command, cwd=tmp_path, stdout=output, stderr=output) as demo:
        await eventually(lambda: "Ctrl-C stops" in log.read_text() or demo.poll() is not None, 420)
        printed = log.read_text()
        assert demo.poll() is None, printed
        assert Loopback(int(re.search(r"Web UI +http://127.0.0.1:(\d+)", printed)[1])).serves("/")
        assert await asyncio.to_thread(demo.stop, 40) == 0
    assert log.read_text() == printed
    assert "ok  each node rebooted exactly once" in printed
    assert "ok  the nodes went in the batches of the preview" in printed
    assert "ok  the lowest number of ready pods at any moment was 1" in printed
    assert "ok  node-1 has failed, and the others wait" in printed
    explained = re.findall(r"Why longwatch/(\w+)/.*\n +pass \d+: \S", printed)
    assert explained == ["cordon", "surge", "clusterprofile", "skyhook", "intent", "cloudmap"]
    assert not await asyncio.to_thread(Path(re.search(r"Kubeconfig +(\S+)", printed)[1]).exists)


def test_a_claim_that_does_not_hold_ends_the_demo_with_what_was_seen():
    output = io.StringIO()
    stage = Stage(None, None, None, Console(file=output), ExitStack())
    with pytest.raises(StackError, match=r"no dip \(expected 1, saw 0\)"):
        stage.claim("no dip", 0, 1)
    assert (output.getvalue().strip(), stage.claims) == ("FAILED  no dip", 0)


@pytest.mark.install
@pytest.mark.timeout(600)
async def test_the_story_can_be_run_by_hand_as_the_manual_says(tmp_path):
    dev, *commands = blocks("docs/controllers/rollout-gates.md", "Try it")
    count = (
        "kubectl get nodes -o jsonpath='reboots: {.items[*].metadata.annotations.local\\.longwatch/reboots}'"
    )
    printed = await follow(ROOT, dev, [*commands, count], tmp_path / "log")
    assert "3 to drain, 3 to reboot" in printed
    assert "3/3 nodes complete" in printed
    assert printed.endswith("reboots: 1 1 1")
