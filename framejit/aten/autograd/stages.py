"""Splits the autograd graph of the examples into stages, each of which becomes one autograd node at run time.

Nodes share a stage only if the same outputs lead to them, so a backward from any output runs just what eager's would,
and every gradient that the user can ask for passes between stages. A long run of nodes is cut further, so that saved
tensors are freed, and gradients are delivered, as the backward pass goes.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from framejit.aten.autograd.gates import entrances
from framejit.aten.record import layouts
from framejit.aten.record.functionalization import Alias, TapeStorage
from framejit.aten.record.values import NodeContext, TapeValue, Unrecordable
from framejit.operators import Cost, facts_of_node
from framejit.torch_internals import autograd_state

Node = Any  # of autograd
Edge = tuple[Node, int]  # where the gradient of one tensor goes

_MOST_STAGES = 12
LEAST_STAGE_BYTES = 16 << 20


@dataclass(eq=False)
class Stage:
    nodes: list[Node] = field(default_factory=list)  # in the order that autograd runs them
    # The rest is filled in when its backward is recorded.
    tangents: dict[Edge, torch.Tensor] = field(default_factory=dict)  # the gradients that it takes
    gradients: dict[Edge, torch.Tensor | None] = field(default_factory=dict)  # those that it passes on
    effects: dict[Node, list[TapeValue]] = field(default_factory=dict)
    reads: dict[Node, set[Alias]] = field(default_factory=dict)  # of the forward's tensors
    checks: dict[Node, set[Alias]] = field(default_factory=dict)  # the version counters of those that it saved

    def effects_of(self, nodes: Iterable[Node]) -> list[TapeValue]:
        return [effect for node in nodes for effect in self.effects.get(node, ())]

    def reads_of(self, nodes: Iterable[Node]) -> set[TapeStorage]:
        return {alias.storage for node in nodes for alias in self.reads.get(node, ())}

    def checks_of(self, nodes: Iterable[Node]) -> set[Alias]:
        return {counter for node in nodes for counter in self.checks.get(node, ())}


def split_into_stages(
    roots: Collection[Edge],
    inputs: Mapping[Edge, torch.Tensor],
    views: Mapping[Edge, Edge],
    origin_of: Callable[[Node], NodeContext],
    bucket_bytes: int | None,
    keeps_order: bool = False,
) -> list[Stage]:
    """The stages, each after those that it passes gradients to.

    `views` are edges whose gradient goes, by nodes that are not compiled, to a root or an input. With `keeps_order` the
    nodes run in eager's order, which takes more stages.
    """
    upstream = _discover(roots, inputs, views)
    leads_to = defaultdict(int, {node: 1 << bit for bit, (node, _) in enumerate(roots)})  # sets of roots, as bits
    nodes = _in_running_order(upstream)
    for node in nodes:
        for other in upstream[node]:
            leads_to[other] |= leads_to[node]
    entered_by = entrances(nodes, roots, views)
    if not keeps_order:
        nodes.sort(key=lambda node: (leads_to[node].bit_count(), leads_to[node]))
    delivered = {node: _delivered_bytes(node, inputs) for node in upstream}
    weights = {node: delivered[node] + _taken_bytes(node) for node in upstream}
    most_weight = max(LEAST_STAGE_BYTES, sum(weights.values()) // _MOST_STAGES)
    most_delivered = bucket_bytes or most_weight

    stages: list[Stage] = []
    for _, region in itertools.groupby(nodes, lambda node: (leads_to[node], entered_by[node])):
        stages.append(Stage())
        weight = delivery = 0
        for node in region:
            # Before a heavy node every gradient is in memory anyway, so a cut there costs no fusion.
            if (weight >= most_weight or delivery >= most_delivered) and facts_of_node(node).cost is Cost.HEAVY:
                block = origin_of(node).checkpoint
                if block is None or block is not origin_of(stages[-1].nodes[-1]).checkpoint:
                    stages.append(Stage())
                    weight = delivery = 0
            stages[-1].nodes.append(node)
            weight, delivery = weight + weights[node], delivery + delivered[node]
    return stages[::-1]


def reorders_effects(stages: Sequence[Stage]) -> bool:
    """Whether custom backwards that draw random numbers, or the like, would run in another order than in eager."""
    custom = [(stage, node) for stage in reversed(stages) for node in stage.nodes if autograd_state.is_custom(node)]
    with_effects = [node for stage, node in custom if any(value.effect for value in stage.effects_of([node]))]
    numbers = [autograd_state.sequence_number(node) for node in with_effects]
    return numbers != sorted(numbers, reverse=True)


def _discover(roots: Collection[Edge], inputs: Collection[Edge], views: Mapping[Edge, Edge]) -> dict[Node, list[Node]]:
    upstream: dict[Node, list[Node]] = {}
    pending = [node for node, _ in roots]
    while pending:
        if (node := pending.pop()) not in upstream:
            if hasattr(node, "variable"):
                raise Unrecordable("a tensor that the graph makes is a leaf that requires gradients")
            edges = [views.get(edge, edge) for edge in node.next_functions if edge[0] is not None]
            upstream[node] = [edge[0] for edge in edges if edge not in inputs]
            pending += upstream[node]
    return upstream


def _in_running_order(upstream: Mapping[Node, list[Node]]) -> list[Node]:
    waiting = Counter(other for others in upstream.values() for other in others)
    entries = {node: (-autograd_state.sequence_number(node), index, node) for index, node in enumerate(upstream)}
    ready = sorted(entries[node] for node in upstream if not waiting[node])
    order = []
    while ready:
        order.append(heapq.heappop(ready)[-1])
        for other in upstream[order[-1]]:
            waiting[other] -= 1
            if not waiting[other]:
                heapq.heappush(ready, entries[other])
    return order


def _taken_bytes(node: Node) -> int:
    return sum(layouts.estimate_bytes(*shape) for shape in autograd_state.gradient_shapes(node))


def _delivered_bytes(node: Node, inputs: Mapping[Edge, torch.Tensor]) -> int:
    tensors = [inputs[edge] for edge in node.next_functions if edge in inputs]
    return sum(layouts.estimate_bytes(tensor.shape, tensor.dtype) for tensor in tensors)
