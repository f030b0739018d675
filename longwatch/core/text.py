"""Text from users and from exceptions, made safe for logs, histories, terminals and Markdown."""

import re
import traceback
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from pydantic import ValidationError

from longwatch.core.outcomes import StepFailed
from longwatch.kube import KubeError


def one_line(text: str, limit: int = 500) -> str:
    """Cut to `limit` characters, with no line break, escape sequence or lone surrogate."""
    if len(text) > limit:
        text = text[: limit - 1] + "…"
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def code_span(text: str) -> str:
    """Markdown that shows `text` literally. With backslash escapes, URLs would still become links."""
    text = one_line(text)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}"


def explain(error: BaseException) -> str:
    """Describe an exception in one line. pydantic's input is left out, because it may be a Secret."""
    if isinstance(error, BaseExceptionGroup):
        return explain(error.exceptions[0])
    if isinstance(error, ValidationError):
        first = error.errors(include_input=False)[0]
        return one_line(f"{'.'.join(map(str, (error.title, *first['loc'])))}: {first['msg']}")
    if isinstance(error, KubeError | StepFailed):
        return one_line(str(error))
    return one_line(f"{type(error).__name__}: {error}".removesuffix(": "))


def frames_of(error: BaseException) -> str:
    """The traceback's frames alone. A fully rendered exception can show variables and pydantic's input."""
    return "".join(traceback.format_tb(error.__traceback__))


def first_and_count(texts: Sequence[str], total: int) -> str:
    return texts[0] if total == 1 else f"{texts[0]} (and {total - 1} more)"


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def format_duration(duration: timedelta) -> str:
    rest = round(duration.total_seconds() * 1000)
    terms = []
    for unit, size in (("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)):
        count, rest = divmod(rest, size)
        if count:
            terms.append(f"{count}{unit}")
    return "".join(terms) or "0s"
