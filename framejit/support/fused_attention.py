"""`flex_attention` and its backward as single nodes of a functional graph, for a device that has a template for them.

The functions here say what the nodes mean. They hold the whole matrix of scores, and run only if no template can.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx


def over_positions(function: Callable[..., Any], leading_dims: tuple[int, ...]) -> Callable[..., Any]:
    """Map a function of one (batch, head, row, column) over four vectors of positions."""
    for mapped in reversed(range(4)):
        function = torch.vmap(function, (*leading_dims, *(0 if axis == mapped else None for axis in range(4))))
    return function


class ElementFunction:
    """A functional graph from `(score, gradient, batch, head, query, key, *captured)` to a tuple.

    All but the captured inputs, and all the results, are tensors with no dims.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph

    def __call__(self, scores: Tensor, gradients: Tensor, *captured: Any) -> tuple[Tensor, ...]:
        """The results for each score."""
        run = fx.Interpreter(torch.nn.Module(), graph=self.graph).run
        positions = [torch.arange(size, device=scores.device) for size in scores.shape]
        return tuple(over_positions(lambda *own: run(*own, *captured), (0, 0))(scores, gradients, *positions))


def _widened(heads: int, *tensors: Tensor) -> list[Tensor]:
    return [x.float().repeat_interleave(heads // x.shape[1], 1) for x in tensors]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    witness: Tensor,
    scale: float,
    mask: ElementFunction,
    modify: ElementFunction,
    captured: Sequence[Any],
) -> tuple[Tensor, Tensor]:
    """The output, and the logsumexp of each query's scores.

    A weight of zero does not hide a NaN, so a template may skip hidden keys only if the number `witness` is finite.
    """
    q, k, v = _widened(query.shape[1], query, key, value)
    scores = q @ k.mT * scale
    scores = modify(scores, scores, *captured)[0].where(mask(scores, scores, *captured)[0], -math.inf)
    return (torch.ops.aten._safe_softmax(scores, -1) @ v).to(query.dtype), scores.logsumexp(-1)


def attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    upstream: Tensor,
    log_sums: Tensor,
    offsets: Tensor,
    witness: Tensor,
    scale: float,
    mask: ElementFunction,
    differentiate: ElementFunction,
    captured: Sequence[Any],
    sizes: Sequence[Sequence[int]],
) -> tuple[Tensor, ...]:
    """The gradients of the query, key and value, then float32 sums with these `sizes` for the captured tensors.

    The gradient of a modified score is its weight times `upstream @ value.mT - offsets`. `differentiate` gives the
    modified score and the gradient of the plain one. Then, for each sum, it gives a term and that term's position.
    """
    q, k, v, upstream = _widened(query.shape[1], query, key, value, upstream)
    scores = q @ k.mT * scale
    visible = mask(scores, scores, *captured)[0]
    modified = differentiate(scores, scores, *captured)[0].where(visible, -math.inf)
    weights = (modified - log_sums.where(log_sums != -math.inf, 0)[..., None]).exp()
    results = iter(differentiate(scores, weights * (upstream @ v.mT - offsets[..., None]), *captured)[1:])
    gradients = next(results).where(visible, 0) * scale
    sums = []
    for shape in sizes:
        terms, position = next(results).float().where(visible, 0), tuple(next(results) for _ in shape)
        sums.append(q.new_zeros(shape).index_put(position, terms, accumulate=True) if shape else terms.sum())
    shared = [x.unflatten(1, (key.shape[1], -1)).sum(2) for x in (gradients.mT @ q, weights.mT @ upstream)]
    return *(x.to(query.dtype) for x in (gradients @ k, *shared)), *sums
