"""Warping images: grids of coordinates, and bilinear sampling at them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from framejit.compiler import ops
from framejit.compiler.index import Index, at_most, dot, hint
from framejit.compiler.ir import Mode
from framejit.compiler.layout import Layout, Sizes, extent, positions
from framejit.compiler.lowering.context import Context, Position, require, variables
from framejit.compiler.lowering.creation import evenly_spaced
from framejit.compiler.lowering.elements import equal, minimum, multiply_add
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.registry import lowering
from framejit.compiler.lowering.rows import Rows
from framejit.compiler.ops import Scalar, apply, where
from framejit.support.dtypes import FLOATS

_BILINEAR = 0
_ZEROS, _BORDER, _REFLECTION = range(3)
_CORNERS = tuple(itertools.product((0, 1), repeat=2))


@lowering("affine_grid_generator")
def affine_grid(cx: Context, theta: Operand, sizes: Sizes, aligns_corners: bool) -> Operand:
    count, *pixels, axes = cx.result.sizes
    require(theta.dtype in FLOATS and theta.sizes == (count, axes, axes + 1) and all(at_most(2, n) for n in pixels))
    one = ops.constant(1, theta.dtype)
    cx.reused(theta)

    def base(size: Index) -> Operand:
        def coordinate(index: Position) -> Scalar:
            spaced = evenly_spaced(cx, -one, one, size, index[0])
            return spaced if aligns_corners else spaced * cx.number(size - 1, one.dtype) / cx.number(size, one.dtype)

        return cx.reused(cx.pointwise(coordinate, Layout.dense([size], theta.dtype)))

    bases = [base(size) for size in reversed(pixels)]

    def element(index: Position) -> Scalar:
        image, *pixel, axis = index
        total = ops.constant(0, theta.dtype)
        for column, (line, at) in enumerate(zip(bases, reversed(pixel), strict=True)):
            total = multiply_add(line.load([at]), theta.load((image, axis, column)), total)
        return total + theta.load((image, axis, len(pixel)))

    return cx.pointwise(element)


def _in_pixels(cx: Context, given: Scalar, size: Index, padding: int, aligns_corners: bool) -> tuple[Scalar, Scalar]:
    """A grid's coordinate as a place in the image, and how fast that moves with it."""
    last = cx.number(size - 1, given.dtype)
    span = last if aligns_corners else cx.number(size, given.dtype)
    start, slope = ops.constant(0 if aligns_corners else -0.5, given.dtype), span * 0.5
    place = multiply_add(given + 1, slope, start)
    if padding == _REFLECTION:
        distance, period = apply("abs", place - start), span + span
        rest = multiply_add(-apply("trunc", distance / period), period, distance)
        slope = where((rest > period - rest) ^ (place < start), -slope, slope)
        place = where(equal(span, 0), 0, minimum(rest, period - rest) + start)
    if padding != _ZEROS:
        place = minimum(where(place > 0, place, 0), last)  # NaN becomes 0
        slope = where((place > 0) & (place < last), slope, 0)
    return place, slope


class _Samples(NamedTuple):
    """For each `(image, row, column)` of a grid. These are stored, since all the channels share them."""

    fractions: list[Operand]  # down and across
    slopes: list[Operand]
    offsets: dict[tuple[int, ...], Operand]  # of each corner within its channel, or -1 outside it
    reach: Index  # the length of a channel in memory

    @staticmethod
    def of(cx: Context, x: Operand, grid: Operand, strides: Sizes, padding: int, aligns_corners: bool) -> _Samples:
        index, reach = positions(grid.sizes[:3]), extent(x.sizes[2:], strides[2:])
        require(hint(reach) < 1 << 30)
        cx.check_size((1 << 31) - 1 - reach)

        def kept(value: Scalar) -> Operand:
            return cx.reused(cx.pointwise(lambda _: value, Layout.dense(grid.sizes[:3], value.dtype)))

        fractions, slopes, sides = [], [], []
        for axis, size, stride in zip((1, 0), x.sizes[2:], strides[2:], strict=True):
            place, slope = _in_pixels(cx, grid.load((*index, axis)), size, padding, aligns_corners)
            first = apply("floor", place)
            fractions.append(kept(place - first))
            slopes.append(cx.pointwise(lambda _, s=slope: s, fractions[-1].layout))  # type: ignore[misc]
            whole = ops.cast(where(apply("abs", first) < 1 << 30, first, -2), torch.int32)
            limit, step = (cx.number(number, torch.int32) for number in (size, stride))
            sides.append([((at >= 0) & (at < limit), at * step) for at in (whole, whole + 1)])
        offsets = {}
        for corner in _CORNERS:
            (has_row, down), (has_column, across) = sides[0][corner[0]], sides[1][corner[1]]
            offsets[corner] = kept(where(has_row & has_column, down + across, -1))
        return _Samples(fractions, slopes, offsets, reach)

    def share(self, axis: int, side: int, pixel: Sequence[Index]) -> Scalar:
        fraction = self.fractions[axis].load(pixel)
        return fraction if side else 1 - fraction

    def weight(self, corner: Sequence[int], pixel: Sequence[Index]) -> Scalar:
        return self.share(0, corner[0], pixel) * self.share(1, corner[1], pixel)

    def locate(self, corner: tuple[int, ...], index: Position, strides: Sizes) -> tuple[Scalar, Index]:
        """Whether a corner of the sample at `(image, channel, row, column)` is in the image, and its address."""
        offset = self.offsets[corner].load((index[0], *index[2:]))
        return offset >= 0, dot(index[:2], strides[:2]) + ops.indirect(offset, self.reach)


def _require_bilinear(cx: Context, x: Operand, grid: Operand, mode: int, padding: int) -> None:
    """A GPU's kernel treats NaN in another way."""
    require(cx.device.type == "cpu" and mode == _BILINEAR and padding in (_ZEROS, _BORDER, _REFLECTION))
    require(x.dtype == grid.dtype and x.dtype in FLOATS and x.rank == grid.rank == 4)
    require(grid.sizes[::3] == (x.sizes[0], 2) and all(at_most(1, size) for size in x.sizes))


def _corner_values(cx: Context, x: Operand, grid: Operand, *options: int) -> tuple[_Samples, list[Scalar]]:
    view = cx.view(x)
    samples = _Samples.of(cx, x, grid, view.strides, options[0], bool(options[1]))
    index = positions((*x.sizes[:2], *grid.sizes[1:3]))
    located = [samples.locate(corner, index, view.strides) for corner in _CORNERS]
    return samples, [where(inside, ops.load(view.buffer, view.offset + address), 0) for inside, address in located]


@lowering("grid_sampler_2d")
def sample(cx: Context, x: Operand, grid: Operand, mode: int, padding: int, aligns_corners: bool) -> Operand:
    _require_bilinear(cx, x, grid, mode, padding)
    samples, values = _corner_values(cx, x, grid, padding, aligns_corners)

    def element(index: Position) -> Scalar:
        total = ops.constant(0, x.dtype)
        for corner, value in zip(_CORNERS, values, strict=True):
            total = multiply_add(value, samples.weight(corner, (index[0], *index[2:])), total)
        return total

    return cx.pointwise(element)


@lowering("grid_sampler_2d_backward")
def sample_backward(
    cx: Context,
    upstream: Operand,
    x: Operand,
    grid: Operand,
    mode: int,
    padding: int,
    aligns_corners: bool,
    wanted: Sequence[bool],
) -> list[Operand | None]:
    _require_bilinear(cx, x, grid, mode, padding)
    require(upstream.dtype == x.dtype and upstream.sizes == (*x.sizes[:2], *grid.sizes[1:3]))
    require(len(cx.results) == 1 + wanted[0])
    upstream, grid = cx.reused(upstream), cx.reused(grid)
    of_image = _image_gradient(cx, upstream, x, grid, padding, aligns_corners) if wanted[0] else None
    return [of_image, _grid_gradient(cx, upstream, x, grid, padding, aligns_corners)]


def _image_gradient(
    cx: Context, upstream: Operand, x: Operand, grid: Operand, padding: int, aligns_corners: bool
) -> Operand:
    buffer, index = cx.buffer(Layout.dense(x.sizes, x.dtype)), positions(upstream.sizes)
    samples = _Samples.of(cx, x, grid, buffer.strides, padding, aligns_corners)
    cx.write(buffer, positions(x.sizes), dot(positions(x.sizes), buffer.strides), ops.constant(0, x.dtype))
    for corner in _CORNERS:
        inside, address = samples.locate(corner, index, buffer.strides)
        share = upstream.load(index) * samples.weight(corner, (index[0], *index[2:]))
        cx.write(buffer, index, address, where(inside, share, 0), Mode.SCATTER_ADD, variables(index[2:]))
    return cx.stored(buffer)


def _grid_gradient(
    cx: Context, upstream: Operand, x: Operand, grid: Operand, padding: int, aligns_corners: bool
) -> Operand:
    samples, (upper_left, upper_right, lower_left, lower_right) = _corner_values(cx, x, grid, padding, aligns_corners)
    rows = Rows(cx, upstream.sizes, [1])
    pixel = (rows.index[0], *rows.index[2:])
    rises = (lower_left - upper_left, lower_right - upper_right), (upper_right - upper_left, lower_right - lower_left)
    totals = []
    for axis, (near, far) in enumerate(rises):
        rise = near * samples.share(1 - axis, 0, pixel) + far * samples.share(1 - axis, 1, pixel)
        totals.append(rows.keep(rows.reduce("add", rise * upstream.load(rows.index))))

    def element(index: Position) -> Scalar:
        by_axis = zip(totals, samples.slopes, strict=True)
        down, across = (total.load((index[0], 0, *index[1:3])) * slope.load(index[:3]) for total, slope in by_axis)
        return where(ops.nonnegative(index[3] - 1), down, across)

    return cx.pointwise(element, cx.results[-1])
