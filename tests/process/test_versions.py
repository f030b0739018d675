import json
import re

import pytest
from structlog.testing import capture_logs

from longwatch.kube import Kube
from longwatch.process import versions
from longwatch.process.errors import Misconfigured


@pytest.mark.parametrize(
    ("version", "lacks"),
    [
        ("v1.9.11", "a; b"),
        ("v1.22.17-eks-0a21954", "b"),
        ("1.23.0", ""),
        ("v1.100.1+k3s1", ""),
        ("2.0.0", ""),
        ("v0.0.0-master", ""),
        ("", ""),
    ],
)
def test_a_version_lacks_what_came_after_it(version, lacks):
    assert versions.missing(version, {(1, 22): "a", (1, 23): "b"}) == lacks


@pytest.mark.parametrize(
    ("version", "controller", "lacks"),
    [
        ("v1.25.3", "cordon", []),
        ("v1.25.3", "rollout", ["podFailurePolicy", "podReplacementPolicy"]),
        ("v1.28.9", "rollout", ["podReplacementPolicy"]),
        ("v1.29.0", "rollout", []),
    ],
)
async def test_rollout_warns_below_kubernetes_1_29(api, processes, version, controller, lacks):
    api.fail(200, body=json.dumps({"gitVersion": version}).encode(), path="/version")
    flags = ["--rollout-agent-image=agent:1"] if controller == "rollout" else []
    process = processes.spawn("watcher", "--controllers", controller, "--kubeconfig", api.kubeconfig, *flags)
    await process.logs("started")
    warnings = process.lines("a server is older than Longwatch supports")
    assert [each["supported_from"] for each in warnings] == ["1.29"] * bool(lacks)
    assert re.findall(r"pod\w+Policy", str(warnings)) == lacks


async def test_an_old_server_is_warned_about_or_refused(harness, api, monkeypatch):
    async with await Kube.connect(api.kubeconfig) as kube:

        async def warnings():
            with capture_logs() as logs:
                await versions.check_versions(kube, harness.client)
            return [(log["server"], log.get("lacks") or log["event"]) for log in logs]

        assert await warnings() == []
        api.fail(200, body=json.dumps({"gitVersion": "v1.22.4"}).encode(), path="/version")
        assert await warnings() == [("Kubernetes", "autoscaling/v2, which the surge controller needs")]

        api.fail(403, path="/version")
        monkeypatch.setitem(versions._TEMPORAL_WANTS, (99, 0), "a convenience")
        assert await warnings() == [
            ("Kubernetes", "could not read a server's version"),
            ("Temporal", "a convenience"),
        ]
        monkeypatch.setitem(versions._TEMPORAL_NEEDS, (99, 0), "a necessity")
        with pytest.raises(Misconfigured, match=r"Temporal 1\.\S+ lacks a necessity; upgrade it to 99\.0"):
            await warnings()
