from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longwatch.controllers.cloudmap.rules import instances
from longwatch.controllers.cloudmap.rules import objects as rules
from longwatch.controllers.cloudmap.rules.instances import INITIAL_HEALTH, OWNER, Owner, Service
from longwatch.controllers.cloudmap.rules.objects import FINALIZER, RECORD, SERVICE_ARN, Registration
from longwatch.kube import Selector, parse
from tests.controllers.cloudmap.aws_proxy import violations
from tests.controllers.cloudmap.objects import ADDRESS, pod, virtual_node

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
NAMES = Registration("cloud", "web", "mesh", "web_shop")
PLAIN, CUSTOM = Service("srv"), Service("srv", custom_health=True)


def node(metadata=None, **spec):
    body = virtual_node(**spec)
    body["metadata"] |= {"uid": "uid", "resourceVersion": "7", **(metadata or {})}
    return parse(rules.VirtualNode, body)


def owner(**spec):
    return Owner(node(**spec), "cluster")


def stored(of, health="HEALTHY", **changes):
    return instances.attributes(owner(), NAMES, of, {})[0] | {INITIAL_HEALTH: health} | changes


def compare(pods, existing, service=PLAIN, locations=None):
    return instances.difference(owner(), [NAMES], service, existing, rules.endpoints(pods), locations or {})


@pytest.mark.parametrize(
    ("given_pod", "ready"),
    [
        (pod(), True),
        (pod(ready=False), False),
        (pod(ready="Unknown"), False),
        (pod(status={"conditions": [{"type": "Ready", "status": "True"}]}), False),
        (pod(address=None), None),
        (pod(deletionTimestamp="2026-01-01T00:00:00Z"), None),
        (pod(ready=False, status={"phase": "Succeeded"}), None),
        (pod(status={"phase": "Failed"}), None),
    ],
)
def test_a_pod_is_ready_unready_or_ignored(given_pod, ready):
    assert [each.ready for each in rules.endpoints([given_pod]).values()] == (
        [] if ready is None else [ready]
    )


@pytest.mark.parametrize(
    ("condition", "lost", "ready"),
    [
        ("False", ["node"], False),
        ("Unknown", ["node"], False),
        ("False", ["other"], True),
        ("True", ["node"], True),
    ],
)
def test_a_pod_is_unready_if_both_it_and_its_node_are_marked_so(condition, lost, ready):
    conditions = [{"type": "ContainersReady", "status": "True"}, {"type": "Ready", "status": condition}]
    assert rules.endpoints([pod(status={"conditions": conditions})], lost)[ADDRESS].ready is ready


def test_a_ready_pod_wins_a_shared_address():
    assert rules.endpoints([pod(ready=False, name="a"), pod(name="b")])[ADDRESS].metadata.name == "b"


def test_fixed_keys_beat_the_virtual_nodes_attributes_which_beat_labels():
    labels = {"a": "label", "b": "label", "k8s.io/pod": "label", "AWS_ALIAS_DNS_NAME": "elsewhere"}
    given_owner = owner(
        attributes={"b": "node", "AWS_INSTANCE_IPV4": "x", "appmesh.k8s.aws/mesh": "x", OWNER: "x"}
    )
    kept, left_out = instances.attributes(given_owner, NAMES, pod(labels=labels), {})
    assert kept == instances.comparable(stored(pod(), a="label", b="node"))
    assert (kept["k8s.io/pod"], kept["AWS_INSTANCE_IPV4"]) == ("web-1", ADDRESS)
    assert left_out == ["AWS_ALIAS_DNS_NAME"]


def test_a_pod_gets_an_address_key_for_each_family_that_it_has():
    def addresses(of):
        return {key[-4:]: value for key, value in stored(of).items() if "_IPV" in key}

    assert addresses(pod("fd00::1")) == {"IPV6": "fd00::1"}
    dual = pod(status={"podIPs": [{"ip": ADDRESS}, {"ip": "fd00::1"}]})
    assert addresses(dual) == {"IPV4": ADDRESS, "IPV6": "fd00::1"}


texts = st.one_of(st.text(max_size=8), st.text("ab ", max_size=8), st.integers(0, 1100).map("x".__mul__))


@seeded
@given(st.dictionaries(texts, texts, max_size=6), st.integers(0, 45), st.integers(1, 1024))
def test_attributes_always_fit_cloud_map_and_keep_the_fixed_keys(own, labels, name_length):
    names = replace(NAMES, mesh="m" * name_length, node="n" * name_length)
    given_pod = pod(labels={f"label-{number}": "v" * 63 for number in range(labels)})
    kept, left_out = instances.attributes(owner(attributes=own), names, given_pod, {"REGION": "r"})
    request = {"ServiceId": "srv", "InstanceId": ADDRESS, "Attributes": kept | {INITIAL_HEALTH: "UNHEALTHY"}}
    assert violations("RegisterInstance", request) == []
    assert kept.items() >= instances.attributes(owner(), names, pod(), {"REGION": "r"})[0].items()
    assert kept.keys() | left_out >= own.keys() | given_pod.metadata.labels.keys()


@pytest.mark.parametrize(
    "name", ["web", "_a._tcp", ".", "_", "-a", "a b", "a..b", "é", "a\n", "a" * 63, "a" * 64, "a." * 64 + "a"]
)
def test_a_service_name_is_refused_exactly_when_aws_would_refuse_it(name):
    assert bool(instances.creation_fault(name, "HTTP")) == bool(violations("CreateService", {"Name": name}))


def test_no_service_is_created_in_a_public_namespace():
    assert "DNS_PUBLIC" in instances.creation_fault("web", "DNS_PUBLIC")


def test_a_second_service_gets_its_own_token_and_the_same_creator():
    later = node({"annotations": {SERVICE_ARN: "arn"}})
    tokens = [
        instances.creation_request(each, "web", "ns", None, rules.CloudMapSettings())["CreatorRequestId"]
        for each in (node(), later)
    ]
    assert tokens == ["uid", "uid/7"]
    creators = [instances.created_by(Service("srv", creator=each), later) for each in (*tokens, "uid2", "")]
    assert creators == [True, True, False, False]


def test_new_pods_are_registered_healthy_and_instances_without_a_pod_go():
    assert compare([pod()], {}).register == {ADDRESS: stored(pod(), "HEALTHY")}
    assert compare([], {ADDRESS: stored(pod())}).deregister == [ADDRESS]
    assert compare([pod(ready=False)], {ADDRESS: stored(pod())}).deregister == [ADDRESS]


@pytest.mark.parametrize("ready", [True, False])
def test_an_update_keeps_the_stored_initial_health(ready):
    given_pod, old = pod(ready=ready), stored(pod(), "UNHEALTHY", old="x")
    assert compare([given_pod], {ADDRESS: old}, CUSTOM).register == {ADDRESS: stored(pod(), "UNHEALTHY")}
    without = compare([given_pod], {ADDRESS: instances.comparable(old)}, CUSTOM)
    assert without.register[ADDRESS][INITIAL_HEALTH] == ("HEALTHY" if ready else "UNHEALTHY")


def test_neither_initial_health_nor_an_unready_pod_causes_a_registration():
    found = compare([pod(), pod("10.0.0.2", ready=False)], {ADDRESS: stored(pod(), "UNHEALTHY")}, CUSTOM)
    assert (found.register, found.deregister, list(found.in_place)) == ({}, [], [ADDRESS])


def test_the_newer_zone_label_wins_and_an_unknown_node_changes_nothing():
    old = "failure-domain.beta.kubernetes.io"
    labels = {f"{old}/zone": "old", "topology.kubernetes.io/zone": "new", f"{old}/region": "r"}
    assert instances.topology(labels) == {"REGION": "r", "AVAILABILITY_ZONE": "new"}
    existing = {ADDRESS: stored(pod(), REGION="r")}
    assert not compare([pod()], existing).register
    assert compare([pod()], existing, locations={"node": {"REGION": "s"}}).register[ADDRESS]["REGION"] == "s"


def test_a_pod_without_the_address_that_the_records_need_is_not_registered():
    found = compare([pod()], {}, Service("srv", record_types=("AAAA",)))
    assert (found.register, found.lacking) == ({}, {"AWS_INSTANCE_IPV6"})


addresses = st.sampled_from([f"10.0.0.{number}" for number in range(5)])
OTHERS = ["appmesh.k8s.aws/mesh", "appmesh.k8s.aws/virtualNode", "k8s.io/namespace", OWNER]


@seeded
@given(
    st.dictionaries(addresses, st.booleans()),
    st.dictionaries(addresses, st.sampled_from([INITIAL_HEALTH, "stale", *OTHERS])),
    st.sampled_from([PLAIN, CUSTOM]),
)
def test_one_round_of_writes_settles_a_service_and_spares_other_owners(readiness, oddities, service):
    pods = [pod(address, ready) for address, ready in readiness.items()]
    before = {address: stored(pod(address), **{key: "other"}) for address, key in oddities.items()}
    first = compare(pods, before, service)
    after = {address: kept for address, kept in before.items() if address not in first.deregister}
    after |= first.register
    second = compare(pods, after, service)
    assert (second.register, second.deregister) == ({}, [])
    assert all(after[address] == before[address] for address, key in oddities.items() if key in OTHERS)
    assert after.keys() >= {address for address, ready in readiness.items() if ready}


places = st.tuples(
    st.sampled_from(["east", "west"]), st.sampled_from(["shop", "bank"]), st.sampled_from("ab")
)
# Whose pod it is, whether its instance has a mark, and whether the pod still runs.
histories = st.dictionaries(addresses, st.tuples(places, st.booleans(), st.booleans()))


@seeded
@given(histories, st.booleans(), st.randoms(use_true_random=False))
@pytest.mark.promise(name="careful-built-ins")
def test_namesakes_in_any_order_lose_no_instance_and_leave_none_behind(history, one_mesh, rng):
    def namesake(place, **options):
        cluster, namespace, name = place
        pods = {
            address: pod(address, name=f"{name}-{address}", namespace=namespace, labels={"app": name})
            for address, (whose, _, _) in history.items()
            if whose == place
        }
        running = {address: each for address, each in pods.items() if history[address][2]}
        selected = {(each.metadata.name, address) for address, each in running.items()}
        selector = Selector.parse({"matchLabels": {"app": name}})
        names = Registration("cloud", "web", "mesh" if one_mesh else rules.default_mesh(cluster), "same")
        who = Owner(node(name=name, namespace=namespace), cluster, selector, selected, **options)
        return who, names, pods, running

    service, wanted = {}, {}
    for address, (place, marked, runs) in history.items():
        who, names, pods, _ = namesake(place)
        written = instances.attributes(who, names, pods[address], {})[0]
        service[address] = {key: value for key, value in written.items() if marked or key != OWNER}
        wanted |= {address: written} if runs else {}
    everyone = sorted({place for place, _, _ in history.values()})
    for waited in (False, True):
        for place in rng.sample(everyone, len(everyone)):
            who, names, pods, running = namesake(place, takes_unclaimed=waited)
            found = instances.difference(who, [names], PLAIN, service, running, {})
            assert not found.clashes
            assert not wanted.keys() & set(found.deregister)
            assert waited or {*found.deregister, *found.register} <= pods.keys()
            service = {address: kept for address, kept in service.items() if address not in found.deregister}
            service |= {address: instances.comparable(kept) for address, kept in found.register.items()}
        # Only under a mesh name that clusters can share does anything have to wait.
        assert service == wanted or (one_mesh and not waited)


def test_an_unmarked_instance_of_another_pod_at_a_selected_pods_address_is_not_overwritten():
    theirs = {key: value for key, value in stored(pod(name="web-2")).items() if key != OWNER}
    who = replace(owner(), pods={("web-1", ADDRESS)})
    found = instances.difference(who, [NAMES], PLAIN, {ADDRESS: theirs}, {ADDRESS: pod()}, {})
    assert (found.register, found.deregister, found.clashes) == ({}, [], {ADDRESS: theirs})


def test_only_a_virtual_node_that_was_served_without_marks_may_have_unmarked_instances():
    def may_have(record, **metadata):
        held = {"finalizers": [FINALIZER], "annotations": {RECORD: record} if record else {}}
        return rules.may_have_unmarked(node(held | metadata))

    of_0_2_0 = '{"uid": "uid", "registrations": []}'
    assert [may_have(record) for record in (None, of_0_2_0, "{")] == [True, True, True]
    assert not may_have(None, finalizers=[])
    assert not may_have(of_0_2_0, uid="copy")
    assert not may_have(rules.claim(node(), [NAMES], marked=True).record)


small_labels = st.dictionaries(st.sampled_from("abc"), st.sampled_from("xy"))
expressions = st.lists(
    st.fixed_dictionaries({"key": st.sampled_from("abc"), "operator": st.sampled_from(["Exists", "in"])}),
    max_size=1,
)
selectors = st.none() | st.fixed_dictionaries(
    {}, optional={"matchLabels": small_labels, "matchExpressions": expressions}
)


@seeded
@given(st.lists(selectors, max_size=6), small_labels)
def test_the_selector_table_finds_what_trying_every_valid_selector_would(sources, labels):
    nodes = [virtual_node(str(number), podSelector=source) for number, source in enumerate(sources)]
    nodes.append(virtual_node("dns", podSelector={}, serviceDiscovery=None))
    valid = {f"shop/{n}": source for n, source in enumerate(sources) if "'in'" not in repr(source)}
    expected = [key for key, source in valid.items() if Selector.parse(source).matches(labels)]
    assert sorted(rules.SelectorTable(nodes).keys(labels)) == expected


def test_a_record_is_read_back_only_by_the_virtual_node_that_it_was_written_for():
    written = rules.claim(node({"finalizers": ["a.b/c"]}), [NAMES])
    assert written.finalizers == ["a.b/c", FINALIZER]
    metadata = {"annotations": {RECORD: written.record}, "finalizers": written.finalizers}
    assert rules.read_record(node(metadata)) == [NAMES]
    assert rules.claim(node(metadata), [NAMES]) is None
    assert rules.read_record(node(metadata | {"uid": "copy"})) == []


def test_a_mesh_of_another_uid_does_not_lend_its_name():
    reference, mesh = rules.MeshRef(name="ref", uid="1"), {"metadata": {"uid": "2"}, "spec": {"awsName": "x"}}
    assert rules.mesh_name(reference, mesh, [], "cluster") == "ref"
    assert rules.mesh_name(reference, mesh, [NAMES], "cluster") == "mesh"
