"""Matrix products. Bias and scaling are ordinary formulas, which fusion makes the epilogue."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from framejit.compiler import ops
from framejit.compiler.cpu.matmul import int4
from framejit.compiler.cpu.matmul.deep import deep_product
from framejit.compiler.cpu.matmul.grouped import GroupedMatmul, GroupedSums
from framejit.compiler.cpu.matmul.narrow_lowering import narrow_product
from framejit.compiler.cpu.matmul.template import Matmul
from framejit.compiler.index import Index, at_most, hint
from framejit.compiler.layout import Layout, dense_strides, dim_order
from framejit.compiler.lowering.context import Context, Number, Position, require
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.rows import Rows
from framejit.compiler.ops import Scalar
from framejit.support.dtypes import FLOATS, HALVES

# A product this shallow is written out as a formula: always, and where vectors can run along its rows.
_ALWAYS_UNROLLED, _OFTEN_UNROLLED = 2, 8
_TINY, _FEWEST_ROWS_FOR_A_COPY = 64, 32
_LONGEST_SUMMED_ROW = 48
_LEAST_TRANSPOSED, _MOST_TRANSPOSED = 256, 1 << 22  # the length of a side, and the elements in a copy
_MOST_SUMMED = 1 << 14  # elements of a matrix that multiplies a vector


def require_floats(*operands: Operand | None) -> torch.dtype:
    """They must have one dtype. Gives the one to compute in."""
    dtypes = {x.dtype for x in operands if x is not None}
    require(len(dtypes) == 1 and dtypes <= FLOATS | HALVES)
    return torch.promote_types(dtypes.pop(), torch.float32)


def widened(cx: Context, x: Operand) -> Operand:
    if x.dtype not in HALVES:
        return x
    return cx.pointwise(x.load, Layout.dense(x.sizes, torch.float32, dim_order(x.strides)))


def require_broadcast(x: Operand, sizes: Sequence[Index]) -> None:
    require(x.rank <= len(sizes))
    require(all(own in (1, size) for own, size in zip(x.sizes[::-1], sizes[::-1], strict=False)))


def with_dim(x: Operand, dim: int, size: Index = 1) -> Operand:
    """A view with one more dim, along which the elements repeat."""
    return replace(x, sizes=(*x.sizes[:dim], size, *x.sizes[dim:]), strides=(*x.strides[:dim], 0, *x.strides[dim:]))


def product(cx: Context, left: Operand, right: Operand) -> Operand:
    """`[batch, rows, depth] @ [batch, depth, columns]`, in single precision at least."""
    dtype = require_floats(left, right)
    (batches, rows, depth), columns = left.sizes, right.sizes[2]
    sizes = (batches, rows, columns)
    if isinstance(depth, int) and depth <= _most_unrolled(left, right):
        return _unrolled(cx, left, right, depth)
    if left.dtype == dtype and 1 in (rows, columns) and _suits_sum(left, right):
        return _summed(cx, left, right)
    if left.dtype == dtype and (deep := deep_product(cx, left, right)) is not None:
        return deep
    if (narrow := narrow_product(cx, left, right)) is not None:
        return narrow
    unit = [2] if _is_worth_transposing(left, right) else []
    return cx.template(Matmul(), [cx.view(left, unit=unit), cx.view(right)], [(sizes, dtype)])[0]


def _most_unrolled(left: Operand, right: Operand) -> int:
    rows, columns = hint(left.sizes[1]), hint(right.sizes[2])
    has_rows = columns > 1 and (right.strides[2] == 1 or rows >= _FEWEST_ROWS_FOR_A_COPY)
    return _OFTEN_UNROLLED if has_rows or rows * columns <= _TINY else _ALWAYS_UNROLLED


def _unrolled(cx: Context, left: Operand, right: Operand, depth: int) -> Operand:
    if depth > _ALWAYS_UNROLLED and right.strides[2] != 1 and hint(left.sizes[1]) >= _FEWEST_ROWS_FOR_A_COPY:
        right = cx.stored(cx.realize(cx.relaid(right, Layout.dense(right.sizes, right.dtype)).storage))
    left, right = (widened(cx, cx.reused(x)) for x in (left, right))

    def element(index: Position) -> Scalar:
        batch, row, column = index
        factors = [(left.load((batch, row, n)), right.load((batch, n, column))) for n in range(depth)]
        return functools.reduce(lambda sum, pair: ops.apply("fma", *pair, sum), factors, ops.constant(0, left.dtype))

    return cx.pointwise(element, Layout.dense((*left.sizes[:2], right.sizes[2]), left.dtype))


def _is_worth_transposing(left: Operand, right: Operand) -> bool:
    """If neither operand is contiguous in depth, the template transposes one again for each block of the other."""
    (batches, rows, depth), columns = map(hint, left.sizes), hint(right.sizes[2])
    is_large = min(rows, depth, columns // 2) >= _LEAST_TRANSPOSED and batches * rows * depth <= _MOST_TRANSPOSED
    return is_large and left.strides[2] != 1 and right.strides[1] != 1


def _suits_sum(left: Operand, right: Operand) -> bool:
    """Whether a template would spend its time on setting up, or would need a cheap formula to be stored first."""
    matrix, vector = (right.permute((0, 2, 1)), left) if left.sizes[1] == 1 else (left, right)
    has_short_rows = matrix.strides[2] == 1 and hint(matrix.sizes[2]) <= _LONGEST_SUMMED_ROW
    is_small = isinstance(matrix.numel, int) and matrix.numel <= _MOST_SUMMED
    return is_small or has_short_rows or matrix.storage.is_outer_product or matrix.numel == vector.numel  # two vectors


def _summed(cx: Context, left: Operand, right: Operand) -> Operand:
    """A matrix times a vector as an ordinary reduction, which fuses with what is around it."""
    (batches, rows, depth), columns = left.sizes, right.sizes[2]
    left, right = (cx.reused(x) if repeats != 1 else x for x, repeats in ((left, columns), (right, rows)))
    sums = Rows(cx, (batches, rows, columns, depth), [3])
    batch, row, column, step = sums.index
    total = sums.reduce("add", left.load((batch, row, step)) * right.load((batch, step, column)))
    return cx.reshape(sums.keep(total), (batches, rows, columns))


def multiply(cx: Context, left: Operand, right: Operand) -> Operand:
    """The product of vectors, matrices or batches of them, with the sizes of the operator's result."""
    right = with_dim(right, 1) if right.rank == 1 else right
    while left.rank < 3:
        left = with_dim(left, 0)
    return cx.reshape(product(cx, left, right if right.rank == 3 else with_dim(right, 0)), cx.result.sizes)


def multiply_by_int8(cx: Context, x: Operand, weights: Operand, scales: Operand) -> Operand:
    """`torch._weight_int8pack_mm`: `x @ weights.T * scales`."""
    dtype = require_floats(x, scales)
    require(weights.dtype == torch.int8 and x.rank == weights.rank == 2 and scales.sizes == weights.sizes[:1])
    require(x.sizes[1] == weights.sizes[1] and x.strides[1] == 1 and weights.strides == dense_strides(weights.sizes))
    result = multiply(cx, x, cx.relaid(weights, Layout.dense(weights.sizes, x.dtype)).permute((1, 0)))
    return cx.pointwise(lambda index: result.load(index) * ops.cast(scales.load(index), dtype))


def multiply_by_int4(cx: Context, x: Operand, packed: Operand, group: int, scales: Operand) -> Operand:
    """`torch._weight_int4pack_mm_for_cpu`."""
    require(require_floats(x, scales) == torch.float32 and packed.dtype == torch.uint8 and group in (32, 64, 128, 256))
    require(x.rank == packed.rank == 2 and all(t.strides == dense_strides(t.sizes) for t in (x, packed, scales)))
    (rows, depth), columns, block = x.sizes, packed.sizes[0], int4.block_columns()
    require(block and columns % block == 0 and depth % group == 0 and depth == 2 * packed.sizes[1])
    require(scales.sizes == (depth // group, columns, 2))
    assert block
    views = [cx.view(t, order=range(t.rank)) for t in (with_dim(widened(cx, x), 0), packed, scales)]
    (result,) = cx.template(int4.Int4Matmul(block, group), views, [((1, rows, columns), torch.float32)])
    return cx.reshape(result, cx.result.sizes)


def multiply_groups(
    cx: Context, x: Operand, weights: Operand, offs: Operand | None = None, bias: None = None, out_dtype: None = None
) -> Operand:
    """`torch._grouped_mm`, with the rows in groups, or the depth if both operands are matrices."""
    require(require_floats(x, weights) == torch.float32 and bias is None and out_dtype in (None, x.dtype))
    require(offs and x.rank == 2 and weights.rank in (2, 3) and x.sizes[1] == weights.sizes[-2])
    assert offs
    require(offs.dtype == torch.int32 and offs.rank == 1 and all(map(_is_aligned, (x, weights))))
    if weights.rank == 2:
        views = [cx.view(with_dim(x, 0)), cx.view(with_dim(weights, 0)), cx.view(offs)]
        return cx.template(GroupedSums(), views, [(cx.result.sizes, torch.float32)])[0]
    require(offs.sizes == weights.sizes[:1])
    views = [cx.view(with_dim(x, 0), unit=(-1,)), cx.view(weights), cx.view(offs)]
    template, sizes = GroupedMatmul(views[1].strides[1] == 1), (1, x.sizes[0], weights.sizes[2])
    return cx.reshape(cx.template(template, views, [(sizes, torch.float32)])[0], cx.result.sizes)


def _is_aligned(x: Operand) -> bool:
    """Eager's grouped product refuses matrices whose rows or columns do not start every 16 bytes."""
    (rows, columns), (down, across) = x.sizes[-2:], x.strides[-2:]
    step, length = (across, rows) if down == 1 else (down, columns)
    return 1 in (down, across) and at_most(length, step) and step * x.dtype.itemsize % 16 == 0


def multiply_add(
    cx: Context, addend: Operand, left: Operand, right: Operand, beta: Number = 1, alpha: Number = 1
) -> Operand:
    dtype = require_floats(addend, left, right)
    require_broadcast(addend, cx.result.sizes)
    # A factor of zero makes eager ignore its operand, even a NaN.
    require(isinstance(beta, (int, float)) and isinstance(alpha, (int, float)) and alpha != 0)
    alpha_value, beta_value = cx.number(alpha, dtype, checked=True), cx.number(beta, dtype, checked=True)
    result = multiply(cx, left, right)

    def element(index: Position) -> Scalar:
        scaled = ops.apply("mul", result.load(index), alpha_value)
        if not beta:
            return scaled
        return ops.apply("add", scaled, ops.apply("mul", ops.cast(addend.load(index), dtype), beta_value))

    return cx.pointwise(element)
