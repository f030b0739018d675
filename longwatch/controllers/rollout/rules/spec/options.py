"""The annotations with which a user adds gates, a soak and a pace to a rollout object."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from difflib import SequenceMatcher, get_close_matches
from typing import Any, Literal

from longwatch.controllers.rollout.rules.spec.kinds import OWN_PREFIX, VANISHED
from longwatch.controllers.rollout.rules.spec.requirements import Requirement, read_requirements
from longwatch.controllers.rollout.rules.spec.window import Window, read_window
from longwatch.kube import Json, annotations_of, labels_of

APPROVED = f"{OWN_PREFIX}approved"
# Not an option. The controller notes here which package versions the last valid spec allowed to uninstall.
UNINSTALLABLE = f"{OWN_PREFIX}uninstallable"

_LONGEST_VALUE = 4000
_LONGEST_SOAK = timedelta(days=30)
_UNITS = {"s": "s|secs?|seconds?", "m": "m|mins?|minutes?", "h": "h|hrs?|hours?", "d": "d|days?"}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_TERM = rf"([0-9]{{1,7}}(?:\.[0-9]+)?) ?({'|'.join(_UNITS.values())}) ?"


@dataclass(frozen=True)
class Options:
    """Each field is the annotation of that name."""

    approval: Literal["first-batch", "every-batch"] | None = None
    approved: str = ""
    soak: timedelta | None = None
    # Pairs of a condition's type and its healthy status, and of a namespace and a name.
    soak_conditions: tuple[tuple[str, str], ...] = ()
    soak_daemonsets: tuple[tuple[str, str], ...] = ()
    window: Window | None = None
    require: tuple[Requirement, ...] = ()
    block_on: str = ""
    pace: Literal["batches", "rolling"] = "batches"


def read_options(obj: Json) -> tuple[Options, list[str]]:
    """The object's options, and a message for each mistake. With mistakes the options must not be used."""
    values: dict[str, Any] = {}
    annotations, mistakes = annotations_of(obj), list(_misplaced(obj))
    for name, (read, allowed) in _OPTIONS.items():
        if (text := annotations.get(OWN_PREFIX + name)) is None:
            continue
        try:
            if len(text) > _LONGEST_VALUE:
                raise ValueError(f"it is over {_LONGEST_VALUE} characters")
            values[name.replace("-", "_")] = read(text.strip())
        except ValueError as error:
            why = f": {error}" if str(error) else ""
            mistakes.append(f"annotation {OWN_PREFIX}{name} cannot be {text!r:.80}{why}. It takes {allowed}")
        if name.startswith("soak-") and f"{OWN_PREFIX}soak" not in annotations:
            mistakes.append(f"annotation {OWN_PREFIX}{name} needs {OWN_PREFIX}soak, a duration such as 10m")
    if (values.get("pace"), values.get("approval")) == ("rolling", "every-batch"):
        mistakes.append("pace cannot be rolling with every-batch approval, since there are no batches")
    return Options(**values), mistakes


def _misplaced(obj: Json) -> Iterator[str]:
    known = [OWN_PREFIX + name for name in _OPTIONS]
    for key in filter(_is_meant_as_option, annotations_of(obj)):
        if key not in (*known, UNINSTALLABLE, VANISHED):
            close = get_close_matches(key.lower().rpartition("/")[2], _OPTIONS, 1)
            hint = f" (did you mean {OWN_PREFIX}{close[0]}?)" if close else ""
            names = ", ".join(name for name in _OPTIONS if name != "approved")
            yield f"annotation {key} is not an option{hint}. Those under {OWN_PREFIX} are {names}"
    for key in filter(_is_meant_as_option, labels_of(obj)):
        yield f"{key} is a label, but options are annotations"


def _is_meant_as_option(key: str) -> bool:
    """Also true for a misspelt prefix, since ignoring that annotation would switch its gate off."""
    prefix, _, name = key.lower().partition("/")
    if "longwatch" in prefix and ("rollout" in prefix or name in _OPTIONS):
        return True
    return SequenceMatcher(None, prefix, OWN_PREFIX[:-1]).ratio() > 0.85


def _approval(text: str) -> str | None:
    modes = {"first": "first-batch", "every": "every-batch", "each": "every-batch", "none": None}
    if (word := re.sub(r"[-_ ]?batch$", "", text.lower())) not in modes:
        raise ValueError
    return modes[word]


def _approved(text: str) -> str:
    if not re.fullmatch(r"[-\w]{1,8}/[0-9]+/[0-9]+", text):
        raise ValueError
    return text


def _query(text: str) -> str:
    if not text:
        raise ValueError
    return text


def _pace(text: str) -> str:
    if (pace := text.lower()) not in ("batches", "rolling"):
        raise ValueError
    return pace


def _soak(text: str) -> timedelta:
    if text != "0" and not re.fullmatch(rf"(?:{_TERM}){{1,4}}", text.lower()):
        raise ValueError("it has no unit" if text.isdecimal() else "")
    terms = re.findall(r"([0-9.]+) ?([a-z])", text.lower())
    if (soak := timedelta(seconds=sum(float(n) * _SECONDS[unit] for n, unit in terms))) > _LONGEST_SOAK:
        raise ValueError(f"it is over {_LONGEST_SOAK.days} days")
    return soak


def _conditions(text: str) -> tuple[tuple[str, str], ...]:
    found = _items(re.sub(r"\s*(==?|:)\s*", "=", text), r"(\w[-\w./]*)(?:=(true|false))?")
    if any(each[1].lower() in ("true", "false") for each in found):
        raise ValueError("a status needs '=' before it")
    return tuple((each[1], (each[2] or "True").capitalize()) for each in found)


def _daemon_sets(text: str) -> tuple[tuple[str, str], ...]:
    found = _items(text.lower(), r"(?!ds/|daemonsets?/)([-a-z0-9]+)/([-a-z0-9.]+)")
    return tuple((each[1], each[2]) for each in found)


def _items(text: str, pattern: str) -> list[re.Match[str]]:
    """The items of a list with commas or one item a line, or of a list written as in JSON or YAML."""
    words = [word for word in re.split(r"""[\s,;\[\]"']+""", text) if word not in ("", "-")]
    matches = [match for word in words if (match := re.fullmatch(pattern, word, re.ASCII | re.IGNORECASE))]
    if not words or len(matches) < len(words):
        raise ValueError
    return matches


_OPTIONS: dict[str, tuple[Callable[[str], object], str]] = {
    "approval": (_approval, "first-batch, every-batch or none"),
    "approved": (_approved, "only what `longwatch rollout approve` writes, so remove it and run that"),
    "soak": (_soak, "a duration such as 90s, 10m or 1h30m"),
    "soak-conditions": (_conditions, "node conditions such as GPUHealthy, KernelDeadlock=False"),
    "soak-daemonsets": (_daemon_sets, "namespaces and names such as kube-system/cilium, gpu/device-plugin"),
    "window": (read_window, "days, times and a time zone such as Sat,Sun 02:00-06:00 Europe/Berlin"),
    "require": (read_requirements, "items such as deployments.apps/kube-system/coredns Available"),
    "block-on": (_query, 'a PromQL query such as ALERTS{severity="critical",alertstate="firing"}'),
    "pace": (_pace, "batches or rolling"),
}
