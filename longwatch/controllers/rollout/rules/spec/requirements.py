"""The option `require`: objects that must be healthy, such as `deployments.apps/shop/web Available`."""

import json
import re
from dataclasses import dataclass

from longwatch.kube import Json

_MOST = 20
_ITEM = re.compile(
    r"(?P<resource>[a-z][-a-z0-9.]*)/(?:(?P<namespace>[-a-z0-9]+)/)?(?P<name>[a-z0-9][-a-z0-9.:]*)\s+"
    r"\.?(?P<subject>[a-z][-\w./]*)(?:\s*==?\s*(?P<wanted>[^=\s][^=]*))?",
    re.ASCII | re.IGNORECASE,
)
_FIELD_ROOTS = ("status.", "spec.", "metadata.", "data.")


@dataclass(frozen=True)
class Requirement:
    """`subject` is the type of a condition, or the path of a field."""

    resource: str
    namespace: str | None
    name: str
    subject: str
    wanted: str

    @property
    def target(self) -> str:
        return "/".join(filter(None, (self.resource, self.namespace, self.name)))

    def __str__(self) -> str:
        return f"{self.target} {self.subject}={self.wanted}"

    def failure(self, obj: Json | None) -> str | None:
        """How the object falls short, or None if it meets the requirement."""
        if obj is None:
            return "it does not exist"
        return self._of_field(obj) if self.subject.startswith(_FIELD_ROOTS) else self._of_condition(obj)

    def _of_condition(self, obj: Json) -> str | None:
        conditions = _field(obj, "status.conditions")
        listed = (
            [each for each in conditions if isinstance(each, dict)] if isinstance(conditions, list) else []
        )
        found = next((each for each in listed if str(each.get("type")).lower() == self.subject.lower()), None)
        if found is None:
            return "it has no such condition"
        if found.get("status") != self.wanted:
            return f"it is {found.get('status')!s:.60}"
        seen = found.get("observedGeneration")
        is_old = isinstance(seen, int) and 0 < seen < obj["metadata"].get("generation", 0)
        return "the condition is about an earlier generation" if is_old else None

    def _of_field(self, obj: Json) -> str | None:
        if (value := _field(obj, self.subject)) is None:
            return "it has no such field"
        if (text := value if isinstance(value, str) else json.dumps(value)) == self.wanted:
            return None
        # Other parts of an object may hold what its readers alone should see.
        return f"it is {text!r:.60}" if self.subject.startswith("status.") else "it has another value"


def read_requirements(text: str) -> tuple[Requirement, ...]:
    """Reads a list with commas or one item a line, or a list as in JSON or YAML. Raises ValueError."""
    items = (item.strip().removeprefix("- ").strip() for item in re.split(r"[,;\r\n]", text.strip("[]")))
    found = tuple(_requirement(re.sub(r"""["']""", "", item).strip()) for item in items if item)
    if not 0 < len(found) <= _MOST:
        raise ValueError(f"it must name 1 to {_MOST} objects")
    return found


def _requirement(item: str) -> Requirement:
    if not (match := _ITEM.fullmatch(item)):
        raise ValueError(f"{item!r:.80} is not an object and a condition or a field")
    resource, subject, wanted = match["resource"].lower(), match["subject"], match["wanted"]
    if resource.rstrip(".") in ("secret", "secrets", "secrets.v1"):
        raise ValueError("a Secret is never read")
    if subject.startswith(_FIELD_ROOTS):
        if not wanted:
            raise ValueError(f"the field {subject!r:.60} needs '=' and a value")
    elif (wanted := (wanted or "True").capitalize()) not in ("True", "False"):
        raise ValueError(f"the condition {subject!r:.60} can be True or False; a field begins with 'status.'")
    return Requirement(resource, match["namespace"], match["name"], subject, wanted)


def _field(value: object, path: str) -> object:
    """A key may itself hold dots, as those of labels do."""
    if not isinstance(value, dict):
        return None
    first, _, rest = path.partition(".")
    return value[path] if path in value else _field(value.get(first), rest) if rest else None
