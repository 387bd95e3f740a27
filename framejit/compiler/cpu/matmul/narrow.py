"""Products with narrow weights, which are multiplied as they lie or decoded as they are read, and never stored wide."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from framejit.compiler.cpu.builder import I64, PTR, Int, LlvmValue, Type
from framejit.compiler.cpu.elements import narrow_exact, stored_type
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.microkernels import WORD, Microkernel
from framejit.compiler.cpu.matmul.multiply import Reader, write_dots
from framejit.compiler.cpu.matmul.product import (
    Blocking,
    Columns,
    Matrices,
    Resources,
    Shape,
    Span,
    has_panels,
    multiply_in_blocks,
)
from framejit.compiler.cpu.nest import CACHE_LINE
from framejit.compiler.cpu.scope import Scope
from framejit.compiler.cpu.templates.blocks import Matrix, scratch_bytes
from framejit.compiler.cpu.templates.call import TemplateCall, Tensor
from framejit.compiler.cpu.templates.work_sharing import NO_BLOCK, counter_bytes
from framejit.compiler.index import Var, stride

PIECE = 32  # a decoder gives this many weights along the depth at a time; they usually share a scale
# With more rows, a longer formula is cheaper evaluated once into scratch memory than in registers for each few rows.
_SHORT_DECODER, _ROWS_FOR_ONE_DECODING = 4, 4


@dataclass(frozen=True)
class NarrowMatmul:
    """`[batch, rows, depth] @ [batch, columns, depth].mT`, with both operands contiguous along the depth.

    The weights are the second input, or else an inlined function of a column, a piece, and a position in the piece.
    """

    kernel: Microkernel
    name: str = "narrow_matmul"

    def write(self, f: KernelFunction, *calls: TemplateCall) -> None:
        """Several calls have the same first input, which each thread then packs only once."""
        inputs = calls[0].inputs(f)[0]
        batches, rows, depth = inputs.sizes
        shapes = [Shape(batches, call.space(f)[2], rows, depth // self.kernel.per_word) for call in calls]
        uses_spare = has_panels(f, WORD, shapes[0])
        if any(len(call.inputs(f)) == 1 and len(call.inlined.values) > _SHORT_DECODER for call in calls):
            uses_spare |= f.select(f.value(rows) > _ROWS_FOR_ONE_DECODING, 1, 0)
        blocking = Blocking.choose(f, WORD, shapes[0], uses_spare, step_multiple=PIECE)
        work = functools.reduce(operator.add, (shape.work for shape in shapes))
        private, shared = f.reserve(work, scratch_bytes(WORD, *blocking.arrays(f, WORD)), len(calls) * counter_bytes(f))
        packed_block, right = f.variable(NO_BLOCK), words_of(inputs, self.kernel).transposed()
        for number, (call, shape) in enumerate(zip(calls, shapes, strict=True)):
            epilogue = call.epilogue(f, stored_type(self.kernel.total))
            given = Resources(private, f.offset(shared, number * counter_bytes(f)), epilogue)
            stored = call.inputs(f)[1:]
            weights = words_of(stored[0], self.kernel) if stored else _write_helpers(f, call, self.kernel, uses_spare)
            multiply_in_blocks(f, weights, right, shape, blocking, given, 1, packed_block, kernel=self.kernel)


def words_of(tensor: Tensor, kernel: Microkernel) -> Matrices:
    """The matrices of a tensor with contiguous rows, in the units that the microkernel multiplies."""
    per_word = kernel.per_word
    first = Matrix(tensor.element if per_word == 1 else WORD, tensor.pointer, tensor.strides[1] // per_word)
    return Matrices(first, tensor.strides[0] // per_word)


def prefetch_ahead(scope: Scope, along: Var, count: int, across: Var, rows: int) -> None:
    """Ask for `count` elements of each input that a decoder reads `along`, some `rows` further `across`."""
    f = scope.k
    for load in scope.kernel.values:
        index, element = load.index or 0, stored_type(load.dtype)
        if load.op == "load" and stride(index, along) == 1:
            later = scope.index(index) + scope.index((stride(index, across) or 0) * rows)
            for line in range(0, count * element.bytes, CACHE_LINE):
                f.prefetch(f.offset(f.offset(scope.pointer(load.detail), later, element), line), level=2)


class Decoded(NamedTuple):
    """Weights that two helpers of the kernel give: as a block in scratch memory, or multiplied by a few columns."""

    element: Type
    decode: LlvmValue
    multiply_thin: LlvmValue
    uses_spare: Int

    def multiply(
        self, f: KernelFunction, block: Columns, spare: Matrix, out: Matrix, _: Int, rows: Span, depth: Span
    ) -> None:
        with f.when(f.value(self.uses_spare).eq(0)):
            columns = block.thin_rows.pointer, block.thin_rows.row_stride, block.thin
            f.invoke(self.multiply_thin, out.pointer, out.row_stride, *rows, *depth, *columns)
        with f.when(f.value(self.uses_spare) > 0):
            f.invoke(self.decode, spare.pointer, spare.row_stride, *rows, *depth)
            block.multiply(f, spare, out, rows.size, depth)


def _write_helpers(f: KernelFunction, call: TemplateCall, kernel: Microkernel, uses_spare: Int) -> Decoded:
    """Both take a target matrix, and spans of the rows and of the depth. The second also takes the columns."""
    decode, multiply = f.helper([PTR, *[I64] * 5]), f.helper([PTR, *[I64] * 5, PTR, I64, I64])
    _write_decode(decode, call, kernel)
    target, row_stride, first_row, rows, first_word, words, start, column_stride, columns = multiply.parameters
    weights = _DecodedRows(call.scope(multiply).hoist(), kernel, first_row, first_word)
    operands = Matrix(WORD, start, 1, column_stride), Matrix(WORD, target, row_stride)
    write_dots(multiply, weights, *operands, (rows, columns, words), first_word, kernel)
    return Decoded(WORD, decode.address, multiply.address, uses_spare)


def _write_decode(f: KernelFunction, call: TemplateCall, kernel: Microkernel) -> None:
    target, row_stride, first_row, rows, first_word, words = f.parameters
    weights, lanes = _DecodedRows(call.scope(f).hoist(), kernel, first_row, first_word), f.target.lanes()
    with f.loop(0, rows) as row:
        read, start = weights.reader(f, row.index), Matrix(WORD, target, row_stride).address(row.index)
        with f.loop(0, words, weights.vectors_at_once * lanes) as word:
            for number, vector in enumerate(read(word.index, None)):
                f.store(vector, f.offset(start, word.index, WORD), number * lanes)


class _DecodedRows(NamedTuple):
    """What the inlined function gives from one row and word on, a piece at a time."""

    scope: Scope
    kernel: Microkernel
    first_row: LlvmValue
    first_word: LlvmValue

    @property
    def vectors_at_once(self) -> int:
        return PIECE // self.kernel.per_word // self.scope.k.target.lanes()

    def reader(self, f: KernelFunction, row: LlvmValue) -> Reader:
        (row_variable, piece, position), result = self.scope.kernel.parallel, self.scope.kernel.result
        outer, width = self.scope.at({row_variable: self.first_row + row}).hoist(), PIECE // self.vectors_at_once
        for load in outer.kernel.values:  # the builder then reuses the row's part of each address inside the loop
            outer.at({piece: 0, position: 0}).index(load.index or 0)

        def read(word: LlvmValue, _: LlvmValue | None) -> Iterator[LlvmValue]:
            assert result is not None
            scope = outer.at({piece: self._piece_at(word)}).hoist()
            for start in range(0, PIECE, width):
                vector = scope.along(position, start, width).vector(result)
                yield f.reinterpret(narrow_exact(vector, self.kernel.dtype), WORD)

        return read

    def prefetch_next(self, f: KernelFunction, row: LlvmValue, word: LlvmValue) -> None:
        row_variable, piece, position = self.scope.kernel.parallel
        scope = self.scope.at({row_variable: self.first_row + row, piece: self._piece_at(word), position: 0})
        prefetch_ahead(scope, position, PIECE, row_variable, 1)

    def _piece_at(self, word: LlvmValue) -> LlvmValue:
        return (self.first_word + word) // (PIECE // self.kernel.per_word)
