"""Budgets, and deployment policies with their compartments and strategies."""

import pytest

from tests.controllers.rollout.fleet import fail, hold, skyhook_only

pytestmark = pytest.mark.slow

ALL = {"percent": 100}
ONE_BY_ONE = {"budget": ALL, "strategy": {"fixed": {"initialBatch": 1}}}


def compartment(name, strategy, budget=ALL):
    return {"name": name, "selector": {"matchLabels": {name: "yes"}}, "budget": budget, "strategy": strategy}


async def test_five_nodes_with_a_count_of_two_go_in_batches_that_do_not_slide(fleet):
    nodes = await fleet.add_nodes(5)
    await fleet.direct(nodes[0], hold("config"))
    demo = await fleet.create(interruptionBudget={"count": 2})
    await fleet.start()
    await demo.nodes_read("complete", nodes[1])
    await demo.nodes_read("waiting", *nodes[2:])
    await fleet.give_it_time()
    assert {run.node for run in demo.runs()} == set(nodes[:2])
    ready = demo.condition("Ready")
    assert (ready["status"], ready["reason"]) == ("False", "Progressing")
    assert ready["message"].startswith(f"1/5 nodes complete ({nodes[1]}), ")
    assert f"3 waiting ({', '.join(nodes[2:])})" in ready["message"]

    await fleet.release()
    await demo.completes()
    assert demo.batches() == [nodes[:2], nodes[2:4], nodes[4:]]
    orders = [demo.runs(node, "apply")[0].variable("SKYHOOK_NODE_ORDER") for node in nodes]
    assert orders == ["0", "1", "2", "3", "4"]


async def test_a_percent_of_zero_means_one_node(fleet):
    nodes = await fleet.add_nodes(2)
    demo = await fleet.create(interruptionBudget={"percent": 0})
    await fleet.start()
    await demo.completes()
    assert demo.batches() == [[node] for node in nodes]


@skyhook_only
async def test_29_percent_of_100_nodes_is_29(fleet):
    nodes = await fleet.add_nodes(100, hold("apply"))
    demo = await fleet.create(interruptionBudget={"percent": 29})
    await fleet.start()
    await demo.nodes_read("in_progress", *nodes[:29])
    await demo.nodes_read("waiting", *nodes[29:])
    await fleet.until(lambda: len(demo.runs()) >= 29)
    await fleet.give_it_time()
    assert sorted(run.node for run in demo.runs()) == nodes[:29]
    assert demo.status["compartmentStatuses"]["__default__"]["ceiling"] == 29
    assert not any(node in demo.condition("Ready")["message"] for node in nodes[40:])


@pytest.mark.parametrize(
    ("strategy", "sizes"), [("exponential", [1, 2, 4, 4, 4]), ("linear", [1, 2, 3, 4, 4, 1])]
)
async def test_a_strategy_grows_its_batches_up_to_the_budget(fleet, strategy, sizes):
    await fleet.add_nodes(15)
    policy = await fleet.create_policy(default={"budget": {"count": 4}, "strategy": {strategy: {}}})
    demo = await fleet.create(deploymentPolicy=policy)
    await fleet.start()
    await demo.completes(180)
    assert [len(batch) for batch in demo.batches()] == sizes
    assert {key: value for key, value in demo.batch_state().items() if value} == {"currentBatch": 1}


async def test_a_node_in_a_fixed_and_a_linear_compartment_goes_to_the_fixed_one(fleet):
    await fleet.add_nodes(1, labels={"alpha": "yes"})
    await fleet.add_nodes(2, labels={"alpha": "yes", "omega": "yes"})
    await fleet.add_nodes(1)
    compartments = [compartment("alpha", {"linear": {}}, {"count": 1}), compartment("omega", {"fixed": {}})]
    demo = await fleet.create(deploymentPolicy="policy")
    await fleet.start()
    await demo.reports("DeploymentPolicyNotFound")
    await demo.reads("blocked")
    assert demo.runs() == []

    await fleet.create_policy(default=ONE_BY_ONE, compartments=compartments)
    await demo.completes()
    matched = {name: each["matched"] for name, each in demo.status["compartmentStatuses"].items()}
    assert matched == {"alpha": 1, "omega": 2, "__default__": 1}
    assert demo.batches(among=fleet.names[1:3]) == [[node] for node in fleet.names[1:3]]


async def test_a_failed_first_batch_stops_only_its_compartment_until_a_reset(fleet):
    risky, others = await fleet.add_nodes(3, labels={"risky": "yes"}), await fleet.add_nodes(2)
    await fleet.direct(risky[0], fail("apply"))
    strict = compartment("risky", {"fixed": {"failureThreshold": 1, "safetyLimit": 50}})
    demo = await fleet.create(
        deploymentPolicy=await fleet.create_policy(default=ONE_BY_ONE, compartments=[strict])
    )
    await fleet.start()
    await fleet.until(lambda: demo.batch_state("risky").get("shouldStop"))
    await demo.nodes_read("complete", *others)
    assert demo.batch_state("risky")["consecutiveFailures"] == 1

    # Repairing the node does not start the compartment again.
    await fleet.release()
    await fleet.give_it_time()
    assert demo.runs(risky[1]) == demo.runs(risky[2]) == []

    await demo.set_state(risky[0], None)
    fresh = dict.fromkeys(demo.batch_state("risky")) | {"currentBatch": 1}
    await demo.edit_status(compartmentStatuses={"risky": {"batchState": fresh}})
    await demo.completes()


async def test_a_failure_at_the_safety_limit_does_not_stop_the_compartment(fleet):
    nodes = await fleet.add_nodes(4)
    await fleet.direct(nodes[1], fail("apply"))
    strategy = {"fixed": {"failureThreshold": 1, "safetyLimit": 50}}
    demo = await fleet.create(
        deploymentPolicy=await fleet.create_policy(default={"budget": ALL, "strategy": strategy})
    )
    await fleet.start()
    await demo.nodes_read("complete", nodes[0], *nodes[2:])
    await demo.nodes_read("erroring", nodes[1])
    assert not demo.batch_state().get("shouldStop")
