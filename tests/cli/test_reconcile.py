import asyncio

import pytest

from longwatch.kube import CONFIG_MAP
from longwatch.testing import eventually
from tests.cli.obedient import (
    HOSTILE,
    HOSTILE_AS_SHOWN,
    NO_TEMPORAL,
    PUPPET,
    error_line,
    golden,
    puppet,
    put,
    steady,
)


@pytest.mark.slow
async def test_reconcile_starts_the_workflow_and_fails_if_its_pass_did(kube, namespace, harness, processes):
    await harness.start(puppet, watcher=False, namespaces=[namespace])
    done, failed, stalled, gone, refused = await asyncio.gather(
        processes.run("reconcile", PUPPET, await put(kube, namespace, "a", write="b"), "--reason", "a drill"),
        processes.run("reconcile", PUPPET, await put(kube, namespace, "bad", fail=HOSTILE)),
        processes.run("reconcile", PUPPET, await put(kube, namespace, "typo", fault="no such colour")),
        processes.run("reconcile", PUPPET, f"{namespace}/deleted"),
        processes.run("reconcile", PUPPET, "elsewhere/a"),
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert steady(done.stdout, NS=namespace) == golden("""
        Pass 1 at TIME, took DURATION
          Outcome:   done
          Woken by:  manual: a drill
          Wrote:     apply ConfigMap NS/b
        """)
    assert error_line(failed) == f"longwatch: puppet {namespace}/bad failed: {HOSTILE_AS_SHOWN}"
    assert error_line(stalled).endswith(f"typo stalled: ConfigMap {namespace}/typo: no such colour")
    assert gone.returncode == 0
    assert "gone: it was deleted" in gone.stdout
    assert error_line(refused).endswith(f"this instance is limited to the namespaces {namespace}")


@pytest.mark.slow
async def test_a_key_can_be_suspended_before_its_first_pass_and_by_its_controllers_bare_name(
    kube, namespace, harness, processes
):
    await harness.start(puppet, watcher=False)
    closed = f"{namespace}/deleted"
    await harness.reconcile(puppet, closed)
    key = await put(kube, namespace, "a", write="b")

    async def is_on_record():
        return (await harness.client.count_workflows(f"TaskQueue = '{harness.instance}'")).count

    await eventually(is_on_record)

    suspended, not_open, unknown = await asyncio.gather(
        processes.run("suspend", "puppet", key),
        processes.run("resume", "puppet", closed),
        processes.run("resume", "puppet", "no/such"),
    )
    assert suspended.stdout == golden(f"""
        puppet {key} is suspended
        It had no open workflow, so one was started to hold the suspension.
        """)
    assert (not_open.returncode, not_open.stdout.partition(":")[0]) == (
        0,
        f"puppet {closed} is not suspended",
    )
    assert "puppet no/such has no workflow" in error_line(unknown)

    assert "is suspended; the pass will run once" in error_line(
        await processes.run("reconcile", "puppet", key)
    )
    assert not await kube.get(CONFIG_MAP, "b", namespace)

    resumed = await processes.run("resume", "puppet", key)
    assert (resumed.returncode, resumed.stdout) == (0, f"puppet {key} is resumed\n")
    await eventually(lambda: kube.get(CONFIG_MAP, "b", namespace))


@pytest.mark.slow
async def test_a_long_pass_is_not_taken_for_a_missing_worker(script, processes):
    finish = asyncio.Event()

    async def linger(ctx):
        await finish.wait()

    script.action = linger
    await script.put()
    await script.start()
    await eventually(lambda: script.passes)

    result = await processes.run("reconcile", "script", script.key(), "--timeout", "6s")
    finish.set()

    assert error_line(result) == (
        "longwatch: timed out after 6s; "
        "Temporal has kept the reconcile signal, so there is no need to send it again"
    )


@pytest.mark.slow
async def test_a_worker_that_was_just_killed_is_said_not_to_poll_and_the_signal_is_kept(
    kube, namespace, harness, processes
):
    worker = await processes.start("worker", "--controllers", PUPPET)
    keys = [await put(kube, namespace, name) for name in "abc"]
    for key in keys:
        await harness.reconcile(puppet, key)
    await worker.kill()

    reconciled, suspended, described, elsewhere = await asyncio.gather(
        processes.run("reconcile", PUPPET, keys[0]),
        processes.run("suspend", PUPPET, keys[1]),
        processes.run("describe", PUPPET, keys[2]),
        processes.run("reconcile", PUPPET, keys[0], "--instance", f"{harness.instance}-typo"),
    )

    for result in (reconciled, suspended, described, elsewhere):
        assert f"no worker is polling task queue {harness.instance}" in error_line(result)
    assert "has kept the reconcile signal" in reconciled.stderr
    assert "has kept the suspend signal" in suspended.stderr
    assert "its history is at http://" in described.stderr
    await harness.start(puppet, watcher=False)

    async def took_effect():
        first, second = [await harness.status(puppet, key) for key in keys[:2]]
        return (first["passes"], second["state"]) == (2, "suspended")

    await eventually(took_effect)


async def test_a_worker_without_the_controller_is_named_as_the_cause(harness, processes):
    await harness.start(puppet, watcher=False)
    result = await processes.run("reconcile", "cordon", "node-1")
    assert "cannot run cordon node-1: it was started without cordon in --controllers" in error_line(result)


async def test_a_bad_key_is_refused_before_any_call(processes):
    shape, path, escape = await asyncio.gather(
        processes.run("reconcile", "cordon", "shop/web", env=NO_TEMPORAL),
        processes.run("suspend", "mine", "../secrets", env=NO_TEMPORAL),
        processes.run("describe", "cordon", "a\x1b[2Jb", env=NO_TEMPORAL),
    )
    assert "invalid key 'shop/web': expected <name>" in error_line(shape, 2)
    assert "invalid key '../secrets'" in error_line(path, 2)
    assert "invalid key 'a [2Jb'" in error_line(escape, 2)
