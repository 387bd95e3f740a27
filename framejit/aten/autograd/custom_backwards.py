"""Custom backwards that are not linear in their gradients, such as one that clips them.

Under `create_graph=True` gradients reach a node by several compiled backwards, each of which runs it on its own share.
For such a node that would give another sum. So its results become outputs of the graph, where autograd adds the shares.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from framejit.aten.autograd.exposed_tensors import Visible
from framejit.aten.autograd.stages import Node
from framejit.aten.record.values import TapeValue, Unrecordable
from framejit.operators import traits
from framejit.support.nested import leaves
from framejit.torch_internals import autograd_state

aten = torch.ops.aten


def is_linear(results: Iterable[TapeValue], gradients: Collection[TapeValue], values: Sequence[TapeValue]) -> bool:
    """Whether the results are surely linear in the gradients. `values` are all that were computed in between."""
    dependent, linear = set(gradients), set(gradients)
    for value in values:
        if not dependent.isdisjoint(value.operands):
            dependent.add(value)
            if linear >= dependent.intersection(value.operands) and _keeps_linearity(value, linear):
                linear.add(value)
    return all(result in linear or _is_zero(result) for result in results)


def _keeps_linearity(value: TapeValue, linear: Collection[TapeValue]) -> bool:
    if not isinstance(value.target, OpOverload) or value.kwargs.get("rounding_mode"):
        return False
    if not (isinstance(value.example, torch.Tensor) and value.example.is_floating_point()):
        return False
    given = {at for at, argument in enumerate(value.args) if any(_is_among(item, linear) for item in leaves(argument))}
    for group in ((0,),) if value.is_view else traits(value.target).facts.linear_in:
        terms = leaves([value.args[at] for at in group])
        if given <= {*group} and all(_is_among(term, linear) or _is_zero(term) for term in terms):
            return True
    return False


def _is_among(item: Any, values: Collection[TapeValue]) -> bool:
    return type(item) is TapeValue and item in values


def _is_zero(item: Any) -> bool:
    if type(item) is TapeValue:
        item = item.base
        return item.target in (aten.full.default, aten.scalar_tensor.default) and _is_zero(item.args[-1])
    return type(item) in (int, float) and item == 0


class HiddenResults(Exception):
    def __init__(self, results: Sequence[tuple[fx.Node, int]]) -> None:
        self.results = results


def require_visible(
    nonlinear: Collection[Node],
    visible: Visible,
    calls: Mapping[fx.Node, Sequence[torch.Tensor]],
    module: fx.GraphModule,
) -> None:
    """Raises HiddenResults if the graph needs more outputs. `calls` has the results of each custom Function."""
    hidden, found = [], set()
    for call, results in calls.items():
        for position, result in enumerate(results):
            if call.graph is module.graph and (node := autograd_state.own_history(result)) in nonlinear:
                found.add(node)
                hidden += [] if (node, position) in visible.roots else [(call, position)]
    if len(found) < len(nonlinear):
        raise Unrecordable("a custom backward may not be linear, and its result is overwritten or is in a subgraph")
    if hidden:
        raise HiddenResults(hidden)


def with_outputs(module: fx.GraphModule, results: Iterable[tuple[fx.Node, int]]) -> fx.GraphModule:
    """A copy that also returns some results of its nodes, each given by its position."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    outputs: Any = graph.graph_copy(module.graph, copies)
    graph.output((*outputs, *(graph.call_function(operator.getitem, (copies[node], at)) for node, at in results)))
    copy = type(module).__mro__[1](dict(module.named_children()), graph)  # FX gives each module a class of its own
    copy.meta = module.meta
    return copy  # type: ignore[no-any-return]
