"""Log output for Longwatch's own processes: readable on a terminal, JSON otherwise."""

import logging
import sys
from typing import Any

import structlog
from structlog.typing import EventDict, Processor
from temporalio.runtime import LogForwardingConfig, LoggingConfig, TelemetryFilter

from longwatch.text import one_line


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
        rendering = [_defuse, console]
    threshold = logging.getLevelNamesMapping()[level.upper()]
    structlog.configure(
        processors=[*stamps, *rendering],
        wrapper_class=structlog.make_filtering_bound_logger(threshold),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[*stamps, structlog.stdlib.add_logger_name],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *rendering],
        )
    )
    # Libraries stay at warning: botocore's debug lines, for one, hold signed requests.
    logging.basicConfig(handlers=[handler], level=max(threshold, logging.WARNING), force=True)
    logging.captureWarnings(True)


def sdk_logging() -> LoggingConfig:
    """Send the lines of Temporal's Rust core through the same output."""
    forwarding = LogForwardingConfig(logging.getLogger("temporalio.core"), prepend_target_on_message=False)
    return LoggingConfig(TelemetryFilter(core_level="WARN", other_level="ERROR"), forwarding=forwarding)


def _defuse(_logger: Any, _method: str, event: EventDict) -> EventDict:
    """Keep escape sequences in users' text away from the terminal."""
    for name, value in event.items():
        if isinstance(value, str):
            lines = value.split("\n") if name in ("exception", "frames") else [value]
            event[name] = "\n".join(one_line(line, 2000) for line in lines)
    return event
