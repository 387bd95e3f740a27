"""Operators that rearrange elements by position alone: joins, padding, flips, and writes into a view."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch

from framejit.compiler import ops
from framejit.compiler.index import Index, at_most, dot, hint, maximum, minimum
from framejit.compiler.ir import Mode
from framejit.compiler.layout import Layout, Sizes, extent, is_dense, is_nested, positions, unravel
from framejit.compiler.lowering.context import Context, Number, Position, require, variables
from framejit.compiler.lowering.elements import multiply_add, wrap_dim
from framejit.compiler.lowering.operand import Operand, Patch
from framejit.compiler.lowering.registry import lowering
from framejit.compiler.ops import Scalar, indirect_values
from framejit.support.dtypes import NUMBERS

# An inlined `cat` evaluates every piece for every element.
MAX_INLINED_PIECES = 3
_MAX_FUSED_PIECES = 4
_SHORTEST_RUN = 4  # shorter pieces of a longer row are stored one element at a time


def replaced(index: Sequence[Index], dim: int, *new: Index) -> Position:
    return (*index[:dim], *new, *index[dim + 1 :])


def _transposes(cx: Context) -> bool:
    """For elements of eight bytes, a tiled transposition is no faster than ATen's plain loop."""
    return cx.result.strides[-1] == 1 and all(x.rank > 1 and x.strides[-1] != 1 for x in cx.operands)


@lowering("cat")
def cat(cx: Context, tensors: Sequence[Operand], dim: int = 0) -> Operand:
    sizes, strides, dtype = cx.result
    dim = wrap_dim(dim, len(sizes))
    pieces = [x for x in tensors if x.sizes != (0,)]
    require(all(x.rank == len(sizes) for x in pieces))
    pieces = [x for x in pieces if 0 not in x.sizes]
    starts = list(itertools.accumulate((x.sizes[dim] for x in pieces), initial=0))

    def element(index: Position) -> Scalar:
        value = None
        for x, start in zip(pieces, starts, strict=False):
            inside = ops.in_range(index[dim] - start, x.sizes[dim])
            piece = ops.cast(x.load(replaced(index, dim, index[dim] - start), inside), dtype)
            value = piece if value is None else ops.where(inside, piece, value)
        assert value
        return value

    if len(pieces) <= (MAX_INLINED_PIECES if cx.is_inlined else 1):
        return cx.pointwise(element)
    longest_run = max(hint(x.sizes[dim] * strides[dim]) for x in pieces)
    if dtype.itemsize == 8 and (longest_run < _SHORTEST_RUN < hint(sizes[dim]) or _transposes(cx)):
        cx.require_fusion()
    buffer = cx.buffer(cx.result)
    for x, start in zip(pieces, starts, strict=False):
        index = positions(x.sizes)
        address = dot(index, strides) + start * strides[dim]
        cx.write(buffer, index, address, x.load(index), is_piece=len(pieces) <= _MAX_FUSED_PIECES)
    return cx.stored(buffer)


@lowering("stack")
def stack(cx: Context, tensors: Sequence[Operand], dim: int = 0) -> Operand:
    dim = wrap_dim(dim, len(cx.result.sizes))
    require(all(x.sizes == tensors[0].sizes for x in tensors))
    return cat(cx, [x.unsqueeze(dim) for x in tensors], dim)


def _placed(cx: Context, x: Operand, starts: Sequence[Index], fill: Scalar) -> Operand:
    """`x` with its first element at `starts`, and `fill` all around."""

    def element(index: Position) -> Scalar:
        inner = [at - start for at, start in zip(index, starts, strict=True)]
        inside = functools.reduce(Scalar.__and__, map(ops.in_range, inner, x.sizes), ops.TRUE)
        return ops.where(inside, x.load(inner, inside), fill)

    return cx.pointwise(element)


@lowering("constant_pad_nd")
def constant_pad(cx: Context, x: Operand, pad: Sequence[Index], value: Number = 0) -> Operand:
    require(len(pad) % 2 == 0 and len(pad) <= 2 * x.rank)
    for size, before, after in zip(reversed(x.sizes), pad[::2], pad[1::2], strict=False):
        cx.check_size(size + minimum(before, 0) + minimum(after, 0))
    starts = [0] * (x.rank - len(pad) // 2) + list(pad[-2::-2])
    return _placed(cx, x, starts, cx.number(value, x.dtype, checked=True))


def _from_start(position: Index, size: Index) -> Index:
    """A position that may count from the end."""
    is_negative = minimum(maximum(-position, 0), 1)
    return position + is_negative * size


def _slice_start(start: Index | None, size: Index) -> Index:
    return minimum(maximum(_from_start(start or 0, size), 0), size)


@lowering("slice_backward")
def slice_backward(
    cx: Context, grad: Operand, sizes: Sizes, dim: int, start: Index, end: Index, step: Index
) -> Operand:
    dim = wrap_dim(dim, grad.rank)
    zero = ops.constant(0, grad.dtype)
    if step != 1:
        return slice_scatter(cx, cx.pointwise(lambda _: zero), grad, dim, start, end, step)
    return _placed(cx, grad, replaced([0] * grad.rank, dim, _slice_start(start, sizes[dim])), zero)


@lowering("select_backward")
def select_backward(cx: Context, grad: Operand, sizes: Sizes, dim: int, index: Index) -> Operand:
    dim = wrap_dim(dim, len(sizes))
    starts = replaced([0] * len(sizes), dim, _from_start(index, sizes[dim]))
    return _placed(cx, grad.unsqueeze(dim), starts, ops.constant(0, grad.dtype))


def _overwritten(cx: Context, base: Operand, source: Operand, strides: Sizes, offset: Index) -> Operand:
    """`base`, with `source` written to the view of the result that has these strides and offset."""
    index = positions(source.sizes)
    patch, inner = Patch(base, source, source.sizes, dot(index, strides) + offset), source.storage.patch
    # A write through a view of a view arrives as an update of the inner view, written back whole.
    if inner and source.layout == source.storage.layout and base.strides == cx.result.strides:
        region = Operand(base.storage, source.sizes, strides, base.offset + offset)
        if region.load(index) is inner.base.load(index):
            address = dot(unravel(inner.address, source.sizes, source.strides), strides) + offset
            patch = inner._replace(base=base, address=address)
    return patched(cx, patch)


def patched(cx: Context, patch: Patch) -> Operand:
    base, source, sizes, address, mode, colliding = patch
    index, is_plain = positions(sizes), mode is Mode.SET and not indirect_values(address)
    buffer, source = cx.updatable(base, source, address if is_plain else None)
    cx.write(buffer, index, address, source.load(index), mode, variables(index[dim] for dim in colliding))
    result = cx.stored(buffer)
    result.storage.patch = patch._replace(source=source)
    return result


def _agree(given: Sequence[Index], wanted: Sequence[Index]) -> bool:
    """Whether sizes can be equal. Shape inference has guarded on the symbolic ones."""
    pairs = zip(given, wanted, strict=False)
    return len(given) == len(wanted) and not any(isinstance(a - b, int) and a != b for a, b in pairs)


def slice_bounds(
    base: Operand, source: Operand, dim: int, start: Index | None, end: Index | None, step: Index
) -> tuple[Index, Index]:
    """Of the part of `base` that `source` is written to."""
    size = base.sizes[dim]
    start = _slice_start(start, size)
    end = size if end is None or (isinstance(end, int) and end >= 1 << 62) else _slice_start(end, size)
    require(_agree(source.sizes, replaced(base.sizes, dim, (end - start + step - 1) // step)))
    return start, end


@lowering("slice_scatter")
def slice_scatter(
    cx: Context,
    base: Operand,
    source: Operand,
    dim: int = 0,
    start: Index | None = None,
    end: Index | None = None,
    step: Index = 1,
) -> Operand:
    require(base.rank and at_most(1, step))
    dim = wrap_dim(dim, base.rank)
    strides, (start, _) = cx.result.strides, slice_bounds(base, source, dim, start, end, step)
    if source.sizes == base.sizes:
        return cx.pointwise(source.load)
    return _overwritten(cx, base, source, replaced(strides, dim, strides[dim] * step), start * strides[dim])


@lowering("select_scatter")
def select_scatter(cx: Context, base: Operand, source: Operand, dim: int, index: Index) -> Operand:
    require(base.rank)
    dim = wrap_dim(dim, base.rank)
    size, strides = base.sizes[dim], cx.result.strides
    index = _from_start(index, size)
    require(_agree(source.sizes, replaced(base.sizes, dim)))
    if not (at_most(0, index) and at_most(index + 1, size)):
        require(at_most(1, size))
        cx.check((), lambda _: ops.in_range(index, size))
        index = ops.indirect(ops.index(index), size)
    return _overwritten(cx, base, source, replaced(strides, dim), index * strides[dim])


@lowering("diagonal_scatter")
def diagonal_scatter(
    cx: Context, base: Operand, source: Operand, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Operand:
    dims = rows, columns = wrap_dim(dim1, base.rank), wrap_dim(dim2, base.rank)
    require(rows != columns and isinstance(offset, int))
    down, across = max(-offset, 0), max(offset, 0)
    sizes, strides, _ = cx.result
    others = [dim for dim in range(base.rank) if dim not in dims]
    length = minimum(sizes[rows] - down, sizes[columns] - across)
    require(_agree(source.sizes, (*(sizes[dim] for dim in others), length)))
    steps = (*(strides[dim] for dim in others), strides[rows] + strides[columns])
    return _overwritten(cx, base, source, steps, down * strides[rows] + across * strides[columns])


def _require_inside(base: Operand, sizes: Sizes, strides: Sizes, offset: Index) -> None:
    require(base.offset == 0 and is_dense(base.sizes, base.strides) and all(at_most(0, x) for x in (*strides, offset)))
    require(at_most(offset + extent(sizes, strides), base.numel))


@lowering("as_strided")
def as_strided(cx: Context, base: Operand, sizes: Sizes, strides: Sizes, offset: Index | None = None) -> Operand:
    _require_inside(base, tuple(sizes), tuple(strides), offset or 0)
    cx.realize(base.storage)
    return Operand(base.storage, tuple(sizes), tuple(strides), offset or 0)


@lowering("as_strided_scatter")
def as_strided_scatter(
    cx: Context, base: Operand, source: Operand, sizes: Sizes, strides: Sizes, offset: Index | None = None
) -> Operand:
    _require_inside(base, tuple(sizes), tuple(strides), offset or 0)
    require(base.layout == cx.result and source.sizes == tuple(sizes) and is_nested(source.sizes, tuple(strides)))
    return _overwritten(cx, base, source, tuple(strides), offset or 0)


@lowering("flip")
def flip(cx: Context, x: Operand, dims: Sequence[int]) -> Operand:
    flipped = {wrap_dim(dim, x.rank) for dim in dims}
    require(len(flipped) == len(dims))
    return cx.pointwise(
        lambda index: x.load([x.sizes[dim] - 1 - at if dim in flipped else at for dim, at in enumerate(index)])
    )


@lowering("roll")
def roll(cx: Context, x: Operand, shifts: Sequence[Index], dims: Sequence[int] = ()) -> Operand:
    require(x.rank and len(shifts) == max(len(dims), 1) and all(at_most(1, size) for size in x.sizes))
    if not dims:
        flat = cx.reshape(x, [x.numel])
        rolled = cx.inline(torch.ops.aten.roll.default, Layout.dense(flat.sizes, x.dtype), flat, shifts, [0])
        return cx.reshape(rolled, x.sizes)

    def element(index: Position) -> Scalar:
        for shift, given in zip(shifts, dims, strict=True):
            dim = wrap_dim(given, x.rank)
            index = replaced(index, dim, (index[dim] - shift) % x.sizes[dim])
        return x.load(index)

    return cx.pointwise(element)


@lowering("repeat")
def repeat(cx: Context, x: Operand, repeats: Sequence[Index]) -> Operand:
    require(len(repeats) >= x.rank and all(at_most(1, size) for size in x.sizes))
    cx.reused(x)
    return cx.pointwise(
        lambda index: x.load([at % size for at, size in zip(index[len(index) - x.rank :], x.sizes, strict=True)])
    )


def _triangle(sign: int, cx: Context, x: Operand, diagonal: Index = 0) -> Operand:
    require(x.rank >= 2 and (not isinstance(diagonal, int) or abs(diagonal) < 1 << 31))
    if x.dtype.itemsize == 8 and _transposes(cx):
        cx.require_fusion()

    def element(index: Position) -> Scalar:
        # Select rather than multiply by a mask: NaN * 0 is NaN.
        return ops.where(ops.nonnegative(sign * (index[-1] - index[-2] - diagonal)), x.load(index), 0)

    return cx.pointwise(element)


lowering("triu")(functools.partial(_triangle, 1))
lowering("tril")(functools.partial(_triangle, -1))


@lowering("diag_embed")
def diagonal_matrix(cx: Context, x: Operand, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Operand:
    dims = rows, columns = wrap_dim(dim1, x.rank + 1), wrap_dim(dim2, x.rank + 1)
    require(rows != columns and isinstance(offset, int) and at_most(1, x.sizes[-1]))
    cx.require_fusion()
    cx.reused(x)

    def element(index: Position) -> Scalar:
        others = (at for dim, at in enumerate(index) if dim not in dims)
        along = index[min(dims)] - max(-offset if rows < columns else offset, 0)
        value = x.load((*others, maximum(minimum(along, x.sizes[-1] - 1), 0)))
        return ops.where(ops.in_range(index[columns] - index[rows] - offset, 1), value, 0)

    return cx.pointwise(element)


lowering("diagonal_backward")(lambda cx, grad, sizes, *diagonal: diagonal_matrix(cx, grad, *diagonal))


@lowering("linalg_cross")
def cross_product(cx: Context, a: Operand, b: Operand, *, dim: int = -1) -> Operand:
    require(a.dtype == b.dtype and a.dtype in NUMBERS and a.rank == b.rank > 0)
    dim = wrap_dim(dim, a.rank)
    require(a.sizes[dim] == b.sizes[dim] == 3)
    a, b = cx.reused(a), cx.reused(b)

    def element(index: Position) -> Scalar:
        second, third = (replaced(index, dim, (index[dim] + step) % 3) for step in (1, 2))
        return multiply_add(a.load(second), b.load(third), -(a.load(third) * b.load(second)))

    return cx.pointwise(element)


@lowering("pixel_shuffle")
def pixel_shuffle(cx: Context, x: Operand, factor: int) -> Operand:
    require(x.rank >= 3 and isinstance(factor, int) and factor > 0)

    def element(index: Position) -> Scalar:
        *batch, channel, row, column = index
        source = (channel * factor + row % factor) * factor + column % factor
        return x.load((*batch, source, row // factor, column // factor))

    return cx.pointwise(element)


@lowering("pixel_unshuffle")
def pixel_unshuffle(cx: Context, x: Operand, factor: int) -> Operand:
    require(x.rank >= 3 and isinstance(factor, int) and factor > 0)

    def element(index: Position) -> Scalar:
        *batch, channel, row, column = index
        within = channel // factor % factor, channel % factor
        return x.load((*batch, channel // factor**2, row * factor + within[0], column * factor + within[1]))

    return cx.pointwise(element)
