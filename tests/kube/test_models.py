"""The `kubernetes` library's models, and users' own, as the type of a read and the body of a write."""

import pytest
from kubernetes.client import V1ConfigMap, V1Container, V1ObjectMeta, V1Pod, V1PodSpec
from pydantic import SecretStr

from longwatch.core.step_types import signature_of
from longwatch.kube import CONFIG_MAP, POD, Metadata, Resource, parse
from longwatch.kube.resources import as_json
from tests.kube.objects import POD_SPEC, named, observed


async def test_the_librarys_model_makes_a_pod_and_types_its_reads(kube, namespace):
    spec = V1PodSpec(scheduler_name="none", containers=[V1Container(name="a", image="a", working_dir="/srv")])
    made = await kube.create(POD, V1Pod(metadata=V1ObjectMeta(name="web", namespace=namespace), spec=spec))
    assert made["spec"]["containers"][0]["workingDir"] == "/srv"
    pod = await kube.get(POD, "web", namespace, model=V1Pod)
    assert (pod.spec.containers[0].working_dir, pod.status.phase) == ("/srv", "Pending")
    assert pod.metadata.creation_timestamp.year > 2000
    assert await kube.list(POD, namespace, model=V1Pod) == [pod]


class OwnPod(V1Pod):
    pass


@pytest.mark.parametrize("model", [V1Pod, OwnPod])
def test_a_field_that_the_library_does_not_know_is_ignored(model):
    pod = parse(model, named("web", "shop", spec=POD_SPEC | {"fromALaterRelease": True}))
    assert pod.spec.scheduler_name == "none"


class Login(Resource):
    string_data: dict[str, SecretStr] | None = None
    template: Resource | None = None


def test_a_body_holds_neither_asterisks_for_a_secret_nor_empty_metadata():
    metadata = Metadata(name="a")
    assert as_json(Login(metadata=metadata, template=Resource(metadata=metadata)))["template"][
        "metadata"
    ] == {"name": "a"}
    with pytest.raises(TypeError, match="would be written as asterisks"):
        as_json(Login(metadata=metadata, string_data={"password": "hunter2"}))


class Settings(Resource):
    data: dict[str, str] | None = None
    immutable: bool = False


@pytest.mark.parametrize(("model", "metadata"), [(V1ConfigMap, V1ObjectMeta), (Settings, Metadata)])
async def test_a_model_writes_only_what_it_holds_also_after_it_has_been_a_plan(
    kube, namespace, model, metadata
):
    async def look(ctx) -> model: ...

    def planned(**fields):
        types, body = signature_of(look), model(metadata=metadata(name="a", namespace=namespace), **fields)
        return types.decode_result(types.encode_result(body))

    step, writes, _ = observed(kube)
    for _ in range(2):
        await step.apply(CONFIG_MAP, planned(data={"one": "1"}), only_if_changed=True)
    assert len(writes) == 1
    await kube.patch(CONFIG_MAP, "a", namespace, {"metadata": {"labels": {"theirs": "kept"}}})
    await kube.patch(CONFIG_MAP, "a", namespace, planned(data={"two": "2"}))
    found = await kube.patch(CONFIG_MAP, "a", namespace, planned())
    assert (found["data"], found["metadata"]["labels"]) == ({"one": "1", "two": "2"}, {"theirs": "kept"})
    with pytest.raises(TypeError, match="would erase the fields that a model lacks"):
        await kube.replace(CONFIG_MAP, planned())
