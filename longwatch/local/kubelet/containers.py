"""The life of one simulated container, as changes to its entry in the pod's status.

A container's ID holds the boot in which it started and the exact time, so the status is all the state it has.
"""

import math
from dataclasses import dataclass
from datetime import datetime

from longwatch.kube import Json, timestamp
from longwatch.local.kubelet.nodes import Machine
from longwatch.local.kubelet.rules import PodRule

KILLED = 143
# What a container runtime reports for a container that it finds gone after a boot.
_LOST = 255
_LONGEST_BACKOFF = 10  # Seconds. A real kubelet waits from 10 s to 5 min, which no test has time for.


@dataclass
class Container:
    """One container at the time `now`. `advance` changes `status`, and says what it waits for."""

    status: Json
    rule: PodRule
    restart_policy: str
    ends_by_itself: bool
    failed_pods: int
    machine: Machine
    now: datetime
    pod: Json
    spec: Json
    again_in: float = math.inf
    wants_reboot: bool = False

    @property
    def running(self) -> bool:
        return "running" in self.status["state"]

    @property
    def exit_code(self) -> int | None:
        """The code that it ended with for good, or None if it runs or will run again."""
        code: int | None = self.status["state"].get("terminated", {}).get("exitCode")
        restarts = self.restart_policy == "Always" or (self.restart_policy == "OnFailure" and code != 0)
        return None if restarts else code

    def advance(self) -> None:
        machine, state = self.machine, self.status["state"]
        is_shutting_down = machine.stopping and machine.kind != "delayed"
        if self.running and self._started()[0] != machine.boot_id:
            self.end(KILLED if machine.kind.startswith("graceful") else _LOST)
        elif self.running and machine.stopping and self._reboots():
            # The agent takes the end of its `reboot` command by a signal for a failure.
            self.end(1 if is_shutting_down else 0)
        elif self.running and is_shutting_down:
            self.end(KILLED)
        elif is_shutting_down or self.exit_code is not None:
            return
        elif "terminated" in state:
            self.status["lastState"] = state
            if self._started()[0] != machine.boot_id:
                self._start()  # The kubelet forgets its backoff when the machine reboots.
            else:
                self._wait("CrashLoopBackOff", "back-off restarting failed container")
        elif self.running:
            self._run()
        elif self._backoff_is_over():
            self._start()

    def end(self, code: int, output: str | None = None) -> None:
        ended = {
            "exitCode": code,
            "reason": "Unknown" if code == _LOST else "Error" if code else "Completed",
            "startedAt": self.status["state"]["running"].get("startedAt"),
            "finishedAt": timestamp(self.now),
            "containerID": self.status.get("containerID"),
        }
        tells = code and self.spec.get("terminationMessagePolicy") == "FallbackToLogsOnError"
        if tells and (message := (output or self.rule.log)[-2048:]):
            ended["message"] = message
        self.status |= {"state": {"terminated": ended}, "ready": False, "started": False}

    def _start(self) -> None:
        if self.rule.pull_fails:
            self._wait("ImagePullBackOff", f'Back-off pulling image "{self.status["image"]}"')
            return
        self.status |= {
            "state": {"running": {"startedAt": timestamp(self.now)}},
            "containerID": f"simulated://{self.machine.boot_id}/{self.now.timestamp():.6f}",
            "restartCount": self.status["restartCount"] + bool(self.status["lastState"]),
            "ready": True,
            "started": True,
        }
        self._run()

    def _run(self) -> None:
        rule, files = self.rule, self.machine.files
        if rule.needs and files.read(rule.needs) is None and rule.needs not in self._made_by_the_kubelet():
            self.end(1, f"{rule.needs}: No such file or directory")
        elif rule.hold or (rule.seconds and not self._reached(self._started()[1] + rule.seconds)):
            return
        elif self._reboots():
            self.wants_reboot = True
        elif codes := rule.exit_codes or ([0] if self.ends_by_itself else []):
            self.end(code := codes[max(0, min(self._attempt() - rule.reboot, len(codes) - 1))])
            if rule.creates and not code:
                files.write(rule.creates)

    def _attempt(self) -> int:
        return int(self.status["restartCount"] + self.failed_pods)

    def _reboots(self) -> bool:
        marker = self.rule.reboot_marker
        is_first_pod = not marker or self.machine.files.read(marker) in (None, self.pod["metadata"]["uid"])
        return self.rule.reboot and self._attempt() == 0 and is_first_pod

    def _made_by_the_kubelet(self) -> list[str]:
        """It sets up only the volumes that a container mounts."""
        mounted = {mount["name"] for mount in self.spec.get("volumeMounts", ())}
        volumes = (
            each.get("hostPath", {})
            for each in self.pod["spec"].get("volumes", ())
            if each["name"] in mounted
        )
        return [each["path"] for each in volumes if each.get("type") == "DirectoryOrCreate"]

    def _wait(self, reason: str, message: str) -> None:
        self.status["state"] = {"waiting": {"reason": reason, "message": message}}

    def _backoff_is_over(self) -> bool:
        if not (finished := self.status["lastState"].get("terminated", {}).get("finishedAt")):
            return True
        delay = min(1 + self.status["restartCount"], _LONGEST_BACKOFF)
        return self._reached(datetime.fromisoformat(finished).timestamp() + delay)

    def _reached(self, moment: float) -> bool:
        if (left := moment - self.now.timestamp()) > 0:
            self.again_in = left
        return left <= 0

    def _started(self) -> tuple[str, float]:
        scheme, _, rest = self.status.get("containerID", "").partition("://")
        boot_id, _, time = rest.rpartition("/")
        return (boot_id, float(time)) if scheme == "simulated" else (self.machine.boot_id, 0)


def not_started(container: Json, reason: str) -> Json:
    return {
        "name": container["name"],
        "image": container["image"],
        "imageID": "",
        "ready": False,
        "started": False,
        "restartCount": 0,
        "state": {"waiting": {"reason": reason}},
        "lastState": {},
    }
