"""Runs a captured graph that is too small to gain from kernels, through eager's operators and autograd nodes."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import fx

from framejit.support.backend_contract import CompiledGraph
from framejit.support.nodes import with_exact_numbers

_ARITHMETIC = (operator.add, operator.sub, operator.mul)


def with_ready_constants(module: fx.GraphModule) -> CompiledGraph:
    """Eager makes a tensor of a Python number, and casts it, on every call. That is a third of a small operator."""
    graph = fx.Graph()
    constants: list[torch.Tensor] = []
    graph.output(graph.graph_copy(module.graph, {}))
    first = next(iter(graph.nodes))
    for node in list(graph.nodes):
        for position, number in enumerate(node.args if _is_float_arithmetic(node) else ()):
            if type(number) in (int, float):
                with graph.inserting_before(first):
                    node.update_arg(position, graph.placeholder(f"constant_{len(constants)}"))
                constants.append(torch.tensor(number, dtype=torch.float64, device="cpu").to(_example(node).dtype))
    if not constants:
        return module.forward
    with with_exact_numbers(graph):
        return functools.partial(fx.GraphModule(module, graph).forward, *constants)


def _is_float_arithmetic(node: fx.Node) -> bool:
    """Narrower floats take a Python number with more precision than their own."""
    if node.target not in _ARITHMETIC or not isinstance(result := _example(node), torch.Tensor):
        return False
    are_alike = all(getattr(_example(operand), "dtype", None) is result.dtype for operand in node.all_input_nodes)
    return are_alike and result.dtype in (torch.float32, torch.float64) and result.device.type == "cpu"


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")
