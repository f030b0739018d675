import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from longwatch.process.children import Child, run
from longwatch.testing import eventually
from tests.support.processes import ROOT

USERS_CONTROLLER = """
import os

from longwatch import Controller, Settings, Watch
from longwatch.kube import NODE


class Greeting(Settings):
    greeting: str = "hello"


async def reconcile(ctx):
    labels = {"greeting": ctx.settings(Greeting).greeting, "key": os.environ["AWS_ACCESS_KEY_ID"]}
    await ctx.kube.patch(NODE, ctx.name, None, {"metadata": {"labels": labels}})


controller = Controller("greet", watches=[Watch(NODE, fields=[])], reconcile=reconcile, settings=Greeting())
"""


@pytest.fixture
def users_env(tmp_path):
    """Settings that would break whatever used them."""
    (tmp_path / "broken").write_text("[not: valid")
    files = dict.fromkeys(["KUBECONFIG", "TEMPORAL_CONFIG_FILE", "AWS_CONFIG_FILE"], str(tmp_path / "broken"))
    return (
        os.environ
        | files
        | {
            "TEMPORAL_NAMESPACE": "production",
            "LONGWATCH_CONTEXT": "production",
            "AWS_PROFILE": "production",
            "AWS_ACCESS_KEY_ID": "users",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
    )


@asynccontextmanager
async def running(tmp_path, users_env, *flags):
    """Gives a function that runs a command in a shell where the printed lines were pasted."""
    log = tmp_path / "log"
    with (
        log.open("w") as output,
        Child(
            [sys.executable, "-m", "longwatch", "dev", *flags],
            env=users_env,
            cwd=tmp_path,
            stdout=output,
            stderr=output,
        ) as dev,
    ):
        await eventually(lambda: '"ready"' in log.read_text() or dev.poll() is not None, 180)
        printed = log.read_text()
        assert dev.poll() is None, printed
        pasted = "\n".join(re.findall(r"^  ((?:export|unset) .*)", printed, re.MULTILINE))

        async def shell(command):
            env = users_env | {"HOME": str(tmp_path), "PATH": os.defpath}
            result = await asyncio.to_thread(
                run, ["/bin/sh", "-ec", f"{pasted}\n{command}"], env=env, timeout=180
            )
            assert result.returncode == 0, result.stderr
            return result.stdout

        yield shell
        dev.send_signal(signal.SIGINT)
        assert await asyncio.to_thread(dev.wait, 60) == 0
    assert '"stopped"' in log.read_text()
    assert "Traceback" not in log.read_text()
    assert not Path(re.search(r"Kubeconfig +(\S+)", printed)[1]).parent.exists()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(re.search(r"Web UI +(\S+)", printed)[1]).port))


@pytest.mark.server
@pytest.mark.slow
async def test_it_serves_built_in_and_users_controllers_apart_from_the_users_settings(tmp_path, users_env):
    (tmp_path / "greet.py").write_text(USERS_CONTROLLER)
    flags = ["--controllers", "cloudmap,greet:controller", "--greeting", "hej"]
    async with running(tmp_path, users_env, *flags) as shell:

        async def greeted():
            nodes = await shell("kubectl get nodes -l greeting=hej,key=local -o name")
            return nodes.split() == ["node/node-1", "node/node-2", "node/node-3"]

        await eventually(greeted, 60)
        await shell("temporal workflow describe --workflow-id longwatch/greet/node-1")
        assert "node-1" in await shell("longwatch describe greet node-1")
        listing = "import boto3; print(boto3.client('servicediscovery').list_namespaces()['Namespaces'])"
        assert "'longwatch.local'" in await shell(f'{sys.executable} -c "{listing}"')


@pytest.mark.server
@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_the_example_of_a_fleet_runs_on_its_members(tmp_path, users_env):
    async with running(tmp_path, users_env, "--controllers", "fleet", "--clusters", "2") as shell:
        await shell(f"kubectl apply -f {ROOT}/examples/manifests/fleet.yaml")
        waiting = "--for=jsonpath={.status.state}=awaiting-approval --timeout=3m"
        await shell(f"kubectl wait -n fleet fleetrollout/kernel {waiting}")
        assert "member-2" in await shell("longwatch fleet approve kernel -n fleet")
        assert "2/2 clusters done" in await shell("longwatch fleet status kernel -n fleet --watch")
        kubeconfig = re.search(r"member-2 +(\S+)", (tmp_path / "log").read_text())[1]
        assert "3/3" in await shell(f"kubectl --kubeconfig {kubeconfig} get nodewright kernel -o yaml")


@pytest.mark.parametrize(
    ("preamble", "flags", "words"),
    [
        ("pass", ["--controllers", "nonesuch"], "unknown controller 'nonesuch'"),
        ("pass", ["--zero-surge-override", "lots"], "'--zero-surge-override': 'lots' is neither a count"),
        ("pass", ["--crds", "absent"], "'absent' does not exist"),
        ("sys.modules['moto'] = None", [], "pip install"),
    ],
)
def test_a_mistake_or_a_missing_extra_is_one_line(tmp_path, users_env, preamble, flags, words):
    program = f"import sys; {preamble}; from longwatch.cli import main; main()"
    command = [sys.executable, "-c", program, "dev", *flags]
    result = subprocess.run(command, env=users_env, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert result.returncode in (1, 2)
    assert words in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
