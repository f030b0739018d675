"""What a stage's Job or bare Pod says about that stage. Either is called a run here."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal

from longwatch.controllers.rollout.rules.forms import FORMS, Form, name_of
from longwatch.kube import Json, annotations_of, is_condition_true, is_terminating, labels_of

# SIGKILL, SIGTERM, and what container runtimes report for a container that a reboot ended.
_KILLED = (137, 143, 255)
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_PULL_PATIENCE = timedelta(minutes=2)
# The kubelet may refuse the replacement of a bare Pod too, so each stays for this long.
_REFUSAL_PAUSE = timedelta(seconds=20)
_REBOOT_PAYLOAD = "eyJ0eXBlIjoibm9kZV9yZXN0YXJ0In0="


@dataclass(frozen=True)
class Run:
    """One stage's Job or Pod.

    Attributes:
        key: The entry that it belongs to. Empty if its annotation is unreadable or says "invalid".
        outcome: `refused` means that Kubernetes ended it through no fault of the package.
        failing: An attempt has failed, and it is being tried again.
        recorded: Its outcome is in the node's state.
        over_allowance: An interrupt that has used up its restarts. Kubernetes would try it for ever.
    """

    obj: Json
    rollout: str
    node: str
    key: str
    stage: str
    recorded: bool
    outcome: Literal["running", "succeeded", "failed", "refused"] = "running"
    failing: bool = False
    restarts: int = 0
    over_allowance: bool = False
    pull_failure: str = ""

    @property
    def name(self) -> str:
        return name_of(self.obj)

    @property
    def package(self) -> str:
        return self.key.partition("|")[0]

    @property
    def terminating(self) -> bool:
        return is_terminating(self.obj)

    @property
    def suspended(self) -> bool:
        return bool(self.obj["spec"].get("suspend"))

    @property
    def is_open(self) -> bool:
        """Whether an operation still has to look after it."""
        return not self.recorded and not self.terminating

    @property
    def is_running(self) -> bool:
        return self.outcome == "running" and not self.suspended

    @property
    def is_at_work(self) -> bool:
        """Whether an interrupt must wait for it. A failing stage might never end."""
        return self.is_running and not self.failing

    @property
    def fingerprint(self) -> str:
        progress = self.outcome, self.failing and self.restarts + 1, self.pull_failure
        return repr((self.obj["metadata"]["uid"], self.key, progress, self.is_open, self.suspended))

    def belongs_to(self, uid: str) -> bool:
        """False if it was made for an earlier object of the same name."""
        return all(owner["uid"] == uid for owner in self.obj["metadata"].get("ownerReferences") or ())


def pod_spec(obj: Json) -> Json:
    spec: Json = obj["spec"].get("template", obj)["spec"]
    return spec


def identify(form: Form, obj: Json) -> Run | None:
    """What a Job or Pod is for, without its outcome. None if it is not a stage's."""
    annotations, rollout = annotations_of(obj), labels_of(obj).get(form.key("name"))
    if not rollout or form.key("package") not in annotations:
        return None
    try:
        about = json.loads(annotations[form.key("package")])
        key, stage = (
            "" if about.get("invalid") else f"{about['name']}|{about['version']}",
            str(about["stage"]),
        )
    except (ValueError, KeyError, AttributeError):
        key = stage = ""
    recorded = annotations.get(form.key("state-recorded")) == "true"
    return Run(obj, rollout, pod_spec(obj).get("nodeName", ""), key, stage, recorded)


def observe(form: Form, run: Run, pods: Sequence[Json], now: datetime) -> Run:
    """The run with its outcome. `pods` must include those of its Job."""
    if not form.uses_jobs:
        return _observe_pod(run, now)
    uid = run.obj["metadata"]["uid"]
    attempts = [p for p in pods if any(o["uid"] == uid for o in p["metadata"].get("ownerReferences") or ())]
    return _observe_job(form, run, attempts, now)


def is_stage_pod(pod: Json, namespace: str) -> bool:
    has_label = any(form.key("name") in labels_of(pod) for form in FORMS.values())
    return has_label and pod["metadata"]["namespace"] == namespace


def is_working(pod: Json) -> bool:
    """Whether a stage's pod is at work, and has not failed."""
    is_over = _status(pod).get("phase") in ("Succeeded", "Failed") or _has_succeeded(pod)
    return not is_over and not _is_failing(pod)


def _observe_pod(run: Run, now: datetime) -> Run:
    pod = run.obj
    run = replace(run, restarts=_restarts(pod), pull_failure=_pull_failure(pod, now))
    if _has_succeeded(pod):
        return replace(run, outcome="succeeded")
    if _status(pod).get("phase") == "Failed":
        return replace(run, outcome="refused" if _age(pod, now) >= _REFUSAL_PAUSE else "running")
    return replace(run, failing=_is_failing(pod))


def _observe_job(form: Form, run: Run, attempts: list[Json], now: datetime) -> Run:
    job, annotations = run.obj, annotations_of(run.obj)
    failed = [pod for pod in attempts if _is_failing(pod) and not _was_disrupted(pod)]
    is_retried_in_place = pod_spec(job).get("restartPolicy") == "OnFailure"
    restarts = max(map(_restarts, attempts), default=0) if is_retried_in_place else len(failed)
    pull_failure = max((_pull_failure(pod, now) for pod in attempts), default="")
    run = replace(run, restarts=restarts, failing=bool(failed))
    if is_condition_true(job, "Complete"):
        return replace(run, outcome="succeeded", failing=False)
    allowance = annotations.get(form.key("restart-allowance"), "")
    over = form.key("restart-limit-exceeded") in annotations or (
        allowance.isdecimal() and any(_failures(pod) > int(allowance) for pod in failed)
    )
    if over:
        return replace(run, outcome="failed", over_allowance=True)
    if is_condition_true(job, "Failed"):
        blameless = not run.recorded and not is_retried_in_place and bool(attempts) and not failed
        return replace(run, outcome="refused" if blameless else "failed")
    return replace(run, pull_failure=pull_failure)


def _status(pod: Json) -> Json:
    return pod.get("status") or {}


def _containers(pod: Json) -> list[Json]:
    return _status(pod).get("initContainerStatuses") or []


def _exit_code(container: Json, when: str = "state") -> int | None:
    return ((container.get(when) or {}).get("terminated") or {}).get("exitCode")


def _has_succeeded(pod: Json) -> bool:
    return [_exit_code(each) for each in _containers(pod)] == [0] * len(
        pod["spec"].get("initContainers") or [0]
    )


def _is_failing(pod: Json) -> bool:
    if _status(pod).get("reason") == "DeadlineExceeded":
        return True
    is_reboot = any(_REBOOT_PAYLOAD in each.get("args", ()) for each in pod["spec"].get("initContainers", ()))
    harmless = (None, 0, *(_KILLED if is_reboot else ()))
    for container in _containers(pod):
        code = _exit_code(container)
        last = _exit_code(container, "lastState") if code is None else code
        if last not in harmless or (last is None and _waiting_reason(container) == "CrashLoopBackOff"):
            return True
    return False


def _was_disrupted(pod: Json) -> bool:
    """Its containers ended because it was evicted, or deleted with a suspended Job."""
    is_timed_out = _status(pod).get("reason") == "DeadlineExceeded"
    return not is_timed_out and (is_condition_true(pod, "DisruptionTarget") or is_terminating(pod))


def _restarts(pod: Json) -> int:
    return max((int(each.get("restartCount", 0)) for each in _containers(pod)), default=0)


def _failures(pod: Json) -> int:
    """The failed attempts of a failing pod. One that is running again has not failed again yet."""
    is_running = any("running" in (each.get("state") or {}) for each in _containers(pod))
    return _restarts(pod) + (not is_running)


def _waiting_reason(container: Json) -> str | None:
    return ((container.get("state") or {}).get("waiting") or {}).get("reason")


def _pull_failure(pod: Json, now: datetime) -> str:
    containers = [*_containers(pod), *(_status(pod).get("containerStatuses") or ())]
    images = [each.get("image", "") for each in containers if _waiting_reason(each) in _PULL_FAILURES]
    return f"cannot pull {images[0]}" if images and _age(pod, now) >= _PULL_PATIENCE else ""


def _age(obj: Json, now: datetime) -> timedelta:
    return now - datetime.fromisoformat(obj["metadata"]["creationTimestamp"])
