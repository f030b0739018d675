"""Which Skyhooks select a node, and the labels that say so.

NodeWright is the newer name of the same kind. "Skyhook" in this package means either.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

from longwatch.kube import InvalidSelector, Json, Kind, Selector, by_name, is_terminating, labels_of

SKYHOOK = Kind("skyhook.nvidia.com/v1alpha1", "Skyhook", "skyhooks", namespaced=False)
NODEWRIGHT = Kind("nodewright.nvidia.com/v1alpha1", "NodeWright", "nodewrights", namespaced=False)
KINDS = {kind.name: kind for kind in (SKYHOOK, NODEWRIGHT)}
PREFIX = "skyhook.longwatch/"
IGNORE, NODEWRIGHT_IGNORE = "skyhook.nvidia.com/ignore", "nodewright.nvidia.com/ignore"
SELECTED, IGNORED = "selected", "ignored"
# This many tallies fit in a workflow's details, even under the longest names.
MOST_TALLIED = 150

_IGNORE_LABELS = {SKYHOOK.name: IGNORE, NODEWRIGHT.name: NODEWRIGHT_IGNORE}
_LONGEST_LABEL_NAME = 63
_HASH_LENGTH = 16
_NODE_SHAPES_REMEMBERED = 1024

Labels = Mapping[str, str]


@dataclass(frozen=True)
class Count:
    """The nodes that one Skyhook selects."""

    name: str
    uid: str
    selected: int = 0
    ignored: int = 0
    kind: str = SKYHOOK.name


@dataclass(frozen=True)
class SkyhookPlan:
    """`relabel` names nodes whose labels are out of date, and `more` says that another batch follows."""

    nodes: int = 0
    skyhooks: int = 0
    counts: list[Count] = field(default_factory=list)
    relabel: list[str] = field(default_factory=list)
    more: bool = False


@dataclass(frozen=True)
class Changes:
    """By Skyhook: how many of its labels were set, and how many removed."""

    labelled: dict[str, int] = field(default_factory=dict)
    unlabelled: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Tally:
    """A Skyhook's entry in `status`: its nodes, its latest change, and whether an Event has reported that."""

    selected: int = 0
    ignored: int = 0
    labelled: int = 0
    unlabelled: int = 0
    announced: bool = True
    uid: str = ""


@dataclass(frozen=True)
class Census:
    """What the workflow remembers."""

    nodes: int
    skyhooks: dict[str, Tally]


@dataclass(frozen=True)
class Announcement:
    name: str
    uid: str
    tally: Tally
    kind: str = SKYHOOK.name


def label_for(skyhook: str) -> str:
    """The node label for a Skyhook. Nodes keep these labels, so the format must not change.

    A long name is cut and gets an underscore and a hash. Names have no underscores, so it cannot collide.
    """
    if len(skyhook) > _LONGEST_LABEL_NAME:
        digest = hashlib.sha256(skyhook.encode()).hexdigest()[:_HASH_LENGTH]
        skyhook = f"{skyhook[: _LONGEST_LABEL_NAME - _HASH_LENGTH - 1]}_{digest}"
    return PREFIX + skyhook


def published(labels: Labels) -> dict[str, str]:
    return {key: value for key, value in labels.items() if key.startswith(PREFIX)}


def differ_only_in_our_labels(one: Json, other: Json) -> bool:
    changed = labels_of(one).items() ^ labels_of(other).items()
    return all(key.startswith(PREFIX) for key, _ in changed)


class _Valid(NamedTuple):
    kind: str
    metadata: Json
    selector: Selector


class Matcher:
    """All the Skyhooks that are not being deleted, ready to be matched against many nodes.

    NVIDIA's operator copies each Skyhook to a NodeWright of the same name, and from then on acts only on
    that. So where both kinds have a name, the NodeWright counts.
    """

    def __init__(self, skyhooks: Iterable[Json], nodewrights: Iterable[Json] = ()) -> None:
        self.broken: list[tuple[Json, str]] = []
        self._valid: dict[str, _Valid] = {}
        keys, renamed = set(_IGNORE_LABELS.values()), by_name(nodewrights)
        for name, skyhook in sorted((by_name(skyhooks) | renamed).items()):
            kind = NODEWRIGHT if name in renamed else SKYHOOK
            metadata, selector = skyhook["metadata"], skyhook.get("spec", {}).get("nodeSelectors") or {}
            if is_terminating(skyhook):
                continue
            try:
                self._valid[label_for(name)] = _Valid(kind.name, metadata, Selector.parse(selector))
            except InvalidSelector as error:
                self.broken.append((skyhook, str(error)))
            else:
                keys.update(selector.get("matchLabels") or ())
                keys.update(term["key"] for term in selector.get("matchExpressions") or ())
        self._held = {label_for(skyhook["metadata"]["name"]) for skyhook, _ in self.broken}
        # Selectors see only these keys. A node's values for them are its shape, which is matched only once.
        self._keys = [key for key in keys if not key.startswith(PREFIX)]
        self._wanted = lru_cache(_NODE_SHAPES_REMEMBERED)(self._match)

    def __len__(self) -> int:
        return len(self._valid) + len(self.broken)

    def concerns(self, labels: Labels) -> bool:
        """Whether some Skyhook selects the node, used to, or has an invalid selector and so might."""
        return bool(self.broken or self._wanted(self._shape(labels)) or published(labels))

    def patch(self, labels: Labels) -> dict[str, str | None]:
        """The labels to set, with None for those to remove. Empty if the node is up to date."""
        wanted, present = self._wanted(self._shape(labels)), published(labels)
        if wanted == present:
            return {}
        removed = dict.fromkeys(present.keys() - wanted.keys() - self._held)
        return removed | {key: value for key, value in wanted.items() if present.get(key) != value}

    def counts(self, nodes: Iterable[Labels]) -> list[Count]:
        totals: dict[str, Counter[str]] = {SELECTED: Counter(), IGNORED: Counter()}
        for shape, alike in Counter(map(self._shape, nodes)).items():
            for label, value in self._wanted(shape).items():
                totals[value][label] += alike
        return [
            Count(metadata["name"], metadata["uid"], totals[SELECTED][label], totals[IGNORED][label], kind)
            for label, (kind, metadata, _) in self._tallied()
        ]

    def changes(self, patches: Iterable[Mapping[str, str | None]]) -> Changes:
        made = Counter((label, bool(value)) for patch in patches for label, value in patch.items())
        names = {label: each.metadata["name"] for label, each in self._tallied()}
        return Changes(
            labelled={name: made[label, True] for label, name in names.items() if made[label, True]},
            unlabelled={name: made[label, False] for label, name in names.items() if made[label, False]},
        )

    def _tallied(self) -> list[tuple[str, _Valid]]:
        return list(self._valid.items())[:MOST_TALLIED]

    def _shape(self, labels: Labels) -> tuple[str | None, ...]:
        return tuple(map(labels.get, self._keys))

    def _match(self, shape: tuple[str | None, ...]) -> Labels:
        labels = {key: value for key, value in zip(self._keys, shape, strict=True) if value is not None}
        return {
            label: IGNORED if labels.get(_IGNORE_LABELS[kind]) == "true" else SELECTED
            for label, (kind, _, selector) in self._valid.items()
            if selector.matches(labels)
        }


def tallies(before: Mapping[str, Tally] | None, counts: list[Count], changes: Changes) -> dict[str, Tally]:
    """Each Skyhook's new tally. Label changes add up until an Event has reported them.

    A new workflow has no `before`. It then reports only the Skyhooks whose labels it changed.
    """
    after = {}
    for count in counts:
        nodes = count.selected, count.ignored
        labelled, unlabelled = changes.labelled.get(count.name, 0), changes.unlabelled.get(count.name, 0)
        last = Tally(*nodes) if before is None else before.get(count.name)
        if last and last.uid not in ("", count.uid):
            last = None  # Another Skyhook had this name.
        if last and nodes == (last.selected, last.ignored) and not labelled and not unlabelled:
            after[count.name] = replace(last, uid=count.uid)
            continue
        if last and not last.announced:
            labelled, unlabelled = labelled + last.labelled, unlabelled + last.unlabelled
        after[count.name] = Tally(*nodes, labelled, unlabelled, announced=False, uid=count.uid)
    return after


def event_note(tally: Tally) -> str:
    return (
        f"nodes: {tally.selected} selected, {tally.ignored} ignored; "
        f"labels: {tally.labelled} set, {tally.unlabelled} removed"
    )
