"""Custom backwards that are not linear in their gradients, such as one that clips them.

Under `create_graph=True` gradients reach a node by several compiled backwards, each of which runs it on its own share.
For such a node that would give another sum. So its results become outputs of the graph, where autograd adds the shares.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import fx

from framejit.aten.autograd.exposed_tensors import Visible
from framejit.aten.record.captured import CustomCall
from framejit.aten.record.values import Unrecordable
from framejit.support.higher_order import transformable_function
from framejit.torch_internals import autograd_state
from framejit.torch_internals.transforms import unwrapped

_MOST_HIDDEN = 64  # each takes a stage, and planning takes time for each pair of stages


class HiddenResults(Exception):
    def __init__(self, results: Sequence[tuple[fx.Node, int]]) -> None:
        self.results = results


def require_visible(calls: Iterable[CustomCall], visible: Visible, module: fx.GraphModule) -> None:
    """Raises HiddenResults if the graph needs more outputs."""
    hidden = []
    for call in calls:
        if call.is_linear:
            continue
        if call.node.target is transformable_function:
            if any(unwrapped(result).requires_grad for result in call.results):
                raise Unrecordable("a custom backward may not be linear, and is differentiated outside its transform")
            continue
        if call.node.graph is not module.graph or call.versions != [*map(autograd_state.version, call.results)]:
            raise Unrecordable("a custom backward may not be linear, and its result is overwritten or is in a subgraph")
        edges = [(result.grad_fn, result.output_nr) for result in call.results]
        hidden += [(call.node, at) for at, edge in enumerate(edges) if edge[0] and edge not in visible.roots]
    if len(hidden) > _MOST_HIDDEN:
        raise Unrecordable("it has too many custom backwards that may not be linear")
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
