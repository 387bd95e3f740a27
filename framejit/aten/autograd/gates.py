"""Edges of autograd's graph that eager makes only if a branch goes one way, such as to the weights of a skipped expert.

Compiled code gives such an edge zeros when the other way was taken. So that nobody gets them, the forward leaves the
edge out: `.grad` stays None, no hook is called, and a result with no other edge does not require gradients.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from framejit.aten.record.values import TapeValue
from framejit.aten.wrapper import Planner

Node = Any  # of autograd
Edge = tuple[Node, int]


@dataclass(eq=False)
class Gate:
    condition: Any  # the value of a tensor, or a symbolic bool
    opens_if: bool


def gates_of(node: Node) -> Mapping[int, Gate]:
    """The gates of a node, by position among its edges."""
    return getattr(node, "gates", {})


def entrances(nodes: Sequence[Node], roots: Iterable[Edge], views: Mapping[Edge, Edge]) -> Mapping[Node, int]:
    """For nodes in running order: the roots and gates, as bits, of which one must be open for eager to have each."""
    found: defaultdict[Node, int] = defaultdict(int)
    if not any(map(gates_of, nodes)):
        return found
    for bit, (node, _) in enumerate(roots := list(roots)):
        found[node] |= 1 << bit
    gates: dict[tuple[Node, bool], int] = {}
    for node in nodes:
        if (own := found[node]) >> len(roots):  # a gate adds nothing if whatever leads to it also leads here
            found[node] &= ~sum(bit for (owner, _), bit in gates.items() if not found[owner] & ~own)
        for position, edge in enumerate(node.next_functions):
            gate, new_bit = gates_of(node).get(position), 1 << len(roots) + len(gates)
            passed = found[node] if gate is None else gates.setdefault((node, gate.opens_if), new_bit)
            found[views.get(edge, edge)[0]] |= passed
    return found


class _Exit(NamedTuple):
    """Its conditions and `behind` are positions among the values that a call has."""

    conditions: Sequence[tuple[int, bool]]  # one of them must hold, if there are any
    edges: int  # as bits: the exit, and those that are always behind it
    behind: int | None  # the same for those that are behind it on this call


class Gating:
    """Plans which sources of each stage a call keeps."""

    def __init__(self) -> None:
        self._bits: dict[Edge, int] = {}
        self._always: dict[Node, int] = {}  # the edges behind each node of a stage that has no gate behind it
        self._slots: dict[Node, int] = {}  # the same for the others, at run time

    def kept(
        self, planner: Planner, nodes: Sequence[Node], exits: Mapping[Edge, bool], sources: Mapping[Edge, int]
    ) -> list[int]:
        """The slots of a stage's sources, detached where no open edge leads. `exits` tells which are visible."""
        gates: dict[Edge, set[Gate | None]] = {edge: set() for edge in exits}
        for node in nodes:
            for position, edge in enumerate(node.next_functions):
                gates.get(edge, set()).add(gates_of(node).get(position))
        reads: dict[int, int] = {}

        def read(slot: int) -> int:
            return reads.setdefault(slot, len(reads))

        planned = []
        for edge, is_visible in exits.items():
            conditions = [(read(_slot(planner, x.condition)), x.opens_if) for x in gates[edge] if x is not None]
            hidden = None if is_visible else edge[0]
            edges, slot = self._bit(edge) | self._always.get(hidden, 0), self._slots.get(hidden)
            planned.append(_Exit(() if None in gates[edge] else conditions, edges, slot and read(slot)))
        if not any(each.conditions or each.behind is not None for each in planned):
            self._always.update(dict.fromkeys(nodes, _open_edges(planned, ())))
            return list(sources.values())
        keep = functools.partial(_keep_open, planned, [*map(self._bit, sources)])
        slot, *kept = planner.step(keep, [*reads, *sources.values()], 1 + len(sources))
        self._slots.update(dict.fromkeys(nodes, slot))
        return kept

    def _bit(self, edge: Edge) -> int:
        return self._bits.setdefault(edge, 1 << len(self._bits))


def _slot(planner: Planner, condition: Any) -> int:
    """A tensor is copied, since the graph may go on to write to it."""
    return planner.result(condition) if isinstance(condition, TapeValue) else planner.number(condition)


def _open_edges(exits: Iterable[_Exit], values: Sequence[Any]) -> int:
    found = 0
    for conditions, edges, behind in exits:
        if not conditions or any(bool(values[at]) == expected for at, expected in conditions):
            found |= edges if behind is None else edges | values[behind]
    return found


def _keep_open(exits: Sequence[_Exit], bits: Sequence[int], *values: Any) -> tuple[int | torch.Tensor, ...]:
    found, sources = _open_edges(exits, values), values[len(values) - len(bits) :]
    return found, *(tensor if bit & found else tensor.detach() for bit, tensor in zip(bits, sources, strict=True))
