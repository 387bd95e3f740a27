"""Gathers and scatters: operators whose positions come from a tensor.

Each checks its whole index tensor in a loop of its own, as eager would, even if only part of the result is used. The
access itself is clamped, so it is safe in whichever order the two run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from framejit.compiler import ops
from framejit.compiler.index import Index, at_most, dot, hint, product
from framejit.compiler.ir import Mode
from framejit.compiler.layout import Layout, Sizes, dense_strides, positions, unravel
from framejit.compiler.lowering.context import Context, Number, Position, require
from framejit.compiler.lowering.elements import common_dtype, equal, maximum, minimum, wrap_dim
from framejit.compiler.lowering.movement import patched, replaced
from framejit.compiler.lowering.operand import Operand, Patch
from framejit.compiler.lowering.registry import lowering
from framejit.compiler.ops import Scalar
from framejit.support.dtypes import FLOATS, NUMBERS

Lookup = Callable[[Sequence[Index]], Index]

_LONGEST_SEARCHED = 1 << 20  # each step of a bisection is written out
_LONGEST_SEARCHED_FASTER = 256  # than by ATen


def lookup(cx: Context, indices: Operand, size: Index, *, wraps: bool = False) -> Lookup:
    """Check that the indices lie in a dim of this size. Returns a function from their position to what they select."""
    require(indices.dtype in (torch.int32, torch.int64) and at_most(1, size))
    cx.reused(indices)

    def selected(index: Sequence[Index]) -> Scalar:
        value = ops.cast(indices.load(index), torch.int64)
        return ops.where(value < 0, value + ops.index(size), value) if wraps else value

    distinct = tuple(1 if step == 0 else length for length, step in zip(indices.sizes, indices.strides, strict=True))
    cx.check(distinct, lambda index: (selected(index) >= 0) & (selected(index) < ops.index(size)))
    return lambda index: ops.indirect(selected(index), size)


def _gathered(cx: Context, x: Operand, source: Callable[[Position], Sequence[Index]]) -> Operand:
    if hint(x.numel) < hint(product(cx.result.sizes)):
        cx.reused(x)
    return cx.pointwise(lambda index: x.load(source(index)))


@lowering("embedding")
def embedding(cx: Context, weight: Operand, indices: Operand, *options_for_backward: Any) -> Operand:
    require(weight.rank == 2)
    row = lookup(cx, indices, weight.sizes[0])
    return _gathered(cx, weight, lambda index: (row(index[:-1]), index[-1]))


@lowering("index_select")
def index_select(cx: Context, x: Operand, dim: int, indices: Operand) -> Operand:
    require(x.rank and indices.rank <= 1)
    dim = wrap_dim(dim, x.rank)
    if x.rank > 1 and x.strides[dim] == 1 and x.dtype == torch.float32:  # ATen has a loop for just this
        cx.require_fusion()
    pick = lookup(cx, indices, x.sizes[dim])
    return _gathered(cx, x, lambda index: replaced(index, dim, pick([index[dim]])))


def _require_no_larger(small: Operand, large: Operand, but: int | None = None) -> None:
    require(small.rank == large.rank > 0)
    require(all(dim == but or at_most(size, large.sizes[dim]) for dim, size in enumerate(small.sizes)))


@lowering("gather")
def gather(cx: Context, x: Operand, dim: int, indices: Operand, *, sparse_grad: bool = False) -> Operand:
    dim = wrap_dim(dim, x.rank)
    _require_no_larger(indices, x, but=dim)
    pick = lookup(cx, indices, x.sizes[dim])
    return _gathered(cx, x, lambda index: replaced(index, dim, pick(index)))


def broadcast(shapes: Sequence[Sizes]) -> Sizes:
    sizes: list[Index] = []
    for back in range(max(map(len, shapes)), 0, -1):
        found = {shape[-back] for shape in shapes if len(shape) >= back} - {1}
        require(len(found) <= 1)
        sizes.append(found.pop() if found else 1)
    return tuple(sizes)


class _Subscript:
    """`x[indices]` with integer tensors. Their dims stay in place if they are neighbours, and otherwise come first."""

    def __init__(self, cx: Context, x: Operand, indices: Sequence[Operand | None]) -> None:
        given = {dim: tensor for dim, tensor in enumerate(indices) if tensor is not None}
        require(given and len(indices) <= x.rank)
        common = broadcast([tensor.sizes for tensor in given.values()])
        start = min(given) if max(given) - min(given) + 1 == len(given) else 0
        rest = [size for dim, size in enumerate(x.sizes) if dim not in given]
        self.sizes = (*rest[:start], *common, *rest[start:])
        self.looked_up = slice(start, start + len(common))
        self._rank = x.rank
        self._picks = {dim: lookup(cx, tensor, x.sizes[dim], wraps=True) for dim, tensor in given.items()}

    def source(self, index: Position) -> Position:
        common = index[self.looked_up]
        rest = iter(index[: self.looked_up.start] + index[self.looked_up.stop :])
        return tuple(self._picks[dim](common) if dim in self._picks else next(rest) for dim in range(self._rank))


@lowering("index.Tensor _unsafe_index.Tensor")
def subscript(cx: Context, x: Operand, indices: Sequence[Operand | None]) -> Operand:
    return _gathered(cx, x, _Subscript(cx, x, indices).source)


def scatter_into(
    cx: Context,
    base: Operand,
    source: Operand,
    sizes: Sizes,
    looked_up: slice,
    target: Callable[[Position], Sequence[Index]],
    mode: Mode,
) -> Operand:
    """`base` with `source`, broadcast to `sizes`, written at the targets. Only the `looked_up` dims can collide."""
    require(source.dtype == base.dtype and (mode is Mode.SCATTER or base.dtype in NUMBERS))
    address = dot(target(positions(sizes)), cx.result.strides)
    return patched(cx, Patch(base, source, sizes, address, mode, range(len(sizes))[looked_up]))


def _constant(cx: Context, number: Number, dtype: torch.dtype) -> Operand:
    return cx.pointwise(lambda _: cx.number(number, dtype, checked=True), Layout((), (), dtype))


def only_mask(x: Operand, indices: Sequence[Operand | None]) -> Operand | None:
    """The mask, if the subscript is `x[mask]`, `x[:, mask]` or the like."""
    *skipped, mask = indices
    if mask is None or mask.dtype != torch.bool or any(skipped):
        return None
    require(mask.sizes == x.sizes[len(skipped) : len(skipped) + mask.rank])
    return mask


def _masked_put(cx: Context, x: Operand, first: int, mask: Operand, values: Operand, accumulate: bool) -> Operand:
    """Only with the same values for every selected position: otherwise their number depends on data."""
    stop = first + mask.rank
    rest = x.sizes[stop:]
    require(values.dtype == x.dtype and (not accumulate or x.dtype in NUMBERS))
    require(broadcast([rest, values.sizes]) == rest)

    def element(index: Position) -> Scalar:
        old, new = x.load(index), values.load(index[stop:])
        return ops.where(mask.load(index[first:stop]), old + new if accumulate else new, old)

    return cx.pointwise(element)


@lowering("index_put _unsafe_index_put")
def index_put(
    cx: Context, x: Operand, indices: Sequence[Operand | None], values: Operand, accumulate: bool = False
) -> Operand:
    if mask := only_mask(x, indices):
        return _masked_put(cx, x, len(indices) - 1, mask, values, accumulate)
    where = _Subscript(cx, x, indices)
    require(broadcast([where.sizes, values.sizes]) == where.sizes)
    mode = Mode.SCATTER_ADD if accumulate else Mode.SCATTER
    return scatter_into(cx, x, values, where.sizes, where.looked_up, where.source, mode)


def _scatter_slices(
    cx: Context, x: Operand, dim: int, indices: Operand, source: Operand, mode: Mode, wraps: bool = False
) -> Operand:
    require(x.rank and indices.rank <= 1)
    dim = wrap_dim(dim, x.rank)
    sizes = replaced(x.sizes, dim, indices.numel)
    require(source.sizes == (() if wraps else sizes))
    pick = lookup(cx, indices, x.sizes[dim], wraps=wraps)
    looked_up = slice(dim, dim + 1)
    return scatter_into(cx, x, source, sizes, looked_up, lambda index: replaced(index, dim, pick([index[dim]])), mode)


@lowering("index_copy")
def index_copy(cx: Context, x: Operand, dim: int, indices: Operand, source: Operand) -> Operand:
    require(indices.dtype == torch.int64)
    return _scatter_slices(cx, x, dim, indices, source, mode=Mode.SCATTER)


@lowering("index_fill.int_Scalar")
def index_fill(cx: Context, x: Operand, dim: int, indices: Operand, value: Number) -> Operand:
    require(indices.dtype == torch.int64)
    return _scatter_slices(cx, x, dim, indices, _constant(cx, value, x.dtype), mode=Mode.SCATTER, wraps=True)


@lowering("index_add")
def index_add(cx: Context, x: Operand, dim: int, indices: Operand, source: Operand, *, alpha: Number = 1) -> Operand:
    require(source.dtype in NUMBERS)
    if x.rank > 1 and cx.result.strides[wrap_dim(dim, x.rank)] == 1:  # it would add one element at a time
        cx.require_fusion()
    scale = cx.number(alpha, source.dtype, checked=True)
    scaled = cx.pointwise(lambda index: source.load(index) * scale, Layout.dense(source.sizes, source.dtype))
    return _scatter_slices(cx, x, dim, indices, scaled, mode=Mode.SCATTER_ADD)


@lowering("scatter.src scatter.value")
def scatter(
    cx: Context, x: Operand, dim: int, indices: Operand, source: Operand | Number, *, mode: Mode = Mode.SCATTER
) -> Operand:
    dim = wrap_dim(dim, x.rank)
    _require_no_larger(indices, x, but=dim)
    if isinstance(source, Operand):
        _require_no_larger(indices, source)
        source = Operand(source.storage, indices.sizes, source.strides, source.offset)
    else:
        source = _constant(cx, source, x.dtype)
    pick = lookup(cx, indices, x.sizes[dim])
    looked_up = slice(dim, dim + 1)
    return scatter_into(cx, x, source, indices.sizes, looked_up, lambda index: replaced(index, dim, pick(index)), mode)


lowering("scatter_add")(functools.partial(scatter, mode=Mode.SCATTER_ADD))

_REDUCTIONS = {"sum": Mode.SCATTER_ADD, "mean": Mode.SCATTER_ADD, "amax": Mode.SCATTER_MAX, "amin": Mode.SCATTER_MIN}


@lowering("scatter_reduce.two")
def scatter_reduce(
    cx: Context, x: Operand, dim: int, indices: Operand, source: Operand, how: str, *, include_self: bool = True
) -> Operand:
    require(cx.device.type == "cpu" and how in _REDUCTIONS and x.dtype in (FLOATS if how == "mean" else NUMBERS))
    mode, source = _REDUCTIONS[how], cx.reused(source)
    if not include_self:
        x = scatter(cx, x, dim, indices, ops.identity(str(mode.combiner), x.dtype).detail)
    total = scatter(cx, x, dim, indices, source, mode=mode)
    if how != "mean":
        return total
    start = cx.pointwise(lambda _: ops.constant(include_self, x.dtype))
    counts = scatter(cx, start, dim, indices, 1, mode=mode)
    return cx.pointwise(lambda index: total.load(index) / maximum(counts.load(index), 1))


@lowering("index_reduce")
def index_reduce(
    cx: Context, x: Operand, dim: int, indices: Operand, source: Operand, how: str, *, include_self: bool = True
) -> Operand:
    require(how in ("amax", "amin") and x.rank and indices.rank == 1 and indices.dtype == torch.int64)
    dim = wrap_dim(dim, x.rank)
    require(source.sizes == replaced(x.sizes, dim, indices.numel))
    if x.rank > 1 and cx.result.strides[dim] == 1:  # it would go one element at a time
        cx.require_fusion()
    strides = replaced((0,) * x.rank, dim, indices.strides[0])
    everywhere = Operand(indices.storage, source.sizes, strides, indices.offset)
    return scatter_reduce(cx, x, dim, everywhere, source, how, include_self=include_self)


@lowering("put")
def put(cx: Context, x: Operand, indices: Operand, source: Operand, accumulate: bool = False) -> Operand:
    require(indices.dtype == torch.int64 and indices.numel == source.numel)
    count, mode = (source.numel,), Mode.SCATTER_ADD if accumulate else Mode.SCATTER
    pick = lookup(cx, cx.reshape(indices, count), x.numel, wraps=True)

    def target(index: Position) -> Sequence[Index]:
        return unravel(pick(index), x.sizes, dense_strides(x.sizes))

    return scatter_into(cx, x, cx.reshape(source, count), count, slice(1), target, mode)


@lowering("searchsorted.Tensor")
def search(
    cx: Context,
    sequence: Operand,
    x: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Operand | None = None,
) -> Operand:
    """Eager's own bisection, so the result is the same for NaN and for a sequence that is not sorted."""
    require(sorter is None and sequence.rank and (sequence.rank == 1 or sequence.sizes[:-1] == x.sizes[:-1]))
    length, dtype = sequence.sizes[-1], common_dtype((sequence, x))
    require(isinstance(length, int) and length <= _LONGEST_SEARCHED and dtype in NUMBERS)
    assert isinstance(length, int)
    if sequence.rank > 1 or length > _LONGEST_SEARCHED_FASTER:
        cx.require_fusion()
    cx.reused(sequence)

    def element(index: Position) -> Scalar:
        value = ops.cast(x.load(index), dtype)
        start, end = ops.constant(0, torch.int32), ops.constant(length, torch.int32)
        for _ in range(length.bit_length()):
            middle = ops.apply("shift_right", start + end, 1)
            found = ops.cast(sequence.load((*index[:-1], ops.indirect(middle, length))), dtype)
            is_before = found > value if right or side == "right" else found >= value
            start, end = ops.where(is_before, start, minimum(middle + 1, end)), ops.where(is_before, middle, end)
        return start

    return cx.pointwise(element)


@lowering("bucketize.Tensor")
def bucketize(cx: Context, x: Operand, boundaries: Operand, **options: Any) -> Operand:
    require(boundaries.rank == 1)
    return search(cx, boundaries, x, **options)


@lowering("take")
def take(cx: Context, x: Operand, indices: Operand) -> Operand:
    require(indices.dtype == torch.int64)
    flat, pick = cx.reused(cx.reshape(x, [x.numel])), lookup(cx, indices, x.numel, wraps=True)
    return cx.pointwise(lambda index: flat.load([pick(index)]))


@lowering("_assert_async _assert_async.msg")
def assertion(cx: Context, condition: Operand, message: str = "") -> list[Operand]:
    require(cx.device.type == "cpu" and condition.numel == 1)
    cx.check((), lambda _: ops.cast(condition.load(positions(condition.sizes)), torch.bool))
    return []


def scattered_sum(
    cx: Context, source: Operand, looked_up: slice, target: Callable[[Position], Sequence[Index]]
) -> Operand:
    """Zeros, with each element of `source` added at its target."""
    require(source.dtype in FLOATS)
    zeros = cx.pointwise(lambda _: ops.constant(0, source.dtype))
    return scatter_into(cx, zeros, source, source.sizes, looked_up, target, mode=Mode.SCATTER_ADD)


@lowering("embedding_dense_backward")
def embedding_backward(
    cx: Context, grad: Operand, indices: Operand, rows: Index, padding_row: Index, scale_by_frequency: bool
) -> Operand:
    require(not scale_by_frequency and grad.sizes[:-1] == indices.sizes)
    row = lookup(cx, indices, rows)

    def counted(index: Position) -> Scalar:
        is_padding = equal(ops.cast(indices.load(index[:-1]), torch.int64), ops.index(padding_row))
        return grad.load(index) if padding_row == -1 else ops.where(is_padding, 0, grad.load(index))

    source = cx.pointwise(counted, Layout.dense(grad.sizes, grad.dtype))
    return scattered_sum(cx, source, slice(0, -1), lambda index: (row(index[:-1]), index[-1]))
