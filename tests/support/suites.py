"""pytest hooks that sort tests into suites, and choose the CRDs and the number of workers."""

import json
import os
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest

from longwatch.local.definitions import OWN_CRDS, read_crds

# So that a failed assertion in a helper shows its values.
pytest.register_assert_rewrite("tests.controllers.rollout.objects", "tests.controllers.rollout.reboots")


def pytest_addoption(parser):
    parser.addoption(
        "--upstream-crds",
        action="append",
        default=[],
        type=Path,
        metavar="DIR",
        help="A folder of the upstream projects' CRDs, to install in place of ours. May be repeated.",
    )
    parser.addoption("--no-server", action="store_true", help="Fail any test that starts a local stack.")


def pytest_configure(config):
    if config.getoption("upstream_crds"):
        folder = Path(tempfile.mkdtemp(prefix="crds-"))
        crds = {crd["metadata"]["name"]: crd for crd in read_crds(OWN_CRDS)} | read_upstream_crds(config)
        (folder / "all.yaml").write_text(
            "\n---\n".join(json.dumps(crd, default=str) for crd in crds.values())
        )
        os.environ["LONGWATCH_CRDS"] = str(folder)
        config.add_cleanup(lambda: shutil.rmtree(folder))


def pytest_report_header(config):
    chosen = ", ".join(map(str, config.getoption("upstream_crds"))) or os.environ.get("LONGWATCH_CRDS")
    return f"CRDs: {chosen or 'our own'}"


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers():
    # Each worker has its own stack, because tests stop servers. A test spends a third of its time waiting.
    return min(os.cpu_count() * 3 // 2, 8)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "stack" in item.fixturenames:
            item.add_marker("server")


def read_upstream_crds(config):
    folders = config.getoption("upstream_crds")
    return {crd["metadata"]["name"]: crd for folder in folders for crd in read_crds(folder)}


@pytest.fixture(scope="session")
def _server_started(request, tmp_path_factory):
    """With --no-server, a file that appears when a stack tries to start, in this process or in a child."""
    if not request.config.getoption("no_server"):
        return None
    folder = tmp_path_factory.mktemp("no-server")
    (folder / "etcd").write_text(f"#!/bin/sh\n: > {shlex.quote(str(folder / 'started'))}\nexit 1\n")
    (folder / "etcd").chmod(0o755)
    os.environ["KUBEBUILDER_ASSETS"] = str(folder)
    return folder / "started"


@pytest.fixture(autouse=True)
def _starts_no_server(_server_started):
    yield
    if _server_started and _server_started.exists():
        _server_started.unlink()
        pytest.fail("This test starts a local stack, so it needs @pytest.mark.server.", pytrace=False)
