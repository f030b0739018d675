import asyncio
import base64
import json
from datetime import timedelta

import pytest
from temporalio import workflow

from longwatch import Context, Done, KeyWorkflow
from longwatch.core.redaction import HIDDEN
from longwatch.dry_run.engine import Skipped, dry_run
from longwatch.kube import CONFIG_MAP, SECRET
from tests.cli.obedient import (
    HOSTILE,
    HOSTILE_AS_SHOWN,
    NO_TEMPORAL,
    PUPPET,
    error_line,
    golden,
    look,
    put,
    read_only,
    steady,
)


async def test_a_function_is_planned_with_its_event_and_nothing_is_written(
    api, stack, kube, namespace, processes
):
    key = await put(kube, namespace, "a", write="b", fault=HOSTILE, print="a stray line")
    flags = ("--kubeconfig", await read_only(stack, api))

    text, as_json = await asyncio.gather(
        processes.run("plan", *flags, "--greeting", "a:b", PUPPET, key, env=NO_TEMPORAL),
        processes.run("plan", "-ojson", f"--namespaces={namespace}", PUPPET, key, *flags, env=NO_TEMPORAL),
    )

    assert api.reads
    assert not api.writes
    shown = steady(text.stdout, NS=namespace)
    assert shown.startswith(
        golden("""
        Would apply ConfigMap NS/b
            apiVersion: v1
            kind: ConfigMap
            metadata:
              name: b
              namespace: NS
            data:
              greeting: a:b

        Would create Event NS/a.""")
    )
    assert shown.endswith(
        golden(f"""
        Fault:    ConfigMap NS/a: Misspelt: {HOSTILE_AS_SHOWN}
        Outcome:  stalled: ConfigMap NS/a: {HOSTILE_AS_SHOWN}
        Writes:   2 planned, none sent
        """)
    )
    assert text.returncode == 1
    assert text.stderr.splitlines()[-1].startswith("longwatch: the pass would stall: ConfigMap")
    planned = json.loads(as_json.stdout)
    assert [one["body"]["kind"] for one in planned["skipped"]] == ["ConfigMap", "Event"]
    assert planned["skipped"][0]["body"]["data"] == {"greeting": "hello"}
    assert (planned["controller"], planned["key"], planned["outcome"]) == ("puppet", key, "stalled")


@pytest.mark.slow
async def test_a_mistake_ends_in_one_line(stack, namespace, processes):
    powerless = await asyncio.to_thread(stack.kubeconfig_for, [])
    bare, outside, setting, forbidden = await asyncio.gather(
        processes.run("plan", "puppet", "a/b"),
        processes.run("plan", PUPPET, "a/b", "--namespaces", namespace),
        processes.run("plan", "cordon", "node-1", "--cooldown", "soon"),
        processes.run("plan", "cordon", "node-1", "--kubeconfig", powerless),
    )
    assert "or your own module:name" in error_line(bare, 2)
    assert f"limited to the namespaces {namespace}" in error_line(outside, 2)
    assert "'--cooldown'" in error_line(setting, 2)
    assert "namespaces" in error_line(forbidden)


async def test_no_form_of_write_shows_a_secrets_data(script, kube, namespace):
    password = "correct-horse"
    encoded = base64.b64encode(password.encode()).decode()
    secret = {
        "metadata": {"name": "s", "namespace": namespace, "annotations": {"last-applied": encoded}},
        "data": {"password": encoded, "old": None},
        "stringData": {"plain": password},
    }

    async def write(ctx):
        await ctx.kube.create(SECRET, secret)
        await ctx.kube.apply(SECRET, secret)
        await ctx.kube.patch(SECRET, "s", namespace, secret, uid="1")
        await ctx.kube.patch(
            SECRET, "s", namespace, [{"op": "add", "path": "/data/a", "value": encoded}], type="json"
        )
        await ctx.kube.patch(CONFIG_MAP, "c", namespace, {"manifests": [secret | {"kind": "Secret"}]})

    script.action = write
    result = await dry_run(script.controller, script.key(), kube)

    assert (result.outcome, len(result.skipped)) == ("done", 5)
    assert password not in repr(result)
    assert encoded not in repr(result)
    assert result.skipped[0].body["data"] == {"password": HIDDEN, "old": None}
    assert result.skipped[0].body["metadata"]["name"] == "s"
    assert result.skipped[3].body == [{"op": "add", "path": "/data/a", "value": HIDDEN}]


async def test_a_write_returns_the_object_as_it_would_have_become(script, kube, namespace):
    await script.put(kept="1", dropped="2")
    results = []

    async def write(ctx):
        patch = {"data": {"dropped": None, "added": "3"}}
        results.append(await ctx.kube.patch(CONFIG_MAP, "a", namespace, patch))
        results.append(await ctx.kube.apply(CONFIG_MAP, {"metadata": {"name": "b", "namespace": namespace}}))

    script.action = write
    assert (await dry_run(script.controller, script.key(), kube)).outcome == "done"
    stored = await kube.get(CONFIG_MAP, "a", namespace)
    assert stored["data"] == {"kept": "1", "dropped": "2"}
    assert results[0] == stored | {"data": {"kept": "1", "added": "3"}}
    assert (results[1]["metadata"]["name"], results[1]["metadata"]["generation"]) == ("b", 1)


async def announce(ctx: Context, text: str) -> None:
    await ctx.external(f"announce {text}", lambda: pytest.fail("an external write was made"))


@workflow.defn(sandboxed=False)
class Worldly(KeyWorkflow):
    async def reconcile(self):
        text, began = await self.read(look), self.now()
        if workflow.patched("announce"):
            await self.write(announce, text)
        await self.call("review", text, task_queue="reviewers", timeout=timedelta(minutes=1))
        while text == "for ever" or self.now() < began + timedelta(minutes=90):
            await self.sleep(timedelta(hours=1), summary="Let it soak")
        return Done("soaked")


@pytest.mark.parametrize(("text", "waits", "outcome"), [("once", 2, "done"), ("for ever", 3, "unfinished")])
async def test_calls_waits_and_external_writes_are_listed_and_skipped(script, kube, text, waits, outcome):
    await script.put(text=text)
    result = await dry_run(script.declare(workflow=Worldly, steps=[look, announce]), script.key(), kube)
    assert result.skipped == [
        Skipped("external", f"announce {text}"),
        Skipped("call", "review on task queue reviewers"),
        *[Skipped("wait", "1h: Let it soak")] * waits,
    ]
    assert result.outcome == outcome
