"""A node's state annotation: one entry for each package version, and the stage that each needs next."""

import json
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import get_args

from longwatch.controllers.rollout.rules.spec.kinds import NodeKeys
from longwatch.controllers.rollout.rules.spec.objects import Rollout
from longwatch.controllers.rollout.rules.spec.packages import Interrupt, InterruptType, Package
from longwatch.controllers.rollout.rules.spec.versions import is_older
from longwatch.kube import Json, annotations_of

State = dict[str, Json]

STAGES = ("uninstall", "uninstall-interrupt", "upgrade", "apply", "interrupt", "post-interrupt", "config")
STATES = ("complete", "in_progress", "skipped", "erroring", "unknown")
INTERRUPTS = ("interrupt", "uninstall-interrupt")
UNINSTALLS = ("uninstall", "uninstall-interrupt")
PENDING = "pending"
# Upstream's own tests compare the annotation as text, so the order of the fields matters.
FIELDS = ("name", "version", "image", "containerSHA", "stage", "state", "restarts")
_FOLLOWS = {"apply": "config", "upgrade": "config", "config": "interrupt", "interrupt": "post-interrupt"}
_STRONGEST_FIRST = get_args(InterruptType)


def read_state(node: Json, keys: NodeKeys) -> State | None:
    """The node's entries, or None if its annotation cannot be read."""
    try:
        state = json.loads(annotations_of(node).get(keys.state, "{}"))
    except (ValueError, RecursionError):
        return None
    if state is None:
        return {}
    return state if isinstance(state, dict) and all(map(_is_entry, state.values())) else None


def _is_entry(entry: object) -> bool:
    return (
        isinstance(entry, dict)
        and all(isinstance(entry.get(field), str) for field in ("name", "version"))
        and all(isinstance(entry.get(field, ""), str) for field in ("image", "containerSHA"))
        and entry.get("stage") in STAGES
        and entry.setdefault("state", "unknown") in STATES
        and type(restarts := entry.get("restarts", 0)) is int
        and 0 <= restarts < 2**31
    )


def write_state(state: State) -> str:
    def ordered(entry: Json) -> Json:
        empty = {field for field in ("containerSHA", "restarts", "interruptPending") if not entry.get(field)}
        fields = dict.fromkeys([*(field for field in FIELDS if field in entry), *entry])
        return {field: entry[field] for field in fields if field not in empty}

    return compact({key: ordered(state[key]) for key in sorted(state)})


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def due_interrupts(rollout: Rollout, package: Package, entry: Json | None) -> list[Interrupt]:
    """After a config change, the changed keys decide, unless the package's own interrupt has yet to run."""
    own = [package.interrupt] if package.interrupt else []
    changed = rollout.config_updates.get(package.name)
    if not changed or (entry and entry["stage"] in UNINSTALLS):
        return own
    matching = [
        interrupt
        for pattern, interrupt in package.config_interrupts.items()
        if any(fnmatchcase(key, pattern) for key in changed)
    ]
    return matching + (own if entry is None or entry.get("interruptPending") else [])


def merged(interrupts: Iterable[Interrupt]) -> Interrupt:
    """The one interrupt that does the work of all of these."""
    interrupts = list(interrupts)
    strongest = min((each.type for each in interrupts), key=_STRONGEST_FIRST.index, default="noop")
    services = {service for each in interrupts if each.type == "service" for service in each.services}
    return Interrupt(type=strongest, services=tuple(sorted(services)) if strongest == "service" else ())


def next_stage(rollout: Rollout, package: Package, state: State) -> str | None:
    """The stage that the package is in or needs next. None if it is done, or was removed on request."""
    entry = state.get(package.key)
    stage: str | None = entry["stage"] if entry else None
    if stage not in ("upgrade", *UNINSTALLS) and any(
        other["name"] == package.name and other is not entry and is_older(other["version"], package.version)
        for other in state.values()
    ):
        return "upgrade"
    if entry is None:
        return None if package.uninstall.apply else "apply"
    if entry["state"] != "complete":
        return "apply" if stage == "uninstall" and not package.uninstall.apply else stage
    if stage in UNINSTALLS:
        return stage
    if package.uninstall.apply:
        return "uninstall"
    if stage == "config" and not due_interrupts(rollout, package, entry):
        return None
    return _FOLLOWS.get(entry["stage"])


def unfinished(rollout: Rollout, state: State) -> dict[str, str]:
    """The next stage of each package that has one, in name order."""
    stages = ((name, next_stage(rollout, package, state)) for name, package in rollout.packages.items())
    return {name: stage for name, stage in stages if stage}


def runnable(rollout: Rollout, stages: dict[str, str]) -> dict[str, str]:
    """Those of the `unfinished` stages whose dependencies are installed and done."""

    def is_ready(name: str) -> bool:
        return name not in stages and not rollout.packages[name].uninstall.apply

    return {
        name: stage
        for name, stage in stages.items()
        if stage in UNINSTALLS or all(map(is_ready, rollout.packages[name].depends_on))
    }


def needs_drain(rollout: Rollout, package: Package, stage: str, state: State) -> bool:
    """Whether the node must be cordoned and empty before this stage starts."""
    if stage in INTERRUPTS:
        return True
    if stage == "post-interrupt":
        return False
    if stage != "config" and package.interrupt:
        return True
    return stage != "uninstall" and bool(due_interrupts(rollout, package, state.get(package.key)))


def will_drain(rollout: Rollout, state: State) -> bool:
    """Whether any unfinished package needs the node out of service."""
    stages = unfinished(rollout, state).items()
    return any(needs_drain(rollout, rollout.packages[name], stage, state) for name, stage in stages)


def started(rollout: Rollout, package: Package, stage: str, entry: Json | None) -> Json:
    """The package's entry once a stage has started."""
    new = (entry or {}) | {
        "name": package.name,
        "version": package.version,
        "image": package.image,
        "containerSHA": package.container_sha,
        "stage": stage,
        "state": "in_progress",
        "restarts": 0,
    }
    # The Skyhook form has no such field, so it is written there only when it changes what is due.
    matters = rollout.form.uses_jobs or rollout.config_updates.get(package.name)
    if stage in ("apply", "upgrade") and package.interrupt and matters:
        new["interruptPending"] = True
    return new


def succeeded(rollout: Rollout, state: State, key: str, restarts: int = 0) -> State:
    """The node's state once the current stage of one entry has succeeded."""
    entry: Json = state[key] | {"state": "complete", "restarts": restarts}
    others = {other: value for other, value in state.items() if other != key}
    package = rollout.packages.get(entry["name"])
    match entry["stage"]:
        case "upgrade":
            others = {other: value for other, value in others.items() if value["name"] != entry["name"]}
        case "interrupt":
            return promote_skipped(others) | {key: entry | {"interruptPending": False}}
        case "uninstall" if package and package.key == key and package.interrupt:
            entry |= {"stage": "uninstall-interrupt", "state": "in_progress", "restarts": 0}
        case "uninstall" | "uninstall-interrupt":
            return others
    return others | {key: entry}


def promote_skipped(state: State) -> State:
    done = {"state": "complete", "interruptPending": False}
    return {key: entry | done if is_skipped(entry) else entry for key, entry in state.items()}


def is_skipped(entry: Json) -> bool:
    """Whether the entry waits for an interrupt that another package runs."""
    return (entry["stage"], entry["state"]) == ("interrupt", "skipped")


def is_interrupting(entry: Json | None) -> bool:
    return (
        entry is not None and entry["stage"] in INTERRUPTS and entry["state"] not in ("complete", "skipped")
    )


def interrupt_note(rollout: Rollout, state: State, stored: str | None) -> str | None:
    """The value that `NodeKeys.interrupt` should have with this state."""
    entries = [state[package.key] for package in rollout.packages.values() if package.key in state]
    if any(map(is_interrupting, entries)):
        return stored
    return PENDING if any(map(is_skipped, entries)) else None
