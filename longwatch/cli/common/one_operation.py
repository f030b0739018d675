"""One operation in full, as text."""

from datetime import timedelta

from longwatch.cli.common.output import indented, say, say_table, yaml_lines
from longwatch.core.text import format_duration
from longwatch.kube import Json

_HEADER = ("STEP", "STARTED", "TOOK", "OUTCOME")


def say_operation(entry: Json, *, header: bool) -> None:
    fields = {
        "Operation": entry["operation"],
        "Item": entry["item"],
        "Key": f"{entry['controller']}/{entry['key']}",
        "State": entry["state"],
        "Step": entry["step"],
        "Since": entry["since"],
        "Waiting for": entry["waiting_for"],
        "Holds": ", ".join(entry["holds"]),
        "Once begun": ", ".join(entry["once"]),
        "Error": entry["error"],
        "Workflow": entry["workflow_id"],
    }
    say(*(f"{name + ':':<13}{value}" for name, value in fields.items() if value))
    if "result" in entry:
        # YAML ends a lone scalar with a line of dots.
        say("", "Result:", *indented(line for line in yaml_lines(entry["result"]) if line != "..."))
    if entry["steps"] is None:
        say("", f"Its finished steps are unknown: {entry['steps_unknown']}.")
    elif not entry["steps"]:
        say("", "No step has finished.")
    else:
        say("", "Finished steps:")
        say_table([*([_HEADER] if header else []), *map(_row, entry["steps"])])


def _row(step: Json) -> tuple[str, ...]:
    took = format_duration(timedelta(seconds=step["seconds"]))
    return step["step"], step["started_at"], took, step["outcome"]
