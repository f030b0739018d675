"""Reads the API server's refusals of an eviction, to tell "not yet" from a failure."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING

from longwatch.kube import reading
from longwatch.kube.errors import ApiError, Conflict, Forbidden, NotFound
from longwatch.kube.kinds import POD, POD_DISRUPTION_BUDGET, Json
from longwatch.kube.metadata import labels_of
from longwatch.kube.reading import Read
from longwatch.kube.selectors import Selector
from longwatch.kube.targets import Target

if TYPE_CHECKING:
    from longwatch.kube.client import Kube

# The server names the budget only in the text of the cause.
_BUDGET_NAME = re.compile(r"The disruption budget (\S+) ")
_OTHER_UID = re.compile(r"UID in (the )?precondition")


def is_another_pod(error: ApiError) -> bool:
    """Whether the uid precondition failed. Other conflicts come from a race to update the budget."""
    return isinstance(error, Conflict) and bool(_OTHER_UID.search(error.message))


def is_temporary(error: ApiError) -> bool:
    """Whether the same eviction may be accepted later. Admission webhooks also answer 429 to delay one."""
    return (
        error.status in (409, 429)
        or "DisruptionBudget" in error._causes
        or "NamespaceTerminating" in error._causes
        or _has_several_budgets(error)
    )


async def explain(kube: "Kube", error: ApiError, name: str, namespace: str, uid: str | None) -> str | None:
    """Why the eviction must wait, or None if the pod has gone after all.

    What stands in the way is reported as a read, so that a step that waits runs again when it changes.
    """
    pod = None
    if uid or _has_several_budgets(error):
        # The server checks budgets before the uid, so the refusal may be about the pod's successor.
        target = Target("get", POD, namespace, name)
        try:
            pod = reading.decode(target, await kube._transport.request(target, accept=reading.accept(True)))
        except NotFound:
            return None
        except Forbidden:
            pass
        if pod and uid and pod["metadata"]["uid"] != uid:
            return None
    if "NamespaceTerminating" in error._causes:
        kube._on_read(Read.of_object(POD, name, namespace))
        return "its namespace is being deleted, which will delete the pod"
    cause = error._causes.get("DisruptionBudget", "")
    if budget := _BUDGET_NAME.match(cause):
        kube._on_read(Read.of_object(POD_DISRUPTION_BUDGET, budget[1], namespace))
        return f"t{cause[1:].rstrip('.')}"
    kube._on_read(Read(POD_DISRUPTION_BUDGET, namespace))
    if not _has_several_budgets(error):
        return cause or error.message
    names = ""
    if pod:
        with suppress(Forbidden):
            names = f" ({', '.join(_selecting(pod, await kube.list(POD_DISRUPTION_BUDGET, namespace)))})"
    return (
        f"more than one disruption budget selects it{names}, and Kubernetes evicts no such pod; "
        "change the selectors so that only one does"
    )


def _has_several_budgets(error: ApiError) -> bool:
    return error.status == 500 and "more than one PodDisruptionBudget" in error.message


def _selecting(pod: Json, budgets: list[Json]) -> list[str]:
    """The names of the budgets that select the pod. One with no selector selects nothing."""
    return [
        budget["metadata"]["name"]
        for budget in budgets
        if (selector := budget["spec"].get("selector")) is not None
        and Selector.parse(selector).matches(labels_of(pod))
    ]
