"""Prepares the operands of attention's products for a microkernel, which may multiply pairs of bfloat16 numbers.

Queries and keys are made of pairs as they lie. The weights, and the gradient of the scores, are rounded to bfloat16
before they are multiplied, as they are in eager. For plain multiply-adds nothing here changes a number.
"""

from __future__ import annotations

from framejit.compiler.cpu.builder import F32, I16, Int
from framejit.compiler.cpu.elements import narrow, rounded
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.microkernels import BFLOAT16_PAIRS, WORD, Microkernel
from framejit.compiler.cpu.nest import ceil_div
from framejit.compiler.cpu.templates.blocks import Matrix, Panels, copy_block, load
from framejit.compiler.cpu.templates.routine import routine
from framejit.compiler.cpu.vector_math import bits


def as_words(kernel: Microkernel, matrix: Matrix) -> Matrix:
    return matrix if kernel.per_word == 1 else Matrix(WORD, matrix.pointer, matrix.row_stride // 2)


def word_count(kernel: Microkernel, numbers: Int) -> Int:
    return ceil_div(numbers, kernel.per_word)


def round_rows(f: KernelFunction, kernel: Microkernel, matrix: Matrix, rows: Int, columns: Int) -> None:
    """Make scratch memory a left operand, in place."""
    if kernel.per_word > 1:
        _round_rows(f, matrix, rows, columns)


def pack_rows(f: KernelFunction, kernel: Microkernel, source: Matrix, target: Panels, rows: Int, columns: Int) -> None:
    """Pack a right operand with contiguous rows."""
    (copy_block if kernel.per_word == 1 else _interleave_rows)(f, source, target, rows, columns)


def as_right(f: KernelFunction, kernel: Microkernel, source: Matrix, spare: Matrix, rows: Int, columns: Int) -> Panels:
    """Scratch memory as a right operand, which may be made in `spare`. That may be the source itself."""
    if kernel.per_word == 1:
        return Panels.over(f, source)
    _interleave_rows(f, source, Panels.over(f, spare), rows, columns)
    return Panels.over(f, spare)


@routine
def _round_rows(f: KernelFunction, matrix: Matrix, rows: Int, columns: Int) -> None:
    lanes = f.target.lanes()
    with f.loop(0, rows) as row:
        start = matrix.address(row.index)
        for column, mask in f.vector_steps(0, columns, lanes):
            numbers = f.load(start, F32.of(lanes), column, mask)  # an odd last one is paired with zero
            f.store(narrow(numbers, BFLOAT16_PAIRS.dtype), f.offset(start, column, I16))


@routine
def _interleave_rows(f: KernelFunction, source: Matrix, target: Panels, rows: Int, columns: Int) -> None:
    lanes = f.target.lanes()
    with f.loop(0, ceil_div(rows, 2)) as pair:
        has_second = 2 * pair.index + 1 < rows
        starts = source.address(2 * pair.index), source.address(f.minimum(2 * pair.index + 1, rows - 1))
        for column, mask in f.vector_steps(0, columns, lanes):
            numbers = (load(start, source.element, lanes, column, mask) for start in starts)
            low, high = (bits(rounded(x, BFLOAT16_PAIRS.dtype) if source.element == F32 else x) for x in numbers)
            words = f.binary("lshr", low, 16) | f.select(has_second, high, 0)
            f.store(words, target.from_column(f, column).address(pair.index))
