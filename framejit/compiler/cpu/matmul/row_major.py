"""Products whose right operand is narrow and row-major, as in gradients: it is decoded and paired as it is packed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from framejit.compiler.cpu.builder import I64, PTR, Int, LlvmValue
from framejit.compiler.cpu.elements import narrow_exact
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.microkernels import WORD, Microkernel
from framejit.compiler.cpu.matmul.narrow import prefetch_ahead, words_of
from framejit.compiler.cpu.matmul.product import Blocking, Resources, Shape, Span, multiply_in_blocks
from framejit.compiler.cpu.templates.blocks import Panels, scratch_bytes
from framejit.compiler.cpu.templates.call import TemplateCall

_ROWS_PREFETCHED = 8


@dataclass(frozen=True)
class RowMajorMatmul:
    """`[batch, rows, depth]` with contiguous rows, times an inlined function of a batch, a step and a column."""

    kernel: Microkernel
    name: str = "row_major_matmul"

    def write(self, f: KernelFunction, call: TemplateCall) -> None:
        (x,) = call.inputs(f)
        left, shape = words_of(x, self.kernel), Shape(*call.space(f), x.sizes[2] // self.kernel.per_word)
        blocking = Blocking.choose(f, WORD, shape, int(left.element != WORD))
        given = Resources.reserve(f, call, WORD, shape.work, scratch_bytes(WORD, *blocking.arrays(f, WORD)))
        packer = f.helper([PTR, *[I64] * 7])
        self._write_packer(packer, call)
        multiply_in_blocks(f, left, _Packer(packer.address), shape, blocking, given, kernel=self.kernel)

    def _write_packer(self, f: KernelFunction, call: TemplateCall) -> None:
        start, row_stride, panel_stride, batch, first_word, words, first_column, columns = f.parameters
        target, per_word, lanes = Panels(WORD, start, row_stride, panel_stride), self.kernel.per_word, f.target.lanes()
        (batch_variable, step, column_variable), result = call.inlined.parallel, call.inlined.result
        outer = call.scope(f).at({batch_variable: batch}).hoist()
        with f.loop(0, words) as word:
            rows = [outer.at({step: (first_word + word.index) * per_word + n}).hoist() for n in range(per_word)]
            for column, mask in f.vector_steps(0, columns, lanes):
                assert result is not None
                scopes = [row.along(column_variable, first_column + column, lanes, mask) for row in rows]
                for scope in scopes:
                    prefetch_ahead(scope, column_variable, lanes, step, _ROWS_PREFETCHED)
                parts = [narrow_exact(scope.vector(result), self.kernel.dtype) for scope in scopes]
                packed = f.reinterpret(f.interleave(parts), WORD) if per_word > 1 else parts[0]
                f.store(packed, target.from_column(f, column).address(word.index))


class _Packer(NamedTuple):
    helper: LlvmValue

    def pack(self, f: KernelFunction, target: Panels, batch: Int, rows: Span, columns: Span) -> None:
        f.invoke(self.helper, target.pointer, target.row_stride, target.panel_stride, batch, *rows, *columns)
