"""intent: hands each Intent to a planner as a record, in order and at least once."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from longwatch import Cache, Controller, Right, Watch
from longwatch.controllers.intent.activities import read_intent
from longwatch.controllers.intent.rules.observations import KPI_PROFILE, TARGET_KINDS
from longwatch.controllers.intent.rules.records import INTENT, IntentSettings, split_reference
from longwatch.controllers.intent.workflow import IntentWorkflow
from longwatch.kube import EVENT, POD, Json, Kind, Selector, key_of, labels_of


def _intents_by_reference(intents: list[Json]) -> dict[tuple[str, str], dict[str, set[str]]]:
    """For each kind and namespace: the names that Intents refer to, each with those Intents' keys."""
    index: dict[tuple[str, str], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for obj in intents:
        spec = obj.get("spec", {})
        target = spec.get("targetRef", {})
        references = [(KPI_PROFILE.name, each["measuredBy"]) for each in spec.get("objectives", ())]
        for kind, reference in [*references, (target.get("kind", "Deployment"), target.get("name", ""))]:
            if parts := split_reference(reference, obj["metadata"]["namespace"]):
                index[kind, parts[0]][parts[1]].add(key_of(obj))
    return index


def _intents_that_name(kind: Kind, obj: Json, cache: Cache) -> set[str]:
    named = cache.index(INTENT, _intents_by_reference).get((kind.name, obj["metadata"]["namespace"]), {})
    return named.get(obj["metadata"]["name"], set())


def _intents_for_pod(pod: Json, cache: Cache) -> Iterator[str]:
    namespace = pod["metadata"]["namespace"]
    for kind in TARGET_KINDS.values():
        for name, keys in cache.index(INTENT, _intents_by_reference).get((kind.name, namespace), {}).items():
            target = cache.get(kind, name, namespace)
            if target and Selector.parse(target["spec"]["selector"]).matches(labels_of(pod)):
                yield from keys


_observing = partial(Watch, only_if="intent_observe")

intent = Controller(
    "intent",
    watches=[
        # The generation rises with every change to the spec. The other fields are for the watches below.
        Watch(INTENT, fields=["metadata.generation", "spec.targetRef", "spec.objectives.measuredBy"]),
        _observing(
            KPI_PROFILE,
            fields=["metadata.generation"],
            keys=partial(_intents_that_name, KPI_PROFILE),
            optional=True,
        ),
        *(
            _observing(kind, fields=["spec.selector"], keys=partial(_intents_that_name, kind))
            for kind in TARGET_KINDS.values()
        ),
        _observing(
            POD,
            fields=[
                "metadata.labels",
                "spec.nodeName",
                "spec.containers.resources",
                "status.phase",
                "status.conditions[type=Ready].status",
                "status.containerStatuses.restartCount",
                "status.containerStatuses.state.running.startedAt",
                "status.containerStatuses.state.terminated.finishedAt",
                "status.containerStatuses.lastState.terminated.finishedAt",
            ],
            keys=_intents_for_pod,
        ),
    ],
    workflow=IntentWorkflow,
    steps=[read_intent],
    rights=[
        *(Right(kind, "get") for kind in (INTENT, KPI_PROFILE, *TARGET_KINDS.values())),
        Right(POD, "list"),
        Right(EVENT, "create patch"),
    ],
    settings=IntentSettings(),
)
