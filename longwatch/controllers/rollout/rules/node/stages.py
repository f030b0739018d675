"""The stage machine of one object on one node: what to record, what to remove and what to start."""

from dataclasses import replace
from datetime import timedelta

from longwatch.controllers.eviction import is_cordoned
from longwatch.controllers.rollout.rules.node import drain, gates, holdups, package_state, reboots, soak
from longwatch.controllers.rollout.rules.node.decision import NodeView, Turn, is_admitted
from longwatch.controllers.rollout.rules.node.edits import NodeEdit, has_begun
from longwatch.controllers.rollout.rules.node.manifests import Launch
from longwatch.controllers.rollout.rules.node.outdated import generation_of, is_outdated
from longwatch.controllers.rollout.rules.node.package_state import INTERRUPTS, UNINSTALLS, State
from longwatch.controllers.rollout.rules.node.reboots import Reboot
from longwatch.controllers.rollout.rules.node.records import Detaching
from longwatch.controllers.rollout.rules.node.runs import Run
from longwatch.controllers.rollout.rules.node.troubles import troubles
from longwatch.controllers.rollout.rules.spec.kinds import name_of, some_of
from longwatch.controllers.rollout.rules.spec.objects import Rollout
from longwatch.controllers.rollout.rules.spec.packages import Interrupt, Package
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import annotations_of, is_condition_true, timestamp

_TIME_TO_DETACH = timedelta(minutes=5)


def take_turn(rollout: Rollout, settings: RolloutSettings, view: NodeView) -> Turn:
    """Decide from the cluster alone, so that a turn can be cut short after any write and taken again."""
    state = package_state.read_state(view.node, rollout.keys)
    if state is None or not rollout.selects(view.node):
        return Turn(NodeEdit(view.node, view.now), "stop")
    return _Machine(rollout, settings, view, state).run()


class _Machine:
    def __init__(self, rollout: Rollout, settings: RolloutSettings, view: NodeView, state: State) -> None:
        self.rollout, self.settings, self.view, self.keys = rollout, settings, view, rollout.keys
        self.stored, self.state = state, dict(state)
        self.turn = Turn(NodeEdit(view.node, view.now))
        # The value of the node's interrupt annotation: see `NodeKeys.interrupt`.
        self.note = annotations_of(view.node).get(self.keys.interrupt)
        self.admitted = is_admitted(rollout, view.node)
        # By package: the run that is carrying out its current stage, and is kept.
        self.live: dict[str, Run] = {}
        self.waits: list[str] = []
        self.reboot = Reboot.read(annotations_of(view.node), self.keys.reboot)
        self.holdups: dict[str, str] = {}

    def run(self) -> Turn:
        self._follow_reboot()
        turn, runs = self.turn, [run for run in self.view.runs if run.is_open]
        # A finished run that no entry waits for is retired first, or its result could count for a new stage.
        if stale := [r for r in runs if r.outcome in ("succeeded", "failed") and not self._is_awaited(r)]:
            turn.record, turn.edit = stale, NodeEdit(self.view.node, self.view.now)
            if self.reboot:
                turn.edit.store(self.keys.reboot, self.reboot)
            turn.failures.clear()
            return turn
        self._record_results(runs)
        self._sort_out_runs()
        if self.admitted:
            self._start_stages()
        elif not any(run.is_open for run in self.live.values()):
            turn.action = "stop"
        self._edit_node()
        runs = [run for run in self.live.values() if not (self.reboot and run.is_reboot)]
        turn.waiting_for = some_of([*map(_describe, runs), *self.waits])
        turn.title = "Reboot" if self.reboot else some_of(map(_title, runs), 3)
        return turn

    def _follow_reboot(self) -> None:
        """Let the node decide how a reboot stands, in place of its run."""
        view, launch = self.view, self._current_reboot()
        runs = [
            run for run in view.runs if run.is_reboot and not (run.recorded and run.outcome == "succeeded")
        ]
        run = next((each for each in runs if not each.terminating and self._is_awaited(each)), None)
        if launch and not self.reboot and (run or self._pinned_generation()):
            picked_at = self.rollout.members.get(launch.node)
            self.reboot = self._new_reboot(launch, reboots.boot_id_before(view.node, run, picked_at))
        if not (reboot := self.reboot):
            return
        is_old_boot = reboot.boot_id and reboot.boot_id == reboots.boot_id(view.node)
        if is_old_boot and any(each.outcome == "succeeded" or each.last_exit for each in runs):
            reboot = reboot.model_copy(update={"has_run": True})
        if not launch:
            # Its package was changed or reset, but the host may still be going down.
            self.reboot = reboot if reboot.is_under_way(view.node, view.pods, view.now) else None
            if reboot.has_happened(view.node):
                self.turn.edit.note_reboot(self.keys, reboot.agent_id)
            return
        self.reboot, key = reboot.timed(reboot.since, launch.timeout), launch.package.key
        if self.reboot.is_done(view.node, run, view.now):
            self.reboot = None
            self.turn.edit.note_reboot(self.keys, launch.agent_id)
            self._record_success(key, run.restarts if run else 0)
            if run and run.is_open and run.outcome in ("succeeded", "failed"):
                self.turn.record.append(run)
                self._replace_run(run, replace(run, recorded=True))
            return
        if run and run.outcome == "succeeded":
            self._replace_run(run, replace(run, outcome="running"))
        if self.reboot.has_timed_out(view.now) and self.state[key]["state"] != "erroring":
            self.state[key] = self.state[key] | {"state": "erroring"}
            self.turn.failures.append(self.state[key])

    def _replace_run(self, old: Run, new: Run) -> None:
        self.view = replace(self.view, runs=[new if run is old else run for run in self.view.runs])

    def _current_reboot(self) -> Launch | None:
        for name, stage in package_state.unfinished(self.rollout, self.state).items():
            package = self.rollout.packages[name]
            if stage in INTERRUPTS and package_state.is_interrupting(self.state.get(package.key)):
                return launch if (launch := self._launch(package, stage)).is_reboot else None
        return None

    def _new_reboot(self, launch: Launch, boot_id: str) -> Reboot:
        is_repeat = launch.agent_id in reboots.earlier_reboots(annotations_of(self.view.node), self.keys)
        boot_id = boot_id if self.settings.rollout_verify_reboot and not is_repeat else ""
        reboot = Reboot(boot_id=boot_id, agent_id=launch.agent_id, since=self.view.now)
        return reboot.timed(self.view.now, launch.timeout)

    def _record_success(self, key: str, restarts: int) -> None:
        entry = self.state[key]
        self.state = package_state.succeeded(self.rollout, self.state, key, restarts)
        self.note = None if entry["stage"] in INTERRUPTS else self.note

    def _is_awaited(self, run: Run) -> bool:
        entry = self.state.get(run.key)
        is_at_stage = entry and entry["stage"] == run.stage and entry["state"] not in ("complete", "skipped")
        return bool(is_at_stage) and run.belongs_to(self.rollout.uid)

    def _record_results(self, runs: list[Run]) -> None:
        for run in filter(self._is_awaited, runs):
            entry = self.state[run.key]
            if run.outcome == "succeeded":
                self._record_success(run.key, run.restarts)
            elif run.outcome == "failed" or run.failing:
                restarts = max(run.restarts, entry.get("restarts", 0))
                self.state[run.key] = entry | {"state": "erroring", "restarts": restarts}
                if entry["state"] != "erroring":
                    self.turn.failures.append(self.state[run.key])
            if run.outcome in ("succeeded", "failed"):
                self.turn.record.append(run)
        for key, entry in list(self.state.items()):
            if entry["stage"] in UNINSTALLS and entry["state"] == "complete":
                self.state = package_state.succeeded(self.rollout, self.state, key)
        if self._was_promotion_missed():
            self.state = package_state.promote_skipped(self.state)

    def _was_promotion_missed(self) -> bool:
        """Whether NVIDIA's operator left entries `skipped` although their shared interrupt has run.

        Entries that this controller skips come with the annotation `NodeKeys.interrupt`, so they differ.
        """
        stages = package_state.unfinished(self.rollout, self.state)
        waiting = [
            self.state[self.rollout.packages[n].key] for n, stage in stages.items() if stage == "interrupt"
        ]
        has_run = any(
            entry["stage"] == "post-interrupt"
            or (entry["stage"], entry["state"]) == ("interrupt", "complete")
            for entry in self.state.values()
        )
        return self.note is None and has_run and all(map(package_state.is_skipped, waiting))

    def _sort_out_runs(self) -> None:
        for run in self.view.runs:
            if run.terminating or run.outcome == "succeeded":
                continue
            if self._is_in_charge(run):
                self.live[run.package] = run
                can_suspend = self.rollout.form.uses_jobs and not is_condition_true(run.obj, "Complete")
                if self.rollout.paused and can_suspend and run.is_running:
                    self.turn.suspend.append(run)
            elif run.outcome != "failed":
                self.turn.delete.append(run)

    def _is_in_charge(self, run: Run) -> bool:
        package = self.rollout.packages.get(run.package)
        if not package or package.key != run.key or run.outcome == "refused" or not self._is_awaited(run):
            return False
        if (
            package_state.next_stage(self.rollout, package, self.state) != run.stage
            or run.package in self.live
        ):
            return False
        if run.recorded and self.state[run.key]["state"] != "erroring":
            # Someone has asked for the failed stage to run again.
            return False
        if run.stage in INTERRUPTS and not self._pinned_generation() and (generation := generation_of(run)):
            self.note = str(generation)
        return not self.admitted or not is_outdated(run, self._launch(package, run.stage))

    def _start_stages(self) -> None:
        packages = self.rollout.packages
        unfinished = package_state.unfinished(self.rollout, self.state)
        stages = package_state.runnable(self.rollout, unfinished)
        interrupting = [
            n for n in unfinished if package_state.is_interrupting(self.state.get(packages[n].key))
        ]
        interrupting = [name for name in interrupting if unfinished[name] in INTERRUPTS]
        for run in self.live.values():
            if run.suspended and self._is_prepared_for(packages[run.package], run.stage):
                self.turn.resume.append(run)
                if self.reboot and run.is_reboot:
                    timeout = self._launch(packages[run.package], run.stage).timeout
                    self.reboot = self.reboot.timed(self.view.now, timeout)
        if self.reboot:
            self.waits.append(f"the reboot ({self.reboot.describe(self.view.node)})")
            if not is_condition_true(self.view.node, "Ready") or not self._current_reboot():
                return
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
            interrupts = package_state.due_interrupts(self.rollout, package, entry)
            is_on_its_way = stage in ("apply", "upgrade", "config") and not package.uninstall.apply
            if stage == "interrupt" or (
                interrupts and is_on_its_way and (entry or {}).get("state") != "erroring"
            ):
                due[name] = package_state.merged(interrupts)
        arrived = [name for name in due if stages[name] == "interrupt"]
        if not arrived:
            return
        # With `serial`, a package that is failing keeps the others from ever arriving.
        if self.rollout.spec.serial and any(run.failing for run in self.live.values()):
            due = {name: due[name] for name in arrived}
        owner = next(name for name in due if due[name].type == package_state.merged(due.values()).type)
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
            launch = self._launch(package, stage)
            if launch.is_reboot and not self._have_volumes_detached():
                return
            self.note = str(self._start(package, stage).generation)
            if launch.is_reboot and not self.reboot:
                self.reboot = self._new_reboot(launch, reboots.boot_id(self.view.node))
            elif self.reboot and self.reboot.has_timed_out(self.view.now):
                # A further try keeps the boot ID of the first.
                self.reboot = self.reboot.timed(self.view.now, launch.timeout)

    def _have_volumes_detached(self) -> bool:
        """A volume that is attached to a node that is down cannot follow its pod to another."""
        edit, now = self.turn.edit, self.view.now
        detaching = Detaching.read(edit.annotations, self.keys.detaching) or Detaching(
            until=now + _TIME_TO_DETACH
        )
        if not self.view.volumes or now >= detaching.until:
            edit.annotate(self.keys.detaching, None)
            return True
        edit.store(self.keys.detaching, detaching)
        self.waits.append(f"volumes to detach ({some_of(self.view.volumes)})")
        self.holdups[holdups.VOLUMES] = (
            f"the reboot waits until {timestamp(detaching.until)} for {some_of(self.view.volumes)} to detach"
        )
        self.turn.time_left = detaching.until - now
        return False

    def _start(self, package: Package, stage: str) -> Launch:
        launch = self._launch(package, stage)
        if package_state.needs_drain(self.rollout, package, stage, self.state):
            self.turn.edit.begin(self.keys)
        self.state[package.key] = package_state.started(
            self.rollout, package, stage, self.state.get(package.key)
        )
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
                and (each is package or (stage == "interrupt" and package_state.is_skipped(entry)))
            ]
            interrupt = package_state.merged(
                due
                for each, entry in sharing
                for due in package_state.due_interrupts(self.rollout, each, entry)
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
                self.turn.waits_for_a_name = True
                return False
        return True

    def _is_prepared_for(self, package: Package, stage: str) -> bool:
        spec, view = self.rollout.spec, self.view
        if not package_state.needs_drain(self.rollout, package, stage, self.state):
            return True
        if held := gates.hold(view.node):
            self.turn.action, self.holdups[holdups.GATE] = "window", f"waiting for {held.waits_for}"
            return False
        window = gates.window(self.rollout.options, view.now)
        closed = window.waits_for if window else view.closed_gate
        if closed and not has_begun(annotations_of(view.node), self.keys):
            self.turn.action, self.holdups[holdups.GATE] = "window", f"waiting for {closed}"
            return False
        if (
            not is_cordoned(view.node)
            or self._must_share_cordon()
            or drain.protected_pods(view.pods, spec.pod_non_interrupt_labels)
            or drain.leaving_pods(view, self.keys, spec.drain_config, self.settings.rollout_namespace)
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
            edit.annotate(keys.state, package_state.write_state(self.state))
            edit.set_conditions(keys, self.state, not package_state.unfinished(self.rollout, self.state))
        edit.annotate(keys.interrupt, package_state.interrupt_note(self.rollout, self.state, self.note))
        edit.store(keys.reboot, self.reboot)
        if not self.admitted:
            return
        edit.annotate(keys.detaching if turn.action == "uncordon" else keys.soak, None)
        noted, is_late = holdups.read_holdups(edit.annotations, keys), False
        if turn.action == "drain":
            edit.cordon(keys)
            turn.time_left = drain.time_left(edit.node, keys, self.rollout.spec.drain_config, self.view.now)
            is_late = turn.time_left is not None and turn.time_left <= timedelta()
            self.holdups |= {
                k: v for k, v in noted.items() if k in (holdups.PROTECTED, *holdups.OF_THE_DRAIN)
            }
        else:
            edit.end_drain(keys)
            turn.time_left = self.reboot.changes_in(self.view.now) if self.reboot else turn.time_left
        is_kept_out = turn.action == "window" and gates.hold(edit.node)
        edit.annotate(keys.awaits, f"rollout {keys.name}" if is_kept_out else None)
        # A refusal stands while the stage is tried again.
        if turn.start and holdups.NOT_CREATED in noted:
            self.holdups[holdups.NOT_CREATED] = noted[holdups.NOT_CREATED]
        last_exit = noted.get(holdups.LAST_EXIT, "")
        found = troubles(self.view, self.rollout.packages, self.live.values(), self.reboot, last_exit)
        edit.set_holdups(keys, self.holdups | found)
        turn.drain_timed_out = is_late and edit.annotations[keys.status] != "erroring"
        edit.set_status(keys, "erroring" if is_late or self._has_failed() else "in_progress")
        edit.summarize(keys.form)

    def _has_failed(self) -> bool:
        """A Job fails when its retries are used up. A bare Pod has no limit, so its first failure counts."""
        has_timed_out = self.reboot is not None and self.reboot.has_timed_out(self.view.now)
        if has_timed_out or soak.failure(self.rollout, self.view.node):
            return True
        if self.rollout.form.uses_jobs:
            return any(run.outcome == "failed" for run in self.live.values())
        return any(self.state[run.key]["state"] == "erroring" for run in self.live.values())


def _title(run: Run) -> str:
    return f"{'Check' if run.stage == 'post-interrupt' else run.stage.capitalize()} {run.package}"


def _describe(run: Run) -> str:
    trouble = "has failed" if run.outcome == "failed" else "is failing" if run.failing else run.pull_failure
    return f"{run.stage} of {run.package} ({run.name}{' ' + trouble if trouble else ''})"
