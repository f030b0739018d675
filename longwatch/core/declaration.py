"""What a controller is: its watches, its pass and the rights it needs."""

import inspect
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import timedelta
from importlib.util import find_spec
from typing import Any, Self

from longwatch.core.cache import Cache
from longwatch.core.context import Context
from longwatch.core.fields import field_tree
from longwatch.core.keys import InvalidKey, KeyedBy, KeyOutOfScope, check_key, is_in_scope
from longwatch.core.outcomes import Outcome
from longwatch.core.settings import Settings
from longwatch.core.step_types import Step, steps_named_by
from longwatch.kube import NAMESPACE, Json, Kind, Kube

_VERBS = ("get", "list", "watch", "create", "update", "patch", "delete")


class KeyWorkflowBase:
    """Lets a declaration refer to `KeyWorkflow`, which is defined in a higher layer."""


class OperationBase:
    """Lets a declaration refer to `Operation`, which is defined in a higher layer."""


@dataclass(frozen=True)
class Watch:
    """A kind that wakes a controller.

    An update wakes the keys of both the old and the new object. With neither `keys` nor `owner`, an object
    wakes its own key (or the controller's sentinel).

    Attributes:
        fields: The paths that matter, such as `spec.replicas` or `metadata.labels[example.com/*]`. A path
            through a list applies to each item, as does `[*]`. Pick items with `[0]`, `[-1]`, `[port=80]` or
            `[type=Ready]`. A change to any other field wakes nothing. Name, namespace, uid and deletion
            timestamp are always kept.
            By default every change counts, and labels and owner references are kept as well.
        keys: Maps an object, cut down to `fields`, to the keys it wakes. It runs in the watcher for every
            event that counts, so it must be quick and do no I/O.
        owner: Wake the object's controlling owner of this kind instead.
        label_selector: Filters on the server, as in `kubectl get -l`. Leaving the selection is a deletion.
        field_selector: Likewise, as in `kubectl get --field-selector`.
        optional: The controller also works while this kind's CRD is not installed.
        alternative: Another watched kind that can take this one's place, such as a newer version of it. The
            controller is idle only while the cluster serves neither.
        only_if: The name of a boolean setting. While it is false, the kind is neither watched nor cached.
    """

    kind: Kind
    _: KW_ONLY
    fields: Sequence[str] | None = None
    keys: Callable[[Json, Cache], Iterable[str]] | None = None
    owner: Kind | None = None
    label_selector: str | None = None
    field_selector: str | None = None
    optional: bool = False
    alternative: Kind | None = None
    only_if: str | None = None

    def __post_init__(self) -> None:
        if self.keys and self.owner:
            raise ValueError(f"the watch on {self.kind.name} takes `keys` or `owner`, not both")
        if isinstance(self.fields, str):
            raise TypeError(f"`fields` is a list of paths: write fields=[{self.fields!r}]")
        field_tree(self.fields or ())


@dataclass(frozen=True)
class Right:
    """Verbs that a pass uses on a kind, as in `Right(POD, "get list")`. Watches need no `Right`.

    Attributes:
        subresource: Such as `status` or `eviction`.
        namespace: Limits the right to this namespace.
        namespace_setting: Or limits it to the namespace that this field of the controller's settings holds.
        names: Limits the right to the objects with these names. Kubernetes cannot limit `create` that way,
            except on a subresource, and allows `list` only with a field selector on `metadata.name`.
    """

    kind: Kind
    verbs: str
    _: KW_ONLY
    subresource: str | None = None
    namespace: str | None = None
    namespace_setting: str | None = None
    names: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self.verbs.split() or set(self.verbs.split()) - set(_VERBS):
            raise ValueError(f"{self.verbs!r} must be some of these, with spaces between: {' '.join(_VERBS)}")
        if isinstance(self.names, str):
            raise TypeError(f"`names` is a list of names: write names=[{self.names!r}]")
        object.__setattr__(self, "names", tuple(self.names))
        limits = [limit for limit in (self.namespace, self.namespace_setting) if limit is not None]
        if len(limits) > 1 or "" in limits:
            raise ValueError(
                "a Right takes either a `namespace` or a `namespace_setting`, and not an empty one"
            )
        if limits and not self.kind.namespaced:
            raise ValueError(f"a {self.kind.name} has no namespace, so its Right cannot be limited to one")
        if self.names and "create" in self.verbs.split() and not self.subresource:
            raise ValueError("Kubernetes cannot limit `create` to names; give it a Right of its own")


@dataclass(frozen=True)
class Leftover:
    """Something that a controller has left behind, for `longwatch uninstall`.

    Attributes:
        description: One line that names the object and says what `undo` does, or else why it stays.
        undo: Makes the writes, with preconditions. After a `Conflict` or `NotFound` the controller's
            leftovers are listed again. Without it, the description is only shown.
    """

    description: str
    undo: Callable[[], Awaitable[object]] | None = None


@dataclass(frozen=True, eq=False)
class Controller:
    """A controller: what wakes it, and the pass that it runs for each key.

    Give the pass as `reconcile` or as `workflow`.

    Attributes:
        name: Lower-case letters, digits and hyphens. It is part of every workflow id.
        reconcile: The whole pass as one async function. It starts no write from a read that is 30 s old.
        workflow: A `KeyWorkflow` subclass that orders `steps`.
        steps: The async functions that `workflow` and `operations` run. Histories record their names.
            By default, those that the classes name and whose first parameter is annotated as a `Context`.
        first_read: The one of `steps` with which every pass begins, if it takes only a Context. A watcher
            beside a worker then runs it for a new key while the workflow starts, outside any activity.
        operations: The `Operation` subclasses that `workflow` starts with `operate`.
        rights: What the pass reads and writes, for `longwatch rbac`.
        keyed_by: The shape of a key. By default that of the first watch's objects.
        sentinel: The controller's only key. Its workflow runs even while nothing is watched.
        window: The shortest time between the starts of two passes that are caused by wake-ups.
        wait_first: Also wait for the window before the first pass, so that a burst of events causes one.
        resync: Wake every key this often, if that is shorter than the watcher's own period.
        settings: The controller's settings. `configured` changes them.
        requires: Modules that the pass imports, each with the command that installs it.
        leftovers: For `longwatch uninstall`, an async generator that takes the cluster and the settings, and
            yields each `Leftover`. It only reads. It raises `StepFailed` if uninstalling now would do harm.
    """

    name: str
    _: KW_ONLY
    watches: Sequence[Watch]
    reconcile: Callable[[Context], Awaitable[Outcome | None]] | None = None
    workflow: type[KeyWorkflowBase] | None = None
    steps: Sequence[Step] = ()
    first_read: Step | None = None
    operations: Sequence[type[OperationBase]] = ()
    rights: Sequence[Right] = ()
    keyed_by: KeyedBy | None = None
    sentinel: str | None = None
    window: timedelta = timedelta(seconds=1)
    wait_first: bool = False
    resync: timedelta | None = None
    settings: Settings = field(default_factory=Settings)
    requires: Mapping[str, str] = field(default_factory=dict)
    leftovers: Callable[[Kube, Any], AsyncIterator[Leftover]] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.workflow, type) and not self.steps:
            classes = [one for one in (self.workflow, *self.operations) if isinstance(one, type)]
            object.__setattr__(self, "steps", steps_named_by(classes))
        if fault := _first_fault(self):
            raise ValueError(f"controller {self.name!r}: {fault}")
        if self.sentinel is not None:
            check_key(self.sentinel, "name")

    def configured(self, **settings: Any) -> Self:
        """A copy with some settings changed, such as `cordon.configured(cooldown="30s")`."""
        return replace(self, settings=type(self.settings)(**(dict(self.settings) | settings)))


def primary_kind(controller: Controller) -> Kind:
    """The kind of object that the controller's keys name, unless it says otherwise."""
    return controller.watches[0].owner or controller.watches[0].kind


def key_shape(controller: Controller) -> KeyedBy:
    if controller.keyed_by or controller.sentinel:
        return controller.keyed_by or "name"
    kind = primary_kind(controller)
    return "namespace/name" if kind.namespaced else "namespace" if kind == NAMESPACE else "name"


def check_served(controller: Controller, key: str, namespaces: Sequence[str]) -> None:
    shape = key_shape(controller)
    check_key(key, shape)
    if controller.sentinel not in (None, key):
        raise InvalidKey(key, f"the only key of {controller.name} is {controller.sentinel!r}")
    if not is_in_scope(key, shape, namespaces):
        raise KeyOutOfScope(key, f"this instance is limited to the namespaces {', '.join(namespaces)}")


def check_together(controllers: Sequence[Controller]) -> None:
    names = [controller.name for controller in controllers]
    if not names:
        raise ValueError("name at least one controller")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two controllers are named {repeated[0]!r}; give each its own name")
    operations = [each.__name__ for each in {o for one in controllers for o in one.operations}]
    if repeated := [name for name in operations if operations.count(name) > 1]:
        raise ValueError(f"two operations are named {repeated[0]!r}; give each class its own name")


def check_installed(controller: Controller) -> None:
    for module, command in controller.requires.items():
        if not find_spec(module):
            raise ValueError(f"the {controller.name} controller needs {module}; install it with: {command}")


def _first_fault(controller: Controller) -> str | None:
    functions = [controller.reconcile] if controller.reconcile else list(controller.steps)
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", controller.name):
        return "a name is up to 40 lower-case letters, digits and hyphens, beginning with a letter"
    if not controller.watches or not all(isinstance(watch, Watch) for watch in controller.watches):
        return "`watches` needs at least one Watch, as in watches=[Watch(CONFIG_MAP)]"
    named = [*(w.only_if for w in controller.watches), *(r.namespace_setting for r in controller.rights)]
    if unknown := [name for name in named if name and name not in type(controller.settings).model_fields]:
        return f"a Watch or a Right names the setting {unknown[0]!r}, which `settings` does not have"
    if all(watch.only_if for watch in controller.watches):
        return "at least one watch must have no `only_if`"
    if {watch.alternative for watch in controller.watches} - {None, *(w.kind for w in controller.watches)}:
        return "an `alternative` needs a Watch of its own"
    if bool(controller.reconcile) == bool(controller.workflow) or (controller.reconcile and controller.steps):
        return "give either `reconcile`, or `workflow` with its `steps`"
    if controller.workflow and not issubclass(controller.workflow, KeyWorkflowBase):
        return "`workflow` must be a subclass of KeyWorkflow"
    if controller.operations and not controller.workflow:
        return "`operations` need a `workflow` that starts them with operate()"
    if not all(isinstance(each, type) and issubclass(each, OperationBase) for each in controller.operations):
        return "`operations` must be subclasses of Operation"
    for function in functions:
        if not inspect.iscoroutinefunction(function) or not inspect.signature(function).parameters:
            return f"{getattr(function, '__name__', function)} must be an async function that takes a Context"
    if controller.first_read and len(inspect.signature(controller.first_read).parameters) != 1:
        return "`first_read` must be a step that takes only a Context"
    if controller.leftovers and not inspect.isasyncgenfunction(controller.leftovers):
        return "`leftovers` must be an async function that yields each Leftover"
    if len({step.__name__ for step in controller.steps}) < len(controller.steps):
        return "two steps have the same name"
    if controller.window < timedelta() or (
        controller.resync is not None and controller.resync <= timedelta()
    ):
        return "`window` cannot be negative, and `resync` must be positive"
    return None
