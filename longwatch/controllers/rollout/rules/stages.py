"""The stage machine of one object on one node: what to record, what to remove and what to start."""

from dataclasses import replace
from datetime import timedelta

from longwatch.controllers.eviction import is_cordoned
from longwatch.controllers.rollout.rules import drain, entries, soak
from longwatch.controllers.rollout.rules.edits import NodeEdit, read_blocked
from longwatch.controllers.rollout.rules.entries import INTERRUPTS, UNINSTALLS, State
from longwatch.controllers.rollout.rules.forms import name_of, some_of
from longwatch.controllers.rollout.rules.gates import must_wait_for_window
from longwatch.controllers.rollout.rules.manifests import Launch
from longwatch.controllers.rollout.rules.objects import Rollout
from longwatch.controllers.rollout.rules.outdated import generation_of, is_outdated
from longwatch.controllers.rollout.rules.runs import Run
from longwatch.controllers.rollout.rules.spec import Interrupt, Package
from longwatch.controllers.rollout.rules.turns import NodeView, Turn, is_admitted
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import annotations_of, is_condition_true


def take_turn(rollout: Rollout, settings: RolloutSettings, view: NodeView, *, may_interrupt: bool) -> Turn:
    """Decide from the cluster alone, so that a turn can be cut short after any write and taken again."""
    state = entries.read_state(view.node, rollout.keys)
    if state is None or not rollout.selects(view.node):
        return Turn(NodeEdit(view.node, view.now), "stop")
    return _Machine(rollout, settings, view, state, may_interrupt).run()


def interrupt_follows(rollout: Rollout, settings: RolloutSettings, view: NodeView) -> bool:
    """Whether one stage is under way and healthy, and its success would make an interrupt due."""
    running = [run for run in view.runs if run.is_open]
    if len(running) != 1 or running[0].outcome != "running" or running[0].failing:
        return False
    runs = [replace(run, outcome="succeeded") if run.is_open else run for run in view.runs]
    return take_turn(rollout, settings, replace(view, runs=runs), may_interrupt=False).action == "interrupt"


class _Machine:
    def __init__(
        self, rollout: Rollout, settings: RolloutSettings, view: NodeView, state: State, may_interrupt: bool
    ) -> None:
        self.rollout, self.settings, self.view, self.keys = rollout, settings, view, rollout.keys
        self.stored, self.state, self.may_interrupt = state, dict(state), may_interrupt
        self.turn = Turn(NodeEdit(view.node, view.now))
        # The value of the node's interrupt annotation: see `NodeKeys.interrupt`.
        self.note = annotations_of(view.node).get(self.keys.interrupt)
        self.admitted = is_admitted(rollout, view.node)
        # By package: the run that is carrying out its current stage, and is kept.
        self.live: dict[str, Run] = {}
        self.waits: list[str] = []

    def run(self) -> Turn:
        turn, runs = self.turn, [run for run in self.view.runs if run.is_open]
        # A finished run that no entry waits for is retired first, or its result could count for a new stage.
        if stale := [r for r in runs if r.outcome in ("succeeded", "failed") and not self._is_awaited(r)]:
            turn.record = stale
            return turn
        self._record_results(runs)
        self._sort_out_runs()
        if self.admitted:
            self._start_stages()
        elif not any(run.is_open for run in self.live.values()):
            turn.action = "stop"
        self._edit_node()
        turn.waiting_for = some_of([*map(_describe, self.live.values()), *self.waits])
        return turn

    def _is_awaited(self, run: Run) -> bool:
        entry = self.state.get(run.key)
        is_at_stage = entry and entry["stage"] == run.stage and entry["state"] not in ("complete", "skipped")
        return bool(is_at_stage) and run.belongs_to(self.rollout.uid)

    def _record_results(self, runs: list[Run]) -> None:
        for run in filter(self._is_awaited, runs):
            entry = self.state[run.key]
            if run.outcome == "succeeded":
                self.state = entries.succeeded(self.rollout, self.state, run.key, run.restarts)
                self.turn.results.append(entry | {"state": "complete"})
                self.note = None if run.stage in INTERRUPTS else self.note
            elif run.outcome == "failed" or run.failing:
                restarts = max(run.restarts, entry.get("restarts", 0))
                self.state[run.key] = entry | {"state": "erroring", "restarts": restarts}
                if entry["state"] != "erroring":
                    self.turn.results.append(self.state[run.key])
            if run.outcome in ("succeeded", "failed"):
                self.turn.record.append(run)
        for key, entry in list(self.state.items()):
            if entry["stage"] in UNINSTALLS and entry["state"] == "complete":
                self.state = entries.succeeded(self.rollout, self.state, key)
        if self._was_promotion_missed():
            self.state = entries.promote_skipped(self.state)

    def _was_promotion_missed(self) -> bool:
        """Whether NVIDIA's operator left entries `skipped` although their shared interrupt has run.

        Entries that this controller skips come with the annotation `NodeKeys.interrupt`, so they differ.
        """
        stages = entries.unfinished(self.rollout, self.state)
        waiting = [
            self.state[self.rollout.packages[n].key] for n, stage in stages.items() if stage == "interrupt"
        ]
        has_run = any(
            entry["stage"] == "post-interrupt"
            or (entry["stage"], entry["state"]) == ("interrupt", "complete")
            for entry in self.state.values()
        )
        return self.note is None and has_run and all(map(entries.is_skipped, waiting))

    def _sort_out_runs(self) -> None:
        for run in self.view.runs:
            if run.terminating or run.outcome == "succeeded":
                continue
            if self._is_in_charge(run):
                self.live[run.package] = run
                if self.rollout.paused and self.rollout.form.uses_jobs and run.is_running:
                    self.turn.suspend.append(run)
            elif run.outcome != "failed":
                self.turn.delete.append(run)

    def _is_in_charge(self, run: Run) -> bool:
        package = self.rollout.packages.get(run.package)
        if not package or package.key != run.key or run.outcome == "refused" or not self._is_awaited(run):
            return False
        if entries.next_stage(self.rollout, package, self.state) != run.stage or run.package in self.live:
            return False
        if run.recorded and self.state[run.key]["state"] != "erroring":
            # Someone has asked for the failed stage to run again.
            return False
        if run.stage in INTERRUPTS and not self._pinned_generation() and (generation := generation_of(run)):
            self.note = str(generation)
        return not self.admitted or not is_outdated(run, self._launch(package, run.stage))

    def _start_stages(self) -> None:
        packages = self.rollout.packages
        unfinished = entries.unfinished(self.rollout, self.state)
        stages = entries.runnable(self.rollout, unfinished)
        interrupting = [n for n in unfinished if entries.is_interrupting(self.state.get(packages[n].key))]
        interrupting = [name for name in interrupting if unfinished[name] in INTERRUPTS]
        for run in self.live.values():
            if run.suspended and self._is_prepared_for(packages[run.package], run.stage):
                self.turn.resume.append(run)
        if interrupting:
            # No other stage starts beside an interrupt.
            if not self.live.keys() & interrupting:
                self._start_interrupt(packages[interrupting[0]], unfinished[interrupting[0]])
        elif stages:
            self._start_ordinary_stages({n: stage for n, stage in stages.items() if stage != "interrupt"})
            self._merge_interrupts(stages)
        elif not self.live and not self._leaving_runs():
            self.turn.action = "uncordon"

    def _start_ordinary_stages(self, stages: dict[str, str]) -> None:
        names = [name for name in stages if name not in self.live]
        if self.rollout.spec.serial:
            names = [] if self.live or self._leaving_runs() else names[:1]
        for name in names:
            package, stage = self.rollout.packages[name], stages[name]
            if stage == "post-interrupt" and not is_condition_true(self.view.node, "Ready"):
                self.waits.append("the node to be Ready")
            elif self._is_prepared_for(package, stage) and self._is_clear_for(self._launch(package, stage)):
                self._start(package, stage)

    def _merge_interrupts(self, stages: dict[str, str]) -> None:
        """Packages that need an interrupt share one. It starts once all have arrived at that stage."""
        due: dict[str, Interrupt] = {}
        for name, stage in stages.items():
            package = self.rollout.packages[name]
            entry = self.state.get(package.key)
            interrupts = entries.due_interrupts(self.rollout, package, entry)
            is_on_its_way = stage in ("apply", "upgrade", "config") and not package.uninstall.apply
            if stage == "interrupt" or (
                interrupts and is_on_its_way and (entry or {}).get("state") != "erroring"
            ):
                due[name] = entries.merged(interrupts)
        arrived = [name for name in due if stages[name] == "interrupt"]
        if not arrived:
            return
        # With `serial`, a package that is failing keeps the others from ever arriving.
        if self.rollout.spec.serial and any(run.failing for run in self.live.values()):
            due = {name: due[name] for name in arrived}
        owner = next(name for name in due if due[name].type == entries.merged(due.values()).type)
        for name in arrived:
            if name != owner:
                key = self.rollout.packages[name].key
                self.state[key] = self.state[key] | {"stage": "interrupt", "state": "skipped", "restarts": 0}
        if len(arrived) == len(due):
            self._start_interrupt(self.rollout.packages[owner], "interrupt")

    def _start_interrupt(self, package: Package, stage: str) -> None:
        at_work = any(run.is_at_work for run in self.live.values())
        if at_work or self.turn.start or self.turn.resume or self._leaving_runs():
            return
        if self.view.others:
            self.waits += self.view.others
        elif self._is_prepared_for(package, stage) and self._is_clear_for(self._launch(package, stage)):
            if self.may_interrupt:
                self.note = str(self._start(package, stage).generation)
            elif self.turn.action == "wait":
                self.turn.action = "interrupt"

    def _start(self, package: Package, stage: str) -> Launch:
        launch = self._launch(package, stage)
        self.state[package.key] = entries.started(self.rollout, package, stage, self.state.get(package.key))
        self.turn.start.append(launch)
        return launch

    def _launch(self, package: Package, stage: str) -> Launch:
        generation, interrupt = self.rollout.generation, None
        if stage in INTERRUPTS:
            generation = self._pinned_generation() or generation
            sharing = [
                (each, entry)
                for each in self.rollout.packages.values()
                if (entry := self.state.get(each.key))
                and (each is package or (stage == "interrupt" and entries.is_skipped(entry)))
            ]
            interrupt = entries.merged(
                due for each, entry in sharing for due in entries.due_interrupts(self.rollout, each, entry)
            )
        return Launch(
            self.rollout, self.settings, name_of(self.view.node), package, stage, generation, interrupt
        )

    def _pinned_generation(self) -> int | None:
        return int(self.note[:18]) if self.note and self.note.isdecimal() else None

    def _leaving_runs(self) -> list[Run]:
        """Runs that are being deleted, and may still be at work."""
        leaving = [run for run in self.view.runs if run.terminating or run in self.turn.delete]
        leaving = [run for run in leaving if run.outcome == "running"]
        self.waits += [text for run in leaving if (text := f"{run.name} to be gone") not in self.waits]
        return leaving

    def _is_clear_for(self, launch: Launch) -> bool:
        """A package never has two runs at once, and a finished run may have the name that is needed."""
        if any(run.package == launch.package.name for run in self._leaving_runs()):
            return False
        for run in self.view.runs:
            if run.name == launch.name:
                if not run.terminating and run not in (*self.turn.delete, *self.turn.record):
                    self.turn.delete.append(run)
                self.waits.append(f"{run.name} to be gone")
                return False
        return True

    def _is_prepared_for(self, package: Package, stage: str) -> bool:
        spec, view = self.rollout.spec, self.view
        needs_drain = entries.needs_drain(self.rollout, package, stage, self.state)
        if needs_drain and must_wait_for_window(self.rollout, view.node, view.now):
            self.turn.action = "window"
            return False
        if needs_drain and (
            not is_cordoned(view.node)
            or self._must_share_cordon()
            or drain.protected_pods(view.pods, spec.pod_non_interrupt_labels)
            or drain.leaving_pods(view.pods, spec.drain_config, self.settings.rollout_namespace)
        ):
            self.turn.action = "drain"
            return False
        return True

    def _must_share_cordon(self) -> bool:
        """Another object's cordon could be lifted at any time, unless this one holds it too."""
        edit = NodeEdit(self.view.node, self.view.now)
        edit.cordon(self.keys)
        return bool(edit.patches())

    def _edit_node(self) -> None:
        turn, keys, edit = self.turn, self.keys, self.turn.edit
        if self.state != self.stored:
            edit.annotate(keys.state, entries.write_state(self.state))
            edit.set_conditions(keys, self.state, not entries.unfinished(self.rollout, self.state))
        edit.annotate(keys.interrupt, entries.interrupt_note(self.rollout, self.state, self.note))
        if not self.admitted:
            return
        if turn.action != "uncordon":
            edit.annotate(keys.soak, None)
        if turn.action == "drain":
            turn.drain_time_left = drain.time_left(
                edit.node, keys, self.rollout.spec.drain_config, self.view.now
            )
        else:
            edit.end_drain(keys)
        blocked = {k: v for k, v in read_blocked(edit.annotations, keys).items() if k != drain.PULL_FAILED}
        pulls = [run.pull_failure for run in self.live.values() if run.pull_failure]
        edit.set_blocked(keys, blocked | ({drain.PULL_FAILED: pulls[0]} if pulls else {}))
        is_late = turn.drain_time_left is not None and turn.drain_time_left <= timedelta()
        turn.drain_timed_out = is_late and edit.annotations[keys.status] != "erroring"
        edit.set_status(keys, "erroring" if is_late or self._has_failed() else "in_progress")
        edit.summarize(keys.form)

    def _has_failed(self) -> bool:
        """A Job fails when its retries are used up. A bare Pod has no limit, so its first failure counts."""
        if soak.failure(self.rollout, self.view.node):
            return True
        if self.rollout.form.uses_jobs:
            return any(run.outcome == "failed" for run in self.live.values())
        return any(self.state[run.key]["state"] == "erroring" for run in self.live.values())


def _describe(run: Run) -> str:
    trouble = "has failed" if run.outcome == "failed" else "is failing" if run.failing else run.pull_failure
    return f"{run.stage} of {run.package} ({run.name}{' ' + trouble if trouble else ''})"
