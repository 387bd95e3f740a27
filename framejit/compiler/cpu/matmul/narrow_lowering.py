"""Decides when a product's weights stay narrow, and lowers the products of quantised models."""

from __future__ import annotations

import torch

from framejit.compiler import ops
from framejit.compiler.cpu.matmul import microkernels
from framejit.compiler.cpu.matmul.microkernels import BFLOAT16_PAIRS, FLOAT, INT8_FOURS, INT16_PAIRS, Microkernel
from framejit.compiler.cpu.matmul.narrow import PIECE, NarrowMatmul
from framejit.compiler.cpu.matmul.row_major import RowMajorMatmul
from framejit.compiler.cpu.matmul.template import MOST_COMBINED_ROWS
from framejit.compiler.cpu.target import current_target
from framejit.compiler.index import Index, Var, at_most, hint, stride, var
from framejit.compiler.layout import Layout
from framejit.compiler.lowering.context import Context, Unsupported, require
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.rows import Rows
from framejit.compiler.ops import Scalar
from framejit.compiler.program import Function
from framejit.compiler.schedule import Kind, View

_FEWEST_DECODED = 16  # columns: with fewer, the weights are better packed than broadcast
_LONGEST_DECODER = 32


def narrow_product(cx: Context, left: Operand, right: Operand) -> Operand | None:
    """`[batch, rows, depth] @ [batch, depth, columns]`, if a decoder or a dot-product instruction serves it."""
    if left.dtype == torch.float64:
        return None
    weights, (_, rows, depth) = right.permute((0, 2, 1)), left.sizes
    pairs = pairs_for(left.dtype, depth)
    kernel = pairs or FLOAT
    if (decoder := _decoder(weights, kernel)) or (pairs and right.strides[1] == 1):
        return _multiply(cx, kernel, left, weights, decoder)
    if right.strides[2] != 1:
        return None
    variables = tuple(var(name, size) for name, size in zip(("batch", "step", "column"), right.sizes, strict=True))
    position = [0 if variable.size == 1 else variable for variable in variables]
    if hint(right.sizes[2]) < _FEWEST_DECODED or not _is_decoder(right.load(position), variables[2], FLOAT):
        if not pairs or at_most(rows, MOST_COMBINED_ROWS):
            return None
        cx.realize(right.storage)
    packer = Function(variables, ops.cast(right.load(position), kernel.dtype))
    result = ((*left.sizes[:2], right.sizes[2]), torch.float32)
    return cx.template(RowMajorMatmul(kernel), [in_words(cx, left, kernel)], [result], functions=[packer])[0]


def pairs_for(dtype: torch.dtype, depth: Index) -> Microkernel | None:
    """The processor's dot product of pairs, if it has one that can sum this many products."""
    is_possible = dtype == torch.bfloat16 and depth % 2 == 0
    return microkernels.available(BFLOAT16_PAIRS, current_target()) if is_possible else None


def _decoder(weights: Operand, kernel: Microkernel) -> Function | None:
    """The weights as a function to inline, if they are a short formula of inputs that it reads along the depth."""
    batches, columns, depth = weights.sizes
    if batches != 1 or hint(columns) < _FEWEST_DECODED or not isinstance(depth, int) or depth % PIECE:
        return None
    variables = column, piece, position = var("column", columns), var("piece", depth // PIECE), var("position", PIECE)
    value = weights.load((0, column, (piece * PIECE if depth > PIECE else 0) + position))
    return Function(variables, ops.cast(value, kernel.dtype)) if _is_decoder(value, position, kernel) else None


def _is_decoder(value: Scalar, along: Var, kernel: Microkernel) -> bool:
    """Whether it is a short formula, or must be widened, and reads an input whose elements lie `along` in a row."""
    values = ops.in_order([value])
    loads = [load for load in values if load.op == "load"]
    is_formula = len(values) > 1 or value.dtype.itemsize < kernel.dtype.itemsize == 2
    if not is_formula or len(values) > _LONGEST_DECODER or any(load.inputs for load in loads):
        return False
    return any(stride(load.index or 0, along) == 1 and load.detail.kind is Kind.INPUT for load in loads)


def _multiply(
    cx: Context, kernel: Microkernel, left: Operand, weights: Operand, decoder: Function | None = None
) -> Operand:
    operands = [left] if decoder else [left, weights]
    result = ((*left.sizes[:2], weights.sizes[1]), kernel.total)
    views = [in_words(cx, x, kernel) for x in operands]
    return cx.template(NarrowMatmul(kernel), views, [result], functions=[decoder] if decoder else [])[0]


def in_words(cx: Context, x: Operand, kernel: Microkernel) -> View:
    """A view of `x` with contiguous rows, which are a whole number of the microkernel's words apart."""
    if kernel.per_word > 1 and x.dtype != kernel.dtype:
        x = cx.relaid(x, Layout.dense(x.sizes, kernel.dtype))
    view = cx.view(x, unit=(-1,))
    steps = (step for size, step in zip(x.sizes[:-1], view.strides[:-1], strict=True) if size != 1)
    return view if all(step % kernel.per_word == 0 for step in steps) else cx.view(x, order=range(x.rank))


def multiply_int8(cx: Context, left: Operand, right: Operand) -> Operand:
    """`torch._int_mm`, which is exact."""
    require(left.dtype == right.dtype == torch.int8 and left.rank == right.rank == 2)
    inputs, weights, depth = left.unsqueeze(0), right.permute((1, 0)).unsqueeze(0), left.sizes[1]
    if (kernel := microkernels.available(INT8_FOURS, current_target())) and depth % kernel.per_word == 0:
        result = _multiply(cx, kernel, inputs, weights)
        return _without_offset(cx, result, left, kernel.weight_offset)
    if (kernel := microkernels.available(INT16_PAIRS, current_target())) and depth % kernel.per_word == 0:
        return _without_offset(cx, _multiply(cx, kernel, inputs, weights, _decoder(weights, kernel)), left, 0)
    raise Unsupported


def _without_offset(cx: Context, result: Operand, left: Operand, offset: int) -> Operand:
    """Take away what the instruction added by reading each weight as larger by `offset`."""
    if not offset:
        return cx.reshape(result, cx.result.sizes)
    rows = Rows.of(cx, left, 1)
    total = rows.reduce("add", ops.cast(left.load(rows.index), torch.int32))
    sums = rows.result(total, Layout.dense(left.sizes[:1], torch.int32))
    return cx.pointwise(lambda index: result.load((0, *index)) - sums.load(index[:1]) * offset)
