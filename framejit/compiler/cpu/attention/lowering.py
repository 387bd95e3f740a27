"""Fused attention and its gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from framejit.compiler import ops
from framejit.compiler.cpu.attention.backward import AttentionBackward
from framejit.compiler.cpu.attention.forward import Attention
from framejit.compiler.cpu.matmul.lowering import require_broadcast, require_floats, widened
from framejit.compiler.cpu.matmul.microkernels import FLOAT, Microkernel
from framejit.compiler.cpu.matmul.narrow_lowering import in_words, pairs_for
from framejit.compiler.index import hint, var
from framejit.compiler.layout import dim_order
from framejit.compiler.lowering.context import Context, Number, Position, Unsupported, require
from framejit.compiler.lowering.movement import replaced
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.ops import Scalar
from framejit.compiler.program import Function
from framejit.compiler.schedule import View

Score = Callable[[Scalar, Position], Scalar]  # of a product, at (batch, head, query, key)

_LONGEST_REPEATED = 32


def _score_function(query: Operand, key: Operand, score: Score) -> Function:
    sizes = (*query.sizes[:3], key.sizes[2])
    variables = tuple(var(name, size) for name, size in zip(("batch", "head", "query", "key"), sizes, strict=True))
    position = tuple(0 if variable.size == 1 else variable for variable in variables)
    return Function(variables, score(ops.parameter(0, require_floats(query)), position))


def _rows(cx: Context, kernel: Microkernel, *operands: Operand) -> list[View]:
    return [in_words(cx, x if kernel.per_word > 1 else widened(cx, x), kernel) for x in operands]


def _microkernel(query: Operand) -> Microkernel:
    return pairs_for(query.dtype, query.sizes[3]) or FLOAT


def require_heads(query: Operand, key: Operand, value: Operand) -> torch.dtype:
    require(query.rank == key.rank == value.rank == 4 and key.sizes[:3] == value.sizes[:3])
    require(query.sizes[::3] == key.sizes[::3] and query.sizes[1] % key.sizes[1] == 0)
    return require_floats(query, key, value)


def _repeats(x: Operand, times: int) -> bool:
    """Whether its heads come in runs of equal ones, as after expanding the keys of grouped queries."""
    batch, _, position, width = (var(f"r{dim}", size) for dim, size in enumerate(x.sizes))
    first = var("run", x.sizes[1] // times) * times
    return x.load((batch, first + var("repeat", times), position, width)) is x.load((batch, first, position, width))


def _without_repeats(key: Operand, value: Operand) -> list[Operand]:
    heads = key.sizes[1]
    runs = [times for times in range(2, heads + 1) if heads % times == 0] if isinstance(heads, int) else []
    times = next((times for times in reversed(runs) if _repeats(key, times) and _repeats(value, times)), 1)
    return [
        replace(x, sizes=replaced(x.sizes, 1, heads // times), strides=replaced(x.strides, 1, x.strides[1] * times))
        for x in (key, value)
    ]


def attend(
    cx: Context, template: Attention, query: Operand, key: Operand, value: Operand, score: Score, order: Sequence[int]
) -> list[Operand]:
    """The result, with its outer dims in this order in memory, and the logsumexp of each query's scores."""
    dtype = require_heads(query, key, value)
    function, order = _score_function(query, key, score), [dim for dim in order if dim != 3]
    result = (*query.sizes[:3], value.sizes[3]), dtype, (*order, 3)
    outputs = [result, (query.sizes[:3], dtype, (0, 2, 1))]
    # Keys and values are widened as they are read, so a cache in half precision is not copied.
    kernel, (key, value) = _microkernel(query), _without_repeats(key, value)
    inputs = [*_rows(cx, kernel, query), in_words(cx, key, kernel), cx.view(value, unit=(-1,))]
    return cx.template(replace(template, kernel=kernel), inputs, outputs, functions=[function], epilogue=False)


def _scale(cx: Context, query: Operand, scale: Number | None) -> Scalar:
    dtype, width = require_floats(query), query.sizes[3]
    if scale is None and not isinstance(width, int):
        return ops.cast(ops.apply("div", 1, ops.apply("sqrt", cx.number(width, torch.float64))), dtype)
    return cx.number(1 / math.sqrt(hint(width)) if scale is None else scale, dtype)


def side_input(cx: Context, x: Operand) -> Operand:
    """A short formula, as most masks are, is cheaper to repeat for each head than to store."""
    return cx.reused(x) if len(x.storage.values) > _LONGEST_REPEATED else x


def _scaled_and_masked(cx: Context, query: Operand, key: Operand, mask: Operand | None, scale: Number | None) -> Score:
    factor = _scale(cx, query, scale)
    if mask is None:
        return lambda score, _: ops.apply("mul", score, factor)
    require(mask.dtype in (query.dtype, factor.dtype) and mask.rank in (2, 4))
    require_broadcast(mask, (*query.sizes[:3], key.sizes[2]))
    addend = widened(cx, side_input(cx, mask))
    return lambda score, position: ops.apply("add", ops.apply("mul", score, factor), addend.load(position))


def flash_attention(
    cx: Context,
    query: Operand,
    key: Operand,
    value: Operand,
    dropout_p: Number = 0.0,
    is_causal: bool = False,
    attn_mask: Operand | None = None,
    scale: Number | None = None,
) -> list[Operand]:
    require_heads(query, key, value)
    require(dropout_p == 0 and key.sizes == value.sizes)
    score = _scaled_and_masked(cx, query, key, attn_mask, scale)
    return attend(cx, Attention(is_causal), query, key, value, score, dim_order(cx.result.strides))


def flash_attention_backward(
    cx: Context,
    upstream: Operand,
    query: Operand,
    key: Operand,
    value: Operand,
    result: Operand,
    logsumexp: Operand,
    dropout_p: Number,
    is_causal: bool,
    attn_mask: Operand | None = None,
    scale: Number | None = None,
) -> list[Operand]:
    require_heads(query, key, value)
    dtype = require_floats(upstream, query, result)
    require(dropout_p == 0 and key.sizes == value.sizes and upstream.sizes == query.sizes == result.sizes)
    require((logsumexp.sizes, logsumexp.dtype) == (query.sizes[:3], dtype))
    if not (scale is None or isinstance(scale, (int, float))):
        raise Unsupported
    function = _score_function(query, key, _scaled_and_masked(cx, query, key, attn_mask, scale))
    template = AttentionBackward(is_causal, scale, _microkernel(query))
    inputs = [*_rows(cx, template.kernel, upstream, query, key, value, result), cx.view(logsumexp)]
    outputs = [(x.sizes, dtype, (0, 2, 1, 3)) for x in (query, key, value)]
    return cx.template(template, inputs, outputs, functions=[function], epilogue=False)
