"""Run time: which of eager's nodes would have freed their saved tensors, where several stages stand for them."""

from __future__ import annotations

from typing import Any

from framejit.torch_internals.autograd_state import current_backward_pass


class Ledger:
    """Notes which nodes of one call of one stage are spent. A backward pass may reach one through several stages."""

    def __init__(self, nodes: frozenset[Any]) -> None:
        self.nodes = nodes
        self._freed_by: dict[Any, int] = {}

    def has_freed(self, nodes: frozenset[Any]) -> bool:
        now = current_backward_pass()
        return any(self._freed_by.get(node, now) != now for node in nodes)

    def note_freed(self, nodes: frozenset[Any]) -> None:
        self._freed_by.update(dict.fromkeys(nodes & self.nodes, current_backward_pass()))
