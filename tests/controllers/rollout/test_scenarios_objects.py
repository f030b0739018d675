"""What a plain rollout leaves in the cluster, field for field, since NVIDIA's tools and images read it."""

import base64
import json

import pytest

from longwatch.kube import CONFIG_MAP, annotations_of, find_condition, labels_of
from tests.controllers.rollout.fleet import AGENT_IMAGE, REBOOT, nodewright_only, package, skyhook_only
from tests.controllers.rollout.history import SKYHOOK
from tests.controllers.rollout.objects import entry, safe

DIGEST = "sha256:" + "ab" * 32
GPU = {"key": "example.com/gpu", "operator": "Exists"}
ROOT_MOUNT = {"name": "root-mount", "mountPath": "/root", "mountPropagation": "HostToContainer"}


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def both(cpu, memory):
    return {"requests": {"cpu": cpu, "memory": memory}, "limits": {"cpu": cpu, "memory": memory}}


def pick(obj, *fields):
    return {field: obj.get(field) for field in fields}


def test_names_are_made_as_in_the_original():
    assert safe(63, "demo", "tuning", "1.2.3", "apply", "node-1") == "demo-tuning-1-2-3-apply-node-1-cf1657ac"


async def test_one_package_runs_apply_and_config_on_three_nodes(fleet, form):
    nodes = await fleet.add_nodes(3)
    [other] = await fleet.add_nodes(1, labels={"fleet": "another"})
    demo = await fleet.create()
    await fleet.start()
    await demo.completes()

    for name in nodes:
        node = fleet.node(name)
        assert demo.stages(name) == ["apply", "config"]
        assert demo.annotation(name, "nodeState") == compact(entry("config"))
        assert demo.annotation(name, "status") == labels_of(node)[demo.key("status")] == "complete"
        assert demo.annotation(name, "version").startswith("v0.")
        assert not any(version["spec"].get("unschedulable") for version in fleet.versions(name))
        not_ready, erroring = (
            pick(find_condition(node["status"]["conditions"], form.key(type)), "status", "reason", "message")
            for type in ("demo/NotReady", "demo/Erroring")
        )
        assert not_ready == {"status": "False", "reason": "Complete", "message": f"{form.name} demo Ready"}
        message = "Package Erroring or Unknown for demo"
        assert erroring == {"status": "False", "reason": "Not Erroring", "message": message}
    assert demo.runs(other) == []
    assert not [key for key in annotations_of(fleet.node(other)) if key.startswith(form.group)]

    metadata = demo.object["metadata"]
    assert (metadata["generation"], metadata["finalizers"]) == (1, [form.key(form.name.lower())])
    assert metadata["annotations"][form.key("version")] == demo.annotation(nodes[0], "version")
    expected = {
        "completeNodes": "3/3",
        "nodesInProgress": 0,
        "packageList": "tuning:1.0.0",
        "nodeOrderOffset": 3,
        "nodeStatus": dict.fromkeys(nodes, "complete"),
        "nodeState": dict.fromkeys(nodes, entry("config")),
        "nodeBootIds": {name: fleet.node(name)["status"]["nodeInfo"]["bootID"] for name in nodes},
    }
    assert pick(demo.status, *expected) == expected
    assert not demo.status.get("nodePriority")
    compartment = {"matched": 3, "ceiling": 3, "inProgress": 0, "completed": 3, "progressPercent": 100}
    assert pick(demo.status["compartmentStatuses"]["__default__"], *compartment) == compartment

    summary = f"3/3 nodes complete ({', '.join(nodes)})"
    conditions = {
        "Ready": ("True", "NodesConverged"),
        "TaintNotTolerable": ("False", "TaintNotTolerable"),
        "NodesIgnored": ("False", "NodesIgnored"),
        "ApplyPackage": ("True", "ApplyPackage"),
    }
    conditions |= {form.key(type): value for type, value in conditions.items()}
    conditions[form.key("Transition")] = ("True", "complete")
    assert {c["type"]: (c["status"], c["reason"]) for c in demo.status["conditions"]} == conditions
    assert demo.condition("Ready")["message"] == demo.condition(form.key("Transition"))["message"] == summary

    async def announced():
        on_node = await demo.events(type="Normal", regarding=nodes[0])
        on_object = await demo.events(type="Normal")
        on_node, on_object = ({event["reason"] for event in each} for each in (on_node, on_object))
        return {"Apply", "OperationSucceeded"} <= on_node and "State" in on_object

    await fleet.until(announced)

    def summarised():
        node = fleet.node(nodes[0])
        assert labels_of(node).get(form.key("status")) == "complete"
        assert labels_of(node).get(form.key("bootstrapped")) == "true"
        return annotations_of(node)[form.key("bootstrappedAt")]

    await fleet.until(summarised)
    await fleet.harness.settled(fleet.controller, "all")


async def install_with_every_field(fleet):
    [node] = await fleet.add_nodes(1)
    kernel = package(
        "6.8.1",
        containerSHA=DIGEST,
        interrupt=REBOOT,
        configMap={"b.conf": "2", "a.conf": "1"},
        env=[{"name": "MODE", "value": "fast"}],
        resources={"cpuRequest": "1", "cpuLimit": "2", "memoryRequest": "1Gi", "memoryLimit": "2Gi"},
        gracefulShutdown="1m30s",
    )
    demo = await fleet.create(packages={"kernel": kernel}, additionalTolerations=[GPU])
    await fleet.start(rollout_image_pull_secret="registry")
    await demo.completes()
    assert demo.stages(node) == ["apply", "config", "interrupt", "post-interrupt"]
    return demo, node


def check_what_both_forms_share(form, demo, node):
    directory = f"/var/lib/skyhook/demo/kernel-6.8.1-{demo.uid}-1"
    five = [
        {"name": "SKYHOOK_LOG_DIR", "value": "/var/log/skyhook/demo"},
        {"name": "SKYHOOK_ROOT_DIR", "value": "/var/lib/skyhook/demo"},
        {"name": "COPY_RESOLV", "value": "false"},
        {"name": "SKYHOOK_RESOURCE_ID", "value": f"demo-{demo.uid}-1_kernel_6.8.1"},
        {"name": "SKYHOOK_NODE_ORDER", "value": "0"},
    ]
    for run in demo.runs():
        about = {"name": "kernel", "version": "6.8.1", "skyhook": "demo", "stage": run.stage}
        about |= {"image": "example.invalid/package", "containerSHA": DIGEST}
        assert annotations_of(run.first)[form.key("package")] == compact(about)
        [owner] = run.first["metadata"]["ownerReferences"]
        assert (owner["uid"], owner["controller"], owner["blockOwnerDeletion"]) == (demo.uid, True, True)
        assert (run.pod["hostPID"], run.pod["hostNetwork"]) == (True, True)
        assert run.pod["imagePullSecrets"] == [{"name": "registry"}]
        assert GPU in run.pod["tolerations"]
        assert {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"} in run.pod["tolerations"]
        assert {form.group, SKYHOOK.group} <= {toleration["key"] for toleration in run.pod["tolerations"]}
        assert all(each["securityContext"] == {"privileged": True} for each in run.pod["initContainers"])
        volumes = {volume["name"]: volume for volume in run.pod["volumes"]}
        assert volumes.pop("root-mount")["hostPath"]["path"] == "/"

        if run.stage == "interrupt":
            [agent] = run.pod["initContainers"]
            payload = base64.b64encode(b'{"type":"node_restart"}').decode()
            assert run.name == safe(63, "demo", "interrupt", "reboot", node)
            assert (agent["name"], agent["image"], agent["env"]) == ("interrupt", AGENT_IMAGE, five)
            assert agent["args"] == ["interrupt", "/root", directory, payload]
            # The original's pod lacks the second volume.
            assert (agent["volumeMounts"][0], list(volumes)) == (ROOT_MOUNT, ["package-folder"])
            assert volumes["package-folder"]["hostPath"] == {"path": directory, "type": "DirectoryOrCreate"}
            continue

        assert run.name == safe(63, "demo", "kernel", "6.8.1", run.stage, node)
        copy, work, check = run.pod["initContainers"]
        assert (copy["name"], copy["image"]) == ("kernel-init", f"example.invalid/package@{DIGEST}")
        assert copy["env"] == [{"name": "SKYHOOK_DIR", "value": directory}]
        assert (copy["command"] + copy["args"])[:2] == ["/bin/sh", "-c"]
        for agent, name, verb in (
            (work, run.stage, run.stage),
            (check, f"{run.stage}check", f"{run.stage}-check"),
        ):
            assert (agent["name"], agent["image"], agent.get("command")) == (
                f"kernel-{name}",
                AGENT_IMAGE,
                None,
            )
            assert agent["args"] == [verb, "/root", directory]
            assert agent["env"] == [{"name": "MODE", "value": "fast"}, *five]
        metadata_volume = safe(63, "metadata", node)
        assert {name: volume["configMap"]["name"] for name, volume in volumes.items()} == {
            metadata_volume: safe(253, "demo", node, "metadata"),
            "kernel": "demo-kernel-6.8.1",
        }
        for container in (copy, work, check):
            assert container["imagePullPolicy"] == "Always"
            requests, limits = {"cpu": "1", "memory": "1Gi"}, {"cpu": "2", "memory": "2Gi"}
            assert container["resources"] == {"requests": requests, "limits": limits}
            node_mount = {"name": metadata_volume, "mountPath": "/skyhook-package/node-metadata"}
            assert container["volumeMounts"][:2] == [ROOT_MOUNT, node_mount]
        assert run.pod["terminationGracePeriodSeconds"] == 90


async def check_config_maps(fleet, demo, node):
    form = fleet.form
    files = await demo.files("kernel", "6.8.1")
    assert (files["data"], labels_of(files)) == ({"a.conf": "1", "b.conf": "2"}, {form.key("name"): "demo"})
    described = {"name": "demo", "Package.Name": "kernel", "Package.Version": "6.8.1"}
    assert annotations_of(files) == {form.key(key): value for key, value in described.items()}

    about = await fleet.kube.get(CONFIG_MAP, safe(253, "demo", node, "metadata"), fleet.namespace)
    assert labels_of(about) == {form.key("skyhook-node-meta"): "demo"}
    assert annotations_of(about) == {form.key("name"): "demo", form.key("Node.name"): node}
    data = {name: json.loads(text) for name, text in about["data"].items()}
    assert data.keys() == {"labels.json", "annotations.json", "packages.json"}
    assert {"fleet", demo.key("status")} <= data["labels.json"].keys()
    assert {demo.key("status"), demo.key("nodeState")} <= data["annotations.json"].keys()
    kernel = {"name": "kernel", "version": "6.8.1", "image": "example.invalid/package", "interrupt": REBOOT}
    assert data["packages.json"] == {"agentVersion": "1.0.0", "packages": {"kernel": kernel}}
    assert [each["metadata"]["ownerReferences"][0]["uid"] for each in (files, about)] == [demo.uid] * 2


@skyhook_only
async def test_a_skyhooks_pods_and_config_maps_match_the_originals(fleet, form):
    demo, node = await install_with_every_field(fleet)
    check_what_both_forms_share(form, demo, node)
    await check_config_maps(fleet, demo, node)
    for run in demo.runs():
        labels = {form.key("name"): "demo", form.key("package"): "kernel-6.8.1"}
        [pause], agent = run.pod["containers"], run.pod["initContainers"][-1]
        assert (pause["name"], pause["image"]) == ("pause", "registry.k8s.io/pause:3.10")
        assert (pause["resources"], run.pod["restartPolicy"]) == (both("100m", "20Mi"), "OnFailure")
        assert "activeDeadlineSeconds" not in run.pod
        if run.stage == "interrupt":
            assert labels_of(run.first) == labels | {form.key("interrupt"): "True"}
            assert (agent["resources"], agent["imagePullPolicy"]) == (both("500m", "64Mi"), "IfNotPresent")
        else:
            assert labels_of(run.first) == labels
            assert agent["volumeMounts"][2:] == [
                {"name": "kernel", "mountPath": "/skyhook-package/configmaps"}
            ]
    await fleet.until(lambda: all(run.gone for run in demo.runs()))


@pytest.mark.slow
@nodewright_only
async def test_a_nodewrights_jobs_and_config_maps_match_the_originals(fleet, form):
    demo, node = await install_with_every_field(fleet)
    check_what_both_forms_share(form, demo, node)
    await check_config_maps(fleet, demo, node)
    await fleet.until(lambda: all(form.key("state-recorded") in annotations_of(r.last) for r in demo.runs()))
    for run in demo.runs():
        job, agent = run.first["spec"], run.pod["initContainers"][-1]
        labels = {
            "name": "demo",
            "package": "kernel-6.8.1",
            "stage": run.stage,
            "generation": "1",
            "node": node,
        }
        if run.stage == "interrupt":
            labels["interrupt"] = "True"
            assert (run.pod["restartPolicy"], job["backoffLimit"]) == ("OnFailure", 2147483647)
            assert (job["activeDeadlineSeconds"], agent["resources"]) == (3600, both("500m", "256Mi"))
            assert form.key("restart-allowance") not in annotations_of(run.first)
        else:
            assert (run.pod["restartPolicy"], job["backoffLimit"]) == ("Never", 3)
            assert (run.pod["activeDeadlineSeconds"], job.get("activeDeadlineSeconds")) == (3600, None)
            [rule] = job["podFailurePolicy"]["rules"]
            assert (rule["action"], rule["onPodConditions"][0]["type"]) == ("Ignore", "DisruptionTarget")
            assert agent["volumeMounts"][2:] == [
                {
                    "name": "kernel",
                    "mountPath": f"/skyhook-package/configmaps/{key}",
                    "subPath": key,
                    "readOnly": True,
                }
                for key in ("a.conf", "b.conf")
            ]
        for labelled in (run.first, job["template"]):
            assert {form.key(key): value for key, value in labels.items()}.items() <= labels_of(
                labelled
            ).items()
        assert (
            annotations_of(job["template"])[form.key("package")]
            == annotations_of(run.first)[form.key("package")]
        )
        assert annotations_of(run.first)[form.key("resource-id")] == f"demo-{demo.uid}-1"
        assert (job["parallelism"], job["completions"], job["podReplacementPolicy"]) == (1, 1, "Failed")
        [done] = run.pod["containers"]
        assert (done["name"], done["image"]) == ("done", f"example.invalid/package@{DIGEST}")
        assert done["resources"] == both("100m", "20Mi")
        for taint in ("not-ready", "unreachable"):
            [toleration] = [t for t in run.pod["tolerations"] if t["key"] == f"node.kubernetes.io/{taint}"]
            assert (toleration["effect"], toleration.get("tolerationSeconds")) == ("NoExecute", None)
        assert run.last["spec"]["ttlSecondsAfterFinished"] == 3600
