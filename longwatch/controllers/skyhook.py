"""skyhook: labels each node with the Skyhooks that select it."""

from datetime import timedelta

from longwatch import Cache, Controller, Right, Watch
from longwatch.activities.skyhook import announce_counts, label_nodes, match_nodes
from longwatch.kube import EVENT, NODE, Json, labels_of
from longwatch.rules.skyhook import SKYHOOK, Matcher, differ_only_in_our_labels
from longwatch.workflows.skyhook import SkyhookWorkflow

_ALL = "all"


def _if_relabelled(node: Json, cache: Cache) -> list[str]:
    """`node` is the old or the new state, and the cache has the new one.

    A change to our labels alone counts only if it leaves them wrong, so our own writes wake nothing.
    """
    matcher, latest = cache.index(SKYHOOK, Matcher), cache.get(NODE, node["metadata"]["name"])
    if latest is None:
        wakes = matcher.concerns(labels_of(node))
    elif differ_only_in_our_labels(node, latest):
        wakes = bool(matcher.patch(labels_of(latest)))
    else:
        wakes = matcher.concerns(labels_of(node)) or matcher.concerns(labels_of(latest))
    return [_ALL] if wakes else []


def _if_selected(node: Json, cache: Cache) -> list[str]:
    latest = cache.get(NODE, node["metadata"]["name"])
    return [_ALL] if latest and cache.index(SKYHOOK, Matcher).concerns(labels_of(latest)) else []


skyhook = Controller(
    "skyhook",
    sentinel=_ALL,
    watches=[
        Watch(SKYHOOK, fields=["metadata.resourceVersion", "spec.nodeSelectors"]),
        Watch(NODE, fields=["metadata.labels"], keys=_if_relabelled),
        # A node that arrives with the right labels needs no write, but it changes the counts.
        Watch(NODE, fields=[], keys=_if_selected),
    ],
    workflow=SkyhookWorkflow,
    steps=[match_nodes, label_nodes, announce_counts],
    rights=[Right(SKYHOOK, "list"), Right(NODE, "list patch"), Right(EVENT, "create patch")],
    wait_first=True,
    resync=timedelta(minutes=10),
)
