"""Prometheus and promtool, and the queries of the alerts and the dashboard."""

import json
import re
import shutil
import subprocess
from contextlib import asynccontextmanager

import aiohttp
import yaml

from longwatch.process import children
from longwatch.process.binaries import find_binary
from longwatch.testing import eventually
from tests.deploy.helpers import CHART, fetch

ALERTS_FILE, DASHBOARD_FILE = CHART / "files" / "alerts.yaml", CHART / "files" / "dashboard.json"
(GROUP,) = yaml.safe_load(ALERTS_FILE.read_text())["groups"]
ALERTS = {rule["alert"]: rule for rule in GROUP["rules"]}
DASHBOARD = json.loads(DASHBOARD_FILE.read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]

_SELECTOR = re.compile(r"\w+\{.*?\}")
_GROUPING = re.compile(r"\b(?:by|on) \((.*?)\)")


def selectors_in(query):
    """Every series selector. Each must have braces, so that none is overlooked."""
    rest = _GROUPING.sub("", _SELECTOR.sub("", query))
    assert not re.search("[a-z]", re.sub(r"\[.*?\]|\w+ *\(|\b(?:and|or|bool)\b", "", rest)), query
    return _SELECTOR.findall(query)


def grouping_labels(query):
    return {label for labels in _GROUPING.findall(query) for label in labels.split(", ")}


def promtool(*arguments):
    """conda-forge's Prometheus does not include it."""
    path = shutil.which("promtool")
    assert path, "found no promtool on PATH: it is in Prometheus's releases, and .ci/run takes Debian's"
    result = children.run([path, *arguments], env={}, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr


class Prometheus:
    def __init__(self, port):
        self._port = port

    async def get(self, path, **parameters):
        url = f"http://127.0.0.1:{self._port}/api/v1/{path}"
        async with aiohttp.request("GET", url, params=parameters) as answer:
            body = await answer.json()
        assert body["status"] == "success", (parameters, body)
        return body["data"]

    async def series(self, query):
        """The labels of each series in the result."""
        return [each["metric"] for each in (await self.get("query", query=query))["result"]]


@asynccontextmanager
async def running_prometheus(folder, port, *, groups, job, labels, scraped_ports):
    targets = [f"127.0.0.1:{each}" for each in scraped_ports]
    config = {
        "global": {"scrape_interval": "2s", "scrape_timeout": "2s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": job, "static_configs": [{"targets": targets, "labels": labels}]}],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (folder / "rules.yaml").write_text(yaml.safe_dump({"groups": groups}))
    command = [find_binary("prometheus"), "--config.file=prometheus.yaml", "--log.level=warn"]
    command.append(f"--web.listen-address=127.0.0.1:{port}")

    async def is_ready():
        return (await fetch(port, "/-/ready"))[0] == 200

    with children.Child(command, cwd=folder, env={}, stderr=subprocess.STDOUT):
        await eventually(is_ready, 60)
        yield Prometheus(port)
