"""Small matrices side by side: each element is a vector, with a lane for each matrix or each right-hand side."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from framejit.compiler.cpu.builder import I64, Int, LlvmValue, Type
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.nest import ceil_div
from framejit.compiler.cpu.templates.call import TemplateCall, Tensor

LARGEST = 16  # rows of a matrix


class Block(NamedTuple):
    """Row-major, in scratch memory."""

    vector: Type
    pointer: LlvmValue
    width: int

    @staticmethod
    def on_stack(f: KernelFunction, vector: Type, rows: int, width: int) -> Block:
        return Block(vector, f.stack(rows * width * vector.lanes * vector.bytes), width)

    def offset(self, row: Int, column: Int = 0) -> Int:
        return (row * self.width + column) * self.vector.lanes

    def get(self, row: Int, column: Int = 0) -> LlvmValue:
        return self.pointer.builder.load(self.pointer, self.vector, self.offset(row, column))

    def put(self, row: Int, column: Int, value: LlvmValue) -> None:
        value.builder.store(value, self.pointer, self.offset(row, column))

    def swap_rows(self, f: KernelFunction, row: Int, chosen: LlvmValue, start: Int, stop: Int) -> None:
        """In each lane, with the row that `chosen` names, if that is in `range(start, stop)`."""
        with f.loop(start, stop) as other:
            swaps = chosen.eq(f.resize(other.index, chosen.type))
            with f.when(f.any(swaps)), f.loop(0, self.width) as column:
                upper, lower = self.get(row, column.index), self.get(other.index, column.index)
                self.put(row, column.index, f.select(swaps, lower, upper))
                self.put(other.index, column.index, f.select(swaps, upper, lower))


class MatrixPosition(NamedTuple):
    """A position in `[batch, row, column]`. One of its dims runs on over the lanes."""

    along: int
    lanes: int
    mask: LlvmValue | None
    starts: Mapping[int, Int]  # by dim

    def at(self, **dims: Int) -> MatrixPosition:
        numbered = {("batch", "row", "column").index(name): start for name, start in dims.items()}
        return self._replace(starts={**self.starts, **numbered})

    def compute(self, f: KernelFunction, call: TemplateCall, number: int) -> LlvmValue:
        """The value of one of the template's functions."""
        scope = call.scope(f, number)
        variables, result = scope.kernel.parallel, scope.kernel.result
        assert result is not None
        scope = scope.at({variable: self.starts.get(dim, 0) for dim, variable in enumerate(variables)})
        return scope.along(variables[self.along], self.starts[self.along], self.lanes, self.mask).vector(result)

    def store(self, f: KernelFunction, tensor: Tensor, value: LlvmValue) -> None:
        address = tensor.address(*(self.starts.get(dim, 0) for dim in range(len(tensor.sizes))))
        step = tensor.strides[self.along]
        f.store(value, address, 0 if step == 1 else f.vector(range(self.lanes), I64) * step, self.mask)


@contextlib.contextmanager
def shared_batches(f: KernelFunction, count: Int, lanes: int) -> Iterator[MatrixPosition]:
    """Loop over this thread's vectors of matrices."""
    with f.loop(*f.share(ceil_div(count, lanes))) as vector:
        start = vector.index * lanes
        yield MatrixPosition(0, lanes, None if lanes == 1 else f.first_lanes(count - start, lanes), {0: start})
