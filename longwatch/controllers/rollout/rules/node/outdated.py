"""Whether a stage's Job or Pod must be replaced because the spec or the agent image has changed."""

import re

from longwatch.controllers.rollout.rules.node.manifests import Launch, init_containers
from longwatch.controllers.rollout.rules.node.runs import Run, pod_spec
from longwatch.kube import Json, annotations_of, labels_of, parse_quantity

_RESOURCE_ID = "SKYHOOK_RESOURCE_ID"
# These differ between two runs of the same work.
_VARYING = ("SKYHOOK_DIR", "SKYHOOK_NODE_ORDER", _RESOURCE_ID)


def generation_of(run: Run) -> int | None:
    """The generation that the agent was told."""
    for container in pod_spec(run.obj).get("initContainers", ()):
        for variable in reversed(container.get("env", ())):
            if variable["name"] == _RESOURCE_ID:
                found = re.search(r"-([0-9]{1,18})_", variable.get("value", ""))
                return int(found[1]) if found else None
    return None


def is_outdated(run: Run, launch: Launch) -> bool:
    rollout = launch.rollout
    if run.outcome == "failed" and labels_of(run.obj).get(rollout.form.key("generation")) != str(
        rollout.generation
    ):
        return True
    actual, wanted = pod_spec(run.obj).get("initContainers") or [{}], init_containers(launch)
    # Admission webhooks rewrite registries, pin digests and add variables. Comparing those without an edit
    # in between would replace the run for ever.
    agent, wanted_agent = (
        image.rpartition("/")[2] for image in (actual[-1].get("image", ""), launch.agent_image)
    )
    if agent != wanted_agent and ("@" not in agent or "@" in wanted_agent):
        return True
    if launch.interrupt:
        return bool(actual[-1].get("args", [])[-1:] != wanted[-1]["args"][-1:])
    if generation_of(run) == rollout.generation:
        return False
    has_defaults = "kubernetes.io/limit-ranger" in annotations_of(run.obj) and "resources" not in wanted[0]
    return [_shape(each, has_defaults) for each in actual] != [_shape(each, has_defaults) for each in wanted]


def _shape(container: Json, without_resources: bool) -> object:
    resources = {} if without_resources else container.get("resources") or {}
    amounts = {
        (bound, name): parse_quantity(amount)
        for bound in ("requests", "limits")
        for name, amount in resources.get(bound, {}).items()
    }
    env = [_without_defaults(each) for each in container.get("env", ()) if each["name"] not in _VARYING]
    return container.get("name"), container.get("image"), env, amounts


def _without_defaults(value: object) -> object:
    """Leave out what the API server adds to a variable, or drops from it."""
    if not isinstance(value, dict):
        return value
    return {k: _without_defaults(v) for k, v in value.items() if v and k not in ("apiVersion", "divisor")}
