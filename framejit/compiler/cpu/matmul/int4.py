"""Products with 4-bit weights in ATen's packed layout, which runs along the columns.

The columns come in blocks. For each step along the depth, a block has half as many bytes as columns: their low halves
hold its first columns, and their high halves the rest. A weight is `(number - 8) * scale + zero`, with one scale and
one zero for each column and each group of steps.
"""

from __future__ import annotations

import functools
import itertools
import operator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from framejit.compiler.cpu.builder import F32, I8, I32, I64, Int, LlvmValue, Type
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.product import Blocking, Matrices, Resources, Shape, Span, finish, multiply_in_blocks
from framejit.compiler.cpu.nest import CACHE_LINE
from framejit.compiler.cpu.templates.blocks import Matrix, Panels, carve, load, scratch_bytes
from framejit.compiler.cpu.templates.call import TemplateCall
from framejit.compiler.cpu.templates.routine import routine
from framejit.compiler.cpu.vector_math import absolute

_MOST_STREAMED_ROWS = 24
_ROWS_TOGETHER = 4
_FRUGAL_STEP = 64
_MODERATE = 2.0**64
_STEPS_AT_ONCE = 16
_SUMS_IN_FLIGHT = 8  # with fewer, each multiply-add waits for the one before
_BYTES_PREFETCHED = 4096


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
        blocking, groups = Blocking.choose(f, F32, shape), shape.depth // self.group
        is_few = f.value(shape.rows) <= _MOST_STREAMED_ROWS
        # Few rows are blocked only if they are huge or not finite, which is not worth much scratch memory.
        step, kept_steps = f.select(is_few, _FRUGAL_STEP, blocking.step), f.select(is_few, 1, blocking.kept_steps)
        blocking = blocking._replace(step=step, kept_steps=kept_steps)
        streamed = _MOST_STREAMED_ROWS * self.block, _MOST_STREAMED_ROWS * groups
        private_bytes = f.maximum(scratch_bytes(F32, *blocking.arrays(f, F32)), scratch_bytes(F32, *streamed))
        given = Resources.reserve(f, call, F32, shape.work, private_bytes)
        if is_few.constant != 0:
            with f.when(is_few):
                sums, is_moderate = Matrix(F32, carve(f, given.private, F32, *streamed)[1], groups), f.stack(I64.bytes)
                _sum_groups(f, left.first, weights, sums, is_moderate)
                streams = f.load(is_moderate, I64) > 0
                with f.when(streams):
                    _stream(f, left.first, sums, weights, given, block=self.block)
                f.return_if(streams)
        multiply_in_blocks(f, left, weights, shape, blocking, given)


class _Weights(NamedTuple):
    packed: LlvmValue
    scale_element: Type
    scales: LlvmValue
    shape: Shape
    group: Int
    block: Int

    def scale_and_offset(self, f: KernelFunction, group: Int, column: Int) -> tuple[LlvmValue, LlvmValue]:
        """The two factors of a vector of columns. A weight is its number times the first, plus the second."""
        lanes, start = f.target.lanes(), self.scales_at(f, group, column)
        pairs = [load(start, self.scale_element, lanes, half) for half in (0, lanes)]
        scale, zero = (f.shuffle(pairs[0], pairs[1], range(first, 2 * lanes, 2)) for first in (0, 1))
        return scale, f.fma(scale, -8.0, zero)

    def scales_at(self, f: KernelFunction, group: Int, column: Int) -> LlvmValue:
        return f.offset(self.scales, 2 * (group * self.shape.columns + column), self.scale_element)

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


def _bytes(f: KernelFunction, start: LlvmValue, index: Int) -> LlvmValue:
    return f.resize(f.load(start, I8.of(f.target.lanes()), index), I32, signed=False)


@routine
def _sum_groups(f: KernelFunction, left: Matrix, weights: _Weights, sums: Matrix, is_moderate: LlvmValue) -> None:
    """Sum each group of inputs, and say whether all are small enough that no part of a product can overflow."""
    vector, groups = F32.of(f.target.lanes()), weights.shape.depth // weights.group
    zero = f.constant(0, vector)
    with f.loop(0, weights.shape.rows * groups, carried=[zero]) as task:
        row, group = task.index // groups, task.index % groups
        with f.loop(0, weights.group, vector.lanes, [zero, *task.values]) as step:
            inputs = f.load(left.address(row, group * weights.group), vector, step.index)
            step.values = [step.values[0] + inputs, step.values[1] + absolute(inputs)]
        f.store(f.reduce(step.values[0]), sums.address(row, group))
        task.values = step.values[1:]
    f.store(f.select(f.reduce(task.values[0]) < _MODERATE, 1, 0), is_moderate)


@routine
def _stream(f: KernelFunction, left: Matrix, sums: Matrix, weights: _Weights, given: Resources, *, block: int) -> None:
    """Multiply by the numbers as they are read, and apply scales and offsets to each group's sum."""
    rows, lanes, result = weights.shape.rows, f.target.lanes(), Matrix(F32, given.private, block)
    together = f.minimum((rows + 1) // _ROWS_TOGETHER * _ROWS_TOGETHER, rows)

    def write_tiles(chosen: list[LlvmValue], column: LlvmValue, vectors: int) -> None:
        with f.loop(0, block // 2, vectors * lanes) as part:
            tile = [(left.at(row), sums.at(row), result.at(row, part.index)) for row in chosen]
            _stream_tile(f, tile, weights._replace(block=block), column + part.index, vectors)

    tasks = f.share(weights.shape.columns // block)
    with f.loop(0, weights.shape.depth // weights.group) as group:  # each block asks for the next one's
        for place in range(0, block, lanes):
            f.prefetch(weights.scales_at(f, group.index, tasks[0] * block + place), level=2)
    with f.loop(*tasks) as task:
        column = task.index * block
        with f.loop(0, together, _ROWS_TOGETHER) as top:
            write_tiles([f.minimum(top.index + number, together - 1) for number in range(_ROWS_TOGETHER)], column, 1)
        with f.loop(together, rows) as row:
            write_tiles([row.index], column, min(block // 2 // lanes, 2))
        finish(f, given, result, 0, Span(0, rows), Span(column, block))


def _stream_tile(
    f: KernelFunction, rows: list[tuple[Matrix, Matrix, Matrix]], weights: _Weights, column: LlvmValue, vectors: int
) -> None:
    """For some vectors of bytes, and for rows that each have their inputs, those inputs' sums and their results.

    The high halves are never shifted out: their sum follows from that of the whole bytes and that of the low halves.
    """
    assert isinstance(weights.block, int)
    lanes, half = f.target.lanes(), weights.block // 2
    places = [vector * lanes + side for vector in range(vectors) for side in (0, half)]
    first, zeros = weights.bytes_at(f, 0, column), [f.constant(0, F32.of(lanes))] * (len(rows) * len(places))
    turns = max(_SUMS_IN_FLIGHT // len(zeros), 1)
    for (_, _, result), place in itertools.product(rows, places):  # the totals would crowd the registers
        f.store(zeros[0], result.pointer, place)
    with f.loop(0, weights.shape.depth // weights.group) as group:
        top = group.index * weights.group
        for place in places:
            f.prefetch(weights.scales_at(f, group.index, column + place + weights.block), level=2)
        with f.loop(top, top + weights.group, _STEPS_AT_ONCE, zeros * turns) as steps:
            start = f.offset(first, steps.index * half)
            for line in range(0, _STEPS_AT_ONCE * half, CACHE_LINE):
                f.prefetch(f.offset(start, _BYTES_PREFETCHED + line))
            for step in range(_STEPS_AT_ONCE):
                both = [_bytes(f, start, step * half + vector * lanes) for vector in range(vectors)]
                inputs = (f.load(x.address(0, steps.index), F32, step) for x, _, _ in rows)
                numbers = (
                    (x, f.cast("sitofp", part, F32)) for x in inputs for byte in both for part in (byte & 15, byte)
                )
                added = [f.fma(*pair, total) for pair, total in zip(numbers, steps.values, strict=False)]
                steps.values = steps.values[len(added) :] + added
        sums = [functools.reduce(operator.add, steps.values[n :: len(zeros)]) for n in range(len(zeros))]
        products = [x for low, whole in zip(sums[::2], sums[1::2], strict=True) for x in (low, (whole - low) * 0.0625)]
        for number, place in enumerate(places):
            scale, offset = weights.scale_and_offset(f, group.index, column + place)
            totals = [f.load(result.pointer, scale.type, place) for _, _, result in rows]  # a row may be given twice
            for (_, x_sums, result), product, total in zip(rows, products[number :: len(places)], totals, strict=True):
                total = f.fma(f.load(x_sums.pointer, F32, group.index), offset, total)
                f.store(f.fma(product, scale, total), result.pointer, place)
