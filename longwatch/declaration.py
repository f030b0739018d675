"""What a controller is: its watches, its pass and the rights it needs."""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import timedelta
from importlib.util import find_spec
from typing import Any, Self

from longwatch.activities.context import Context
from longwatch.fields import field_tree
from longwatch.keys import InvalidKey, KeyedBy, KeyOutOfScope, check_key, is_in_scope
from longwatch.kube import NAMESPACE, Json, Kind
from longwatch.outcomes import Outcome
from longwatch.settings import Settings
from longwatch.signatures import Step
from longwatch.watching.store import Cache
from longwatch.workflows.base import KeyWorkflow
from longwatch.workflows.stock import stock_workflow

_VERBS = ("get", "list", "watch", "create", "update", "patch", "delete")


@dataclass(frozen=True)
class Watch:
    """A kind that wakes a controller.

    An update wakes the keys of both the old and the new object. With neither `keys` nor `owner`, an object
    wakes its own key (or the controller's sentinel).

    Attributes:
        fields: The paths that matter, such as `spec.replicas`, `metadata.labels[example.com/team]` or
            `status.conditions[type=Ready].status`. A path through a list applies to each item. A change to
            any other field wakes nothing. Name, namespace, uid and deletion timestamp are always kept.
            By default every change counts, and only labels and owner references are kept besides.
        keys: Maps an object, cut down to `fields`, to the keys it wakes. It runs in the watcher for every
            event that counts, so it must be quick and do no I/O.
        owner: Wake the object's controlling owner of this kind instead.
        label_selector: Filters on the server, as in `kubectl get -l`. Leaving the selection is a deletion.
        field_selector: Likewise, as in `kubectl get --field-selector`.
        optional: The controller also works while this kind's CRD is not installed.
    """

    kind: Kind
    _: KW_ONLY
    fields: Sequence[str] | None = None
    keys: Callable[[Json, Cache], Iterable[str]] | None = None
    owner: Kind | None = None
    label_selector: str | None = None
    field_selector: str | None = None
    optional: bool = False

    def __post_init__(self) -> None:
        if self.keys and self.owner:
            raise ValueError(f"the watch on {self.kind.name} takes `keys` or `owner`, not both")
        if isinstance(self.fields, str):
            raise TypeError(f"`fields` is a list of paths: write fields=[{self.fields!r}]")
        field_tree(self.fields or ())


@dataclass(frozen=True)
class Right:
    """Verbs that a pass uses on a kind, as in `Right(POD, "get list")`. Watches need no `Right`."""

    kind: Kind
    verbs: str
    _: KW_ONLY
    subresource: str | None = None

    def __post_init__(self) -> None:
        if not self.verbs.split() or set(self.verbs.split()) - set(_VERBS):
            raise ValueError(f"{self.verbs!r} must be some of these, with spaces between: {' '.join(_VERBS)}")


@dataclass(frozen=True, eq=False)
class Controller:
    """A controller: what wakes it, and the pass that it runs for each key.

    Give the pass as `reconcile`, or as `workflow` with its `steps`.

    Attributes:
        name: Lower-case letters, digits and hyphens. It is part of every workflow id.
        reconcile: The whole pass as one async function. It starts no write once its last read is 30 s old.
        workflow: A `KeyWorkflow` subclass that orders `steps`.
        steps: The async functions that `workflow` runs. Their names are recorded in histories.
        rights: What the pass reads and writes, for `longwatch rbac`.
        keyed_by: The shape of a key. By default that of the first watch's objects.
        sentinel: The controller's only key. Its workflow runs even while nothing is watched.
        window: The least time between the starts of two passes that wake-ups caused.
        wait_first: Wait out the window before a quiet key's pass too, to gather a burst.
        resync: Wake every key this often, if that is sooner than the watcher's own period.
        settings: The settings in force; see `configured`.
        requires: Modules that the pass imports, each with the command that installs it.
    """

    name: str
    _: KW_ONLY
    watches: Sequence[Watch]
    reconcile: Callable[[Context], Awaitable[Outcome | None]] | None = None
    workflow: type[KeyWorkflow] | None = None
    steps: Sequence[Step] = ()
    rights: Sequence[Right] = ()
    keyed_by: KeyedBy | None = None
    sentinel: str | None = None
    window: timedelta = timedelta(seconds=1)
    wait_first: bool = False
    resync: timedelta | None = None
    settings: Settings = field(default_factory=Settings)
    requires: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if fault := _first_fault(self):
            raise ValueError(f"controller {self.name!r}: {fault}")
        if self.sentinel is not None:
            check_key(self.sentinel, "name")

    def configured(self, **settings: Any) -> Self:
        """A copy with some settings changed, such as `cordon.configured(cooldown="30s")`."""
        return replace(self, settings=type(self.settings)(**(dict(self.settings) | settings)))


def key_shape(controller: Controller) -> KeyedBy:
    if controller.keyed_by or controller.sentinel:
        return controller.keyed_by or "name"
    kind = controller.watches[0].owner or controller.watches[0].kind
    return "namespace/name" if kind.namespaced else "namespace" if kind == NAMESPACE else "name"


def workflow_class(controller: Controller) -> type[KeyWorkflow]:
    return controller.workflow or stock_workflow(controller.name)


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
    if bool(controller.reconcile) == bool(controller.workflow) or (controller.reconcile and controller.steps):
        return "give either `reconcile`, or `workflow` with its `steps`"
    if controller.workflow and not issubclass(controller.workflow, KeyWorkflow):
        return "`workflow` must be a subclass of KeyWorkflow"
    for function in functions:
        if not inspect.iscoroutinefunction(function) or not inspect.signature(function).parameters:
            return f"{getattr(function, '__name__', function)} must be an async function that takes a Context"
    if len({step.__name__ for step in controller.steps}) < len(controller.steps):
        return "two steps have the same name"
    if controller.window < timedelta() or (
        controller.resync is not None and controller.resync <= timedelta()
    ):
        return "`window` cannot be negative, and `resync` must be positive"
    return None
