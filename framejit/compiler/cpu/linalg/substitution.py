"""Solves with triangular factors, by forward and back substitution."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from framejit.compiler.cpu.builder import I32, Int, LlvmValue
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.linalg.blocks import Block, MatrixPosition, shared_batches
from framejit.compiler.cpu.nest import ceil_div
from framejit.compiler.cpu.templates.call import TemplateCall

_RIGHT_SIDE, _MATRIX, _PIVOTS = range(3)  # the template's functions


class Triangle(NamedTuple):
    """The half of a matrix that one substitution reads."""

    is_upper: bool
    is_unit: bool = False  # its diagonal is taken for ones


@dataclass(frozen=True)
class Substitution:
    """Its functions give the right-hand sides, the matrices and any pivots, each at `[batch, row, column]`."""

    triangles: tuple[Triangle, ...]
    swaps: Literal["first", "last"] | None  # when the pivots are applied, or undone
    lanes_hold: Literal["batches", "columns"] | None
    name: str = "solve"

    def write(self, f: KernelFunction, call: TemplateCall) -> None:
        (result,) = call.outputs(f)
        count, size, columns = result.sizes
        assert isinstance(size, int)
        lanes = f.target.lanes(result.element.bytes) if self.lanes_hold else 1
        vector, vectors = result.element.of(lanes), ceil_div(columns, lanes)
        matrix, x = Block.on_stack(f, vector, size, size), Block.on_stack(f, vector, size, 1)
        pivots = Block.on_stack(f, I32.of(lanes), size, 1)
        f.reserve(count * size * (size + columns) * 2)

        def load(place: MatrixPosition) -> None:
            with f.loop(0, size) as row:
                if self.swaps:
                    pivots.put(row.index, 0, f.splat(place.at(row=row.index).compute(f, call, _PIVOTS), lanes) - 1)
                with f.loop(0, size) as column:
                    value = place.at(row=row.index, column=column.index).compute(f, call, _MATRIX)
                    matrix.put(row.index, column.index, f.splat(value, lanes))

        def solve(place: MatrixPosition) -> None:
            with f.loop(0, size) as row:
                x.put(row.index, 0, place.at(row=row.index).compute(f, call, _RIGHT_SIDE))
            self._substitute(f, matrix, pivots, x)
            with f.loop(0, size) as row:
                place.at(row=row.index).store(f, result, x.get(row.index))

        if self.lanes_hold != "columns":
            with shared_batches(f, count, lanes) as place:
                load(place)
                with f.loop(0, columns) as column:
                    solve(place.at(column=column.index))
            return
        first, stop = f.share(count * vectors)
        with f.loop(first, stop) as task:
            batch, start = task.index // vectors, task.index % vectors * lanes
            with f.when(start.eq(0) | task.index.eq(first)):
                load(MatrixPosition(0, 1, None, {0: batch}))
            solve(MatrixPosition(2, lanes, f.first_lanes(columns - start, lanes), {0: batch, 2: start}))

    def _substitute(self, f: KernelFunction, matrix: Block, pivots: Block, x: Block) -> None:
        size = matrix.width
        if self.swaps == "first":
            with f.loop(0, size) as row:
                x.swap_rows(f, row.index, pivots.get(row.index), 0, size)
        for triangle in self.triangles:
            _solve_triangle(f, matrix, triangle, x)
        if self.swaps == "last":
            with f.loop(0, size) as back:
                x.swap_rows(f, size - 1 - back.index, pivots.get(size - 1 - back.index), 0, size)


def _solve_triangle(f: KernelFunction, matrix: Block, triangle: Triangle, x: Block) -> None:
    def row_at(step: LlvmValue) -> Int:
        return matrix.width - 1 - step if triangle.is_upper else step

    with f.loop(0, matrix.width) as step:
        row = row_at(step.index)
        with f.loop(0, step.index, carried=[x.get(row)]) as earlier:
            known = row_at(earlier.index)
            earlier.values = [f.fma(-matrix.get(row, known), x.get(known), earlier.values[0])]
        x.put(row, 0, earlier.values[0] if triangle.is_unit else earlier.values[0] / matrix.get(row, row))
