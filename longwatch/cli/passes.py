"""Passes, their causes and their faults as lines of text."""

from datetime import timedelta

from longwatch.cli.output import counted, indented
from longwatch.core.durations import format_duration
from longwatch.core.wire import Cause, decode
from longwatch.kube import Json
from longwatch.workflows import report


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
    # A worker of release 0.1.0 does not report them.
    restarts = record.get("restarts")
    return [f"  Restarted: {counted(restarts, 'time')}: {record['restart_reason']}"] if restarts else []


def outcome_line(outcome: str, message: str) -> str:
    return f"{outcome}: {message}" if message else outcome


def fault_line(fault: Json) -> str:
    return f"{fault['object']}: {fault['reason']}: {fault['message']}"


def causes_line(causes: list[Json]) -> str:
    return "; ".join(report.describe_cause(decode(Cause, cause)) for cause in causes)
