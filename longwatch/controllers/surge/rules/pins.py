"""Undoes the pin that Azure's controller may have left on a budget.

For the length of a surge, that controller can rewrite a budget to a fixed `minAvailable`, called the pin. It
keeps the owner's values in an annotation, and a finalizer on the EvictionAutoScaler. Longwatch never pins.
"""

import json
import re
from dataclasses import replace

from longwatch.controllers.eviction import EVICTION_AUTOSCALER
from longwatch.controllers.surge.rules.plan import Change, Notice, SurgePlan, change_to, notice_on
from longwatch.controllers.surge.rules.sizing import share
from longwatch.controllers.surge.rules.world import World
from longwatch.kube import Json, annotations_of, is_terminating

SNAPSHOT = "eviction-autoscaler.azure.com/original-pdb-spec"
PIN = "eviction-autoscaler.azure.com/pinned-floor"
PIN_FINALIZER = "eviction-autoscaler.azure.com/pdb-floor"
BUDGET_RESTORED = "restored"

_LIMITS = ("minAvailable", "maxUnavailable")


def is_pinned(budget: Json) -> bool:
    return bool({SNAPSHOT, PIN} & set(annotations_of(budget)))


def with_release(plan: SurgePlan, world: World) -> SurgePlan:
    """Unless a surge goes on, add the writes that restore the budget and then free the EvictionAutoScaler."""
    if plan.surged:
        return plan
    changes, notices = _restore(world.budget) if world.budget and is_pinned(world.budget) else ([], [])
    if world.autoscaler:
        changes += _free(world.autoscaler, plan.changes)
    return replace(plan, changes=plan.changes + changes, notices=plan.notices + notices)


def _restore(budget: Json) -> tuple[list[Change], list[Notice]]:
    annotations, spec = annotations_of(budget), budget["spec"]
    pin = annotations.get(PIN, "")
    holds_pin = re.fullmatch(r"[1-9][0-9]{0,9}", pin) and spec.get("minAvailable") == int(pin)
    cleared = {"metadata": {"annotations": dict.fromkeys((SNAPSHOT, PIN))}}
    if not holds_pin:  # Its owner has rewritten it since, and those values stay.
        return [change_to(budget, cleared)], []
    if limits := _read_snapshot(annotations.get(SNAPSHOT, "")):
        change = replace(
            change_to(budget, cleared | {"spec": dict.fromkeys(_LIMITS) | limits}),
            part="end",
            event_reason="BudgetRestored",
            event_note=f"Restored {json.dumps(limits)}, which Azure's controller had pinned to {pin}",
            counted_as=BUDGET_RESTORED,
        )
        return [change], []
    cause = f"its annotation {SNAPSHOT} is {'unreadable' if SNAPSHOT in annotations else 'missing'}"
    message = f"Azure's controller pinned this budget to minAvailable: {pin}, and {cause}; set it yourself"
    # An unreadable snapshot stays, because it is the only trace of what the owner wrote.
    changes = [] if SNAPSHOT in annotations else [change_to(budget, cleared)]
    return changes, [notice_on(budget, "BudgetNotRestored", message)]


def _read_snapshot(text: str) -> Json | None:
    try:
        ((field, value),) = json.loads(text).items()
        valid = field in _LIMITS and not isinstance(value, bool) and share(value, 100) < 2**31
    except (ValueError, AttributeError, RecursionError):
        return None
    return {field: value} if valid and (isinstance(value, int) or share(value, 100) <= 100) else None


def _free(autoscaler: Json, earlier: list[Change]) -> list[Change]:
    """The writes that clear `status.pdbFloorPinned` and the finalizer, to follow the `earlier` ones."""
    own = [change for change in earlier if change.kind == EVICTION_AUTOSCALER.name]
    if any(change.verb == "delete" for change in own):
        return []  # The deletion wakes the key again.
    # A patch replaces the whole list, so this one must start from the list that the last one leaves.
    finalizers = autoscaler["metadata"].get("finalizers") or []
    for change in own:
        finalizers = change.body.get("metadata", {}).get("finalizers", finalizers)
    changes, terminating = [], is_terminating(autoscaler)
    if (autoscaler.get("status") or {}).get("pdbFloorPinned") and not terminating:
        changes.append(
            replace(change_to(autoscaler, {"status": {"pdbFloorPinned": None}}), subresource="status")
        )
    if PIN_FINALIZER in finalizers:
        kept = [name for name in finalizers if name != PIN_FINALIZER]
        changes.append(change_to(autoscaler, {"metadata": {"finalizers": kept}}))
    # A deletion must be able to finish even if we may not write the budget.
    return [replace(change, needs_budget_write=not terminating) for change in changes]
