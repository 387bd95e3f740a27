"""`solve`, `inv`, `cholesky` and `det` of small matrices, and the solves with factors that their gradients use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from framejit.compiler import ops
from framejit.compiler.cpu.linalg.blocks import LARGEST
from framejit.compiler.cpu.linalg.factors import Factors
from framejit.compiler.cpu.linalg.substitution import Substitution, Triangle
from framejit.compiler.cpu.matmul.lowering import require_broadcast
from framejit.compiler.index import Index, at_most, hint, product, var
from framejit.compiler.layout import Layout, Sizes, dense_strides, same_strides, unravel
from framejit.compiler.lowering.context import Context, Position, require
from framejit.compiler.lowering.elements import differs, equal, log
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.rows import Rows
from framejit.compiler.ops import Scalar
from framejit.compiler.program import Function
from framejit.support.dtypes import FLOATS
from framejit.torch_internals.native import lapack_routines

_FEWEST_IN_LANES = 3
_COLUMN_MAJOR = (0, 2, 1)


def _require_small(matrix: Operand, *others: Operand) -> int:
    require(matrix.rank >= 2 and matrix.dtype in FLOATS and all(x.dtype == matrix.dtype for x in others))
    size = matrix.sizes[-1]
    require(isinstance(size, int) and size <= LARGEST and matrix.sizes[-2] == size and lapack_routines())
    return hint(size)


def _function(sizes: Sizes, element: Callable[[Position], Scalar]) -> Function:
    """A template's function of a batch, a row and a column. All the batch dims count as one."""
    *batches, rows, columns = sizes
    batch, *rest = variables = var("batch", product(batches)), var("row", rows), var("column", columns)
    index = (*unravel(batch, tuple(batches), dense_strides(tuple(batches))), *(0 if v.size == 1 else v for v in rest))
    return Function(variables, element(index))


def _unflattened(x: Operand, batches: Sequence[Index]) -> Operand:
    steps = tuple(step * x.strides[0] for step in dense_strides(tuple(batches)))
    return Operand(x.storage, (*batches, *x.sizes[1:]), (*steps, *x.strides[1:]))


def _factor(cx: Context, matrix: Operand, triangle: str | None = None) -> list[Operand]:
    """The factors, `info`, and for LU the pivots."""
    size, count = _require_small(matrix), product(matrix.sizes[:-2])
    require(all(at_most(1, length) for length in matrix.sizes))
    outputs: list[tuple[Any, ...]] = [((count, size, size), matrix.dtype, None if triangle == "U" else _COLUMN_MAJOR)]
    outputs += [(sizes, torch.int32) for sizes in ([(count,)] if triangle else [(count,), (count, size)])]
    template, function = Factors(triangle, hint(count) >= _FEWEST_IN_LANES), _function(matrix.sizes, matrix.load)
    results = cx.template(template, [], outputs, functions=[function], epilogue=False)
    return [_unflattened(x, matrix.sizes[:-2]) for x in results]


def _substitute(
    cx: Context, matrix: Operand, given: Operand, *triangles: Triangle, pivots: Operand | None = None, swaps: Any = None
) -> Operand:
    """The batch dims are those of the operator's result."""
    size, batches = _require_small(matrix, given), cx.result.sizes[: max(matrix.rank, given.rank) - 2]
    sizes, count, columns = (*batches, size, given.sizes[-1]), product(batches), given.sizes[-1]
    require(given.sizes[-2] == size and all(at_most(1, length) for length in sizes))
    require_broadcast(given, sizes)
    require_broadcast(matrix, (*batches, size, size))
    functions = [_function(sizes, given.load), _function((*batches, size, size), cx.reused(matrix).load)]
    if pivots is not None:
        functions.append(_function((*batches, size, 1), lambda index: pivots.load(index[:-1])))
    lanes_hold: Any = "columns" if hint(columns) >= min(hint(count) + 1, 8) else "batches"
    fills_lanes = max(hint(count), hint(columns)) >= _FEWEST_IN_LANES
    template = Substitution(triangles, swaps, lanes_hold if fills_lanes else None)
    order = None if lanes_hold == "columns" and template.lanes_hold else _COLUMN_MAJOR
    output = (count, size, columns), given.dtype, order
    (x,) = cx.template(template, [], [output], functions=functions, epilogue=False)
    return _unflattened(x, batches)


def _solve_with_lu(cx: Context, lu: Operand, pivots: Operand, given: Operand, left: bool, adjoint: bool) -> Operand:
    if not left:
        return _solve_with_lu(cx, lu, pivots, given.transposed, True, not adjoint).transposed
    if adjoint:
        triangles = Triangle(False), Triangle(True, True)
        return _substitute(cx, lu.transposed, given, *triangles, pivots=pivots, swaps="last")
    return _substitute(cx, lu, given, Triangle(False, True), Triangle(True), pivots=pivots, swaps="first")


def check_errors(cx: Context, info: Operand, *names: Any, **options: Any) -> list[Operand]:
    cx.check(info.sizes, lambda index: equal(info.load(index), 0))
    return []


def solve(
    cx: Context, matrix: Operand, given: Operand, *, left: bool = True, check_errors: bool = False
) -> list[Operand]:
    is_vector = given.rank == 1 or (given.rank == matrix.rank - 1 and given.sizes == matrix.sizes[:-1])
    columns = given.unsqueeze(given.rank) if is_vector else given
    # With symbolic sizes, eager may take for a vector what cannot be proved to be one.
    require(not check_errors and len(cx.result.sizes) == max(matrix.rank, columns.rank) - is_vector)
    _require_small(matrix, given)
    lu, info, pivots = _factor(cx, matrix)
    x = _solve_with_lu(cx, lu, pivots, columns, left, adjoint=False)
    return [Operand(x.storage, x.sizes[:-1], x.strides[:-1]) if is_vector else x, lu, pivots, info]


def invert(cx: Context, matrix: Operand, *, check_errors: bool = False) -> list[Operand]:
    require(not check_errors)
    lu, info, pivots = _factor(cx, matrix)
    identity = cx.pointwise(lambda index: ops.in_range(index[0] - index[1], 1), Layout.dense(lu.sizes[-2:], lu.dtype))
    return [_solve_with_lu(cx, lu, pivots, identity, left=True, adjoint=False), info]


def lu_solve(
    cx: Context, lu: Operand, pivots: Operand, given: Operand, *, left: bool = True, adjoint: bool = False
) -> Operand:
    size = _require_small(lu, given)
    require(pivots.dtype == torch.int32 and pivots.sizes == lu.sizes[:-1] and given.rank >= 2)
    cx.check(pivots.sizes, lambda index: (pivots.load(index) >= 1) & (pivots.load(index) <= size))
    return _solve_with_lu(cx, lu, cx.reused(pivots), given, left, adjoint)


def cholesky(cx: Context, matrix: Operand, *, upper: bool = False, check_errors: bool = False) -> list[Operand]:
    require(not check_errors and matrix.rank >= 2)
    factor, info = _factor(cx, matrix.transposed if upper else matrix, "U" if upper else "L")
    return [factor.transposed if upper else factor, info]


def cholesky_solve(cx: Context, given: Operand, factor: Operand, upper: bool = False) -> Operand:
    require(given.rank >= 2 and factor.rank >= 2)
    lower = cx.reused(factor.transposed if upper else factor)

    def mirrored(index: Position) -> Scalar:
        return ops.where(ops.nonnegative(index[-2] - index[-1]), lower.load(index), lower.transposed.load(index))

    _require_small(lower, given)
    both_halves = cx.pointwise(mirrored, Layout.dense(lower.sizes, lower.dtype))
    return _substitute(cx, both_halves, given, Triangle(False), Triangle(True))


def solve_triangular(
    cx: Context, matrix: Operand, given: Operand, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Operand:
    require(given.rank >= 2 and matrix.rank >= 2)
    if left:
        return _substitute(cx, matrix, given, Triangle(upper, unitriangular))
    return _substitute(cx, matrix.transposed, given.transposed, Triangle(not upper, unitriangular)).transposed


def _signed_diagonal(cx: Context, matrix: Operand) -> tuple[Rows, Scalar, Operand, Operand]:
    """Factors whose product is the determinant. Eager factors a row-major matrix's transpose, as its backward knows."""
    require(matrix.rank >= 2)
    is_row_major = same_strides(matrix.sizes, matrix.strides, dense_strides(matrix.sizes))
    lu, _, pivots = _factor(cx, matrix.transposed if is_row_major else matrix)
    rows = Rows.of(cx, pivots, -1)
    value = lu.load((*rows.index, rows.index[-1]))
    is_swapped = differs(pivots.load(rows.index), ops.cast(ops.index(rows.index[-1] + 1), torch.int32))
    return rows, ops.where(is_swapped, -value, value), lu, pivots


def determinant(cx: Context, matrix: Operand) -> list[Operand]:
    rows, value, lu, pivots = _signed_diagonal(cx, matrix)
    return [rows.result(rows.reduce("mul", value)), lu, pivots]


def log_determinant(cx: Context, matrix: Operand) -> list[Operand]:
    rows, value, lu, pivots = _signed_diagonal(cx, matrix)
    sign = rows.reduce("mul", ops.cast(value > 0, value.dtype) - ops.cast(value < 0, value.dtype))
    return [rows.result(sign), rows.result(rows.reduce("add", log(ops.apply("abs", value)))), lu, pivots]
