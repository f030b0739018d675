"""Who owns the count after a surge, on the real API server."""

# ruff: noqa: F811

import json
from subprocess import CalledProcessError

import pytest

from longwatch.controllers.surge.rules.marks import HELD_BY, HOLDER, MARKER
from longwatch.controllers.surge.rules.ownership import MANAGER, OWNERS, hand_back
from longwatch.kube import DEPLOYMENT, HORIZONTAL_POD_AUTOSCALER
from tests.controllers.cordon.objects import create_autoscaler, create_budget, set_cordon
from tests.controllers.surge.cluster import (
    patient_surge,
    shop,  # noqa: F401
    surge,
)
from tests.controllers.surge.objects import azures_marks, count_owners, deployment, hpa, marks


def without_replicas():
    manifest = deployment()
    del manifest["spec"]["replicas"]
    return manifest


async def cordon_under_a_budget(shop):
    await create_budget(shop.kube, shop.namespace)
    await shop.healthy(1)
    await shop.add_node()
    await set_cordon(shop.kube, shop.nodes[0])


@pytest.mark.slow
@pytest.mark.promise(name="careful-built-ins")
async def test_the_replicas_go_back_to_all_their_owners_even_if_the_first_attempts_fail(api, shop):
    await shop.apply(deployment())
    await shop.apply(deployment(), manager="flux")
    await cordon_under_a_budget(shop)
    owners = count_owners(await shop.get())
    assert owners == [("flux", "Apply", ""), ("helm", "Apply", "")]
    await shop.start(surge, kubeconfig=api.kubeconfig)
    assert count_owners(await shop.surged_to(2)) == [(MANAGER, "Update", "")]
    failure = api.fail(500, verb="patch", resource="deployments", skip=1)
    await shop.uncordon()
    await failure.reached()
    await shop.rests_at(1)
    after = await shop.get()
    assert count_owners(after) == owners
    assert MANAGER not in [entry["manager"] for entry in after["metadata"]["managedFields"]]
    await shop.apply(without_replicas(), manager="flux")
    await shop.apply(deployment(replicas=3))


async def test_gitops_under_an_hpa_syncs_through_a_surge_if_it_leaves_out_both_counts(shop):
    """The advice in the docs. Leaving out only the replicas is not enough, because the floor is raised."""
    leaves_out_the_floor = hpa()
    del leaves_out_the_floor["spec"]["minReplicas"]
    await shop.apply(without_replicas(), hpa())
    await cordon_under_a_budget(shop)
    await shop.start(patient_surge)
    await shop.surged_to(2)
    with pytest.raises(CalledProcessError, match=r"(?s)conflict with \"longwatch-surge\".*minReplicas"):
        await shop.apply(without_replicas(), hpa())
    await shop.apply(without_replicas(), leaves_out_the_floor)
    await shop.harness.settled(surge, shop.key)
    await shop.surged_to(2, HORIZONTAL_POD_AUTOSCALER)
    await shop.surged_to(2)


@pytest.mark.promise(name="careful-built-ins")
async def test_an_hpas_floor_and_replicas_set_through_the_scale_subresource_go_back_to_their_owners(shop):
    await shop.apply(deployment(replicas=0), hpa())
    await shop.kubectl("scale", "deployment/web", "--replicas=1")
    await cordon_under_a_budget(shop)
    owners = count_owners(await shop.get())
    assert owners == [("kubectl", "Update", "scale")]
    await shop.start(surge)
    await shop.surged_to(2)
    await shop.uncordon()
    await shop.rests_at(1, HORIZONTAL_POD_AUTOSCALER)
    await shop.rests_at(2)
    assert count_owners(await shop.get()) == owners
    assert count_owners(await shop.get(HORIZONTAL_POD_AUTOSCALER), "minReplicas") == [("helm", "Apply", "")]
    await shop.apply(hpa(floor=2))


@pytest.mark.parametrize("left_by", ["a surge of 0.1.0", "a finished surge of 0.1.0", "a surge of Azure's"])
async def test_an_inherited_count_is_left_free_for_the_next_apply(shop, left_by):
    await shop.apply(deployment())
    await create_budget(shop.kube, shop.namespace)
    await create_autoscaler(shop.kube, shop.namespace)
    metadata = {"annotations": azures_marks(1, 2)}
    if left_by == "a surge of 0.1.0":
        metadata = {"annotations": azures_marks(1, 2) | {HELD_BY: "web"}, "labels": {f"{HOLDER}web": "1-1-2"}}
    finished = "finished" in left_by
    patch = json.dumps({"metadata": {} if finished else metadata, "spec": {"replicas": 2}})
    manager = "manager" if "Azure" in left_by else MANAGER
    await shop.kubectl("patch", "deployment/web", "--type=merge", f"--field-manager={manager}", "-p", patch)
    assert (MARKER in marks(await shop.get())) != finished
    await shop.start(surge)
    await shop.rests_at(2 if finished else 1)
    await shop.until(DEPLOYMENT, lambda obj: count_owners(obj) == [])
    await shop.apply(deployment(replicas=3))


async def test_a_count_that_a_user_set_during_the_surge_stays_theirs(shop):
    await shop.apply(deployment())
    await cordon_under_a_budget(shop)
    await shop.start(patient_surge)
    await shop.surged_to(2)
    await shop.kubectl("scale", "deployment/web", "--replicas=5")
    await shop.rests_at(5)
    assert count_owners(await shop.get()) == [("kubectl", "Update", "scale")]


@pytest.mark.parametrize(
    "note", ["{", "7", "[7]", '[{"manager":"x"}]', '[{"manager":"x","operation":"?","apiVersion":"v1"}]']
)
def test_a_damaged_note_of_the_owners_is_dropped(note):
    ours = {"manager": MANAGER, "operation": "Update", "fieldsV1": {"f:spec": {"f:replicas": {}}}}
    obj = deployment(annotations={OWNERS: note}, managedFields=[ours])
    assert hand_back(obj) == {"metadata": {"managedFields": [{}], "annotations": {OWNERS: None}}}
