"""`make test-install`: a real 0.1.0 is replaced by this version, and the other way round."""

# ruff: noqa: F811

import asyncio
import json
import re
from collections import Counter
from types import SimpleNamespace

import pytest
import yaml

from longwatch.controllers.surge.rules.ownership import OWNERS
from longwatch.kube import DEPLOYMENT, annotations_of
from longwatch.testing import eventually
from tests.controllers.cloudmap.objects import world  # noqa: F401
from tests.controllers.surge.objects import marks
from tests.deploy.helpers import CHART, documents, grants, helm, new_namespace
from tests.faults import scenarios
from tests.faults.scenarios_outside import (
    bench,  # noqa: F401
    cloud_bench,  # noqa: F401
)
from tests.release.installation import CONTROLLERS, LAST_ACT, Installation
from tests.release.installing import install_release, run

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

LATER_ACTS = range(1, LAST_ACT + 1)
# A patch of `managedFields` alone, which comparisons leave out.
HAND_BACK = 'PATCH /apis/apps/v1/namespaces/RUN-surge/deployments/web {"metadata": {}}'
# This version marks each Cloud Map instance with its owner, and 0.1.0 takes the mark off again. Either
# registers the instance anew, and then sets its health again.
MARKING = re.compile(
    r"^(RegisterInstance|UpdateInstanceCustomHealthStatus) "
    r"|^PATCH \S+/virtualnodes/web .*cloudmap.longwatch/registrations"
)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return install_release("0.1.0", "d987844", tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def _undisturbed():
    return {}


@pytest.fixture
async def undisturbed(cloud_bench, release, _undisturbed):
    """Each release's writes by act, when one process serves the whole run. They are measured once."""
    for version in sorted({"old", "new"} - _undisturbed.keys()):
        async with Installation(cloud_bench, release) as alone:
            await alone.begin(version)
            for act in LATER_ACTS:
                await alone.play(act)
            _undisturbed[version] = SimpleNamespace(writes=alone.writes, reports=alone.reports)
    return _undisturbed


@pytest.fixture
async def site(cloud_bench, release):
    async with Installation(cloud_bench, release) as made:
        yield made


async def replace(site, *, stop, start, overlap=False):
    """Replace a process. Each key must keep its state, and its next pass may write only cloudmap's marks."""
    before = await site.statuses()
    for action, name in [(site.stop, stop), (site.start, start)][:: -1 if overlap else 1]:
        if name:
            await action(name)
    await site.wake(before)
    after = await site.statuses()
    assert {controller for controller, _ in after} == {name.split(":")[-1] for name in CONTROLLERS.split(",")}
    for key in before:
        status = after[key]
        assert status["passes"] >= before[key]["passes"], key
        assert status["failures"] >= before[key]["failures"], key
        assert (status["faults"], status["error"]) == (before[key]["faults"], before[key]["error"]), key
    # After a surge that 0.1.0 ended, this version's first pass gives up the count. That is part of the act.
    late = Counter(write for write in site.take_writes().elements() if not MARKING.match(write))
    assert late.keys() <= {HAND_BACK}
    site.writes[max(site.writes)] += late


def unusual_writes(site, undisturbed):
    """The writes, as (act, write), that were made more often than in an undisturbed run of either release."""
    old, new = undisturbed["old"], undisturbed["new"]
    extra = {act: writes - (old.writes[act] | new.writes[act]) for act, writes in site.writes.items()}
    counted = [(act, write) for act, writes in extra.items() for write in writes.elements()]
    return counted + [(None, write) for write in site.reports - old.reports - new.reports]


def missing_writes(site, undisturbed):
    old, new = undisturbed["old"], undisturbed["new"]
    needed = {act: old.writes[act] & new.writes[act] for act in old.writes}
    assert all(needed.values())
    return [(act, write) for act, writes in needed.items() for write in writes - site.writes[act]]


@pytest.mark.promise(name="upgrades")
async def test_every_key_carries_on_after_0_1_0_is_stopped(undisturbed, site):
    await site.begin("old")
    await replace(site, stop="old", start="new")
    for act in LATER_ACTS:
        await site.play(act)
    unusual, missing = unusual_writes(site, undisturbed), missing_writes(site, undisturbed)
    assert not unusual + missing, f"unusual: {unusual}, missing: {missing}"
    assert await failed_tasks(site) == []


@pytest.mark.promise(name="upgrades")
async def test_every_key_carries_on_through_a_rolling_update(undisturbed, site):
    await site.begin("old")
    await replace(site, stop=None, start="new")
    await site.play(1)
    # Temporal keeps a workflow with the worker that has it in memory, so keys move only when one stops.
    await replace(site, stop="old", start="old-2", overlap=True)
    await site.play(2)
    assert all(process.lines("pass finished") for process in site.running.values())
    await replace(site, stop="new", start="new-2", overlap=True)
    await site.play(3)
    await replace(site, stop="old-2", start=None)
    await site.play(4)
    unusual = [(act, write) for act, write in unusual_writes(site, undisturbed) if not MARKING.match(write)]
    missing = missing_writes(site, undisturbed)
    assert not unusual + missing, f"unusual: {unusual}, missing: {missing}"


@pytest.mark.promise(name="upgrades")
async def test_going_back_to_0_1_0_takes_a_restart_of_the_keys_that_it_cannot_replay(
    undisturbed, site, monkeypatch
):
    await site.begin("old")
    await replace(site, stop="old", start="new")
    for act in (1, 2, 3):
        await site.play(act)
    await site.stop("new")
    await site.start("old")

    async def stuck_keys():
        listed = await json_of(site, site.new, "get", "--state", "stuck")
        return {(each["controller"], each["key"]) for each in listed}

    # A key is stuck if and only if this version has put a patch marker into its present run.
    marked = {key for key in await site.open_keys() if await has_a_patch_marker(site, key)}
    assert ("baker", f"{site.name}/asleep") in marked
    assert ("greeter", f"{site.name}/suspended") in marked
    assert ("greeter", f"{site.name}/idle") not in marked

    async def all_are_listed():
        assert await stuck_keys() == marked
        return True

    await eventually(all_are_listed, 60)
    restarts = [
        site.new.run("reconcile", "--restart", "--timeout=10s", *key, cwd=site.folder) for key in marked
    ]
    for result in await asyncio.gather(*restarts):
        assert "is restarted" in result.stdout, result.stderr
    assert await stuck_keys() == set()

    monkeypatch.setattr(scenarios, "marks", lambda obj: marks(obj).keys() - {OWNERS})
    await site.play(4)
    # The pass that was asleep began again, and 0.1.0 leaves the note of a surge that this version began.
    assert (await site.notes())["asleep"] == ["Baked for Ann", "Began for Ann", "Began for Ann"]
    assert OWNERS in annotations_of(await site.kube.get(DEPLOYMENT, "web", f"{site.name}-surge"))
    # A restart also posts the Events of a key's faults again, and sends an Intent to the planner again.
    allowed = re.compile("Began for Ann|^PATCH [^ ]+/events |^plan_intent |" + MARKING.pattern)
    unusual = [
        (act, write)
        for act, write in unusual_writes(site, undisturbed)
        if act != 4 or not allowed.search(write)
    ]
    assert not unusual, f"unusual: {unusual}"


async def test_the_json_of_0_1_0_is_still_printed_and_its_command_line_steers_this_version(site):
    async def check_both_command_lines():
        plan = ("plan", "mine:greeter", f"{site.name}/idle", "--greeting=Bye", "--namespaces", site.name)
        for command in (("get", "baker"), ("describe", "baker", f"{site.name}/baked"), plan):
            old, new = await asyncio.gather(*(json_of(site, each, *command) for each in (site.old, site.new)))
            assert old
            assert _only_fields_of(old, new) == old

    async def steer(commands):
        key = ("greeter", f"{site.name}/idle")
        for verb, state in (("suspend", "suspended"), ("resume", None), ("reconcile", "idle")):
            result = await commands.run(verb, *key, cwd=site.folder)
            assert result.returncode == 0, result.stderr
            assert state in (None, (await site.harness.status_of(*key))["state"])

    await site.begin("old")
    await replace(site, stop="old", start="new")
    await check_both_command_lines()
    await steer(site.old)


@pytest.mark.parametrize("reuse", [False, True], ids=["the same values", "--reuse-values"])
async def test_a_release_of_the_old_chart_is_upgraded_and_rolled_back(stack, kube, release, tmp_path, reuse):
    home, old_chart = await new_namespace(kube), release.source / "deploy/chart"
    controllers = "all,hello:controller"
    rbac = (release.python, "-m", "longwatch", "rbac", "--controllers", "hello:controller", "--helm-values")
    _, declared = run(*rbac, cwd=release.source / "examples")
    # A user's values often begin as a copy of the chart's, so this sets every one that 0.1.0 had.
    values = yaml.safe_load((old_chart / "values.yaml").read_text())
    values |= {"controllers": controllers.split(","), "flags": {"cooldown": "45s"}}
    values["image"]["repository"], values["temporal"]["address"] = "longwatch", "temporal.invalid:7233"
    values["rbac"] |= yaml.safe_load(declared)["rbac"]
    values["networkPolicy"]["enabled"] = True
    for half in ("watcher", "worker"):
        values[half]["nodeSelector"] = {"no": "node"}

    def manifests_after(*arguments, **options):
        for command in (arguments, ("get", "manifest", "longwatch")):
            result = helm(stack, *command, "-n", home, **options)
            assert result.returncode == 0, result.stderr
            options = {}
        return {(each["kind"], each["metadata"]["name"]): each for each in documents(result.stdout)}

    old = manifests_after("install", "longwatch", old_chart, values=values)
    try:
        upgrade = ("upgrade", "longwatch", CHART)
        new = (
            manifests_after(*upgrade, "--reuse-values") if reuse else manifests_after(*upgrade, values=values)
        )
        # Workers now keep records, in the release's own namespace.
        assert new.keys() - old.keys() == {
            (kind, f"longwatch-worker-{home}") for kind in ("Role", "RoleBinding")
        }
        for name, manifest in old.items():
            # The pods of 0.1.0 go on running for a while, with the new rights.
            assert grants([manifest]) <= grants([new[name]]), name
            if manifest["kind"] == "Deployment":
                [was], [now] = (
                    each["spec"]["template"]["spec"]["containers"] for each in (manifest, new[name])
                )
                assert was["image"] != now["image"]
                # --reuse-values takes no new default.
                security = was["securityContext"] | ({} if reuse else {"runAsGroup": 65532})
                assert now == was | {"image": now["image"], "securityContext": security}
        assert manifests_after("rollback", "longwatch") == old
    finally:
        assert helm(stack, "uninstall", "longwatch", "-n", home).returncode == 0


async def json_of(site, commands, *arguments):
    result = await commands.run(*arguments, "-o", "json", cwd=site.folder)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def _only_fields_of(old, new):
    """`new` without the fields that `old` lacks."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: _only_fields_of(old[key], value) for key, value in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(_only_fields_of, old, new))
    return new


async def events_of(site, key):
    return (await site.harness.handle(*key).fetch_history()).events


async def has_a_patch_marker(site, key):
    events = await events_of(site, key)
    return any(event.marker_recorded_event_attributes.marker_name == "core_patch" for event in events)


async def failed_tasks(site):
    """The errors of workflow code. Temporal also fails a task that a signal has overtaken."""
    events = [event for key in await site.open_keys() for event in await events_of(site, key)]
    failures = (event.workflow_task_failed_event_attributes.failure.message for event in events)
    return [message for message in failures if message and "UnhandledCommand" not in message]
