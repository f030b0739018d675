"""skyhook: labels each node with the Skyhooks and NodeWrights that select it."""

from datetime import timedelta
from functools import lru_cache

from longwatch import Cache, Controller, Right, Watch
from longwatch.controllers.skyhook.activities import announce_counts, label_nodes, match_nodes
from longwatch.controllers.skyhook.rules import NODEWRIGHT, SKYHOOK, Matcher, differ_only_in_our_labels
from longwatch.controllers.skyhook.uninstalling import leftovers
from longwatch.controllers.skyhook.workflow import SkyhookWorkflow
from longwatch.kube import EVENT, NODE, Json, labels_of

_ALL = "all"
_FIELDS = ["metadata.resourceVersion", "spec.nodeSelectors"]


class _Snapshot:
    """One kind's objects. The cache makes a new snapshot when they change, so its identity is a cache key."""

    def __init__(self, objects: list[Json]) -> None:
        self.objects = objects


@lru_cache(maxsize=1)
def _joined(skyhooks: _Snapshot, nodewrights: _Snapshot) -> Matcher:
    return Matcher(skyhooks.objects, nodewrights.objects)


def _matcher(cache: Cache) -> Matcher:
    return _joined(cache.index(SKYHOOK, _Snapshot), cache.index(NODEWRIGHT, _Snapshot))


def _if_relabelled(node: Json, cache: Cache) -> list[str]:
    """Wake the key if the node's labels matter. `node` is its old or new state, and the cache has the new.

    A change to our labels alone counts only if it leaves them wrong, so our own writes wake nothing.
    """
    matcher, latest = _matcher(cache), cache.get(NODE, node["metadata"]["name"])
    if latest is None:
        wakes = matcher.concerns(labels_of(node))
    elif differ_only_in_our_labels(node, latest):
        wakes = bool(matcher.patch(labels_of(latest)))
    else:
        wakes = matcher.concerns(labels_of(node)) or matcher.concerns(labels_of(latest))
    return [_ALL] if wakes else []


def _if_selected(node: Json, cache: Cache) -> list[str]:
    latest = cache.get(NODE, node["metadata"]["name"])
    return [_ALL] if latest and _matcher(cache).concerns(labels_of(latest)) else []


skyhook = Controller(
    "skyhook",
    sentinel=_ALL,
    watches=[
        Watch(SKYHOOK, alternative=NODEWRIGHT, fields=_FIELDS),
        Watch(NODEWRIGHT, alternative=SKYHOOK, fields=_FIELDS),
        Watch(NODE, fields=["metadata.labels"], keys=_if_relabelled),
        # A node that arrives with the right labels needs no write, but it changes the counts.
        Watch(NODE, fields=[], keys=_if_selected),
    ],
    workflow=SkyhookWorkflow,
    steps=[match_nodes, label_nodes, announce_counts],
    rights=[
        Right(SKYHOOK, "list"),
        Right(NODEWRIGHT, "list"),
        Right(NODE, "list patch"),
        Right(EVENT, "create patch"),
    ],
    wait_first=True,
    resync=timedelta(minutes=10),
    leftovers=leftovers,
)
