"""Finds attention that is written out, as a product, pointwise steps, a softmax and another product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from framejit.compiler import ops
from framejit.compiler.cpu.templates.attention import Attention
from framejit.compiler.cpu.templates.lowering.attention import attend
from framejit.compiler.index import Index, product
from framejit.compiler.ir import FLOATS, Value
from framejit.compiler.lowering.context import Context, Position, require
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.registry import overloads

aten = torch.ops.aten

# An operator, and its arguments with None for the scores.
Step = tuple[Any, Sequence[Any]]

_RESHAPES = frozenset(overloads("view _unsafe_view"))
_KEEP_ORDER = _RESHAPES | frozenset(overloads("expand clone alias"))
_SOFTMAXES = frozenset(overloads("_softmax _safe_softmax"))
_STEPS = {
    **{
        operator: name
        for name in ("add", "sub", "mul", "div")
        for operator in overloads(f"{name}.Tensor {name}.Scalar")
    },
    **dict.fromkeys(overloads("masked_fill.Scalar masked_fill.Tensor"), "masked_fill"),
    aten.tanh.default: "tanh",
    aten.where.self: "where",
}


def plain_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sizes: Sequence[int] | None,
    steps: Sequence[Step],
    safe: bool,
) -> torch.Tensor:
    """The node that replaces the pattern. `key` is transposed; scores that have heads have these `sizes`."""
    products = torch.bmm(query, key)
    scores = products.view(sizes) if sizes else products
    for operator, arguments in steps:
        scores = operator(*(scores if argument is None else argument for argument in arguments))
    weights = aten._safe_softmax(scores, -1) if safe else scores.softmax(-1)
    return torch.bmm(weights.reshape(products.shape), value)


def lower(
    cx: Context,
    query: Operand,
    key: Operand,
    value: Operand,
    sizes: Sequence[Index] | None,
    steps: Sequence[Step],
    safe: bool,
) -> Operand:
    def argument_at(argument: Any, position: Position) -> Value:
        if not isinstance(argument, Operand):
            return cx.number(argument, query.dtype, checked=True)
        return cx.reused(argument).load(position)

    def score(current: Value, position: Position) -> Value:
        for operator, arguments in steps:
            name, values = _STEPS[operator], [current if x is None else argument_at(x, position) for x in arguments]
            if name == "masked_fill":
                name, values = "where", [values[1], values[2], values[0]]
            numbers = [ops.cast(x, query.dtype) for x in values[name == "where" :]]
            current = ops.where(values[0], *numbers) if name == "where" else ops.apply(name, *numbers)
        return current

    heads = tuple(sizes[:2]) if sizes else (1, query.sizes[0])
    require(product(heads) == query.sizes[0] and -1 not in heads)
    query, key, value = (cx.reshape(x, (*heads, *x.sizes[1:])) for x in (query, key, value))
    order = (0, 2, 1) if sizes else (0, 1, 2)  # heads are usually joined next
    result, _ = attend(cx, Attention(causal=False, safe=safe), query, key.permute((0, 1, 3, 2)), value, score, order)
    return cx.reshape(result, cx.result.sizes)


def find_attention(graph: fx.Graph) -> None:
    for softmax in [node for node in graph.nodes if node.target in _SOFTMAXES]:
        _replace(graph, softmax)


def _replace(graph: fx.Graph, softmax: fx.Node) -> None:
    example = softmax.meta["val"]
    if example.device.type != "cpu" or example.dtype not in FLOATS or example.dim() not in (3, 4):
        return
    before, after = _scores(softmax), _weighted_sum(softmax)
    if not before or not after or softmax.args[1] not in (-1, example.dim() - 1):
        return
    first, chain, last = before[-1], [*after[-2::-1], softmax, *before], after[-1]
    if any(len(node.users) != 1 for node in chain) or any(node.meta.get("should_fallback") for node in (last, *chain)):
        return
    steps = [
        (node.target, [None if argument is source else argument for argument in node.args])
        for node, source in zip(before[-2::-1], before[:0:-1], strict=True)
        if node.target in _STEPS
    ]
    sizes = next(node.args[1] for node in before if node.target in _RESHAPES) if example.dim() == 4 else None
    last.args = (*first.args, last.args[1], sizes, steps, softmax.target is aten._safe_softmax.default)
    last.target = plain_attention
    for node in chain:
        graph.erase_node(node)


def _layout_key(node: fx.Node) -> tuple[Any, ...]:
    """Its dtype and sizes, in a form that can be compared without adding a guard."""
    return node.meta["val"].dtype, *map(str, node.meta["val"].shape)


def _same_matrices(node: fx.Node, other: fx.Node) -> bool:
    same_count = str(node.meta["val"].numel()) == str(other.meta["val"].numel())
    return same_count and _layout_key(node)[-2:] == _layout_key(other)[-2:]


def _scores(softmax: fx.Node) -> list[fx.Node] | None:
    """The nodes from the softmax's input back to the first product."""
    chain, node = [], softmax.all_input_nodes[0]
    while node.target in _STEPS and not node.kwargs and _layout_key(node) == _layout_key(softmax):
        chain.append(node)
        sources = [source for source in node.all_input_nodes if _leads_to_product(source)]
        if len(sources) != 1:
            return None
        node = sources[0]
    if _layout_key(node) != _layout_key(softmax):
        return None
    while node.target in _KEEP_ORDER:
        chain.append(node)
        node = node.all_input_nodes[0]
    return [*chain, node] if node.target is aten.bmm.default and _same_matrices(node, softmax) else None


def _leads_to_product(node: fx.Node, budget: int = 10) -> bool:
    if node.target is aten.bmm.default:
        return True
    passes = budget > 0 and len(node.users) == 1 and (node.target in _STEPS or node.target in _KEEP_ORDER)
    return passes and any(_leads_to_product(source, budget - 1) for source in node.all_input_nodes)


def _weighted_sum(softmax: fx.Node) -> list[fx.Node] | None:
    """The nodes after the softmax, up to the second product."""
    chain = [softmax]
    while len(chain[-1].users) == 1 and _same_matrices(chain[-1], softmax):
        (user,) = chain[-1].users
        if user.target is aten.bmm.default and user.args[1] is not chain[-1]:
            return [*chain[1:], user]
        if user.target not in _KEEP_ORDER:
            return None
        chain.append(user)
    return None
