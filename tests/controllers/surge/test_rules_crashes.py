"""Two keys share a Deployment. Their writes interleave with users' changes, and any pass may stop short."""

import random

import pytest

from longwatch.controllers.surge.rules.marks import HELD_BY, MARKER, ORIGINAL
from tests.controllers.surge.model import EAS, HPA, PDB, Model
from tests.controllers.surge.objects import deployment, hpa, marks

KEYS, TARGETS, ALLOWANCE = ("web", "second"), ("web", "other"), 3


class Story:
    def __init__(self, seed, autoscaled):
        self.random = random.Random(seed)
        scalers = [hpa(1, 10**6)] if autoscaled else []
        self.model = Model(*(deployment(name, 1, ALLOWANCE) for name in TARGETS), *scalers)
        self.model.sees_other_budgets = False
        self.model.add_budget("second")
        # The object whose count a user chooses for each workload, and their latest choice.
        self.kinds = {"web": HPA if autoscaled else "Deployment", "other": "Deployment"}
        self.chosen = dict.fromkeys(TARGETS, 1)
        self.passes, self.copies = {key: iter(()) for key in KEYS}, [{}]
        self.highest, self.rolled_back = 1, False

    def step(self):
        model, key = self.model, self.random.choice(KEYS)
        if self.random.random() < 0.75:
            if not next(self.passes[key], None):
                self.passes[key] = model.writes(model.plan(key))
        else:
            upsets = [self.crash, self.drain, self.drain, self.wait, self.wait, self.rescale, self.roll_back]
            self.random.choice([*upsets, self.opt, self.remove, self.reselect])(key)
        if self.kinds["web"] == HPA:
            self.autoscale()
        for name, kind in self.kinds.items():
            assert self.chosen[name] <= model.count(kind, name) <= self.chosen[name] + ALLOWANCE
        self.highest = max(self.highest, model.count(self.kinds["web"]) - self.chosen["web"] + 1)

    def autoscale(self):
        """An idle workload's HPA keeps it at the floor."""
        if self.model.count() != self.model.count(HPA):
            self.model.patch("Deployment", {"spec": {"replicas": self.model.count(HPA)}})

    def crash(self, key):
        self.passes[key] = iter(())
        if self.random.random() < 0.3:
            self.model.clocks.pop(key, None)

    def drain(self, key):
        self.model.displace(self.random.choice([0, 0, 1, 2, 5]), key)

    def wait(self, key):
        self.model.now += 61

    def rescale(self, key):
        name = self.random.choice(TARGETS)
        # Never the surged count itself, which would be no change for anyone to see.
        self.chosen[name] += 10
        field = "minReplicas" if self.kinds[name] == HPA else "replicas"
        self.model.patch(self.kinds[name], {"spec": {field: self.chosen[name]}}, name)

    def roll_back(self, key):
        self.rolled_back = True
        self.copies.append(self.model.get()["metadata"].get("annotations", {}))
        restored = dict.fromkeys((MARKER, ORIGINAL, HELD_BY)) | self.random.choice(self.copies)
        self.model.patch("Deployment", {"metadata": {"annotations": restored}})

    def opt(self, key):
        self.model.opt(self.random.choice(["true", "true", "true", "false", "maybe", None]))

    def remove(self, key):
        model, kind = self.model, self.random.choice([PDB, EAS])
        if not model.get(PDB, key):
            model.add_budget(key, 1)
        elif model.get(kind, key):
            model.delete(kind, key)
            if self.random.random() < 0.5:
                model.objects.pop((kind, key), None)  # Someone has removed the finalizer.

    def reselect(self, key):
        if self.model.get(PDB, key):
            selector = {"matchLabels": {"app": self.random.choice(TARGETS)}}
            self.model.patch(PDB, {"spec": {"selector": selector}}, key)
            self.drain(key)


@pytest.mark.parametrize("seeds", [20, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("autoscaled", [False, True])
def test_no_surge_is_ever_doubled_or_stranded_and_users_keep_their_numbers(autoscaled, seeds):
    stories = [Story(seed, autoscaled) for seed in range(seeds)]
    for seed, story in enumerate(stories):
        print("seed", seed)
        for _ in range(story.random.randrange(10, 150)):
            story.step()
        model = story.model
        for key in KEYS * 2:
            model.finish(key)
        assert {name: model.count(kind, name) for name, kind in story.kinds.items()} == story.chosen
        left = {mark for obj in model.objects.values() for mark in marks(obj)}
        # A rollback can put dead annotations on a Deployment that nothing targets any more.
        assert left <= ({MARKER, ORIGINAL, HELD_BY} if story.rolled_back else set())
        assert not any(obj["metadata"].get("deletionTimestamp") for obj in model.objects.values())
        assert not any(obj["metadata"].get("finalizers") for obj in model.objects.values())
        assert model.counted.count("began") == model.counted.count("ended")
        assert [model.settle(key).again for key in KEYS] == [None, None]
    assert sum(story.highest > 1 for story in stories) > seeds * 0.6
