"""The alerting rules, and what the chart makes of them. test_live.py runs them against real series."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.deploy.helpers import CHART, helm
from tests.deploy.test_chart import LEAST, of_kind, render
from tests.monitoring.prometheus import ALERTS, DASHBOARD, TARGETS, promtool, selectors_in
from tests.support.processes import ROOT

CASES = Path(__file__).with_name("alerts.test.yaml")
MONITORED = {"serviceMonitor": {"enabled": True}}


@pytest.mark.slow
def test_the_rules_pass_their_unit_tests():
    promtool("test", "rules", CASES)


def test_every_alert_is_documented_and_has_a_unit_test_in_which_it_fires():
    page = (ROOT / "docs/run/monitoring.md").read_text()
    assert re.findall(r"^\| `(Longwatch\w+)` \| (warning|critical) \|", page, re.MULTILINE) == [
        (name, rule["labels"]["severity"]) for name, rule in ALERTS.items()
    ]
    cases = yaml.safe_load(CASES.read_text())["tests"]
    checks = [check for case in cases for check in case.get("alert_rule_test", ())]
    assert {check["alertname"] for check in checks if check.get("exp_alerts")} == ALERTS.keys()


def test_every_query_is_limited_to_one_instance():
    for rule in ALERTS.values():
        assert all('job="longwatch-metrics"' in selector for selector in selectors_in(rule["expr"]))
    for target in TARGETS:
        assert all('namespace="$namespace", job="$job"' in each for each in selectors_in(target["expr"]))


def test_the_chart_renders_the_rules_and_the_dashboard_on_request(stack):
    assert not {"PrometheusRule", "ConfigMap"} & {manifest["kind"] for manifest in render(stack)}
    chosen = {"selector": 'app="a: b"', "disabled": ["LongwatchSlow"], "labels": {"release": "prometheus"}}
    metrics = {"prometheusRule": {"enabled": True} | chosen, "dashboard": {"enabled": True}}
    manifests = render(stack, metrics=metrics)

    (rules,), (dashboard,) = of_kind(manifests, "PrometheusRule"), of_kind(manifests, "ConfigMap")
    assert rules["metadata"]["labels"]["release"] == "prometheus"
    assert rules["spec"]["groups"][0]["rules"] == [
        rule | {"expr": rule["expr"].replace('job="longwatch-metrics"', 'app="a: b"')}
        for name, rule in ALERTS.items()
        if name != "LongwatchSlow"
    ]
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert json.loads(dashboard["data"]["longwatch.json"]) == DASHBOARD


@pytest.mark.parametrize(
    ("metrics", "error"),
    [
        ({"prometheusRule": {"enabled": True}}, "needs metrics.serviceMonitor.enabled"),
        (MONITORED | {"prometheusRule": {"enabled": True, "disabled": ["Slow"]}}, '"Slow", which is not'),
    ],
)
def test_the_chart_refuses_rules_that_would_not_do_what_was_meant(stack, metrics, error):
    result = helm(stack, "template", "longwatch", CHART, values=LEAST | {"metrics": metrics})
    assert result.returncode
    assert error in result.stderr
