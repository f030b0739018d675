"""A Deployment of two pods under a PodDisruptionBudget, and what a drain owes it."""

from contextlib import asynccontextmanager

from longwatch.kube import DEPLOYMENT, POD, is_condition_true, is_terminating, labels_of
from tests.controllers.rollout.history import moment

_LABELS = {"app": "guarded"}


@asynccontextmanager
async def guarded_workload(fleet):
    """Checks afterwards that one pod was always ready, and that none was on a node at its interrupt."""
    selector = {"matchLabels": _LABELS}
    spread = {"topologyKey": "kubernetes.io/hostname", "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
    pod = {
        "containers": [{"name": "main", "image": "example.invalid/web"}],
        "topologySpreadConstraints": [spread | {"labelSelector": selector}],
    }
    spec = {"replicas": 2, "selector": selector, "template": {"metadata": {"labels": _LABELS}, "spec": pod}}
    await fleet.kube.create(
        DEPLOYMENT, {"metadata": {"name": "guarded", "namespace": fleet.apps}, "spec": spec}
    )
    await fleet.until(lambda: _hosts(_ready(fleet)) == fleet.names)
    await fleet.protect("guarded")
    began = await fleet.now()

    yield

    await fleet.until(lambda: len(_ready(fleet)) == 2)
    for when in (moment(pod) for versions in _versions(fleet) for pod in versions):
        assert when < began or _ready(fleet, when), f"no pod was ready at {when}"
    interrupts = [run for run in fleet.history.runs.values() if run.stage == "interrupt"]
    assert interrupts
    for run in interrupts:
        assert run.node not in _hosts(_pods(fleet, run.began)), run


def _versions(fleet):
    return [
        versions
        for (kind, _), versions in fleet.history.versions.items()
        if kind == POD and versions and labels_of(versions[0]).items() >= _LABELS.items()
    ]


def _pods(fleet, when):
    names = [versions[0]["metadata"]["name"] for versions in _versions(fleet) if moment(versions[0]) <= when]
    history = fleet.history
    return [
        history.at(POD, name, when) for name in names if history.deleted.get((POD, name), when + 1) > when
    ]


def _ready(fleet, when=2**63):
    return [pod for pod in _pods(fleet, when) if is_condition_true(pod, "Ready") and not is_terminating(pod)]


def _hosts(pods):
    return sorted(pod["spec"].get("nodeName", "") for pod in pods)
