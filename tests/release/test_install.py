"""`make test-install`: Longwatch as users get it, in clean environments outside the checkout."""

import asyncio
import shutil
import sys
import zipfile

import pytest

from longwatch.kube import CONFIG_MAP
from longwatch.process.children import Child
from longwatch.testing import eventually
from tests.release.installing import pip, run
from tests.support.processes import ROOT

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]


def source(kind, folder):
    if kind == "git":
        # Older versions of pip refuse a requirement whose URL has no host.
        return f"git+{ROOT.as_uri()}".replace("file://", "file://localhost", 1)
    pip(folder, "wheel", "--no-deps", str(ROOT))
    (wheel,) = folder.glob("*.whl")
    assert "longwatch/py.typed" in zipfile.ZipFile(wheel).namelist()
    return wheel.as_uri()


@pytest.mark.parametrize("kind", ["wheel", "git"])
async def test_an_installed_copy_runs_hello_world_and_the_demo(
    stack, kube, harness, namespace, tmp_path, kind
):
    await asyncio.to_thread(run, sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    url, longwatch = await asyncio.to_thread(source, kind, tmp_path), tmp_path / "venv/bin/longwatch"
    await asyncio.to_thread(pip, tmp_path, "install", "--no-compile", f"longwatch @ {url}")

    for arguments, extra in ((["run", "--controllers", "cloudmap"], "[aws]"), (["demo"], "[local]")):
        code, output = await asyncio.to_thread(run, longwatch, *arguments, cwd=tmp_path, **stack.env())
        assert code == 1
        assert extra in output, output

    shutil.copy(ROOT / "examples/hello.py", tmp_path)
    command = [longwatch, "run", "--controllers", "hello:controller", "--instance", harness.instance]
    with Child(command, env=stack.env(), cwd=tmp_path):
        metadata = {"name": "world", "namespace": namespace, "labels": {"hello": ""}}
        await kube.create(CONFIG_MAP, {"metadata": metadata})

        async def greeted():
            return (await kube.get(CONFIG_MAP, "world", namespace)).get("data")

        assert await eventually(greeted, 60) == {"greeting": "Hello, world!"}

    await asyncio.to_thread(pip, tmp_path, "install", "--no-compile", f"longwatch[local] @ {url}")
    code, output = await asyncio.to_thread(run, longwatch, "demo", cwd=tmp_path)
    assert code == 0, output
