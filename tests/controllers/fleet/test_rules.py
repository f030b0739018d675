from random import Random

import pytest

from longwatch import OperationStates
from longwatch.controllers.fleet import FLEET_ROLLOUT, FleetRollout
from longwatch.controllers.fleet.rules import member, waves
from longwatch.controllers.rollout.rules.fleet.room import NODES_DOWN
from longwatch.controllers.rollout.rules.status import conditions
from longwatch.kube import parse
from longwatch.kube.crd import definition
from longwatch.local.definitions import OWN_CRDS, read_crds
from tests.controllers.fleet.hub import wave

TEMPLATE = {
    "apiVersion": "skyhook.nvidia.com/v1alpha1",
    "kind": "Skyhook",
    "metadata": {"name": "k"},
    "spec": {},
}
KIND = member.check_template(TEMPLATE)


def fleet_of(*listed, **spec):
    metadata = {"name": "kernel", "namespace": "fleet", "uid": "12345678-9", "generation": 1}
    fleet = parse(
        FleetRollout, {"metadata": metadata, "spec": {"template": TEMPLATE, "waves": listed} | spec}
    )
    return fleet.model_copy(update={"status": waves._begin_again(fleet)})


def profile(name, env, **labels):
    return {"metadata": {"name": name, "uid": f"uid-{name}", "labels": {"env": env, **labels}}}


def test_the_local_stack_has_the_models_crd():
    remedy = "longwatch crd longwatch.controllers.fleet:FleetRollout > longwatch/local/crds/fleet.yaml"
    assert definition(FLEET_ROLLOUT, FleetRollout) in read_crds(OWN_CRDS), f"run: {remedy}"


def test_whatever_needs_a_person_in_a_rollout_fails_its_cluster():
    assert {*conditions._FAULTS, conditions.OPERATION_FAILED, NODES_DOWN} - {
        "DeletionBlocked"
    } == member.HALTS


@pytest.mark.parametrize("seed", range(100))
def test_no_wave_starts_early_and_no_limit_is_passed(seed):
    rng = Random(seed)
    limits = {f"w{number}": rng.randint(1, 3) for number in range(3)}
    fleet = fleet_of(*(wave(name, maxConcurrent=limit) for name, limit in limits.items()))
    envs = {f"c{number}": env for number, env in enumerate([*limits, *rng.choices(list(limits), k=5)])}
    running, failed, results, finished = {}, {}, {}, set()
    for turn in range(400):
        if turn < 20 and rng.random() < 0.1:
            envs[f"late{turn}"] = rng.choice(list(limits))
        lost = list(running) if rng.random() < 0.1 else []
        active = [item for item in running if item not in lost]
        states = OperationStates(running=active, waiting=lost, failed=failed, results={} if lost else results)
        status, wanted = waves.advance(fleet, [profile(*each) for each in envs.items()], states)
        fleet, results = fleet.model_copy(update={"status": status}), {}
        for item in sorted(wanted.keys() - running.keys() - failed.keys()):
            env = envs[wanted[item].cluster]
            assert not failed
            assert all(name in finished for name, other in envs.items() if other < env)
            running[item] = wanted[item]
            assert sum(envs[each.cluster] == env for each in running.values()) <= limits[env]
        assert running.keys() | failed.keys() <= wanted.keys()
        if status.state == "complete" and turn >= 20:
            break
        if failed and rng.random() < 0.3:
            item, _ = failed.popitem()
            running[item] = wanted[item]
        elif running:
            target = running.pop(item := rng.choice(sorted(running)))
            if rng.random() < 0.2:
                failed[item] = "it broke"
            else:
                results[item] = target.receipt
                finished.add(target.cluster)
    assert (status.state, finished) == ("complete", envs.keys())


def test_nothing_starts_while_a_halt_is_waited_out():
    fleet, profiles = fleet_of(wave("w", maxConcurrent=2)), [profile("a", "w"), profile("b", "w")]
    a = waves.item_of(fleet, "a")
    states = OperationStates(running=[a], progress={a: f"{waves.WAITING_OUT}: its nodes"})
    assert list(waves.advance(fleet, profiles, states)[1]) == [a]


def test_a_profile_that_is_made_again_is_a_new_cluster():
    fleet, profiles = fleet_of(wave("w")), [profile("a", "w")]
    [(item, target)] = waves.advance(fleet, profiles, OperationStates())[1].items()
    status, _ = waves.advance(fleet, profiles, OperationStates(results={item: target.receipt}))
    fleet, profiles[0]["metadata"]["uid"] = fleet.model_copy(update={"status": status}), "new"
    assert (status.state, waves.advance(fleet, profiles, OperationStates())[0].state) == (
        "complete",
        "running",
    )


@pytest.mark.parametrize(
    ("fleet", "cause"),
    [
        (fleet_of(wave("x"), wave("x")), "two waves are named x"),
        (fleet_of(wave("x"), wave("y")), "cluster b, which is also a, is in two waves"),
        (fleet_of(wave("x", soak="2d")), "wave x: '2d' is not a duration"),
        (fleet_of({"name": "x", "selector": {"env": "x"}}), "wave x: unknown field 'env'"),
        (fleet_of(wave("x"), excluded=["a"]), "the spec has the unknown field 'excluded'"),
        (fleet_of(wave("x"), template=TEMPLATE | {"kind": "Pod"}), "must be a NodeWright"),
        (fleet_of(wave("x"), template=TEMPLATE | {"metadata": {}}), "needs a metadata.name"),
        (fleet_of(wave("x"), template=TEMPLATE | {"annotations": {}}), "cannot have the field 'annotations'"),
        (
            fleet_of(wave("x"), template=TEMPLATE | {"metadata": {"name": "k", "labels": {"a": 1}}}),
            "in quotes",
        ),
        (
            fleet_of(wave("x"), template=TEMPLATE | {"spec": {"nodeSelectors": {"a": "b"}}}),
            "unknown field 'a'",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_in_the_spec_is_named(fleet, cause):
    same = {"multicluster.x-k8s.io/inventory-member-id": "1"}
    with pytest.raises(ValueError, match=cause):
        waves.sort_into_waves(fleet, [profile("a", "x", **same), profile("b", "y", **same)])


def stored(fleet, profiles, **states):
    status, wanted = waves.advance(fleet, profiles, OperationStates(**states))
    return fleet.model_copy(update={"status": status.model_copy(update={"observed_generation": 1})}), wanted


def test_a_cluster_that_moves_to_a_later_wave_before_it_is_written_waits_for_that_wave():
    fleet = fleet_of(wave("staging", maxConcurrent=2), wave("prod"))
    fleet, wanted = stored(fleet, [profile("a", "staging"), profile("x", "staging")])
    assert all(waves.is_its_turn(fleet, target) for target in wanted.values())
    fleet, wanted = stored(fleet, [profile("a", "staging"), profile("x", "prod")], running=list(wanted))
    assert {t.cluster: waves.is_its_turn(fleet, t) for t in wanted.values()} == {"a": True, "x": False}


@pytest.mark.parametrize("state", ["running", "failed"])
def test_a_cluster_that_has_begun_holds_the_run_without_its_profile_until_it_is_excluded(state):
    fleet, others = (
        fleet_of(wave("staging", maxConcurrent=2), wave("prod")),
        [profile("a", "staging"), profile("p", "prod")],
    )
    fleet, wanted = stored(fleet, [*others, profile("x", "staging")])
    a, x = wanted
    states = {"running": {"running": [x]}, "failed": {"failed": {x: "it broke"}}}[state]
    fleet, wanted = stored(fleet, others, results={a: wanted[a].receipt}, **states)
    assert list(wanted) == [x]
    fleet = fleet.model_copy(update={"spec": fleet.spec.model_copy(update={"exclude": ["x"]})})
    fleet, wanted = stored(fleet, others, **states)
    assert [target.cluster for target in wanted.values()] == ["p"]
    assert "No profile has the excluded name x." in fleet.status.message


def rollout(conditions=(), **status):
    listed = [
        {"type": type, "status": "True", "reason": "", "message": type, "observedGeneration": generation}
        for type, generation in conditions
    ]
    return {
        "kind": "Skyhook",
        "metadata": {"name": "k", "generation": 2},
        "status": status | {"conditions": listed},
    }


@pytest.mark.parametrize(
    ("obj", "erroring", "state"),
    [
        (rollout(status="complete", observedGeneration=2), [], "complete"),
        (rollout([("Ready", 1)], status="complete", observedGeneration=1), [], None),
        (rollout([("Ready", 2)], status="complete", observedGeneration=1), [], "still complete"),
        (rollout([("SoakFailed", 1)]), ["n"], None),
        (rollout([("SoakFailed", 2)]), [], "halted"),
        (rollout([("skyhook.nvidia.com/Transition", 2)]), ["n"], "halted"),
    ],
)
def test_only_what_a_member_says_of_our_generation_counts(obj, erroring, state):
    news = member.news_of(obj, [{"metadata": {"name": name}} for name in erroring])
    assert (news and news.state) == state


def test_a_rollout_of_no_nodes_proves_nothing():
    with pytest.raises(ValueError, match="selects none"):
        member.news_of(rollout(status="complete", observedGeneration=2, completeNodes="0/0"), [])
    with pytest.raises(ValueError, match="are gone"):
        member.check_healthy(member.begin_soak(60, [node()]), KIND, [])


def node(ready="True", changed="01", created="00", taint=None, **metadata):
    condition = {"type": "Ready", "status": ready, "lastTransitionTime": f"2030-01-01T{changed}:00:00Z"}
    metadata |= {"name": "n", "creationTimestamp": f"2030-01-01T{created}:00:00Z"}
    return {"metadata": metadata, "spec": {"taints": [{"key": taint}]}, "status": {"conditions": [condition]}}


def test_a_soak_notices_what_happened_between_two_looks_and_spares_an_autoscalers_nodes():
    soak = member.begin_soak(60, [node()])
    spared = [
        node("False", "02", created="02"),
        node("False", "02", taint="ToBeDeletedByClusterAutoscaler"),
        node("False", "02", labels={"skyhook.nvidia.com/ignore": "true"}),
    ]
    member.check_healthy(soak, KIND, [node(), *spared])
    for unhealthy, cause in ((node("Unknown"), "is not Ready"), (node(changed="02"), "not Ready for a time")):
        with pytest.raises(ValueError, match=cause):
            member.check_healthy(soak, KIND, [unhealthy])
