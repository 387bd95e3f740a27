"""Batched matrix products of any strides. The strategy is chosen at run time, unless the sizes are known before."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import NamedTuple

from framejit.compiler.cpu.builder import I1, I64, Int, LlvmValue, Type
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.multiply import clear, combine_block, multiply_block
from framejit.compiler.cpu.matmul.product import (
    Blocking,
    Matrices,
    Resources,
    Shape,
    Span,
    finish,
    has_panels,
    multiply_in_blocks,
    thin_columns,
)
from framejit.compiler.cpu.nest import ceil_div, round_up
from framejit.compiler.cpu.templates.blocks import Matrix, Panels, Tile, computed, scratch_bytes
from framejit.compiler.cpu.templates.call import TemplateCall, Tensor
from framejit.compiler.cpu.templates.routine import routine
from framejit.compiler.cpu.templates.work_sharing import NO_BLOCK, counter_bytes

MOST_COMBINED_ROWS = 3
_MOST_STREAMED_ROWS = 32
_STREAMED_COLUMNS = 1280
_STREAMED_DEPTH = 32


def matrices_of(f: KernelFunction, tensor: Tensor) -> Matrices:
    # A dim of size 1 is as contiguous as it needs to be.
    pairs = zip(tensor.sizes[1:], tensor.strides[1:], strict=True)
    strides = (f.select(f.value(size).eq(1), 1, stride) for size, stride in pairs)
    return Matrices(Matrix(tensor.element, tensor.pointer, *strides), tensor.strides[0])


class Problem(NamedTuple):
    left: Matrices
    right: Matrices
    shape: Shape

    def transposed(self) -> Problem:
        return Problem(self.right.transposed(), self.left.transposed(), self.shape.transposed())

    def copies_left(self, f: KernelFunction) -> LlvmValue:
        return f.select(f.value(self.left.first.column_stride).eq(1), 0, 1)

    def can_stream(self, f: KernelFunction) -> LlvmValue:
        """Whether a few rows meet a right operand with long contiguous rows."""
        _, rows, columns, _ = map(f.value, self.shape)
        is_few = (rows <= MOST_COMBINED_ROWS) & (rows < columns) | self.streams_tiles(f)
        return is_few & f.value(self.right.first.column_stride).eq(1)

    def streams_tiles(self, f: KernelFunction) -> LlvmValue:
        _, rows, columns, _ = map(f.value, self.shape)
        is_direct = self.copies_left(f).eq(0) & (self.left.element == computed(self.left.element))
        return is_direct & (rows > MOST_COMBINED_ROWS) & (rows <= _MOST_STREAMED_ROWS) & (columns >= 8 * rows)

    def cost(self, f: KernelFunction) -> Int:
        """The time that a blocked product takes, in multiply-adds of one vector."""
        tile, (_, rows, columns, depth) = Tile.of(f, self.left.element), self.shape
        thin = thin_columns(f, tile, columns, depth)
        products = rows * (ceil_div(columns - thin, tile.lanes) * depth + thin * (depth // tile.lanes + 12))
        return products + 2 * depth * (columns + self.copies_left(f) * rows * ceil_div(columns, 128))


def _choose(f: KernelFunction, condition: LlvmValue, chosen: Problem, otherwise: Problem) -> Problem:
    def matrices(one: Matrices, other: Matrices) -> Matrices:
        pointer, *strides = (f.select(condition, a, b) for a, b in zip(one.first[1:], other.first[1:], strict=True))
        batch_stride = f.select(condition, one.batch_stride, other.batch_stride)
        return Matrices(Matrix(one.element, pointer, *strides), batch_stride)

    shape = Shape(*(f.select(condition, a, b) for a, b in zip(chosen.shape, otherwise.shape, strict=True)))
    return Problem(matrices(chosen.left, otherwise.left), matrices(chosen.right, otherwise.right), shape)


class Strategy(NamedTuple):
    problem: Problem
    transposed: LlvmValue
    streams: LlvmValue
    blocking: Blocking

    @staticmethod
    def choose(f: KernelFunction, left: Tensor, right: Tensor) -> Strategy:
        element, shape = computed(left.element), Shape(left.sizes[0], left.sizes[1], right.sizes[2], left.sizes[2])
        direct, is_vector = Problem(matrices_of(f, left), matrices_of(f, right), shape), f.value(shape.columns).eq(1)
        # The right operand is packed. Where that is the larger one, as weights are, compute the transpose instead.
        flipped = direct.transposed()
        is_cheaper = f.value(flipped.cost(f) + shape.rows * shape.columns) < direct.cost(f)
        transposed = ~direct.can_stream(f) & (is_cheaper | flipped.can_stream(f) & is_vector)
        problem = _choose(f, transposed, flipped, direct)
        widens_left = has_panels(f, element, problem.shape) if left.element != element else 0
        blocking = Blocking.choose(f, element, problem.shape, problem.copies_left(f) | widens_left)
        return Strategy(problem, transposed, problem.can_stream(f) & (~transposed | is_vector), blocking)

    def private_bytes(self, f: KernelFunction, element: Type) -> LlvmValue:
        streamed = streamed_bytes(f, element, self.problem.shape.rows)
        return f.select(self.streams, streamed, scratch_bytes(element, *self.blocking.arrays(f, element)))

    def packs_input(self) -> LlvmValue:
        """Whether it is the operator's left operand that gets packed."""
        return self.transposed & ~self.streams


@dataclass(frozen=True)
class Matmul:
    """`[batch, rows, depth] @ [batch, depth, columns]`."""

    name: str = "matmul"

    def write(self, f: KernelFunction, *calls: TemplateCall) -> None:
        """Several calls have the same left operand, which each thread then packs only once."""
        strategies = [Strategy.choose(f, *call.inputs(f)) for call in calls]
        element = computed(strategies[0].problem.left.element)
        work = functools.reduce(operator.add, (strategy.problem.shape.work for strategy in strategies))
        work *= element.bytes // 4  # a vector holds half as many doubles
        private_bytes = functools.reduce(f.maximum, (strategy.private_bytes(f, element) for strategy in strategies))
        private, shared = f.reserve(work, private_bytes, len(calls) * counter_bytes(f))
        packed_block, is_packed = f.variable(NO_BLOCK), f.constant(False, I1)
        for number, (call, strategy) in enumerate(zip(calls, strategies, strict=True)):
            given = Resources(private, f.offset(shared, number * counter_bytes(f)), call.epilogue(f, element))
            transposed = f.select(strategy.transposed, 1, 0)
            f.store(f.select(is_packed & strategy.packs_input(), f.load(packed_block, I64), NO_BLOCK), packed_block)
            is_packed = strategy.packs_input()
            # A routine that cannot be reached is not even compiled.
            if strategy.streams.constant != 0:
                with f.when(strategy.streams):
                    if number:
                        f.barrier()  # the epilogue may read earlier results; a blocked product waits by itself
                    streamed_product(f, strategy.problem, given, transposed)
            if (~strategy.streams).constant != 0:
                with f.when(~strategy.streams):
                    multiply_in_blocks(f, *strategy.problem, strategy.blocking, given, transposed, packed_block)


def streamed_bytes(f: KernelFunction, element: Type, rows: Int) -> Int:
    return scratch_bytes(element, f.minimum(rows, _MOST_STREAMED_ROWS) * _STREAMED_COLUMNS)


@routine
def streamed_product(f: KernelFunction, problem: Problem, given: Resources, transposed: Int) -> None:
    """Read the right operand once, where it lies. Only a single row may be transposed."""
    left, right, shape = problem
    lanes = Tile.of(f, left.element).lanes
    pieces = round_up(ceil_div(shape.columns, _STREAMED_COLUMNS), ceil_div(f.threads, shape.batches))
    width = round_up(ceil_div(shape.columns, pieces), lanes)
    pieces = ceil_div(shape.columns, width)
    result = Matrix(computed(left.element), given.private, width)
    with f.loop(*f.share(shape.batches * pieces)) as task:
        batch, start = task.index // pieces, task.index % pieces * width
        rows, columns = Span(0, shape.rows), Span(start, f.minimum(shape.columns - start, width))
        clear(f, result, shape.rows)
        part = right.matrix(batch).at(0, start)
        tiled = f.select(problem.streams_tiles(f), columns.size // lanes * lanes, 0)
        if left.element == result.element:
            with f.when(tiled > 0), f.loop(0, shape.depth, _STREAMED_DEPTH) as step:
                depth = f.minimum(shape.depth - step.index, _STREAMED_DEPTH)
                panels = Panels.over(f, part.at(step.index))
                multiply_block(f, left.matrix(batch).at(0, step.index), panels, result, shape.rows, tiled, depth, 1)
        with f.when(tiled < columns.size):
            rest = part.at(0, tiled), result.at(0, tiled)
            combine_block(f, left.matrix(batch), *rest, shape.rows, columns.size - tiled, shape.depth)
        with f.when(f.value(transposed) > 0):
            finish(f, given, result._replace(row_stride=1), batch, columns, rows)
        with f.when(f.value(transposed).eq(0)):
            finish(f, given, result, batch, rows, columns)
