"""Puts into words what is wrong with a node's stages or its reboot."""

from collections.abc import Iterable

from longwatch.controllers.rollout.rules.node import holdups, reboots
from longwatch.controllers.rollout.rules.node.decision import NodeView
from longwatch.controllers.rollout.rules.node.package_state import INTERRUPTS
from longwatch.controllers.rollout.rules.node.reboots import Reboot
from longwatch.controllers.rollout.rules.node.runs import Run
from longwatch.kube import timestamp


def troubles(view: NodeView, runs: Iterable[Run], reboot: Reboot | None, last_exit: str) -> dict[str, str]:
    """The holdups, by reason. `last_exit` is the earlier note of that name."""
    found: dict[str, str] = {}
    for run in runs:
        stage, ended = f"{run.stage} of {run.package}", run.last_exit
        if run.stage in INTERRUPTS and (ended := ended or last_exit):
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


def _joined(what: str, ended: str) -> str:
    return f"{what}; {ended}" if ended else what
