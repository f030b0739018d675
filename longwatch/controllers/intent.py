"""intent: hands each Intent to a planner as a record, in order and at least once."""

from longwatch import Controller, Right, Watch
from longwatch.activities.intent import read_intent
from longwatch.kube import EVENT
from longwatch.rules.intent import INTENT, IntentSettings
from longwatch.workflows.intent import IntentWorkflow

intent = Controller(
    "intent",
    # The generation rises with every change to the spec, so the watcher needs only metadata.
    watches=[Watch(INTENT, fields=["metadata.generation"])],
    workflow=IntentWorkflow,
    steps=[read_intent],
    rights=[Right(INTENT, "get"), Right(EVENT, "create patch")],
    settings=IntentSettings(),
)
