"""Pooling in two dims. Small windows are unrolled, so that they fuse like any formula."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from framejit.compiler import ops
from framejit.compiler.index import Index, at_most, exact_quotient, maximum, minimum, product
from framejit.compiler.ir import Value
from framejit.compiler.layout import dim_order
from framejit.compiler.lowering.context import Context, Position, require
from framejit.compiler.lowering.elements import REALS, equal, is_nan, widen
from framejit.compiler.lowering.indexing import lookup, scattered_sum
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.registry import lowering
from framejit.compiler.lowering.rows import Rows

_UNROLLED_WINDOW = 9


def _pair(numbers: Sequence[Index] | Index) -> tuple[Index, Index]:
    numbers = numbers if isinstance(numbers, Sequence) else [numbers]
    require(len(numbers) in (1, 2))
    return numbers[0], numbers[-1]


class _Windows:
    """Rows that are the windows of the last two dims."""

    def __init__(
        self,
        cx: Context,
        x: Operand,
        kernel: Sequence[Index],
        stride: Sequence[Index],
        padding: Sequence[Index] | Index = 0,
        dilation: Sequence[Index] | Index = 1,
    ) -> None:
        self.kernel, self.padding = _pair(kernel), _pair(padding)
        steps, gaps = _pair(stride or kernel), _pair(dilation)
        require(x.dtype in REALS and x.rank in (3, 4) and all(at_most(1, n) for n in (*self.kernel, *steps, *gaps)))
        require(all(at_most(0, pad) and at_most(2 * pad, k) for pad, k in zip(self.padding, self.kernel, strict=True)))
        order = (*dim_order(cx.result.strides), x.rank, x.rank + 1)
        self.rows = Rows(cx, (*cx.result.sizes, *self.kernel), order[-2:], order, _UNROLLED_WINDOW)
        index = self.rows.index
        self.starts = [index[dim - 4] * steps[dim] - self.padding[dim] for dim in (0, 1)]
        self.row, self.column = (self.starts[dim] + index[dim - 2] * gaps[dim] for dim in (0, 1))
        self.inside = ops.in_range(self.row, x.sizes[-2]) & ops.in_range(self.column, x.sizes[-1])
        self.value = widen(cx.reused(x).load((*index[:-4], self.row, self.column), self.inside))


@lowering("max_pool2d_with_indices")
def max_pool(
    cx: Context,
    x: Operand,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    dilation: Sequence[int] | int = 1,
    ceil_mode: bool = False,
) -> tuple[Operand, Operand]:
    windows = _Windows(cx, x, kernel, stride, padding, dilation)
    rows, inside = windows.rows, windows.inside
    value = ops.where(inside, windows.value, -math.inf)
    peak = rows.reduce("maximum", value)
    # Eager reports the first maximum, but the last NaN. One minimum finds both if a NaN's place counts backwards.
    dtype = torch.int32 if at_most(product(x.sizes[-2:]), 1 << 30) else torch.int64
    place = ops.cast(ops.index(windows.row * x.sizes[-1] + windows.column), dtype)
    rank = ops.where(is_nan(value), ~place, ops.where(inside & equal(value, peak), place, torch.iinfo(dtype).max))
    best = rows.reduce("minimum", rank)
    return rows.result(peak), rows.result(ops.cast(ops.where(best < 0, ~best, best), torch.int64), cx.results[1])


@lowering("max_pool2d_with_indices_backward")
def max_pool_backward(cx: Context, grad: Operand, x: Operand, *options_then_places: object) -> Operand:
    places = options_then_places[-1]
    assert isinstance(places, Operand)
    require(grad.sizes == places.sizes and grad.dtype == x.dtype and at_most(1, x.sizes[-1]))
    place = lookup(cx, places, product(x.sizes[-2:]))

    def target(index: Position) -> Position:
        return (*index[:-2], place(index) // x.sizes[-1], place(index) % x.sizes[-1])

    return scattered_sum(cx, grad, slice(-2, None), target)


@lowering("avg_pool2d")
def average_pool(
    cx: Context,
    x: Operand,
    kernel: Sequence[Index],
    stride: Sequence[Index] = (),
    padding: Sequence[int] | int = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: Index | None = None,
) -> Operand:
    require(divisor != 0)
    windows = _Windows(cx, x, kernel, stride, padding)
    if divisor is None:
        margins = windows.padding if count_padding else (0, 0)
        divisor = product(
            minimum(start + length, size + margin) - maximum(start, -margin)
            for start, length, size, margin in zip(windows.starts, windows.kernel, x.sizes[-2:], margins, strict=True)
        )
    total: Value = windows.rows.reduce("add", ops.where(windows.inside, windows.value, 0))
    return windows.rows.result(total / ops.cast(ops.index(divisor), total.dtype))


@lowering("_adaptive_avg_pool2d")
def adaptive_average_pool(cx: Context, x: Operand, sizes: Sequence[Index]) -> Operand:
    require(x.rank >= 2 and len(sizes) == 2)
    kernel = [length for pair in zip(x.sizes[-2:], sizes, strict=True) if (length := exact_quotient(*pair))]
    require(len(kernel) == 2)
    return average_pool(cx, x, kernel)
