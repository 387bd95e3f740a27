"""`torch.func.linearize`, which in eager traces its function with `make_fx`. Here that trace is a subgraph."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from framejit.polyfills import autograd as polyfills
from framejit.support import higher_order
from framejit.torch_internals import autograd_state
from framejit.tracer import breaks
from framejit.tracer.handlers import handles
from framejit.tracer.protocols import calls
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules import subgraphs
from framejit.variables import Object, Value

_PURPOSE = "`linearize`"


class _LinearMap(Object):
    def __init__(self, tx: Tracer, module: GraphModule, captured: list[Node]) -> None:
        super().__init__(GraphModule)
        self.module, self.captured = module, captured
        self.first_state = self.state(tx)

    def state(self, tx: Tracer) -> Any:
        """Eager's trace reads these once, but the subgraph does on each call."""
        return tx.graph.modes, [autograd_state.version(tensor) for tensor in _tensors(self.captured)]


def _tensors(nodes: list[Node]) -> list[torch.Tensor]:
    examples = [node.meta["example_value"] for node in nodes]
    return [example for example in examples if isinstance(example, torch.Tensor)]


@handles(torch.func.linearize)
def _linearize(tx: Tracer, /, *args: Value) -> Value:
    return calls.call_polyfill(tx, polyfills.linearize, *args)


@handles(polyfills.trace_linear_map)
def _trace(tx: Tracer, function: Value, primals: Value, /) -> Value:
    graph = tx.graph
    examples = [*map(graph.example, subgraphs.tensors_of(tx, primals))]
    was_random, graph.random = graph.random, False
    with graph.subgraph(_PURPOSE) as scope:
        tangents = [subgraphs.new_input(tx, graph.shapes.fresh_like(example)) for example in examples]
        results = subgraphs.tensors_of(tx, subgraphs.call_inside(tx, function, tangents))
        outputs = [*map(graph.argument, results)]
    if graph.random or (graph.modes.grad and any(tensor.requires_grad for tensor in _tensors([*scope.captured]))):
        raise breaks.SUBGRAPH(f"{_PURPOSE} draws random numbers, or uses a tensor that requires gradients")
    graph.random = was_random
    return tx.new(_LinearMap(tx, scope.finish(outputs), list(scope.captured)))


@handles(polyfills.apply_linear_map)
def _apply(tx: Tracer, traced: _LinearMap, tangents: Value, /) -> Value:
    graph = tx.graph
    if traced.state(tx) != traced.first_state:
        raise breaks.SUBGRAPH(f"{_PURPOSE} uses a tensor or a mode that has changed since")
    operands = [*map(graph.argument, subgraphs.tensors_of(tx, tangents)), *map(graph.visible, traced.captured)]
    return tx.new_list([*subgraphs.run_call(tx, higher_order.call, (graph.attach(traced.module), operands))])
