"""Resizing images, and padding them with their own pixels."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from framejit.compiler import ops
from framejit.compiler.index import Index, at_most, exact_quotient, hint, maximum, minimum, product
from framejit.compiler.layout import Layout, Sizes, dim_order
from framejit.compiler.lowering import elements
from framejit.compiler.lowering.context import Context, Position, require
from framejit.compiler.lowering.movement import replaced
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.registry import lowering
from framejit.compiler.ops import Scalar
from framejit.support.dtypes import FLOATS, REALS

_MOST_SELECTED_COLUMNS = 8


@lowering("upsample_nearest2d")
def enlarge(cx: Context, x: Operand, sizes: Sizes, *scales: object) -> Operand:
    """Only by powers of two: for other factors, eager finds the source pixel with a rounded float."""
    require(x.rank == 4 and x.dtype in REALS)
    factor, across = (exact_quotient(new, old) for new, old in zip(cx.result.sizes[2:], x.sizes[2:], strict=True))
    require(factor == across and factor in (2, 4, 8) and all(scale in (None, factor) for scale in scales))
    assert factor is not None
    cx.reused(x)
    return cx.pointwise(lambda index: x.load((*index[:2], index[2] // factor, index[3] // factor)))


@lowering("upsample_linear1d upsample_bilinear2d upsample_trilinear3d")
def interpolate(cx: Context, x: Operand, sizes: Sizes, aligns_corners: bool, *scales: float | None) -> Operand:
    require(x.rank == len(sizes) + 2 and x.dtype in FLOATS and all(at_most(1, n) for n in x.sizes))
    require(all(isinstance(n, int) and n > 1 for n in (*x.sizes[2:], *cx.result.sizes[2:])))
    require(all(scale is None or isinstance(scale, float) for scale in scales))
    # The first pass goes over all the rows, and shrinking a volume skips most of them.
    require(x.rank < 5 or at_most(product(x.sizes[2:-1]), product(cx.result.sizes[2:-1])))
    for dim in reversed(range(2, x.rank)):  # across first, which needs gathers, while there are few rows
        x = _stretched(cx, cx.reused(x), dim, aligns_corners, dict(enumerate(scales, 2)).get(dim))
    return x


def _stretched(cx: Context, x: Operand, dim: int, aligns_corners: bool, scale: float | None) -> Operand:
    old, new = x.sizes[dim], cx.result.sizes[dim]
    assert isinstance(old, int) and isinstance(new, int)
    step = (old - 1) / (new - 1) if aligns_corners else 1 / scale if scale else old / new

    def element(index: Position) -> Scalar:
        at = ops.cast(ops.cast(ops.index(index[dim]), torch.int32), x.dtype)
        centred = elements.multiply_add(at + 0.5, step, ops.constant(-0.5, x.dtype))
        source = at * step if aligns_corners else elements.maximum(centred, 0)
        first = elements.minimum(ops.cast(source, torch.int32), old - 1)
        weight = elements.minimum(source - ops.cast(first, x.dtype), 1)
        places = [ops.indirect(first + offset, old) for offset in (0, 1)]
        if new == old:
            places, weight = [index[dim]] * 2, ops.constant(0, x.dtype)
        low, high = (x.load(replaced(index, dim, place)) for place in places)
        return low * (ops.constant(1, x.dtype) - weight) + high * weight

    layout = Layout.dense(replaced(x.sizes, dim, new), x.dtype, dim_order(cx.result.strides))
    return cx.pointwise(element, layout if dim > 2 else None)


def _pad_with_pixels(reflects: bool, cx: Context, x: Operand, pad: Sequence[Index]) -> Operand:
    first = x.rank - len(pad) // 2
    require(first in (1, 2) and x.dtype in REALS and all(isinstance(n, int) and n >= 0 for n in pad))
    require(all(at_most(1, size) for size in x.sizes))
    cx.require_fusion()
    for size, before, after in zip(reversed(x.sizes), pad[::2], pad[1::2], strict=False):
        if reflects:
            cx.check_size(size - 1 - maximum(before, after))
    cx.reused(x)

    def source(at: Index, size: Index) -> Index:
        at = minimum(maximum(at, -at), 2 * size - 2 - at) if reflects else at
        return maximum(minimum(at, size - 1), 0)

    def element(index: Position) -> Scalar:
        shifted = [at - before for at, before in zip(index[first:], pad[-2::-2], strict=True)]
        inner = (*index[:first], *map(source, shifted, x.sizes[first:]))
        if dim_order(cx.result.strides)[-1] < first:  # vectors run along the channels
            return x.load(inner)
        column, width = shifted[-1], x.sizes[-1]
        inside = ops.in_range(column, width)
        value = x.load((*inner[:-1], column), inside)
        if hint(pad[0] + pad[1]) > _MOST_SELECTED_COLUMNS:  # only the ends of a row need gathers
            return ops.where(inside, value, x.load(inner, ~inside))
        for border in (*range(-hint(pad[0]), 0), *(width + step for step in range(hint(pad[1])))):
            value = ops.where(ops.in_range(column - border, 1), x.load((*inner[:-1], source(border, width))), value)
        return value

    return cx.pointwise(element)


lowering("reflection_pad1d reflection_pad2d reflection_pad3d")(functools.partial(_pad_with_pixels, True))
lowering("replication_pad1d replication_pad2d replication_pad3d")(functools.partial(_pad_with_pixels, False))


@lowering("reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward")
def fold_reflections(cx: Context, grad: Operand, x: Operand, pad: Sequence[int]) -> Operand:
    """Along each dim, a pixel gets its own gradient, and near an end also that of its mirror image."""
    require(grad.dtype == x.dtype and x.dtype in FLOATS and all(isinstance(n, int) and n >= 0 for n in pad))
    require(cx.result.strides[-1] == 1 or not cx.is_worth_a_call)

    def folded(wide: Operand, dim: int, before: int, after: int) -> Operand:
        size, wide = x.sizes[dim], cx.reused(wide)

        def element(index: Position) -> Scalar:
            at, total = index[dim], wide.load(replaced(index, dim, before + index[dim]))
            mirrored_start = before - at, ops.in_range(at - 1, before)
            mirrored_end = before + 2 * size - 2 - at, ops.in_range(size - 2 - at, after)
            for source, inside in (mirrored_start, mirrored_end):
                total += ops.where(inside, wide.load(replaced(index, dim, source), inside), 0)
            return total

        return cx.pointwise(element, Layout.dense(replaced(wide.sizes, dim, size), x.dtype))

    for dim, before, after in zip(reversed(range(x.rank)), pad[::2], pad[1::2], strict=False):
        grad = folded(grad, dim, before, after)
    return grad
