import asyncio
import json
from dataclasses import asdict

import pytest

from longwatch.cli.common.output import yaml_lines
from longwatch.cli.common.passes import pass_lines
from longwatch.cli.common.web_ui import default_ui_url, workflow_url
from longwatch.client.keys import RemoteKey, request_pass
from longwatch.client.signals import signal_with_start
from longwatch.core.wire.keys import PassRecord
from tests.cli.obedient import HOSTILE, HOSTILE_AS_SHOWN, PUPPET, error_line, golden, puppet, put, steady


async def test_a_key_is_described_with_its_passes_and_a_link(stack, kube, namespace, harness, processes):
    await harness.start(puppet, watcher=False)
    key = await put(kube, namespace, "a", write="b")
    await request_pass(harness.client, harness.instance, puppet, key, HOSTILE)
    await put(kube, namespace, "a", fault="no such colour")
    await harness.reconcile(puppet, key)
    await put(kube, namespace, "a", fault="no such colour", again="hourly")
    status = await harness.reconcile(puppet, key)

    text, as_json = await asyncio.gather(
        processes.run("describe", "puppet", key),
        processes.run("describe", PUPPET, key, "-o", "json", "--ui-url", "https://ui.example/"),
    )

    event = status["recent"][1]["writes"][0].rpartition("/")[2]
    assert steady(
        text.stdout, NS=namespace, INSTANCE=harness.instance, UI=stack.ui_url, EVENT=event
    ) == golden(f"""
        Controller:  puppet
        Key:         NS/a
        State:       stalled
        Error:       ConfigMap NS/a: no such colour
        Passes:      3
        Next pass:   TIME
        Workflow:    INSTANCE/puppet/NS/a
        Web UI:      UI/namespaces/default/workflows/INSTANCE%2Fpuppet%2FNS%2Fa

        Faults:
          ConfigMap NS/a: Misspelt: no such colour

        Recent passes:
          Pass 3 at TIME, took DURATION
            Outcome:   again: hourly
            Woken by:  manual: test
            Wrote:     nothing
          Pass 2 at TIME, took DURATION
            Outcome:   stalled: ConfigMap NS/a: no such colour
            Woken by:  manual: test
            Wrote:     create Event NS/EVENT
          Pass 1 at TIME, took DURATION
            Outcome:   done
            Woken by:  manual: {HOSTILE_AS_SHOWN}
            Wrote:     apply ConfigMap NS/b
        """)
    assert json.loads(as_json.stdout) == status | {
        "workflow_id": f"{harness.instance}/puppet/{key}",
        "url": f"https://ui.example/namespaces/default/workflows/{harness.instance}%2Fpuppet%2F{namespace}%2Fa",
    }


async def test_an_ended_workflow_says_why_even_if_it_never_ran(kube, namespace, harness, processes):
    async def terminate(key):
        await RemoteKey(harness.client, harness.instance, "puppet", key).handle.terminate(reason="by hand")

    await signal_with_start(harness.client, harness.instance, puppet, "never/ran", "reconcile", "")
    await terminate("never/ran")
    await harness.start(puppet, watcher=False)
    key = await put(kube, namespace, "a", again="hourly")
    await harness.reconcile(puppet, key)
    await terminate(key)

    *ended, absent = await asyncio.gather(
        *(processes.run("describe", PUPPET, one, "-o", "json") for one in (key, "never/ran", "no/such"))
    )

    for result, passes in zip(ended, (1, 0), strict=True):
        status = json.loads(result.stdout)
        assert (status["state"], status["passes"], status["next_deadline"]) == ("ended", passes, None)
        assert status["error"].endswith("has ended (terminated): by hand")
    assert "puppet no/such has no workflow" in error_line(absent)


@pytest.mark.parametrize(
    ("address", "url"),
    [
        ("localhost:7233", "http://localhost:8233"),
        ("prod.a1b2c.tmprl.cloud:7233", "https://cloud.temporal.io"),
        ("us-east-1.aws.api.temporal.io:7233", "https://cloud.temporal.io"),
        ("temporal-frontend.temporal:7233", None),
    ],
)
def test_the_web_ui_is_assumed_only_where_its_place_is_known(address, url):
    assert default_ui_url(address) == url


def test_a_pass_that_began_again_says_how_often_and_why():
    record = asdict(PassRecord(1, 0, 0, [], "done", restarts=2, restart_reason="a conflict"))
    assert "  Restarted: 2 times: a conflict" in pass_lines(record)


def test_a_key_cannot_change_the_link():
    assert (
        workflow_url("http://ui", "a b", "i/c/x?y#z%1")
        == "http://ui/namespaces/a%20b/workflows/i%2Fc%2Fx%3Fy%23z%251"
    )


def test_yaml_escapes_what_a_terminal_would_obey_or_hide():
    assert yaml_lines({"a": "é"}) == ["a: é"]
    assert yaml_lines({"a": "\u202ex", "b": "\x1b[2J"}) == ['a: "\\u202Ex"', 'b: "\\e[2J"']
