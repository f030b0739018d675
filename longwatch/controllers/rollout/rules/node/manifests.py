"""The Jobs, Pods and ConfigMaps of a rollout, in the shape in which NVIDIA's operator makes them."""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

from longwatch.controllers.rollout.rules.node.package_state import compact
from longwatch.controllers.rollout.rules.node.taints import pod_tolerations
from longwatch.controllers.rollout.rules.spec.kinds import node_label, safe_name
from longwatch.controllers.rollout.rules.spec.objects import Rollout
from longwatch.controllers.rollout.rules.spec.packages import HOST_VOLUME, Interrupt, Package
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import Json, owner_reference

_AGENT_TYPES = {
    "reboot": "node_restart",
    "restartAllServices": "restart_all_services",
    "service": "service_restart",
    "noop": "no_op",
}
_COPY_PACKAGE = "mkdir -p /root/${SKYHOOK_DIR} && cp -r /skyhook-package/* /root/${SKYHOOK_DIR}"
_HOST_MOUNT = {"name": HOST_VOLUME, "mountPath": "/root", "mountPropagation": "HostToContainer"}
_HOST = {"name": HOST_VOLUME, "hostPath": {"path": "/"}}
_FOLDER_VOLUME = "package-folder"
# With this policy the kubelet puts the last lines of a container that failed into the pod's status.
_EVERY_CONTAINER = {
    "securityContext": {"privileged": True},
    "terminationMessagePolicy": "FallbackToLogsOnError",
}


@dataclass(frozen=True)
class Launch:
    """One stage of one package on one node.

    The agent runs an interrupt only once for each `generation`. So a later try of an interrupt keeps the
    generation of its first try, and an edit to the spec causes no second reboot.
    """

    rollout: Rollout
    settings: RolloutSettings
    node: str
    package: Package
    stage: str
    generation: int
    interrupt: Interrupt | None = None

    @property
    def name(self) -> str:
        if self.interrupt:
            return safe_name(63, self.rollout.name, self.stage, self.interrupt.type, self.node)
        return safe_name(
            63, self.rollout.name, self.package.name, self.package.version, self.stage, self.node
        )

    @property
    def resource_id(self) -> str:
        return f"{self.rollout.name}-{self.rollout.uid}-{self.generation}"

    @property
    def agent_id(self) -> str:
        return f"{self.resource_id}_{self.package.name}_{self.package.version}"

    @property
    def is_reboot(self) -> bool:
        return self.interrupt is not None and self.interrupt.type == "reboot"

    @property
    def timeout(self) -> timedelta | None:
        limit = self.package.stage_timeout
        return (self.settings.rollout_job_stage_timeout if limit is None else limit) or None

    @property
    def folder(self) -> str:
        leaf = f"{self.package.name}-{self.package.version}-{self.rollout.uid}-{self.generation}"
        return f"{self.settings.rollout_copy_dir_root}/{self.rollout.name}/{leaf}"

    @property
    def package_image(self) -> str:
        package = self.package
        return package.image + (
            f"@{package.container_sha}" if package.container_sha else f":{package.version}"
        )

    @property
    def agent_image(self) -> str:
        return self.package.agent_image_override or self.settings.rollout_agent_image


def run_manifest(launch: Launch, order: int, files: Sequence[str]) -> Json:
    """The stage's Job or Pod. `files` are the keys of the package's ConfigMap as it is in the cluster."""
    rollout, package, key = launch.rollout, launch.package, launch.rollout.form.key
    labels = {key("name"): rollout.name, key("package"): f"{package.name}-{package.version}"}
    if launch.interrupt:
        labels[key("interrupt")] = "True"
    about = {"name": package.name, "version": package.version, "skyhook": rollout.name}
    about |= {"stage": launch.stage, "image": package.image}
    if package.container_sha:
        about["containerSHA"] = package.container_sha
    annotations = {key("package"): compact(about)}
    pod = _pod_spec(launch, order, files)
    if rollout.form.uses_jobs:
        return _job(launch, labels, annotations, pod)
    pause = {"name": "pause", "image": launch.settings.rollout_pause_image, **_resources("100m", "20Mi")}
    metadata = _metadata(rollout, launch.settings, launch.name, labels, annotations)
    return {"metadata": metadata, "spec": pod | {"restartPolicy": "OnFailure", "containers": [pause]}}


def trial_pod(launch: Launch) -> Json:
    """The pod that the stage would have, for a dry run. A Job is admitted even where its pods are not."""
    manifest = run_manifest(launch, 0, list(launch.package.config_map))
    pod: Json = manifest["spec"].get("template", manifest)
    # The stage's own name may be taken. A fixed one keeps the server's refusal the same each time.
    named = {
        "name": safe_name(63, launch.rollout.name, "trial"),
        "namespace": launch.settings.rollout_namespace,
    }
    return {"metadata": pod["metadata"] | named, "spec": pod["spec"]}


def init_containers(launch: Launch, order: int = 0, files: Sequence[str] = ()) -> list[Json]:
    rollout, package, settings = launch.rollout, launch.package, launch.settings
    variables = {
        "SKYHOOK_LOG_DIR": f"{settings.rollout_agent_log_root}/{rollout.name}",
        "SKYHOOK_ROOT_DIR": f"{settings.rollout_copy_dir_root}/{rollout.name}",
        "COPY_RESOLV": "false",
        "SKYHOOK_RESOURCE_ID": launch.agent_id,
        "SKYHOOK_NODE_ORDER": str(order),
    }
    env = [{"name": name, "value": value} for name, value in variables.items()]
    if launch.interrupt:
        args = ["interrupt", "/root", launch.folder, payload(launch.interrupt)]
        resources = _resources("500m", "256Mi" if rollout.form.uses_jobs else "64Mi")
        container = {"name": "interrupt", "image": launch.agent_image, "args": args, "env": env}
        mounts = [_HOST_MOUNT, {"name": _FOLDER_VOLUME, "mountPath": f"/{_FOLDER_VOLUME}", "readOnly": True}]
        return [container | {"volumeMounts": mounts, **resources, **_EVERY_CONTAINER}]
    shared: Json = {"imagePullPolicy": "Always", "volumeMounts": _mounts(launch, files), **_EVERY_CONTAINER}
    if (amounts := package.resources).cpu_request is not None:
        shared["resources"] = {
            "requests": {"cpu": amounts.cpu_request, "memory": amounts.memory_request},
            "limits": {"cpu": amounts.cpu_limit, "memory": amounts.memory_limit},
        }
    copy = {
        "name": f"{package.name}-init",
        "image": launch.package_image,
        "command": ["/bin/sh"],
        "args": ["-c", _COPY_PACKAGE],
        "env": [{"name": "SKYHOOK_DIR", "value": launch.folder}],
    }
    agents = [
        {
            "name": f"{package.name}-{launch.stage}{suffix.lstrip('-')}",
            "image": launch.agent_image,
            "args": [launch.stage + suffix, "/root", launch.folder],
            "env": [*package.env, *env],
        }
        for suffix in ("", "-check")
    ]
    return [container | shared for container in (copy, *agents)]


def payload(interrupt: Interrupt) -> str:
    content: Json = {"type": _AGENT_TYPES[interrupt.type]}
    if interrupt.services:
        content["services"] = interrupt.services
    return base64.b64encode(compact(content).encode()).decode()


def package_files_name(rollout: Rollout, package: Package) -> str:
    return f"{rollout.name}-{package.name}-{package.version}".lower()


def package_files(
    rollout: Rollout, settings: RolloutSettings, package: Package, data: Mapping[str, str]
) -> Json:
    key = rollout.form.key
    labels = {key("name"): rollout.name}
    annotations = labels | {key("Package.Name"): package.name, key("Package.Version"): package.version}
    name = package_files_name(rollout, package)
    return {"metadata": _metadata(rollout, settings, name, labels, annotations), "data": dict(data)}


def node_files_name(rollout: Rollout, node: str) -> str:
    return safe_name(253, rollout.name, node, "metadata")


def node_files(rollout: Rollout, settings: RolloutSettings, node: Json) -> Json:
    """The ConfigMap that tells a package's scripts about the node. `node` is the node's metadata."""
    told = {"name", "version", "image", "agent_image_override", "interrupt", "config_interrupts"}
    packages = {
        name: package.model_dump(by_alias=True, include=told, exclude_defaults=True)
        for name, package in sorted(rollout.spec.packages.items())
    }
    version = settings.rollout_agent_image.rpartition(":")[2]
    data = {
        "annotations.json": compact(dict(sorted((node.get("annotations") or {}).items()))),
        "labels.json": compact(dict(sorted((node.get("labels") or {}).items()))),
        "packages.json": compact({"agentVersion": version, "packages": packages}),
    }
    key = rollout.form.key
    labels = {key("skyhook-node-meta"): rollout.name}
    annotations = {key("name"): rollout.name, key("Node.name"): node["name"]}
    name = node_files_name(rollout, node["name"])
    return {"metadata": _metadata(rollout, settings, name, labels, annotations), "data": data}


def whole_seconds(span: timedelta) -> int:
    return math.ceil(span.total_seconds())


def _pod_spec(launch: Launch, order: int, files: Sequence[str]) -> Json:
    rollout, package, settings = launch.rollout, launch.package, launch.settings
    volumes: list[Json] = [_HOST]
    spec: Json = {
        "nodeName": launch.node,
        "hostPID": True,
        "hostNetwork": True,
        "initContainers": init_containers(launch, order, files),
        "tolerations": pod_tolerations(rollout, settings),
        "volumes": volumes,
    }
    if settings.rollout_image_pull_secret:
        spec["imagePullSecrets"] = [{"name": settings.rollout_image_pull_secret}]
    if launch.interrupt:
        # The agent needs its folder, and after an edit no earlier stage has made that of this generation.
        folder = {"path": launch.folder, "type": "DirectoryOrCreate"}
        volumes.append({"name": _FOLDER_VOLUME, "hostPath": folder})
        return spec
    volumes.append(
        {"name": _node_volume(launch), "configMap": {"name": node_files_name(rollout, launch.node)}}
    )
    if files:
        volumes.append({"name": package.name, "configMap": {"name": package_files_name(rollout, package)}})
    if package.graceful_shutdown is not None:
        spec["terminationGracePeriodSeconds"] = whole_seconds(package.graceful_shutdown)
    return spec


def _mounts(launch: Launch, files: Sequence[str]) -> list[Json]:
    mounts: list[Json] = [
        _HOST_MOUNT,
        {"name": _node_volume(launch), "mountPath": "/skyhook-package/node-metadata"},
    ]
    volume, folder = launch.package.name, "/skyhook-package/configmaps"
    if launch.rollout.form.uses_jobs:
        return mounts + [
            {"name": volume, "mountPath": f"{folder}/{file}", "subPath": file, "readOnly": True}
            for file in sorted(files)
        ]
    return mounts + ([{"name": volume, "mountPath": folder}] if files else [])


def _job(launch: Launch, labels: dict[str, str], annotations: dict[str, str], pod: Json) -> Json:
    rollout, settings, key = launch.rollout, launch.settings, launch.rollout.form.key
    labels = labels | {
        key("stage"): launch.stage,
        key("generation"): str(rollout.generation),
        key("node"): node_label(launch.node),
    }
    done = {"name": "done", "image": launch.package_image, "command": ["/bin/sh", "-c", "exit 0"]}
    pod["containers"] = [done | _resources("100m", "20Mi")]
    template = {"metadata": {"labels": labels, "annotations": annotations}, "spec": pod}
    spec: Json = {"parallelism": 1, "completions": 1, "podReplacementPolicy": "Failed", "template": template}
    annotations = annotations | {key("resource-id"): launch.resource_id}
    if launch.interrupt:
        # A reboot kills the container, which must then start again in the same pod.
        pod["restartPolicy"], spec["backoffLimit"] = "OnFailure", 2**31 - 1
        if not launch.is_reboot:
            annotations[key("restart-allowance")] = str(settings.rollout_job_backoff_limit)
    else:
        pod["restartPolicy"], spec["backoffLimit"] = "Never", settings.rollout_job_backoff_limit
        disrupted = [{"type": "DisruptionTarget", "status": "True"}]
        spec["podFailurePolicy"] = {"rules": [{"action": "Ignore", "onPodConditions": disrupted}]}
    if launch.timeout:
        (spec if launch.interrupt else pod)["activeDeadlineSeconds"] = whole_seconds(launch.timeout)
    return {"metadata": _metadata(rollout, settings, launch.name, labels, annotations), "spec": spec}


def _node_volume(launch: Launch) -> str:
    return safe_name(63, "metadata", launch.node)


def _resources(cpu: str, memory: str) -> Json:
    amounts = {"cpu": cpu, "memory": memory}
    return {"resources": {"requests": amounts, "limits": amounts}}


def _metadata(
    rollout: Rollout, settings: RolloutSettings, name: str, labels: Json, annotations: Json
) -> Json:
    return {
        "name": name,
        "namespace": settings.rollout_namespace,
        "labels": labels,
        "annotations": annotations,
        "ownerReferences": [owner_reference(rollout.obj)],
    }
