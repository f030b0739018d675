"""Passes, their causes and their faults as lines of text."""

from datetime import timedelta

from longwatch.cli.common.output import counted, indented
from longwatch.core.text import format_duration
from longwatch.core.wire import decode
from longwatch.core.wire.keys import Cause
from longwatch.kube import Json
from longwatch.workflows.key.status import describe_cause


def pass_lines(record: Json) -> list[str]:
    took = format_duration(timedelta(seconds=record["seconds"]))
    writes = list(record["writes"])
    if record["write_count"] > len(writes):
        writes.append(f"and {record['write_count'] - len(writes)} more")
    first, *others = writes or ["nothing"]
    return [
        f"Pass {record['number']} at {record['started_at']}, took {took}",
        f"  Outcome:   {outcome_line(record['outcome'], record['message'])}",
        f"  Woken by:  {causes_line(record['causes'])}",
        *_restarts(record),
        f"  Wrote:     {first}",
        *indented(others, 13),
    ]


def _restarts(record: Json) -> list[str]:
    restarts = record["restarts"]
    return [f"  Restarted: {counted(restarts, 'time')}: {record['restart_reason']}"] if restarts else []


def outcome_line(outcome: str, message: str) -> str:
    return f"{outcome}: {message}" if message else outcome


def fault_line(fault: Json) -> str:
    return f"{fault['object']}: {fault['reason']}: {fault['message']}"


def causes_line(causes: list[Json]) -> str:
    return "; ".join(describe_cause(decode(Cause, cause)) for cause in causes)
