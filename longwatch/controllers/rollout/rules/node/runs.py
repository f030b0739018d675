"""What a stage's Job or bare Pod says about that stage. Either is called a run here."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal

from longwatch.controllers.rollout.rules.spec.kinds import FORMS, Form, name_of
from longwatch.kube import Json, annotations_of, find_condition, is_condition_true, is_terminating, labels_of

# SIGKILL, SIGTERM, and what container runtimes report for a container that a reboot ended.
_KILLED = (137, 143, 255)
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_TIME_TO_START = timedelta(minutes=1)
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
        not_started: Why it has had no pod, or no container at work, for a minute.
        last_exit: How a container last failed, with its last output on further lines.
        is_stuck: It has no container that is running or about to succeed.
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
    not_started: str = ""
    last_exit: str = ""
    timed_out: bool = False
    is_stuck: bool = False

    @property
    def name(self) -> str:
        return name_of(self.obj)

    @property
    def package(self) -> str:
        return self.key.partition("|")[0]

    @property
    def is_reboot(self) -> bool:
        return is_reboot(self.obj)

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
        trouble = self.pull_failure, bool(self.not_started), bool(self.last_exit)
        progress = self.outcome, self.failing and self.restarts + 1, trouble
        return repr((self.obj["metadata"]["uid"], self.key, progress, self.is_open, self.suspended))

    def belongs_to(self, uid: str) -> bool:
        """False if it was made for an earlier object of the same name."""
        return all(owner["uid"] == uid for owner in self.obj["metadata"].get("ownerReferences") or ())


def pod_spec(obj: Json) -> Json:
    spec: Json = obj["spec"].get("template", obj)["spec"]
    return spec


def is_reboot(obj: Json) -> bool:
    return any(_REBOOT_PAYLOAD in each.get("args", ()) for each in pod_spec(obj).get("initContainers", ()))


def has_ended(pod: Json) -> bool:
    return _status(pod).get("phase") in ("Succeeded", "Failed")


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
    attempts = attempts_of(form, run, pods)
    run = _observe_job(form, run, attempts) if form.uses_jobs else _observe_pod(run, now)
    if run.outcome == "succeeded":
        return run
    run = replace(run, last_exit=next(filter(None, map(_last_exit, reversed(attempts))), ""))
    if not run.is_running or run.terminating:
        return run
    active = [pod for pod in attempts if not has_ended(pod)]
    pull_failure = max((_pull_failure(pod, now) for pod in active), default="")
    not_started = max((_why_not_started(pod, now) for pod in active), default="")
    if not attempts and _age(run.obj, now) >= _TIME_TO_START:
        not_started = "its Job has no pod"
    has_only_failures = bool(attempts) and all(map(_has_failed_again, attempts))
    return replace(
        run,
        pull_failure=pull_failure,
        not_started="" if pull_failure else not_started,
        is_stuck=bool(pull_failure or not_started or has_only_failures),
    )


def attempts_of(form: Form, run: Run, pods: Sequence[Json]) -> list[Json]:
    """The run's pods, oldest first."""
    if not form.uses_jobs:
        return [run.obj]
    uid = run.obj["metadata"]["uid"]
    owned = (p for p in pods if any(o["uid"] == uid for o in p["metadata"].get("ownerReferences") or ()))
    return sorted(owned, key=lambda pod: pod["metadata"]["creationTimestamp"])


def is_stage_pod(pod: Json, namespace: str | None) -> bool:
    """With no `namespace`, the label alone decides."""
    has_label = any(form.key("name") in labels_of(pod) for form in FORMS.values())
    return has_label and namespace in (None, pod["metadata"]["namespace"])


def is_working(pod: Json) -> bool:
    """Whether a stage's pod is at work, and has not failed."""
    return not has_ended(pod) and not _has_succeeded(pod) and not _is_failing(pod)


def _observe_pod(run: Run, now: datetime) -> Run:
    pod = run.obj
    run = replace(run, restarts=_restarts(pod))
    if _has_succeeded(pod):
        return replace(run, outcome="succeeded")
    if _status(pod).get("phase") == "Failed":
        return replace(run, outcome="refused" if _age(pod, now) >= _REFUSAL_PAUSE else "running")
    return replace(run, failing=_is_failing(pod))


def _observe_job(form: Form, run: Run, attempts: list[Json]) -> Run:
    job, annotations = run.obj, annotations_of(run.obj)
    failed = [pod for pod in attempts if _is_failing(pod) and not _was_disrupted(pod)]
    is_retried_in_place = pod_spec(job).get("restartPolicy") == "OnFailure"
    restarts = max(map(_restarts, attempts), default=0) if is_retried_in_place else len(failed)
    # A Job gets `Failed` only once its pods have ended, which they cannot do on a node that is down.
    ends = [
        find_condition(_status(job).get("conditions"), name) or {} for name in ("FailureTarget", "Failed")
    ]
    ends = [each for each in ends if each.get("status") == "True"]
    timed_out = any(
        each.get("reason") == "DeadlineExceeded" for each in (*ends, *map(_status, attempts[-1:]))
    )
    run = replace(run, restarts=restarts, failing=bool(failed), timed_out=timed_out)
    if is_condition_true(job, "Complete"):
        return replace(run, outcome="succeeded", failing=False)
    allowance = annotations.get(form.key("restart-allowance"), "")
    over = form.key("restart-limit-exceeded") in annotations or (
        allowance.isdecimal() and any(_failures(pod) > int(allowance) for pod in failed)
    )
    if over:
        return replace(run, outcome="failed", over_allowance=True)
    if ends:
        blameless = not run.recorded and not is_retried_in_place and bool(attempts) and not failed
        return replace(run, outcome="refused" if blameless else "failed")
    return run


def _status(pod: Json) -> Json:
    return pod.get("status") or {}


def _containers(pod: Json) -> list[Json]:
    return _status(pod).get("initContainerStatuses") or []


def _exit_code(container: Json) -> int | None:
    return ((container.get("state") or {}).get("terminated") or {}).get("exitCode")


def _has_succeeded(pod: Json) -> bool:
    return [_exit_code(each) for each in _containers(pod)] == [0] * len(
        pod["spec"].get("initContainers") or [0]
    )


def _is_failing(pod: Json) -> bool:
    """No exit of a reboot's container is a failure, since a shutdown can end it with any code."""
    if _status(pod).get("reason") == "DeadlineExceeded":
        return True
    return not is_reboot(pod) and any(
        (ended := _latest_end(container)).get("exitCode")
        or (not ended and _waiting_reason(container) == "CrashLoopBackOff")
        for container in _containers(pod)
    )


def _latest_end(container: Json) -> Json:
    ends = ((container.get(when) or {}).get("terminated") for when in ("state", "lastState"))
    return next(filter(None, ends), {})


def _has_failed_again(pod: Json) -> bool:
    """Whether the pod has failed for good, or its container has failed after a restart."""
    return _status(pod).get("phase") == "Failed" or any(
        each.get("restartCount") and not _is_running(each) and _latest_end(each).get("exitCode")
        for each in _containers(pod)
    )


def _last_exit(pod: Json) -> str:
    for container in _containers(pod):
        code = (ended := _latest_end(container)).get("exitCode")
        if code and not (is_reboot(pod) and code in _KILLED):
            reason = f" ({why})" if (why := ended.get("reason", "Error")) != "Error" else ""
            lines = ended.get("message", "").splitlines()
            return "\n".join([f"container {container['name']} exited with {code}{reason}", *lines])
    return ""


def _why_not_started(pod: Json, now: datetime) -> str:
    """The time counts from the end of the container before, which may run for as long as it likes."""
    containers = [*_containers(pod), *(_status(pod).get("containerStatuses") or ())]
    current = next((each for each in containers if _exit_code(each) != 0), None)
    waiting = {} if current is None else (current.get("state") or {}).get("waiting")
    if waiting is None or waiting.get("reason") == "CrashLoopBackOff" or (containers and current is None):
        return ""
    ends = [_latest_end(each).get("finishedAt") or "" for each in containers]
    since = datetime.fromisoformat(max([pod["metadata"]["creationTimestamp"], *ends]))
    cause = (
        ": ".join(filter(None, (waiting.get("reason"), waiting.get("message")))) or "no kubelet has taken it"
    )
    return f"its pod waits ({cause})" if now - since >= _TIME_TO_START else ""


def _is_running(container: Json) -> bool:
    return "running" in (container.get("state") or {})


def _was_disrupted(pod: Json) -> bool:
    """Its containers ended because it was evicted, or deleted with a suspended Job."""
    is_timed_out = _status(pod).get("reason") == "DeadlineExceeded"
    return not is_timed_out and (is_condition_true(pod, "DisruptionTarget") or is_terminating(pod))


def _restarts(pod: Json) -> int:
    return max((int(each.get("restartCount", 0)) for each in _containers(pod)), default=0)


def _failures(pod: Json) -> int:
    """The failed attempts of a failing pod. One that is running again has not failed again yet."""
    return _restarts(pod) + (not any(map(_is_running, _containers(pod))))


def _waiting_reason(container: Json) -> str | None:
    return ((container.get("state") or {}).get("waiting") or {}).get("reason")


def _pull_failure(pod: Json, now: datetime) -> str:
    containers = [*_containers(pod), *(_status(pod).get("containerStatuses") or ())]
    images = [each.get("image", "") for each in containers if _waiting_reason(each) in _PULL_FAILURES]
    return f"cannot pull {images[0]}" if images and _age(pod, now) >= _TIME_TO_START else ""


def _age(obj: Json, now: datetime) -> timedelta:
    return now - datetime.fromisoformat(obj["metadata"]["creationTimestamp"])
