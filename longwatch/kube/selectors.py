"""Parses and matches label selectors as Kubernetes does, and escapes field selectors."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from longwatch.kube.kinds import Json

_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_PREFIX = re.compile(rf"{_DNS_LABEL}(\.{_DNS_LABEL})*")
_NAME_RULE = "up to 63 letters, digits, '-', '_' or '.', starting and ending with a letter or digit"
_NO_LABELS: Mapping[str, str] = {}


class InvalidSelector(ValueError):
    """A label selector that the API server would refuse."""


class _Term(NamedTuple):
    key: str
    wanted: bool
    values: frozenset[str]  # Empty when any value counts.

    def __str__(self) -> str:
        if not self.values:
            return self.key if self.wanted else f"!{self.key}"
        if len(self.values) == 1:
            return f"{self.key}{'=' if self.wanted else '!='}{min(self.values)}"
        # The server's parser misreads an empty value in some positions, but not in the last one.
        values = ",".join(sorted(self.values, key=lambda value: (not value, value)))
        return f"{self.key} {'in' if self.wanted else 'notin'} ({values})"


@dataclass(frozen=True, slots=True, repr=False)
class Selector:
    """A valid label selector. Equal terms in any order make equal selectors; `str()` is the query form."""

    _terms: tuple[_Term, ...]

    @classmethod
    def parse(cls, value: Json | None) -> "Selector":
        """Read a LabelSelector object: None matches nothing and `{}` everything. Raises InvalidSelector."""
        if value is None:
            # Selector syntax cannot say "nothing", so require a label to be both present and absent.
            return cls((_Term("nothing", True, frozenset()), _Term("nothing", False, frozenset())))
        return cls(tuple(sorted(set(_terms(value)), key=str)))

    def matches(self, labels: Mapping[str, str] | None) -> bool:
        """Whether the labels satisfy every term, exactly as the API server would decide."""
        labels = labels or _NO_LABELS
        for key, wanted, values in self._terms:
            if (labels.get(key) in values if values else key in labels) is not wanted:
                return False
        return True

    def __str__(self) -> str:
        return ",".join(map(str, self._terms))

    def __repr__(self) -> str:
        return f"<Selector {str(self)!r}>"


def field_query(fields: str | Mapping[str, str]) -> str:
    """The query form of a field selector. Values in a mapping are matched literally."""
    if isinstance(fields, str):
        return fields
    return ",".join(field + "=" + re.sub(r"([\\,=])", r"\\\1", value) for field, value in fields.items())


def _terms(selector: object) -> Iterator[_Term]:
    if not isinstance(selector, Mapping):
        raise InvalidSelector("a label selector must be an object with matchLabels or matchExpressions")
    # Ignoring a misspelt field would select everything.
    for field in selector.keys() - {"matchLabels", "matchExpressions"}:
        raise InvalidSelector(
            f"unknown field {field!r:.80}: put labels under matchLabels or matchExpressions"
        )
    labels, expressions = selector.get("matchLabels"), selector.get("matchExpressions")
    if not isinstance(labels, Mapping | None):
        raise InvalidSelector("matchLabels must be a map of labels")
    if not isinstance(expressions, list | tuple | None):
        raise InvalidSelector("matchExpressions must be a list")
    for key, value in (labels or {}).items():
        yield _Term(_key(key), True, frozenset([_value(key, value)]))
    yield from map(_expression, expressions or ())


def _expression(expression: object) -> _Term:
    if not isinstance(expression, Mapping):
        raise InvalidSelector("each of matchExpressions must be an object with a key and an operator")
    key, operator, values = _key(expression.get("key")), expression.get("operator"), expression.get("values")
    if operator not in ("In", "NotIn", "Exists", "DoesNotExist"):
        raise InvalidSelector(
            f"operator {operator!r:.80} for {key!r} is not In, NotIn, Exists or DoesNotExist"
        )
    if not isinstance(values, list | tuple | None):
        raise InvalidSelector(f"the values for {key!r} must be a list")
    if bool(values) != (operator in ("In", "NotIn")):
        raise InvalidSelector(
            f"operator {operator} for {key!r} " + ("takes no values" if values else "needs values")
        )
    return _Term(key, operator in ("In", "Exists"), frozenset(_value(key, value) for value in values or ()))


def _key(key: object) -> str:
    if isinstance(key, str):
        prefix, slash, name = key.rpartition("/")
        if _NAME.fullmatch(name) and (not slash or (len(prefix) <= 253 and _PREFIX.fullmatch(prefix))):
            return key
    raise InvalidSelector(f"label key {key!r:.80} must be an optional DNS name and '/', then {_NAME_RULE}")


def _value(key: str, value: object) -> str:
    if isinstance(value, str) and (not value or _NAME.fullmatch(value)):
        return value
    raise InvalidSelector(f"value {value!r:.80} for {key!r} must be a string of {_NAME_RULE}")
