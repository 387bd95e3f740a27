"""Finds attention that is written out: a product, pointwise steps, a softmax and another product.

`flex_attention` arrives in this form too, with its score and mask functions as the steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from framejit.compiler import ops
from framejit.compiler.cpu.attention.forward import Attention
from framejit.compiler.cpu.attention.lowering import attend, side_input
from framejit.compiler.index import product
from framejit.compiler.layout import Layout, Sizes
from framejit.compiler.lowering.context import Context, Position, require
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.registry import LOWERINGS, overloads
from framejit.compiler.ops import Scalar
from framejit.operators import Cost, traits
from framejit.support.dtypes import FLOATS

aten = torch.ops.aten

_RESHAPES = frozenset(overloads("view _unsafe_view"))
_KEEP_ORDER = _RESHAPES | frozenset(overloads("expand clone alias"))
_SOFTMAXES = frozenset(overloads("_softmax _safe_softmax"))
_MOST_NODES = 24


@dataclass(frozen=True)
class Earlier:
    """In a step's arguments: the products if `number` is 0, else the result of that step, counting from 1."""

    number: int


# An operator, its arguments, its keyword arguments and the dtype of its result.
Step = tuple[Any, Sequence[Any], dict[str, Any], torch.dtype]


def _follow(steps: Sequence[Step], products: Any, call: Callable[..., Any]) -> Any:
    results = [products]
    for operator, args, kwargs, dtype in steps:
        operands = [results[x.number] if isinstance(x, Earlier) else x for x in args]
        results.append(call(operator, dtype, operands, kwargs))
    return results[-1]


def plain_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, heads: Sequence[int], steps: Sequence[Step], safe: bool
) -> torch.Tensor:
    """The node that replaces the pattern. `key` is transposed, and the steps see the batch split into `heads`."""
    products = torch.bmm(query, key)
    scores = products.view(*heads, *products.shape[1:]) if heads else products
    scores = _follow(steps, scores, lambda operator, _, args, kwargs: operator(*args, **kwargs))
    weights = aten._safe_softmax(scores, -1) if safe else scores.softmax(-1)
    return torch.bmm(weights.reshape(products.shape), value)


def lower(
    cx: Context, query: Operand, key: Operand, value: Operand, heads: Sizes, steps: Sequence[Step], safe: bool
) -> Operand:
    sizes = (*(heads or query.sizes[:1]), query.sizes[1], key.sizes[2])
    require(product(sizes[:-2]) == query.sizes[0] and -1 not in sizes)

    def at_full_size(x: Any) -> Any:
        """Broadcast a formula now, so that a short one is not stored for being read several times."""
        if not isinstance(x, Operand) or x.rank == 0 or side_input(cx, x).storage.buffer:
            return x
        return cx.pointwise(x.load, Layout.dense(sizes, x.dtype))

    def inline(operator: Any, dtype: torch.dtype, args: list[Any], kwargs: dict[str, Any]) -> Operand:
        return cx.inline(operator, Layout.dense(sizes, dtype), *args, **kwargs)

    def score(products: Scalar, position: Position) -> Scalar:
        scores: Operand = _follow(steps, cx.pointwise(lambda _: products, Layout.dense(sizes, products.dtype)), inline)
        return ops.cast(scores.load(position), products.dtype)

    steps = [(operator, [at_full_size(x) for x in args], kwargs, dtype) for operator, args, kwargs, dtype in steps]
    query, key, value = (cx.reshape(x, (*(1, *sizes)[-4:-2], *x.sizes[1:])) for x in (query, key, value))
    order = (0, 2, 1) if heads else (0, 1, 2)  # heads are usually joined next
    result, _ = attend(cx, Attention(causal=False, safe=safe), query, key.permute((0, 1, 3, 2)), value, score, order)
    return cx.reshape(result, cx.result.sizes)


def find_attention(graph: fx.Graph) -> None:
    if any(node.target in _SOFTMAXES for node in graph.nodes):
        order = {node: position for position, node in enumerate(graph.nodes)}
        for node in [node for node in graph.nodes if node.target is aten.bmm.default]:
            if node.target is aten.bmm.default and node.users and _is_suitable(node.meta["val"]):
                _replace(graph, node, order)


def _is_suitable(example: torch.Tensor) -> bool:
    """Half precision is rounded after every step, so it stays as it is written."""
    return example.device.type == "cpu" and example.dtype in FLOATS


def _replace(graph: fx.Graph, first: fx.Node, order: dict[fx.Node, int]) -> None:
    views = _reshapes_after(first)
    region, softmax = _region_before_softmax(views[-1], order)
    if softmax is None or len(_sizes(softmax)) not in (3, 4) or softmax.meta["val"].dtype != first.meta["val"].dtype:
        return
    after = _reshapes_after(softmax)
    last = next(iter(after[-1].users), first)
    if len(after[-1].users) != 1 or last.target is not aten.bmm.default or last.args[1] is after[-1]:
        return
    inlined = sorted([*region[1:], *_masks_only_for(region)], key=order.__getitem__)
    replaced = [*views, *inlined, *after]
    if any(node.meta.get("should_fallback") for node in (last, *replaced)):
        return
    reshaped: Any = [node.args[1] for node in views if node.target in _RESHAPES]
    heads, safe = reshaped[-1][:2] if len(_sizes(softmax)) == 4 else (), softmax.target is aten._safe_softmax.default
    last.args = (*first.args, last.args[1], heads, _as_steps(region[0], inlined), safe)
    last.target = plain_attention
    for node in reversed(replaced):
        graph.erase_node(node)


def _as_steps(products: fx.Node, nodes: Sequence[fx.Node]) -> list[Any]:
    names: dict[fx.Node, Any] = {products: Earlier(0)}
    steps = []
    for node in nodes:
        args = [names.get(x, x) if isinstance(x, fx.Node) else x for x in node.args]
        if node.target is aten.expand.default:
            names[node] = args[0]  # the steps broadcast by themselves
        else:
            steps.append((node.target, args, node.kwargs, node.meta["val"].dtype))
            names[node] = Earlier(len(steps))
    return steps


def _masks_only_for(region: Sequence[fx.Node]) -> list[fx.Node]:
    """Pointwise nodes with an element for each query and key, which only the region reads. They need no memory."""
    taken = list(region[1:])
    for node in taken:
        for source in node.all_input_nodes:
            is_private = source is not region[0] and source not in taken and all(user in taken for user in source.users)
            is_inlinable = is_private and (_only_repeats(source) or _is_pointwise(source))
            if is_inlinable and _sizes(source)[-2:] == _sizes(region[0])[-2:] and len(taken) < _MOST_NODES:
                taken.append(source)
    return taken[len(region) - 1 :]


def _sizes(node: fx.Node) -> list[str]:
    """In a form that can be compared without adding a guard."""
    return [str(size) for size in node.meta["val"].shape]


def _reshapes_after(node: fx.Node) -> list[fx.Node]:
    """The node, and the lone users after it that keep its matrices as they are."""
    chain = [node]
    while len(chain[-1].users) == 1 and (user := next(iter(chain[-1].users))).target in _KEEP_ORDER:
        is_broadcast = user.target not in _RESHAPES and _sizes(user) != _sizes(chain[-1])
        if _sizes(user)[-2:] != _sizes(node)[-2:] or is_broadcast:
            break
        chain.append(user)
    return chain


def _region_before_softmax(products: fx.Node, order: dict[fx.Node, int]) -> tuple[list[fx.Node], fx.Node | None]:
    """All that depends on the products, in order, and the softmax along the rows, if it is pointwise up to one."""
    region, softmaxes = [products], set()
    for node in region:
        for user in node.users:
            if user.target in _SOFTMAXES:
                softmaxes.add(user)
            elif not _is_pointwise(user) or _sizes(user) != _sizes(products) or len(region) > _MOST_NODES:
                return region, None
            elif user not in region:
                region.append(user)
    region.sort(key=order.__getitem__)
    ends = [node for node in softmaxes if node.args[0] is region[-1] and node.args[1] in (-1, len(_sizes(node)) - 1)]
    return region, ends[0] if len(ends) == len(softmaxes) == 1 else None


def _only_repeats(node: fx.Node) -> bool:
    """Expanding a tensor without dims does more: it changes how its dtype is promoted."""
    return node.target is aten.expand.default and bool(_sizes(node.all_input_nodes[0]))


def _is_pointwise(node: fx.Node) -> bool:
    operator: Any = node.target
    if operator not in LOWERINGS or traits(operator).facts.cost is not Cost.ELEMENTWISE:
        return False
    example = node.meta["val"]
    is_simple = not node.meta.get("effect") and not any(isinstance(x, fx.Node) for x in node.kwargs.values())
    return is_simple and isinstance(example, torch.Tensor) and example.device.type == "cpu"
