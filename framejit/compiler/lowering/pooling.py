"""Pooling in two or three dims, `unfold` and `fold`. Small windows are unrolled, so that they fuse like any formula."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from framejit.compiler import ops
from framejit.compiler.index import Index, at_most, dot, exact_quotient, hint, maximum, minimum, product
from framejit.compiler.layout import Layout, Sizes, dense_strides, dim_order, unravel
from framejit.compiler.lowering.context import Context, Position, require
from framejit.compiler.lowering.elements import equal, is_nan, widen
from framejit.compiler.lowering.indexing import lookup, scattered_sum
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.registry import lowering
from framejit.compiler.lowering.rows import Rows
from framejit.compiler.ops import Scalar
from framejit.support.dtypes import FLOATS, REALS

_UNROLLED_WINDOW = 9

Numbers: TypeAlias = "Sequence[Index] | Index"  # one for all the axes, or one for each


class _Axis(NamedTuple):
    size: Index
    kernel: Index
    stride: Index
    padding: Index
    dilation: Index

    @property
    def depth(self) -> int:
        """How many windows can cover one pixel."""
        return -(-hint(self.kernel) // hint(self.stride))

    @property
    def windows(self) -> Index:
        return (self.size + 2 * self.padding - self.dilation * (self.kernel - 1) - 1) // self.stride + 1

    def start(self, window: Index) -> Index:
        return window * self.stride - self.padding

    def averaged(self, window: Index, counts_padding: bool) -> Index:
        """How many elements an average is over."""
        start, margin = self.start(window), self.padding if counts_padding else 0
        return minimum(start + self.kernel, self.size + margin) - maximum(start, -margin)


class _Cover(NamedTuple):
    """A pixel, and a window that may cover it."""

    batch: Position
    pixel: Position
    window: list[Index]
    tap: list[Index]  # the pixel's place in the window
    holds: Scalar


def _axes(count: int, x: Operand, kernel: Numbers, stride: Numbers, padding: Numbers, dilation: Numbers) -> list[_Axis]:
    def each(numbers: Numbers) -> Sequence[Index]:
        numbers = numbers if isinstance(numbers, Sequence) else [numbers]
        require(len(numbers) in (1, count))
        return list(numbers) * (count // len(numbers))

    require(x.dtype in REALS and x.rank - count in (1, 2))
    axes = list(map(_Axis, x.sizes[-count:], *map(each, (kernel, stride or kernel, padding, dilation))))
    require(all(at_most(1, n) for axis in axes for n in (axis.kernel, axis.stride, axis.dilation)))
    require(all(at_most(0, axis.padding) and at_most(2 * axis.padding, axis.kernel) for axis in axes))
    return axes


class _Windows:
    """Rows that are the windows of the last dims."""

    def __init__(self, cx: Context, x: Operand, axes: Sequence[_Axis]) -> None:
        taps, first = range(x.rank, x.rank + len(axes)), x.rank - len(axes)
        order = (*dim_order(cx.result.strides), *taps)
        self.rows = Rows(cx, (*cx.result.sizes, *(axis.kernel for axis in axes)), taps, order, _UNROLLED_WINDOW)
        index = self.rows.index
        self.number = index[first : x.rank]
        steps = zip(axes, self.number, index[x.rank :], strict=True)
        self.pixel = [axis.start(window) + tap * axis.dilation for axis, window, tap in steps]
        self.inside = functools.reduce(operator.and_, map(ops.in_range, self.pixel, x.sizes[first:]))
        self.value = widen(cx.reused(x).load((*index[:first], *self.pixel), self.inside))


def _max_pool(
    count: int,
    cx: Context,
    x: Operand,
    kernel: Numbers,
    stride: Numbers = (),
    padding: Numbers = 0,
    dilation: Numbers = 1,
    ceil_mode: bool = False,
) -> tuple[Operand, Operand]:
    axes = _axes(count, x, kernel, stride, padding, dilation)
    is_wide = hint(product(axis.kernel for axis in axes)) > _UNROLLED_WINDOW
    if ((count == 3 or is_wide) and x.strides[-1] != 1) or (count == 3 and x.dtype == torch.float64):
        cx.require_fusion()
    windows, plane = _Windows(cx, x, axes), x.sizes[-count:]
    rows, inside = windows.rows, windows.inside
    value = ops.where(inside, windows.value, -math.inf)
    peak = rows.reduce("maximum", value)
    # Eager reports the first maximum, but the last NaN. One minimum finds both if a NaN's place counts backwards.
    dtype = torch.int32 if at_most(product(plane), 1 << 30) else torch.int64
    place = ops.cast(ops.index(dot(windows.pixel, dense_strides(plane))), dtype)
    rank = ops.where(is_nan(value), ~place, ops.where(inside & equal(value, peak), place, torch.iinfo(dtype).max))
    best = rows.reduce("minimum", rank)
    return rows.result(peak), rows.result(ops.cast(ops.where(best < 0, ~best, best), torch.int64), cx.results[1])


def _is_covered_by_few(axes: Sequence[_Axis]) -> bool:
    if not all(isinstance(n, int) for axis in axes for n in axis[1:]) or any(axis.dilation != 1 for axis in axes):
        return False
    return math.prod(axis.depth for axis in axes) <= _UNROLLED_WINDOW


def _covering_sum(cx: Context, axes: Sequence[_Axis], windows: Sizes, term: Callable[[_Cover], Scalar]) -> Operand:
    """Each pixel adds up a term for each of the few windows that cover it, first to last."""

    def share(index: Position, steps_back: Sequence[int]) -> Scalar:
        cover = _Cover(index[: -len(axes)], index[-len(axes) :], [], [], ops.TRUE)
        for axis, at, back, count in zip(axes, cover.pixel, steps_back, windows, strict=True):
            cover.window.append(window := (at + axis.padding) // axis.stride - back)
            cover.tap.append(tap := (at + axis.padding) % axis.stride + back * axis.stride)
            cover = cover._replace(holds=cover.holds & ops.in_range(window, count) & ops.in_range(tap, axis.kernel))
        return ops.where(cover.holds, term(cover), 0)

    steps = list(itertools.product(*(range(axis.depth) for axis in axes)))[::-1]
    return cx.pointwise(lambda index: functools.reduce(operator.add, (share(index, back) for back in steps)))


def _max_pool_backward(count: int, cx: Context, grad: Operand, x: Operand, *options_then_places: object) -> Operand:
    places, plane = options_then_places[-1], x.sizes[-count:]
    assert isinstance(places, Operand)
    require(grad.sizes == places.sizes and grad.dtype == x.dtype and all(at_most(1, size) for size in plane))
    if cx.result.strides[-1] != 1:
        cx.require_fusion()
    place = lookup(cx, places, product(plane))

    def target(index: Position) -> Position:
        return (*index[:-count], *unravel(place(index), plane, dense_strides(plane)))

    return scattered_sum(cx, grad, slice(-count, None), target)


class _Average(NamedTuple):
    """The operator's options."""

    kernel: Numbers
    stride: Numbers = ()
    padding: Numbers = 0
    ceil_mode: bool = False
    counts_padding: bool = True
    divisor: Index | None = None

    def of(self, total: Scalar, axes: Sequence[_Axis], window: Sequence[Index]) -> Scalar:
        require(self.divisor != 0)
        counts = (axis.averaged(at, self.counts_padding) for axis, at in zip(axes, window, strict=True))
        return total / ops.cast(ops.index(product(counts) if self.divisor is None else self.divisor), total.dtype)


def _average_pool(count: int, cx: Context, x: Operand, *options: Any) -> Operand:
    axes = _axes(count, x, *(average := _Average(*options))[:3], 1)
    require(count == 2 or all(at_most(axis.kernel, axis.size) for axis in axes))
    windows = _Windows(cx, x, axes)
    total = windows.rows.reduce("add", ops.where(windows.inside, windows.value, 0))
    return windows.rows.result(average.of(total, axes, windows.number))


def _average_pool_backward(count: int, cx: Context, grad: Operand, x: Operand, *options: Any) -> Operand:
    axes = _axes(count, x, *(average := _Average(*options))[:3], 1)
    require(grad.dtype == x.dtype and _is_covered_by_few(axes))
    layout = Layout.dense(grad.sizes, torch.promote_types(grad.dtype, torch.float32), dim_order(grad.strides))
    shares = cx.reused(cx.pointwise(lambda at: average.of(widen(grad.load(at)), axes, at[-count:]), layout))
    return _covering_sum(cx, axes, grad.sizes[-count:], lambda at: shares.load((*at.batch, *at.window), at.holds))


def _even_kernel(count: int, x: Operand, sizes: Sizes) -> list[Index]:
    require(x.rank >= count == len(sizes))
    kernel = [length for pair in zip(x.sizes[-count:], sizes, strict=True) if (length := exact_quotient(*pair))]
    require(len(kernel) == count)
    return kernel


def _adaptive_pool(count: int, cx: Context, x: Operand, sizes: Sizes) -> Operand:
    return _average_pool(count, cx, x, _even_kernel(count, x, sizes))


def _adaptive_max_pool(count: int, cx: Context, x: Operand, sizes: Sizes) -> tuple[Operand, Operand]:
    return _max_pool(count, cx, x, _even_kernel(count, x, sizes))


def _adaptive_pool_backward(count: int, cx: Context, grad: Operand, x: Operand) -> Operand:
    return _average_pool_backward(count, cx, grad, x, _even_kernel(count, x, grad.sizes[-count:]))


for _count in (2, 3):
    lowering(f"max_pool{_count}d_with_indices")(functools.partial(_max_pool, _count))
    lowering(f"max_pool{_count}d_with_indices_backward")(functools.partial(_max_pool_backward, _count))
    lowering(f"adaptive_max_pool{_count}d")(functools.partial(_adaptive_max_pool, _count))
    lowering(f"adaptive_max_pool{_count}d_backward")(functools.partial(_max_pool_backward, _count))
    lowering(f"avg_pool{_count}d")(functools.partial(_average_pool, _count))
    lowering(f"avg_pool{_count}d_backward")(functools.partial(_average_pool_backward, _count))
    lowering(f"_adaptive_avg_pool{_count}d")(functools.partial(_adaptive_pool, _count))
    lowering(f"_adaptive_avg_pool{_count}d_backward")(functools.partial(_adaptive_pool_backward, _count))


@lowering("im2col")
def patches(cx: Context, x: Operand, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Operand:
    require(x.rank in (3, 4) and x.dtype in REALS)
    require(all(len(numbers) == 2 for numbers in (kernel, dilation, padding, stride)))
    axes = list(map(_Axis, x.sizes[-2:], kernel, stride, padding, dilation))
    require(all(isinstance(n, int) for axis in axes for n in axis[1:]))
    counts = [axis.windows for axis in axes]
    require(all(at_most(1, n) for n in counts))
    cx.reused(x)

    def element(index: Position) -> Scalar:
        steps = zip(axes, index[-2:], index[-4:-2], strict=True)
        pixel = [axis.start(window) + tap * axis.dilation for axis, window, tap in steps]
        inside = functools.reduce(operator.and_, map(ops.in_range, pixel, x.sizes[-2:]))
        return ops.where(inside, x.load((*index[:-4], *pixel), inside), 0)

    return cx.reshape(cx.pointwise(element, Layout.dense((*x.sizes[:-2], *kernel, *counts), x.dtype)), cx.result.sizes)


@lowering("col2im")
def summed_patches(
    cx: Context, x: Operand, sizes: Sizes, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Operand:
    require(x.rank in (2, 3) and x.dtype in FLOATS)
    require(all(len(numbers) == 2 for numbers in (sizes, kernel, dilation, padding, stride)))
    axes = list(map(_Axis, sizes, kernel, stride, padding, dilation))
    require(all(at_most(1, n) for n in (*kernel, *stride)) and all(at_most(0, n) for n in padding))
    require(_is_covered_by_few(axes))
    counts = tuple(axis.windows for axis in axes)
    require(all(at_most(1, n) for n in counts))
    require(x.sizes[-2:] == (cx.result.sizes[-3] * product(kernel), product(counts)))
    split = cx.reshape(cx.reused(x), (*cx.result.sizes[:-2], *kernel, *counts))
    return _covering_sum(cx, axes, counts, lambda at: split.load((*at.batch, *at.tap, *at.window), at.holds))
