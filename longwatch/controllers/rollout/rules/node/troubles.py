"""Puts into words what is wrong with a node's stages or its reboot."""

import re
from collections.abc import Iterable, Mapping

from longwatch.controllers.rollout.rules.node import holdups, reboots
from longwatch.controllers.rollout.rules.node.decision import NodeView
from longwatch.controllers.rollout.rules.node.package_state import INTERRUPTS
from longwatch.controllers.rollout.rules.node.reboots import Reboot
from longwatch.controllers.rollout.rules.node.runs import Run
from longwatch.controllers.rollout.rules.spec.packages import Package
from longwatch.kube import timestamp

# Hiding shorter values, such as 1 or false, would only garble the output.
_SHORTEST_HIDDEN = 6


def troubles(
    view: NodeView,
    packages: Mapping[str, Package],
    runs: Iterable[Run],
    reboot: Reboot | None,
    last_exit: str,
) -> dict[str, str]:
    """The holdups, by reason. `last_exit` is the earlier note of that name."""
    found: dict[str, str] = {}
    for run in runs:
        stage, ended = f"{run.stage} of {run.package}", run.last_exit
        if run.stage not in INTERRUPTS:  # An interrupt gets neither the env nor the files.
            ended = _without_inputs(ended, packages[run.package])
        elif ended := ended or last_exit:
            found[holdups.LAST_EXIT] = ended
        if run.pull_failure:
            found.setdefault(holdups.PULL_FAILED, run.pull_failure)
        elif run.not_started:
            found.setdefault(holdups.NOT_STARTED, f"{stage} has not started: {run.not_started}")
        if run.outcome == "failed" or run.failing:
            what = "timed out" if run.timed_out else "has failed" if run.outcome == "failed" else "is failing"
            found.setdefault(holdups.STAGE_FAILED, _joined(f"{stage} {what}", ended))
    ended = found.get(holdups.LAST_EXIT, last_exit)
    if reboot and ended:
        found[holdups.LAST_EXIT] = ended
    if reboot and (reboot.has_timed_out(view.now) or holdups.STAGE_FAILED in found):
        ended = ended or ("its container exited with 0" if reboot.has_run else "")
        found[holdups.STAGE_FAILED] = _joined(
            f"the reboot timed out waiting for {reboot.describe(view.node)}", ended
        )
    elif reboot and reboot.is_late(view.now):
        found[holdups.NODE_LATE] = _joined(reboot.describe_lateness(view.node), ended)
    elif not reboot and reboots.is_overdue(view.node, view.now):
        since = reboots.ready_changed_at(view.node) or view.now
        found[holdups.NODE_LATE] = f"the node has not been Ready since {timestamp(since)}"
    return found


def _without_inputs(ended: str, package: Package) -> str:
    """Keep the package's env and files out of its output, since nodes and Events have many more readers."""
    cause, _, output = ended.partition("\n")
    if not output:
        return cause
    # The worker cannot read Secrets, so it could not find their values.
    if any("secretKeyRef" in (variable.get("valueFrom") or ()) for variable in package.env):
        return f"{cause}; its env uses a Secret, so its output is only in its log"
    values = [*(variable.get("value") or "" for variable in package.env), *package.config_map.values()]
    lines = {line.strip() for value in values for line in value.splitlines()}
    if found := [line for line in lines if len(line) >= _SHORTEST_HIDDEN and line in output]:
        output = re.sub("|".join(map(re.escape, sorted(found, key=len, reverse=True))), "(hidden)", output)
    return f"{cause}\n{output}"


def _joined(what: str, ended: str) -> str:
    return f"{what}; {ended}" if ended else what
