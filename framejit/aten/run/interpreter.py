"""Runs a functional ATen graph one operator at a time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg

from framejit.aten.record import layouts
from framejit.support.backend_contract import CompiledGraph
from framejit.support.regions import Region
from framejit.torch_internals import autograd_state

aten = torch.ops.aten


def interpret(graph: fx.Graph, is_transformed: bool = False) -> CompiledGraph:
    """If it `is_transformed`, its inputs may be batched or dual, and autograd sees its operators."""
    placeholders = graph.find_nodes(op="placeholder")
    calls = [node for node in graph.nodes if node.op == "call_function"]
    results: Any = graph.output_node().args[0]
    last_users = {operand: node for node in graph.nodes for operand in node.all_input_nodes}
    spent = {node: [operand for operand in node.all_input_nodes if last_users[operand] is node] for node in calls}
    functions = {node: _function(node.target, is_transformed) for node in calls}
    orders = {node: _order(node) for node in calls}
    modes = autograd_state.without_autocast if is_transformed else autograd_state.bare_kernels

    def run(*inputs: Any) -> Sequence[Any]:
        values = dict(zip(placeholders, inputs, strict=True))
        with modes():
            for node in calls:
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                result = functions[node](*args, **kwargs)
                values[node] = result if (order := orders[node]) is None else layouts.in_order(result, order)
                for operand in spent[node]:
                    del values[operand]
        return [values[node] for node in results]

    return run


def _function(target: Any, is_transformed: bool) -> Any:
    if not isinstance(target, Region):
        return target
    return functools.partial(target, [interpret(graph, is_transformed) for graph in target.graphs])


def _order(node: fx.Node) -> list[int] | None:
    """The layout that the graph gives a new tensor, which need not be the one that its operator does."""
    example = node.meta["val"]
    is_alias = getattr(node.target, "is_view", False) or node.target in (aten._unsafe_view.default, aten.copy_.default)
    if is_alias or not isinstance(example, torch.Tensor) or not layouts.is_dense(example):
        return None
    return layouts.dimension_order(example)
