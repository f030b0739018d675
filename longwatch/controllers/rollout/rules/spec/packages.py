"""A rollout object's spec, with the checks that NVIDIA's operator leaves to its webhook."""

import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from fnmatch import fnmatchcase
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PlainSerializer

from longwatch.controllers.rollout.rules.spec.versions import version_order
from longwatch.kube import InvalidSelector, Json, Model, Selector, parse_duration, parse_quantity

Duration = Annotated[
    timedelta,
    BeforeValidator(lambda given: given if isinstance(given, timedelta) else parse_duration(given)),
    PlainSerializer(lambda span: f"{span.total_seconds():f}s"),
]
InterruptType = Literal["reboot", "restartAllServices", "service", "noop"]
HOST_VOLUME = "root-mount"

_LONGEST_NAME = 50
_PACKAGE_NAME = re.compile(r"[a-z][-a-z0-9]{0,41}[a-z]")
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_FILE_NAME = re.compile(r"(?!\.$|\.\.)[-A-Za-z0-9_.]{1,253}")
# A colon before the last slash belongs to the registry's port.
TAG_OR_DIGEST = re.compile(r"(:[^/:@]*)?(@.*)?$")


class Interrupt(Model):
    type: InterruptType
    services: tuple[str, ...] = ()


class Resources(Model):
    cpu_request: int | str | None = None
    cpu_limit: int | str | None = None
    memory_request: int | str | None = None
    memory_limit: int | str | None = None


class Uninstall(Model):
    enabled: bool = False
    apply: bool = False


class Package(Model):
    name: str = ""
    version: str
    image: str
    container_sha: str = Field("", alias="containerSHA")
    depends_on: dict[str, str] = Field(default_factory=dict)
    config_map: dict[str, str] = Field(default_factory=dict)
    config_interrupts: dict[str, Interrupt] = Field(default_factory=dict)
    interrupt: Interrupt | None = None
    env: tuple[Json, ...] = ()
    agent_image_override: str = ""
    resources: Resources = Resources()
    graceful_shutdown: Duration | None = None
    stage_timeout: Duration | None = None
    uninstall: Uninstall = Uninstall()

    @property
    def key(self) -> str:
        """The key of its entry in a node's state."""
        return f"{self.name}|{self.version}"

    @property
    def title(self) -> str:
        return f"{self.name}:{self.version}"


class Budget(Model):
    count: int | None = Field(None, ge=0)
    percent: int | None = Field(None, ge=0, le=100)


class DrainConfig(Model):
    disable_eviction: bool = False
    force: bool = True
    delete_empty_dir_data: bool = True
    ignore_daemon_sets: bool = True
    grace_period: Duration | None = None
    timeout: Duration | None = None


class PolicyOptions(Model):
    reset_batch_state_on_completion: bool | None = None


class Placement(Model):
    """The fields that affect other objects. They are read even if the rest of the spec is invalid."""

    node_selectors: Json = Field(default_factory=dict)
    priority: int = 200
    sequencing: Literal["node", "all"] = "node"
    runtime_required: bool = False


class Spec(Placement):
    packages: dict[str, Package] = Field(default_factory=dict)
    interruption_budget: Budget = Budget()
    serial: bool = False
    pod_non_interrupt_labels: Json = Field(default_factory=dict)
    drain_config: DrainConfig = DrainConfig()
    additional_tolerations: tuple[Json, ...] = ()
    auto_taint_new_nodes: bool = False
    runtime_required_cordon_after: bool = False
    deployment_policy: str = ""
    deployment_policy_options: PolicyOptions = PolicyOptions()

    @property
    def has_budget(self) -> bool:
        return bool(self.deployment_policy) or self.interruption_budget != Budget()


def mistakes(name: str, spec: Spec) -> Iterator[str]:
    if len(name) > _LONGEST_NAME:
        yield f"the name is over {_LONGEST_NAME} characters, which is too long for a node annotation's key"
    budget = spec.interruption_budget
    if budget.count is not None and budget.percent is not None:
        yield "interruptionBudget takes count or percent, not both"
    if spec.deployment_policy and budget != Budget():
        yield "deploymentPolicy and interruptionBudget cannot both be set"
    yield from selector_mistakes("nodeSelectors", spec.node_selectors)
    yield from selector_mistakes("podNonInterruptLabels", spec.pod_non_interrupt_labels)
    for key, package in spec.packages.items():
        yield from (f"package {key!r:.60}: {mistake}" for mistake in _package_mistakes(key, package))


def selector_mistakes(field: str, selector: Json) -> Iterator[str]:
    try:
        Selector.parse(selector)
    except InvalidSelector as error:
        yield f"{field}: {error}"


def dependency_mistakes(packages: Mapping[str, Package]) -> Iterator[str]:
    for name, package in packages.items():
        for needed, version in package.depends_on.items():
            if needed not in packages or packages[needed].version != version:
                yield f"package {name} depends on {needed!r:.60} at {version!r:.60}, which is not in the spec"
    try:
        TopologicalSorter({name: package.depends_on for name, package in packages.items()}).prepare()
    except CycleError as error:
        yield f"dependsOn has a cycle: {' -> '.join(reversed(error.args[1]))}"


def _package_mistakes(key: str, package: Package) -> Iterator[str]:
    if not _PACKAGE_NAME.fullmatch(key):
        yield "a name is 2 to 43 lower-case letters, digits and hyphens, with a letter at each end"
    elif key == HOST_VOLUME:
        yield "that name is taken by a volume of the stages' pods"
    elif version_order(package.version) is None:
        yield f"version {package.version!r:.60} is not a semantic version such as 1.2.3"
    elif not _LABEL_VALUE.fullmatch(f"{key}-{package.version}"):
        yield f"name and version {package.version!r:.70} are too long for a label value, or hold a '+'"
    if package.name != key:
        yield f"its name field says {package.name!r:.60}, which differs from its key"
    if not re.fullmatch(r"\S+", package.image) or TAG_OR_DIGEST.sub("", package.image) != package.image:
        yield "image must have no tag, digest or white space; use version or containerSHA"
    for file in package.config_map:
        if not _FILE_NAME.fullmatch(file):
            yield f"configMap key {file!r:.60} must be a file name of letters, digits, '-', '_' and '.'"
    for pattern in package.config_interrupts:
        if not any(fnmatchcase(file, pattern) for file in package.config_map):
            yield f"configInterrupts key {pattern!r:.60} matches no key of configMap"
    if not all(isinstance(variable.get("name"), str) and variable["name"] for variable in package.env):
        yield "each item of env needs a name"
    if package.uninstall.apply and not package.uninstall.enabled:
        yield "uninstall.apply needs uninstall.enabled"
    yield from _resource_mistakes(package.resources)


def _resource_mistakes(resources: Resources) -> Iterator[str]:
    given = [value for _, value in resources if value is not None]
    if not given:
        return
    if len(given) < 4:
        yield "resources needs all of cpuRequest, cpuLimit, memoryRequest and memoryLimit, or none"
        return
    try:
        cpu_request, cpu_limit, memory_request, memory_limit = map(parse_quantity, given)
    except ValueError as error:
        yield f"resources: {error}"
        return
    for what, request, limit in (("cpu", cpu_request, cpu_limit), ("memory", memory_request, memory_limit)):
        if not 0 < request <= limit:
            yield f"resources: {what}Request must be positive, and {what}Limit not below its request"
