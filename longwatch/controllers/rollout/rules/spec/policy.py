"""Budgets and DeploymentPolicies, which both come down to compartments of nodes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from longwatch.controllers.rollout.rules.spec.kinds import name_of
from longwatch.controllers.rollout.rules.spec.objects import SPEC_INVALID, Problem, Rollout
from longwatch.controllers.rollout.rules.spec.packages import Budget, selector_mistakes
from longwatch.kube import Json, Model, Selector, Unreadable, labels_of, parse

DEFAULT = "__default__"
POLICY_NOT_FOUND = "DeploymentPolicyNotFound"
StrategyKind = Literal["fixed", "linear", "exponential"]
_SAFEST_FIRST = ("fixed", "linear", "exponential", None)


class Strategy(Model):
    """The defaults are those that NVIDIA's webhook fills in."""

    initial_batch: int = Field(1, ge=1)
    batch_threshold: int = Field(100, ge=1, le=100)
    failure_threshold: int | None = Field(None, ge=1)
    safety_limit: int = Field(50, ge=1, le=100)
    delta: int = Field(1, ge=1)
    growth_factor: int = Field(2, ge=2)


class Section(Model):
    """A policy's `default`, or one of its `compartments`."""

    name: str = DEFAULT
    selector: Json = Field(default_factory=dict)
    budget: Budget = Budget()
    strategy: dict[StrategyKind, Strategy] | None = None

    @property
    def kind(self) -> StrategyKind | None:
        return next(iter(self.strategy or ()), None)


class Policy(Model):
    default: Section
    compartments: tuple[Section, ...] = ()
    reset_batch_state_on_completion: bool = True


class _Object(Model):
    spec: Policy


@dataclass(frozen=True)
class Compartment:
    name: str
    nodes: list[str]
    ceiling: int
    kind: StrategyKind | None
    strategy: Strategy | None


def find_policy(rollout: Rollout, policies: Mapping[str, Json]) -> Policy | Problem | None:
    """The object's policy, why it cannot be used, or None if the object names none."""
    if not (name := rollout.spec.deployment_policy):
        return None
    if name not in policies:
        return Problem(POLICY_NOT_FOUND, f'DeploymentPolicy "{name}" not found')
    try:
        policy = parse(_Object, policies[name]).spec
    except Unreadable as error:
        return Problem(SPEC_INVALID, str(error))
    if found := list(_mistakes(policy)):
        return Problem(SPEC_INVALID, f"DeploymentPolicy {name}: {'; '.join(found[:5])}")
    return policy


def _mistakes(policy: Policy) -> Iterator[str]:
    if policy.default.strategy is None:
        yield "default needs a strategy"
    for section in (policy.default, *policy.compartments):
        where = "default" if section is policy.default else f"compartment {section.name!r:.60}"
        if (section.budget.count is None) == (section.budget.percent is None):
            yield f"the budget of {where} needs exactly one of count and percent"
        if section.strategy is not None and len(section.strategy) != 1:
            yield f"the strategy of {where} needs exactly one of fixed, linear and exponential"
    names = [DEFAULT, "", *(section.name for section in policy.compartments)]
    if len(set(names)) < len(names):
        yield f"each compartment needs a name of its own, other than {DEFAULT}"
    invalid = [
        mistake
        for section in policy.compartments
        for mistake in selector_mistakes(
            f"the selector of compartment {section.name!r:.60}", section.selector
        )
    ]
    yield from invalid
    if not invalid and len({Selector.parse(s.selector) for s in policy.compartments}) < len(
        policy.compartments
    ):
        yield "two compartments have the same selector"


def ceiling(budget: Budget, nodes: int) -> int:
    if budget.count is not None:
        return budget.count
    return max(1, nodes * (100 if budget.percent is None else budget.percent) // 100) if nodes else 0


def by_budget(budget: Budget, nodes: Sequence[Json]) -> list[Compartment]:
    most = ceiling(budget, len(nodes))
    strategy = Strategy(initial_batch=max(1, most))
    return [Compartment(DEFAULT, [name_of(node) for node in nodes], most, "fixed", strategy)]


def by_policy(policy: Policy, nodes: Sequence[Json]) -> list[Compartment]:
    """A node that matches several compartments goes to the most cautious one."""
    matches: dict[str, set[str]] = {}
    for section in policy.compartments:
        selector = Selector.parse(section.selector)
        matches[section.name] = {name_of(node) for node in nodes if selector.matches(labels_of(node))}

    def caution(section: Section) -> tuple[int, int, str]:
        return (
            _SAFEST_FIRST.index(section.kind),
            ceiling(section.budget, len(matches[section.name])),
            section.name,
        )

    left, compartments = [name_of(node) for node in nodes], []
    for section in sorted(policy.compartments, key=caution):
        compartments.append(
            _compartment(section.name, section, [n for n in left if n in matches[section.name]])
        )
        left = [name for name in left if name not in matches[section.name]]
    return [*compartments, _compartment(DEFAULT, policy.default, left)]


def _compartment(name: str, section: Section, nodes: list[str]) -> Compartment:
    strategy = next(iter((section.strategy or {}).values()), None)
    return Compartment(name, nodes, ceiling(section.budget, len(nodes)), section.kind, strategy)
