"""Products with 4-bit weights in ATen's packed layout, which runs along the columns.

The columns come in blocks. For each step along the depth, a block has half as many bytes as columns: their low halves
hold its first columns, and their high halves the rest. A weight is `(number - 8) * scale + zero`, with one scale and
one zero for each column and each group of steps.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from framejit.compiler.cpu.builder import F32, I8, I32, Int, LlvmValue, Type
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.product import Blocking, Matrices, Resources, Shape, Span, finish, write_product
from framejit.compiler.cpu.templates.blocks import Matrix, Panels, load, scratch_bytes
from framejit.compiler.cpu.templates.call import TemplateCall
from framejit.compiler.cpu.templates.routine import routine
from framejit.compiler.cpu.templates.work_sharing import counter_bytes

_MOST_STREAMED_ROWS = 2
_STEPS_AT_ONCE = 4
_BYTES_PREFETCHED = 2048


@functools.cache
def block_columns() -> int | None:
    """The layout is opaque and depends on the processor, so ATen is asked to pack a small case."""
    numbers = torch.randint(16, (128, 2), generator=torch.Generator().manual_seed(0), dtype=torch.int32, device="cpu")
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(numbers, 1).flatten()
    for columns in (32, 64):
        low, high = numbers.view(-1, 2, columns // 2, 2).mT.unbind(1)
        if torch.equal(packed, (low | high << 4).flatten().byte()):
            return columns
    return None


@dataclass(frozen=True)
class Int4Matmul:
    """Its inputs are `[1, rows, depth]`, the packed bytes, and `[groups, columns, 2]` scales and zeros."""

    block: int
    group: int
    name: str = "int4_matmul"

    def write(self, f: KernelFunction, call: TemplateCall) -> None:
        x, packed, scales = call.inputs(f)
        shape = Shape(*call.space(f), x.sizes[2])
        left = Matrices(Matrix(x.element, x.pointer, x.strides[1]), 0)
        weights = _Weights(packed.pointer, scales.element, scales.pointer, shape, self.group, self.block)
        blocking, streams = Blocking.choose(f, F32, shape), f.value(shape.rows) <= _MOST_STREAMED_ROWS
        private, shared = f.reserve(shape.work, scratch_bytes(F32, *blocking.arrays(f, F32)), counter_bytes(f))
        given = Resources(private, shared, call.epilogue(f, F32))
        if streams.constant != 0:
            with f.when(streams):
                _stream(f, left.first, weights, given, block=self.block)
        if (~streams).constant != 0:
            with f.when(~streams):
                _unpack_and_multiply(f, left, weights, blocking, given)


class _Weights(NamedTuple):
    packed: LlvmValue
    scale_element: Type
    scales: LlvmValue
    shape: Shape
    group: Int
    block: Int

    def scale_and_offset(self, f: KernelFunction, group: Int, column: Int) -> tuple[LlvmValue, LlvmValue]:
        """For a vector of columns. A weight is its number times the first, plus the second."""
        lanes, start = f.target.lanes(), 2 * (group * self.shape.columns + column)
        pairs = [load(self.scales, self.scale_element, lanes, start + half) for half in (0, lanes)]
        scale, zero = (f.shuffle(pairs[0], pairs[1], range(first, 2 * lanes, 2)) for first in (0, 1))
        return scale, f.fma(scale, -8.0, zero)

    def bytes_at(self, f: KernelFunction, step: Int, column: Int) -> LlvmValue:
        half = self.block // 2
        return f.offset(self.packed, (column // self.block * self.shape.depth + step) * half + column % half)

    def pack(self, f: KernelFunction, target: Panels, _: Int, rows: Span, columns: Span) -> None:
        with f.loop(0, columns.size, f.target.lanes()) as vector:
            column, into = columns.start + vector.index, target.from_column(f, vector.index)
            shift = f.resize(f.select(column % self.block < self.block // 2, 0, 4), I32)
            first = self.bytes_at(f, 0, column)
            with f.loop(rows.start // self.group, (rows.stop + self.group - 1) // self.group) as group:
                factors, top = self.scale_and_offset(f, group.index, column), group.index * self.group
                with f.loop(f.maximum(top, rows.start), f.minimum(top + self.group, rows.stop)) as step:
                    numbers = _bytes(f, first, step.index * (self.block // 2)) >> shift & 15
                    f.store(f.fma(f.cast("sitofp", numbers, F32), *factors), into.address(step.index - rows.start))

    def pack_thin(self, f: KernelFunction, target: Matrix, spare: Panels, _: Int, rows: Span, columns: Span) -> None:
        """Whole blocks leave no odd columns."""


def _bytes(f: KernelFunction, start: LlvmValue, index: Int) -> LlvmValue:
    return f.resize(f.load(start, I8.of(f.target.lanes()), index), I32, signed=False)


@routine
def _unpack_and_multiply(
    f: KernelFunction, left: Matrices, weights: _Weights, blocking: Blocking, given: Resources
) -> None:
    write_product(f, left, weights, weights.shape, blocking, given)


@routine
def _stream(f: KernelFunction, left: Matrix, weights: _Weights, given: Resources, *, block: int) -> None:
    """Decode each weight in a register. A task is one row times one block."""
    shape, lanes = weights.shape, f.target.lanes()
    with f.loop(*f.share(shape.columns // block * shape.rows)) as task:
        row, column = task.index % shape.rows, task.index // shape.rows * block
        first, zeros = weights.bytes_at(f, 0, column), [f.constant(0, F32.of(lanes))] * (block // lanes)
        with f.loop(0, shape.depth // weights.group, 1, zeros) as group:
            factors = [weights.scale_and_offset(f, group.index, column + at) for at in range(0, block, lanes)]
            top = group.index * weights.group
            with f.loop(top, top + weights.group, _STEPS_AT_ONCE, group.values) as steps:
                start, inputs = f.offset(first, steps.index * (block // 2)), left.address(row, steps.index)
                for line in range(0, _STEPS_AT_ONCE * block // 2, 64):
                    f.prefetch(f.offset(start, _BYTES_PREFETCHED + line))
                for step in range(_STEPS_AT_ONCE):
                    both = [_bytes(f, start, step * block // 2 + at) for at in range(0, block // 2, lanes)]
                    numbers = [*(pair & 15 for pair in both), *(pair >> 4 for pair in both)]
                    steps.values = [
                        f.fma(f.fma(f.cast("sitofp", number, F32), *factor), f.load(inputs, F32, step), total)
                        for number, factor, total in zip(numbers, factors, steps.values, strict=True)
                    ]
            group.values = steps.values
        for number, total in enumerate(group.values):
            f.store(total, given.private, number * lanes)
        finish(f, given, Matrix(F32, given.private, block), 0, Span(row, 1), Span(column, block))
