"""Which cordons and taints displace which pods, for both cordon and surge."""

import pytest
from pydantic import ValidationError

from longwatch.controllers.eviction import DrainSettings, is_displaced

KARPENTER, AUTOSCALER = "karpenter.sh/disrupted", "ToBeDeletedByClusterAutoscaler"
EVERYTHING = {"operator": "Exists"}


def displaced(key, effect="NoSchedule", toleration=None, cordoned=False):
    node = {"spec": {"unschedulable": cordoned, "taints": [{"key": key, "effect": effect}]}}
    pod = {"metadata": {}, "spec": {"tolerations": [toleration] if toleration else []}}
    return is_displaced(pod, node, DrainSettings(cordon_taints="example.com/drain"))


@pytest.mark.parametrize("key", [KARPENTER, "karpenter.sh/disruption", AUTOSCALER, "example.com/drain"])
def test_a_drain_taint_counts_if_it_keeps_new_pods_away(key):
    effects = ("NoSchedule", "NoExecute", "PreferNoSchedule")
    assert [displaced(key, effect) for effect in effects] == [True, True, False]


@pytest.mark.parametrize("key", ["DeletionCandidateOfClusterAutoscaler", "nvidia.com/gpu"])
def test_other_taints_do_not_count(key):
    assert not displaced(key)


@pytest.mark.parametrize(
    ("toleration", "spared"),
    [
        (EVERYTHING, True),
        ({"key": KARPENTER}, True),
        ({"key": KARPENTER, "operator": "Exists", "effect": "NoSchedule"}, True),
        ({"key": KARPENTER, "operator": "Exists", "effect": "NoExecute"}, False),
        ({"key": KARPENTER, "value": "other"}, False),
        ({"key": "other", "operator": "Exists"}, False),
    ],
)
def test_karpenter_spares_the_pods_that_tolerate_its_taint(toleration, spared):
    assert displaced(KARPENTER, toleration=toleration) != spared


def test_no_other_drain_spares_them():
    assert displaced(AUTOSCALER, toleration=EVERYTHING)
    assert displaced(KARPENTER, toleration=EVERYTHING, cordoned=True)


@pytest.mark.parametrize("text", ["a=b", "a:NoSchedule", "a b"])
def test_the_setting_takes_only_keys(text):
    with pytest.raises(ValidationError, match="not a taint's key"):
        DrainSettings(cordon_taints=text)
