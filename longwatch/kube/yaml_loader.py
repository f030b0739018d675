"""The loader for all YAML that users supply."""

from typing import Any

import yaml
from yaml.composer import Composer

# Sizes are in characters. Aliases may repeat 4 MiB of text, or about 400,000 values as kubectl allows.
_MOST_REPEATED = 4 * 2**20
_SIZE_OF_A_NODE = 10


class Excessive(yaml.YAMLError):
    """The YAML would take too much time or memory to use. The text quotes none of it."""


class Loader(Composer, yaml.CSafeLoader):
    """A safe loader that also refuses excessive aliasing and nesting.

    It parses with libyaml, from which kubectl's parser was ported, so both accept a tab in the same places.
    The composer is Python's, because the C one cannot count aliases, and crashes on deep nesting.
    """

    def __init__(self, content: bytes | str) -> None:
        yaml.CSafeLoader.__init__(self, content)
        Composer.__init__(self)
        self._size = self._repeated = 0
        self._anchored_sizes: dict[yaml.Node, int] = {}

    def compose_document(self) -> yaml.Node | None:
        try:
            return super().compose_document()
        except RecursionError:
            raise Excessive("it is nested too deeply") from None

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event: Any = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            self._count_alias(node, event)
            return node
        # YAML lets an anchor be defined again, which PyYAML would refuse.
        self.anchors.pop(event.anchor, None)
        size_before = self._size
        node = super().compose_node(parent, index)
        self._size += _SIZE_OF_A_NODE + len(getattr(event, "value", ""))
        if event.anchor:
            self._anchored_sizes[node] = self._size - size_before
        return node

    def _count_alias(self, node: yaml.Node, alias: Any) -> None:
        # A node has no size yet if the alias is inside it, and so would repeat it for ever.
        size = self._anchored_sizes.get(node)
        if size is None or self._repeated + size > _MOST_REPEATED:
            raise Excessive(f"it contains excessive aliasing at line {alias.start_mark.line + 1}")
        self._size += size
        self._repeated += size
