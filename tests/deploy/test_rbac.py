import asyncio
import uuid

import pytest
from click.testing import CliRunner

from longwatch import Controller, Right, Settings, Watch
from longwatch.cli import longwatch
from longwatch.cli.common.controllers import find_controllers
from longwatch.client.visibility import open_keys
from longwatch.controllers.cordon import cordon
from longwatch.controllers.eviction import ENABLE
from longwatch.core.declaration import key_shape
from longwatch.core.rbac import cluster_rules, watcher_rights, worker_rights
from longwatch.kube import CONFIG_MAP, EVENT, NAMESPACE, NODE, POD, SECRET, Forbidden, Kube
from longwatch.process.connections import ClusterChoice
from longwatch.process.endpoints import BindAddress
from longwatch.testing import Harness, eventually
from longwatch.watching import feeds
from tests.controllers.cordon.objects import disruption_target, set_cordon
from tests.deploy.helpers import (
    SERVICE_ACCOUNT,
    documents,
    grants,
    kubeconfig_of,
    new_namespace,
    protect_a_pod,
    rbac,
    readiness,
    serving,
)
from tests.support.proxy import Proxy


async def do_nothing(ctx):
    pass


own = Controller(
    "own",
    watches=[Watch(CONFIG_MAP), Watch(NAMESPACE)],
    reconcile=do_nothing,
    rights=[Right(NAMESPACE, "list create"), Right(NODE, "get"), Right(POD, "patch", subresource="status")],
)
OWN = "tests.deploy.test_rbac:own"


class HomeSettings(Settings):
    home: str = "attic"


narrow = Controller(
    "narrow",
    watches=[Watch(NODE)],
    reconcile=do_nothing,
    rights=[
        Right(SECRET, "get", namespace="vault", names=["token"]),
        Right(POD, "create", namespace_setting="home"),
        Right(CONFIG_MAP, "get", names=["a", "b"]),
        Right(NAMESPACE, "get", names=["vault"]),
    ],
    settings=HomeSettings(),
)
NARROW = "tests.deploy.test_rbac:narrow"


def records_in(namespace):
    return {(namespace, "leases", None, verb) for verb in ("get", "list", "create", "patch", "delete")}


def granted(*flags, controllers=OWN):
    return {grant[:1] + grant[2:] for grant in grants(documents(rbac("--controllers", controllers, *flags)))}


@pytest.mark.parametrize(
    ("flags", "home", "scope"), [((), "attic", None), (("--home=loft", "--namespaces=shop"), "loft", "shop")]
)
def test_a_right_can_be_limited_to_a_namespace_and_to_names(flags, home, scope):
    assert granted("--process", "worker", *flags, controllers=NARROW) == {
        ("vault", "secrets", "token", "get"),
        (home, "pods", None, "create"),
        *records_in("default"),
        *((scope, "configmaps", name, "get") for name in "ab"),
        *((None, "namespaces", name, "get") for name in ("kube-system", "vault")),
    }


@pytest.mark.promise(name="careful-rollouts")
def test_rollout_is_not_part_of_all_and_creates_pods_only_in_its_namespace():
    assert "rollout" not in [controller.name for controller in find_controllers("all")]
    found = granted("--rollout-namespace", "stages", controllers="rollout")
    assert {place for place, resource, _, _ in found if resource in ("jobs", "configmaps")} == {"stages"}
    assert {place for place, *right in found if right == ["pods", None, "create"]} == {"stages"}


def test_the_watcher_gets_its_watches_the_worker_its_rights_and_run_both():
    identity = (None, "namespaces", "kube-system", "get")
    watcher = {
        (None, kind, None, verb) for kind in ("configmaps", "namespaces") for verb in ("list", "watch")
    }
    worker = {
        (None, "namespaces", None, "list"),
        (None, "namespaces", None, "create"),
        (None, "nodes", None, "get"),
        (None, "pods/status", None, "patch"),
        *records_in("default"),
    }
    assert granted("--process", "watcher") == {identity, *watcher}
    assert granted("--process", "worker") == {identity, *worker}
    assert granted() == {identity, *watcher, *worker}


def test_a_limited_instance_gets_roles_and_only_its_own_namespace_objects():
    def within(namespace):
        return {
            (namespace, "configmaps", None, "list"),
            (namespace, "configmaps", None, "watch"),
            (namespace, "pods/status", None, "patch"),
            *((None, "namespaces", namespace, verb) for verb in ("get", "list", "watch")),
        }

    assert granted("--namespaces", "a,b") == {
        (None, "namespaces", "kube-system", "get"),
        (None, "namespaces", None, "create"),
        (None, "nodes", None, "get"),
        *records_in("default"),
        *within("a"),
        *within("b"),
    }


def test_names_that_look_like_numbers_or_booleans_reach_kubectl_as_text(stack):
    printed = rbac("--controllers", "cordon", "--namespaces", "1e3,y,no,0o7", "--state-namespace", "y")
    names = "jsonpath={.metadata.namespace} "
    result = stack.kubectl(
        "create", "--dry-run=client", "--validate=false", "-f-", "-o", names, input=printed
    )
    assert result.stdout.split() == ["1e3", "y", "no", "0o7"]


def test_records_are_kept_in_the_service_accounts_namespace_unless_a_flag_names_another():
    assert records_in("ops") < granted("--service-account", "ops:worker")
    assert records_in("state") < granted("--service-account", "ops:worker", "--state-namespace", "state")


def test_a_service_account_without_its_namespace_is_refused():
    result = CliRunner().invoke(longwatch, ["rbac", "--controllers", "cordon", "--service-account", "worker"])
    assert result.exit_code == 2
    assert "must be NAMESPACE:NAME" in result.stderr


@pytest.fixture
def account(stack, kube, tmp_path):
    """Applies exactly what `longwatch rbac` prints, and returns the kubeconfig of the account it binds."""
    applied = []

    async def make(process, instance, namespaces, controllers="cordon"):
        name, home = f"{process}-{uuid.uuid4().hex[:6]}", namespaces[0]
        await kube.create(SERVICE_ACCOUNT, {"metadata": {"name": name, "namespace": home}})
        flags = ("--instance", instance, "--process", process, "--service-account", f"{home}:{name}")
        applied.append(rbac("--controllers", controllers, "--namespaces", ",".join(namespaces), *flags))
        await asyncio.to_thread(stack.kubectl, "apply", "-f-", input=applied[-1])
        return await asyncio.to_thread(kubeconfig_of, stack, home, name, tmp_path)

    yield make
    stack.kubectl("delete", "--wait=false", "-f-", input="---\n".join(applied))


def assert_stayed_inside(proxy, namespaces):
    assert not [request for request in proxy.requests if request.status == 403]
    reached = {request.path.partition("/namespaces/")[2].partition("/")[0] for request in proxy.requests}
    assert reached == {"", "kube-system", *namespaces}


@pytest.mark.usefixtures("stack_environment")
@pytest.mark.slow
async def test_every_built_in_stays_inside_its_namespaces_whatever_key_it_is_given(
    kube, harness, account, namespace, node
):
    controllers, outside = find_controllers("all"), await new_namespace(kube)
    await protect_a_pod(kube, outside, node)
    await set_cordon(kube, node)
    async with Proxy(await account("run", harness.instance, [namespace], "all")) as proxy:
        await harness.start(*controllers, namespaces=[namespace], kubeconfig=proxy.kubeconfig)

        async def last_pass(controller, where):
            keys = {"name": controller.sentinel or node, "namespace": where, "namespace/name": f"{where}/web"}
            return (await harness.reconcile(controller, keys[key_shape(controller)]))["recent"][0]

        passes = await asyncio.gather(*(last_pass(controller, namespace) for controller in controllers))
        assert not [each for each in passes if "scope" in each["message"]]
        namespaced = [controller for controller in controllers if key_shape(controller) != "name"]
        refusals = await asyncio.gather(*(last_pass(c, outside) for c in namespaced), return_exceptions=True)
        assert all(f"limited to the namespaces {namespace}" in str(refusal) for refusal in refusals), refusals
        await harness.stop()
    assert_stayed_inside(proxy, [namespace])


@pytest.mark.slow
async def test_limited_instances_run_under_the_printed_rights_and_share_temporal_without_meeting(
    stack, kube, harness, account, namespace, node
):
    home, theirs, nobodys = [await new_namespace(kube) for _ in range(3)]
    for each in (home, theirs, nobodys):
        await protect_a_pod(kube, each, node)
    await kube.patch(NAMESPACE, namespace, None, {"metadata": {"annotations": {ENABLE: "perhaps"}}})
    ours, other = [home, namespace], Harness(stack, harness.client)
    # One id prefix begins with the other.
    other.instance = f"{harness.instance}-2"
    watcher, worker, both = await asyncio.gather(
        account("watcher", harness.instance, ours),
        account("worker", harness.instance, ours),
        account("run", other.instance, [theirs]),
    )
    async with Proxy(watcher) as proxy:
        await harness.start(cordon, worker=False, namespaces=ours, kubeconfig=proxy.kubeconfig)
        await harness.start(cordon, watcher=False, namespaces=ours, kubeconfig=proxy.kubeconfig_for(worker))
        await set_cordon(kube, node)
        await eventually(lambda: disruption_target(kube, home, "web-1"))
        # The faulty annotation is on a cluster-scoped object, so its Event goes to the first namespace.
        events = await eventually(lambda: kube.list(EVENT, home, fields="reason=InvalidAnnotation"))
        assert events[0]["regarding"]["name"] == namespace
        await kube.patch(NAMESPACE, namespace, None, {"metadata": {"annotations": None}})
        await eventually(lambda: disruption_target(kube, namespace, "web-1"))
        await harness.stop()
    assert not await disruption_target(kube, theirs, "web-1")
    assert await other.status(cordon, node) is None
    assert_stayed_inside(proxy, ours)

    try:
        await other.start(cordon, namespaces=[theirs], kubeconfig=both)
        await eventually(lambda: disruption_target(kube, theirs, "web-1"))
        for instance in (harness.instance, other.instance):

            async def listed(instance=instance):
                return [each.key async for _, each in open_keys(harness.client, instance) if each.key == node]

            assert await eventually(listed) == [node]
    finally:
        await other._close()
    assert not await disruption_target(kube, nobodys, "web-1")
    async with await Kube.connect(both) as unlimited:
        for refused in (unlimited.list(POD), unlimited.list(POD, home), unlimited.get(NAMESPACE, home)):
            with pytest.raises(Forbidden):
                await refused


def without(rights, resource):
    return [rule for rule in cluster_rules(rights) if rule["resources"] != [resource]]


@pytest.mark.usefixtures("stack_environment")
async def test_a_watcher_that_lacks_a_right_names_it_in_its_log_and_readiness(
    stack, harness, ports, monkeypatch
):
    rules = without(watcher_rights([cordon]), "poddisruptionbudgets")
    cluster = ClusterChoice(await asyncio.to_thread(stack.kubeconfig_for, rules))
    address = BindAddress("127.0.0.1", ports["probes"])
    logged = []
    monkeypatch.setattr(feeds.log, "warning", lambda _, **fields: logged.append(fields["error"]))
    async with serving(
        [cordon], worker=False, instance=harness.instance, cluster=cluster, health_probe_address=address
    ):
        await readiness(address.port, 503, "grant list on poddisruptionbudgets.policy")
    assert "grant list on poddisruptionbudgets.policy" in logged[0]


async def test_a_worker_that_lacks_a_right_names_it_in_its_log_and_the_status(
    stack, kube, harness, processes, node
):
    kubeconfig = await asyncio.to_thread(
        stack.kubeconfig_for, without(worker_rights([cordon]), "pods/status")
    )
    await set_cordon(kube, node)
    worker = await processes.start("worker", "--controllers", "cordon", "--kubeconfig", kubeconfig)
    status = await harness.reconcile(cordon, node)
    assert status["state"] in ("failing", "running")
    assert "grant patch on pods/status" in status["error"]
    assert "grant patch on pods/status" in str((await worker.logs("pass finished"))[0])
