"""The optional search attributes, by which the Web UI can filter keys and operations.

Setting one is a command in the history, so a workflow never asks its worker whether to do so. A key learns
that from the results of its steps, and an operation from whether it was started with the attributes.
"""

from temporalio import workflow
from temporalio.common import SearchAttributeKey, SearchAttributePair, TypedSearchAttributes

CONTROLLER = SearchAttributeKey.for_keyword("LongwatchController")
STATE = SearchAttributeKey.for_keyword("LongwatchState")
NAMES = (CONTROLLER.name, STATE.name)


def initial(controller: str, state: str) -> TypedSearchAttributes:
    return TypedSearchAttributes(
        [SearchAttributePair(CONTROLLER, controller), SearchAttributePair(STATE, state)]
    )


def shown_state() -> str | None:
    """The current workflow's state attribute. A run that continues as new passes it on."""
    return workflow.info().typed_search_attributes.get(STATE)


def show(controller: str, state: str) -> None:
    if state != shown_state():
        workflow.upsert_search_attributes([CONTROLLER.value_set(controller), STATE.value_set(state)])


def remove() -> None:
    """A state that is no longer kept up would mislead."""
    if shown_state():
        workflow.upsert_search_attributes([CONTROLLER.value_unset(), STATE.value_unset()])
