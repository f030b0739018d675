"""Sorts the clusters into waves, and decides which may be under way."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import orjson

from longwatch import OperationStates
from longwatch.controllers.fleet.model import (
    ClusterState,
    ClusterStatus,
    FleetRollout,
    State,
    Status,
    Wave,
    WaveStatus,
)
from longwatch.controllers.fleet.rules.member import check_template
from longwatch.kube import Json, Selector, by_name, labels_of, parse_duration

APPROVED = "approved.fleet.longwatch/"
WAITING_OUT = "Wait out a halt"
_MEMBER_ID = "multicluster.x-k8s.io/inventory-member-id"
_LONGEST_MESSAGE = 300


@dataclass(frozen=True)
class Target:
    """One cluster in one run. `run` has the FleetRollout's uid, and `uid` is the profile's."""

    cluster: str
    uid: str
    run: str

    @property
    def receipt(self) -> str:
        """What its operation returns."""
        return f"{self.run} {self.uid}"


def template_hash(fleet: FleetRollout) -> str:
    return hashlib.sha256(orjson.dumps(fleet.spec.template, option=orjson.OPT_SORT_KEYS)).hexdigest()[:12]


def current_run(fleet: FleetRollout) -> str | None:
    """Names the run, also in approvals. None while the status is that of an earlier template."""
    is_current = fleet.status.template_hash == template_hash(fleet)
    return f"{fleet.metadata.uid[:8]}/{fleet.status.run}" if is_current else None


def item_of(fleet: FleetRollout, cluster: str) -> str:
    return f"{fleet.metadata.namespace}.{fleet.metadata.name}/{cluster}"


def wave_of(fleet: FleetRollout, target: Target) -> Wave | None:
    """None unless a pass has seen the spec as it is now, and has a place for the target in it."""
    status, metadata = fleet.status, fleet.metadata
    is_valid = status.observed_generation == metadata.generation and status.state != "invalid"
    if not is_valid or metadata.deletion_timestamp or current_run(fleet) != target.run:
        return None
    waves = zip(fleet.spec.waves, status.waves, strict=True)
    return next((wave for wave, found in waves if target.cluster in (c.name for c in found.clusters)), None)


def is_its_turn(fleet: FleetRollout, target: Target) -> bool:
    wave, listed = wave_of(fleet, target), fleet.status.waves
    is_running = wave and any((each.name, each.state) == (wave.name, "running") for each in listed)
    return bool(is_running) and not _may_halt(cluster for each in listed for cluster in each.clusters)


def unknown_exclusions(fleet: FleetRollout, profiles: Sequence[Json]) -> list[str]:
    return sorted(set(fleet.spec.exclude) - by_name(profiles).keys())


def sort_into_waves(fleet: FleetRollout, profiles: Sequence[Json]) -> dict[str, list[str]]:
    """The names of each wave's clusters. Raises ValueError for a mistake anywhere in the spec."""
    spec, waves, first_seen = fleet.spec, dict[str, list[str]](), dict[str, tuple[str, str]]()
    for part in (spec, *spec.waves):
        for field in part.model_extra or ():
            raise ValueError(f"{getattr(part, 'name', 'the spec')} has the unknown field {field!r:.80}")
    check_template(spec.template)
    candidates = {name: profile for name, profile in by_name(profiles).items() if name not in spec.exclude}
    for wave in spec.waves:
        if wave.name in waves:
            raise ValueError(f"two waves are named {wave.name}")
        try:
            parse_duration(wave.soak)
            selector = Selector.parse(wave.selector)
        except ValueError as error:
            raise ValueError(f"wave {wave.name}: {error}") from None
        waves[wave.name] = sorted(
            n for n, profile in candidates.items() if selector.matches(labels_of(profile))
        )
        for name in waves[wave.name]:
            member = labels_of(candidates[name]).get(_MEMBER_ID) or f"/{name}"
            other_wave, other_name = first_seen.setdefault(member, (wave.name, name))
            if other_wave != wave.name:
                alias = "" if other_name == name else f", which is also {other_name},"
                raise ValueError(f"cluster {name}{alias} is in two waves, {other_wave} and {wave.name}")
    return waves


def _begin_again(fleet: FleetRollout) -> Status:
    """The status with which the run of an edited template begins."""

    def reset(cluster: ClusterStatus) -> ClusterStatus:
        state = "pending" if cluster.state in ("pending", "done") else "interrupted"
        return cluster.model_copy(update={"state": state, "message": ""})

    waves = [
        wave.model_copy(update={"clusters": list(map(reset, wave.clusters))}) for wave in fleet.status.waves
    ]
    run = {"run": fleet.metadata.generation, "template_hash": template_hash(fleet), "waves": waves}
    return fleet.status.model_copy(update=run)


def advance(
    fleet: FleetRollout, profiles: Sequence[Json], states: OperationStates
) -> tuple[Status, dict[str, Target]]:
    """The new status, and the operations that are wanted. Raises ValueError for a mistake in the spec."""
    members = sort_into_waves(fleet, profiles)
    if not current_run(fleet) and not (states.running or states.failed or states.waiting):
        fleet = fleet.model_copy(update={"status": _begin_again(fleet)})
    if not (run := current_run(fleet)):
        message = "The template has changed, so the earlier run is being cancelled."
        return fleet.status.model_copy(update={"state": "running", "message": message}), {}
    targets = {name: Target(name, one["metadata"]["uid"], run) for name, one in by_name(profiles).items()}
    for wave, begun in _begun_and_gone(fleet, targets):
        members[wave].append(begun.name)
        targets[begun.name] = Target(begun.name, begun.uid, run)
    stored = {(c.name, c.uid): c.state for wave in fleet.status.waves for c in wave.clusters}
    clusters = {
        wave: [_standing(item_of(fleet, name), targets[name], stored, states) for name in names]
        for wave, names in members.items()
    }
    everyone = [cluster for each in clusters.values() for cluster in each]
    current = next((wave for wave in fleet.spec.waves if not _is_done(clusters[wave.name])), None)
    state, message = _state(fleet, current, clusters)
    message += "".join(
        f" No profile has the excluded name {each}." for each in unknown_exclusions(fleet, profiles)
    )
    may_start = state == "running" and not _may_halt(everyone)
    starting = _next_clusters(current, clusters[current.name]) if current and may_start else []
    wanted = [*(c.name for c in everyone if c.state in ("running", "failed")), *starting]

    def report(wave: Wave) -> WaveStatus:
        found = clusters[wave.name]
        other: State | Literal["pending"] = "complete" if _is_done(found) else "pending"
        found = [c.model_copy(update={"state": "running"}) if c.name in starting else c for c in found]
        return WaveStatus(name=wave.name, state=state if wave is current else other, clusters=found)

    # A failed cluster loses its delivery, so that a retry writes the template again.
    unfinished = {cluster.name for cluster in everyone if cluster.state not in ("failed", "done")}
    status = {
        "deliveries": {name: one for name, one in fleet.status.deliveries.items() if name in unfinished},
        "state": state,
        "message": message,
        "done": f"{sum(cluster.state == 'done' for cluster in everyone)}/{len(everyone)}",
        "waves": list(map(report, fleet.spec.waves)),
        "left_alone": sorted(targets.keys() - {cluster.name for cluster in everyone}),
    }
    return fleet.status.model_copy(update=status), {item_of(fleet, name): targets[name] for name in wanted}


def _begun_and_gone(fleet: FleetRollout, present: Collection[str]) -> list[tuple[str, ClusterStatus]]:
    """The update may be why a profile has gone, so only a person lets a cluster that has begun drop out."""
    return [
        (wave.name, cluster)
        for wave in fleet.status.waves
        if any(wave.name == each.name for each in fleet.spec.waves)
        for cluster in wave.clusters
        if cluster.state not in ("pending", "done")
        if cluster.name not in present and cluster.name not in fleet.spec.exclude
    ]


def _standing(
    item: str, target: Target, stored: Mapping[tuple[str, str], ClusterState], states: OperationStates
) -> ClusterStatus:
    state, message = stored.get((target.cluster, target.uid), "pending"), ""
    if state == "done" or states.results.get(item) == target.receipt:
        state = "done"
    elif item in states.failed:
        state, message = "failed", states.failed[item]
    # Temporal has lost the waiting ones, which were under way.
    elif item in states.running or item in states.waiting:
        state, message = "running", states.stuck.get(item) or states.progress.get(item, "starting")
    elif state != "pending":
        state = "interrupted"
    return ClusterStatus(name=target.cluster, uid=target.uid, state=state, message=message[:_LONGEST_MESSAGE])


def _may_halt(clusters: Iterable[ClusterStatus]) -> bool:
    return any(cluster.state == "running" and WAITING_OUT in cluster.message for cluster in clusters)


def _is_done(clusters: Collection[ClusterStatus]) -> bool:
    return bool(clusters) and all(cluster.state == "done" for cluster in clusters)


def _next_clusters(wave: Wave, clusters: Sequence[ClusterStatus]) -> list[str]:
    # A cluster goes on by itself when its operation is cancelled, so it is the first to get a place again.
    due = [
        cluster.name for state in ("interrupted", "pending") for cluster in clusters if cluster.state == state
    ]
    return due[: max(wave.max_concurrent - sum(cluster.state == "running" for cluster in clusters), 0)]


def _state(
    fleet: FleetRollout, wave: Wave | None, clusters: Mapping[str, list[ClusterStatus]]
) -> tuple[State, str]:
    if failed := [cluster for each in clusters.values() for cluster in each if cluster.state == "failed"]:
        first, others = failed[0], f" and {len(failed) - 1} more" * (len(failed) > 1)
        return "halted", (
            f"Cluster {first.name}{others} failed: {first.message}. To go on, edit the template, add it to "
            f"spec.exclude, or run `longwatch retry UpdateCluster {item_of(fleet, first.name)}`."
        )
    if not wave:
        return "complete", "Every wave is done."
    if not clusters[wave.name]:
        return "waiting", f"Wave {wave.name} selects no cluster, so no later wave starts."
    empty = "".join(f" Wave {name} selects no cluster." for name, each in clusters.items() if not each)
    key, run = APPROVED + wave.name, current_run(fleet)
    if wave.approval and fleet.metadata.annotations.get(key) != run:
        command = f"longwatch fleet approve {fleet.metadata.namespace}/{fleet.metadata.name}"
        how = f"run `{command}`, or add the annotation {key}={run}"
        return "awaiting-approval", f"Wave {wave.name} needs approval: {how}.{empty}"
    return "running", f"Wave {wave.name} is under way.{empty}"
