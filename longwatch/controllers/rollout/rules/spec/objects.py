"""A Skyhook or NodeWright as the other rules see it."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from longwatch.controllers.rollout.rules.spec.kinds import (
    SKYHOOK,
    VANISHED,
    Form,
    NodeKeys,
    name_of,
    revision_of,
)
from longwatch.controllers.rollout.rules.spec.options import Options, read_options
from longwatch.controllers.rollout.rules.spec.packages import (
    TAG_OR_DIGEST,
    Package,
    Placement,
    Spec,
    Uninstall,
    dependency_mistakes,
    mistakes,
)
from longwatch.kube import (
    InvalidSelector,
    Json,
    Model,
    Selector,
    Unreadable,
    annotations_of,
    find_condition,
    is_terminating,
    labels_of,
    parse,
)

SPEC_INVALID, GRAPH_INVALID = "SpecInvalid", "DependencyGraphInvalid"
OPTION_INVALID = "OptionInvalid"
# Set whenever an admitted node has a stage to run, and never removed.
APPLY_PACKAGE = "ApplyPackage"


@dataclass(frozen=True)
class Problem:
    """Why an object can start nothing. `condition` is also the reason of its Event."""

    condition: str
    message: str


@dataclass(frozen=True, eq=False)
class Rollout:
    form: Form
    obj: Json
    spec: Spec
    problem: Problem | None = None
    options: Options = field(default_factory=Options)

    @cached_property
    def name(self) -> str:
        return name_of(self.obj)

    @property
    def uid(self) -> str:
        return str(self.obj["metadata"].get("uid", ""))

    @property
    def generation(self) -> int:
        return int(self.obj["metadata"].get("generation", 1))

    @property
    def revision(self) -> str:
        return revision_of(self.uid, self.generation)

    @property
    def status(self) -> Json:
        return self.obj.get("status") or {}

    @property
    def members(self) -> dict[str, str]:
        """The nodes that were picked and are not complete yet, with the time of picking."""
        return self.status.get("nodePriority") or {}

    @property
    def vanished(self) -> list[str]:
        """The nodes that were deleted during their reboot."""
        return annotations_of(self.obj).get(VANISHED, "").replace(",", " ").split()

    @property
    def is_observed(self) -> bool:
        """Whether a pass has written the status for this generation."""
        return self._generation_of("Ready") == self.generation

    @property
    def has_begun(self) -> bool:
        """Whether this generation has admitted a node, even one that has since been deleted or reset."""
        return self._generation_of(APPLY_PACKAGE) == self.generation

    def _generation_of(self, condition: str) -> int | None:
        return (find_condition(self.status.get("conditions"), condition) or {}).get("observedGeneration")

    @cached_property
    def keys(self) -> NodeKeys:
        return NodeKeys(self.form, self.name)

    @cached_property
    def paused(self) -> bool:
        return annotations_of(self.obj).get(self.form.key("pause")) == "true"

    @cached_property
    def disabled(self) -> bool:
        return annotations_of(self.obj).get(self.form.key("disable")) == "true"

    @property
    def is_held(self) -> bool:
        return self.paused or self.disabled

    @cached_property
    def deleting(self) -> bool:
        return is_terminating(self.obj)

    @cached_property
    def packages(self) -> dict[str, Package]:
        """The packages to work on, in name order. A deletion leaves only those that can be uninstalled."""
        packages = dict(sorted(self.spec.packages.items()))
        if not self.deleting:
            return packages
        removal = {"uninstall": Uninstall(enabled=True, apply=True), "depends_on": {}}
        return {
            name: each.model_copy(update=removal) for name, each in packages.items() if each.uninstall.enabled
        }

    @cached_property
    def known_versions(self) -> dict[str, str]:
        """Each package's version at the time of the last status."""
        titles = (self.status.get("packageList") or "").split(",")
        return {name: version for name, _, version in (title.partition(":") for title in titles if title)}

    @cached_property
    def changed_versions(self) -> set[str]:
        packages = self.spec.packages.items()
        return {
            name for name, each in packages if self.known_versions.get(name, each.version) != each.version
        }

    @cached_property
    def config_updates(self) -> dict[str, list[str]]:
        """The configMap keys that last changed, by package. A new version starts without any."""
        stored = self.status.get("configUpdates") or {}
        kept = self.spec.packages.keys() - self.changed_versions
        return {name: keys for name, keys in stored.items() if name in kept}

    @cached_property
    def _selector(self) -> Selector:
        try:
            return Selector.parse(self.spec.node_selectors)
        except InvalidSelector:
            # The object might be meant for any node, so it holds later objects back on all of them.
            return Selector.parse({})

    def selects(self, node: Json) -> bool:
        return self._selector.matches(labels_of(node))

    def node_order(self, node: str) -> int:
        """The node's position in the whole rollout, from 0. Package scripts can read it."""
        place = (self.members.get(node, ""), node)
        earlier = sum((picked, name) < place for name, picked in self.members.items())
        return int(self.status.get("nodeOrderOffset") or 0) + earlier


class _Object(Model):
    spec: Spec = Spec()


def read_rollout(form: Form, obj: Json) -> Rollout:
    """Never raises: an invalid object comes back with its `problem`."""
    try:
        spec = parse(_Object, obj).spec
    except Unreadable as error:
        placement = Placement()
        with suppress(Unreadable):
            placement = parse(Placement, obj.get("spec") or {})
        return Rollout(form, obj, Spec(**dict(placement)), Problem(SPEC_INVALID, str(error)))
    packages = {key: _completed(form, key, package) for key, package in spec.packages.items()}
    spec = spec.model_copy(update={"packages": packages})
    checks = {SPEC_INVALID: mistakes(name_of(obj), spec), GRAPH_INVALID: dependency_mistakes(packages)}
    for condition, found in checks.items():
        if messages := sorted(found):
            return Rollout(form, obj, spec, Problem(condition, "; ".join(messages[:5])))
    return _with_options(form, obj, spec)


def with_metadata(rollout: Rollout, metadata: Json) -> Rollout:
    """A valid object with newer metadata, and so perhaps other options."""
    return _with_options(rollout.form, rollout.obj | {"metadata": metadata}, rollout.spec)


def _with_options(form: Form, obj: Json, spec: Spec) -> Rollout:
    options, found = read_options(obj)
    if options.pace == "rolling" and spec.deployment_policy:
        found.append("pace cannot be rolling with a deploymentPolicy, whose strategy needs batches")
    if found:
        return Rollout(form, obj, spec, Problem(OPTION_INVALID, "; ".join(sorted(found)[:5])))
    return Rollout(form, obj, spec, options=options)


def _completed(form: Form, key: str, package: Package) -> Package:
    # Only the Skyhook form allows a tag on the image, which it ignores.
    image = TAG_OR_DIGEST.sub("", package.image) if form is SKYHOOK else package.image
    return package.model_copy(update={"name": package.name or key, "image": image})
