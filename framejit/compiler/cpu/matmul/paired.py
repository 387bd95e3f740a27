"""Dot products of bfloat16 pairs with a row-major right operand, as in gradients and 1×1 convolutions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from framejit.compiler.cpu.builder import I32, Int, LlvmValue
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.microkernels import WORD, Microkernel
from framejit.compiler.cpu.matmul.product import Blocking, Matrices, Resources, Shape, Span, write_product
from framejit.compiler.cpu.matmul.template import matrices_of
from framejit.compiler.cpu.templates.blocks import Matrix, Panels, copy_matrix, scratch_bytes
from framejit.compiler.cpu.templates.call import TemplateCall
from framejit.compiler.cpu.templates.routine import routine
from framejit.compiler.cpu.templates.work_sharing import counter_bytes

_ROWS_PREFETCHED = 8


@dataclass(frozen=True)
class PairedMatmul:
    """`[batch, rows, depth] @ [batch, depth, columns]`, both with contiguous rows."""

    kernel: Microkernel
    name: str = "paired_matmul"

    def write(self, f: KernelFunction, call: TemplateCall) -> None:
        left, right = call.inputs(f)
        shape = Shape(*call.space(f), left.sizes[2] // 2)
        words = Matrices(Matrix(WORD, left.pointer, left.strides[1] // 2), left.strides[0] // 2)
        blocking = Blocking.choose(f, WORD, shape)
        scratch = f.reserve(shape.work, scratch_bytes(WORD, *blocking.arrays(f, WORD)), counter_bytes(f))
        given = Resources(*scratch, call.epilogue(f, WORD))
        _paired_product(f, words, _PairedRows(matrices_of(f, right)), shape, blocking, given, kernel=self.kernel)


class _PairedRows(NamedTuple):
    """Each row of words holds two rows of the matrices."""

    matrices: Matrices

    def pack(self, f: KernelFunction, target: Panels, batch: Int, rows: Span, columns: Span) -> None:
        source, lanes = self.matrices.matrix(batch).at(2 * rows.start, columns.start), f.target.lanes()
        with f.loop(0, rows.size) as row:
            starts = [source.address(2 * row.index + side) for side in (0, 1)]

            def pair(column: LlvmValue, mask: LlvmValue | None, _: list[LlvmValue]) -> list[LlvmValue]:
                for start in starts:
                    f.prefetch(f.offset(start, column + _ROWS_PREFETCHED * source.row_stride, source.element))
                halves = (f.load(start, source.element.of(lanes), column, mask) for start in starts)
                low, high = (f.resize(half, I32, signed=False) for half in halves)
                f.store(low | high << 16, target.from_column(f, column).address(row.index))
                return []

            f.vector_loop(0, columns.size, lanes, pair)

    def pack_thin(
        self, f: KernelFunction, target: Matrix, spare: Panels, batch: Int, rows: Span, columns: Span
    ) -> None:
        self.pack(f, spare, batch, rows, columns)
        copy_matrix(f, spare.from_column(f, 0).transposed(), target, columns.size, rows.size)


@routine
def _paired_product(
    f: KernelFunction,
    left: Matrices,
    right: _PairedRows,
    shape: Shape,
    blocking: Blocking,
    given: Resources,
    *,
    kernel: Microkernel,
) -> None:
    write_product(f, left, right, shape, blocking, given, kernel=kernel)
