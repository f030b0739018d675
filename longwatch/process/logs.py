"""Log output for Longwatch's own commands: readable on a terminal, JSON otherwise.

Debug lines are written with the standard `logging` module, and all others with structlog. That keeps them out
of a program that loads the plugin and never configures structlog, which by default prints every level.
"""

import logging
import sys
from contextlib import suppress
from typing import Any, TextIO, cast

import structlog
from structlog.typing import EventDict, Processor
from temporalio.runtime import LogForwardingConfig, LoggingConfig, TelemetryFilter

from longwatch.core.text import one_line


class _Stderr:
    """Drops a line that cannot be written, so that a full disk or a closed pipe stops no work."""

    def write(self, text: str) -> None:
        with suppress(OSError, ValueError):
            sys.stderr.write(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError):
            sys.stderr.flush()


def configure_logging(level: str, encoding: str) -> None:
    stamps: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        # Plain text: rich's tracebacks show local variables, which may hold credentials.
        structlog.processors.format_exc_info,
    ]
    rendering: list[Processor] = [structlog.processors.JSONRenderer()]
    if encoding == "console" or (encoding == "auto" and sys.stderr.isatty()):
        console = structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(), sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        )
        rendering = [_strip_escapes, console]
    threshold = logging.getLevelNamesMapping()[level.upper()]
    structlog.configure(
        processors=[*stamps, *rendering],
        wrapper_class=structlog.make_filtering_bound_logger(threshold),
        logger_factory=structlog.WriteLoggerFactory(cast(TextIO, _Stderr())),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[*stamps, structlog.stdlib.add_logger_name, _add_own_fields],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *rendering],
        )
    )
    # Libraries stay at warning, because their debug lines can hold credentials, as botocore's do.
    logging.basicConfig(handlers=[handler], level=max(threshold, logging.WARNING), force=True)
    logging.getLogger("longwatch").setLevel(threshold)
    logging.captureWarnings(True)


def sdk_logging() -> LoggingConfig:
    """Send the lines of Temporal's Rust core through the same output."""
    forwarding = LogForwardingConfig(logging.getLogger("temporalio.core"), prepend_target_on_message=False)
    return LoggingConfig(TelemetryFilter(core_level="WARN", other_level="ERROR"), forwarding=forwarding)


def _add_own_fields(logger: Any, method: str, event: EventDict) -> EventDict:
    """Show the `extra` fields of Longwatch's lines. Those of a library could hold anything."""
    is_own = event["logger"].partition(".")[0] == "longwatch"
    return structlog.stdlib.ExtraAdder()(logger, method, event) if is_own else event


def _strip_escapes(_logger: Any, _method: str, event: EventDict) -> EventDict:
    """Keep escape sequences in users' text away from the terminal."""
    for name, value in event.items():
        if isinstance(value, str):
            lines = value.split("\n") if name in ("exception", "frames") else [value]
            event[name] = "\n".join(one_line(line, 2000) for line in lines)
    return event
