import copy

import pytest

from longwatch.core.redaction import shown_body
from longwatch.kube import (
    CONFIG_MAP,
    JOB,
    LEASE,
    SECRET,
    Conflict,
    Invalid,
    NotFound,
    owner_reference,
)
from tests.kube.objects import POD_SPEC, config_maps, named, observed
from tests.support.kinds import DAEMON_SET


def daemon_set(namespace, owner):
    container = {
        "name": "a",
        "image": "a",
        "args": ["x", "y"],
        "ports": [{"containerPort": 80}],
        "env": [{"name": "A", "value": "1"}, {"name": "B", "value": "2"}],
        "resources": {},
    }
    pod = {
        "containers": [container],
        "nodeSelector": {"no": "node"},
        "volumes": [{"name": "v", "emptyDir": {}}],
    }
    template = {"metadata": {"labels": {"a": "b"}}, "spec": pod}
    body = named("a", namespace, {"x": "1", "y": "2"})
    body["metadata"] |= {"ownerReferences": [owner_reference(owner)], "finalizers": ["longwatch.test/a"]}
    return body | {"spec": {"selector": {"matchLabels": {"a": "b"}}, "template": template}}


def container(body):
    return body["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.promise(name="no-needless-work")
async def test_an_apply_is_sent_only_when_a_value_or_an_owner_differs(proxy, proxied, kube, namespace):
    [owner] = await config_maps(kube, namespace, "owner")
    body = daemon_set(namespace, owner)

    async def sent():
        before = len(proxy.writes)
        await proxied.apply(DAEMON_SET, body, only_if_changed=True)
        return len(proxy.writes) > before

    assert [await sent(), await sent()] == [True, False]
    for change in (
        lambda: container(body).update(image="b"),
        lambda: container(body)["args"].pop(),
        lambda: container(body).update(resources={"limits": {"cpu": 0.1, "memory": "1024Mi"}}),
        lambda: container(body)["resources"]["limits"].update(memory="1G"),
        lambda: container(body)["env"].reverse(),
        lambda: container(body)["env"].pop(),
        lambda: container(body)["ports"].append({"containerPort": 80, "protocol": "UDP"}),
        lambda: container(body).update(terminationMessagePolicy="File"),  # The default, but not ours yet.
        lambda: body["spec"]["template"]["spec"]["nodeSelector"].update(also="none"),
        lambda: body["metadata"]["labels"].pop("y"),
        lambda: body["metadata"].pop("finalizers"),
    ):
        change()
        assert [await sent(), await sent()] == [True, False]

    other = copy.copy(kube)
    other._manager = "other"
    await other.patch(DAEMON_SET, "a", namespace, {"metadata": {"labels": {"theirs": "1"}}})
    assert not await sent()
    await other.patch(DAEMON_SET, "a", namespace, {"metadata": {"labels": {"x": "drifted"}}})
    assert [await sent(), await sent()] == [True, False]
    assert (await kube.get(DAEMON_SET, "a", namespace))["metadata"]["labels"] == {"x": "1", "theirs": "1"}

    body["metadata"]["resourceVersion"] = "1"
    with pytest.raises(Conflict):
        await sent()


async def test_an_apply_that_the_server_finds_equal_is_not_recorded(proxy, proxied, namespace):
    # The server drops `hostNetwork: false`, so we cannot tell that it is already applied.
    spec = POD_SPEC | {"restartPolicy": "Never", "hostNetwork": False}
    job = named(
        "a", namespace, {"a": "b"}, spec={"managedBy": "longwatch.test/nobody", "template": {"spec": spec}}
    )
    view, writes, _ = observed(proxied)
    for _ in range(3):
        await view.apply(JOB, job, only_if_changed=True)
    assert (len(proxy.writes), len(writes)) == (3, 1)


async def test_a_status_and_a_secret_are_compared_too_and_also_in_a_dry_run(kube, namespace, widgets):
    await kube.apply(widgets, named("a", namespace, spec={"on": 1}))
    secret = {"metadata": {"name": "a", "namespace": namespace}, "stringData": {"key": "hunter2"}}
    status = {"metadata": {"name": "a", "namespace": namespace}, "status": {"on": 1}}
    await kube.apply(SECRET, secret)
    await kube.apply(widgets, status, subresource="status")
    dry, writes, _ = observed(kube, send=False)

    await dry.apply(SECRET, secret, only_if_changed=True)
    await dry.apply(widgets, status, subresource="status", only_if_changed=True)
    assert writes == []
    await dry.apply(SECRET, secret | {"stringData": {"key": "hunter3"}}, only_if_changed=True)
    await dry.apply(widgets, status | {"status": {"on": True}}, subresource="status", only_if_changed=True)
    assert len(writes) == 2
    assert "hunter" not in str(shown_body(writes[0]))


async def test_replace_writes_the_whole_object_unless_it_has_changed(kube, namespace):
    lease = await kube.create(LEASE, named("a", namespace, {"a": "b"}, spec={"holderIdentity": "one"}))
    lease["spec"], lease["metadata"]["labels"] = {"holderIdentity": "two"}, None
    dry, writes, _ = observed(kube, send=False)
    assert (await dry.replace(LEASE, lease))["spec"] == {"holderIdentity": "two"}
    assert [str(write) for write in writes] == [f"update Lease {namespace}/a"]

    replaced = await kube.replace(LEASE, lease)
    assert (replaced["spec"], replaced["metadata"].get("labels")) == ({"holderIdentity": "two"}, None)
    with pytest.raises(Conflict):
        await kube.replace(LEASE, lease)
    with pytest.raises(NotFound):
        await kube.replace(CONFIG_MAP, named("absent", namespace))


async def test_replacing_a_secret_shows_none_of_its_data(kube, namespace):
    secret = await kube.create(SECRET, named("a", namespace)) | {"stringData": {"bad key hunter2": "hunter2"}}
    with pytest.raises(Invalid, match="withheld"):
        await kube.replace(SECRET, secret)
    dry, writes, _ = observed(kube, send=False)
    await dry.replace(SECRET, secret | {"stringData": {"key": "hunter2"}})
    assert shown_body(writes[0])["stringData"] == {"key": "(hidden)"}
