"""Tells this process from every other, which a Temporal identity need not do."""

import uuid

PROCESS_ID = uuid.uuid4().hex
# The field of an operation's step request that holds the id of the process that scheduled the step.
SCHEDULED_BY = "scheduled_by"
