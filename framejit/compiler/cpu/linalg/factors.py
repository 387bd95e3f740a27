"""LU and Cholesky factors.

Whether a nearly singular matrix gives a pivot of exactly zero, and so an error, depends on every rounding. So a matrix
with a doubtful pivot is factored again by the LAPACK routine that eager calls.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from framejit.compiler.cpu.builder import I1, I32, PTR, LlvmValue, Type
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.linalg.blocks import Block, shared_batches
from framejit.compiler.cpu.templates.call import TemplateCall
from framejit.compiler.cpu.vector_math import absolute, sqrt

_LEAST_SHARE = {"float": 2.0**-10, "double": 2.0**-26}  # of the terms that a pivot is the difference of
_RANGE = {"float": 1e30, "double": 1e290}


@dataclass(frozen=True)
class Factors:
    """Its function gives `[batch, row, column]`. The results are the factors, LAPACK's `info`, and any pivots.

    `triangle` is LAPACK's letter for the half that eager reads for Cholesky's method; here that is always the lower.
    """

    triangle: str | None  # None for LU
    is_batched: bool
    name: str = "factor"

    def write(self, f: KernelFunction, call: TemplateCall) -> None:
        factors, info, *pivots = call.outputs(f)
        count, size, _ = factors.sizes
        assert isinstance(size, int)
        vector = factors.element.of(f.target.lanes(factors.element.bytes) if self.is_batched else 1)
        matrix, given = (Block.on_stack(f, vector, size, size) for _ in range(2))
        numbers = Block.on_stack(f, I32.of(vector.lanes), size + 1, 1)  # the pivots, and then `info`
        f.reserve(count * size * size * 4)
        with shared_batches(f, count, vector.lanes) as place:
            with _elements(f, size) as (row, column):
                value = place.at(row=row, column=column).compute(f, call, 0)
                value = f.select(row < column, 0, value) if self.triangle else value
                matrix.put(row, column, value)
                given.put(row, column, value)
            numbers.put(size, 0, f.constant(0, numbers.vector))
            doubtful = _cholesky(f, matrix) if self.triangle else _eliminate(f, matrix, numbers)
            doubtful = doubtful if place.mask is None else doubtful & place.mask
            with f.when(f.any(doubtful), rare=True), f.loop(0, vector.lanes) as lane:  # noqa: SIM117
                with f.when(f.extract(f.resize(doubtful, I32), lane.index).ne(0)):
                    self._by_lapack(f, given, matrix, numbers, lane.index)
            with _elements(f, size) as (row, column):
                place.at(row=row, column=column).store(f, factors, matrix.get(row, column))
            place.store(f, info, numbers.get(size))
            for tensor in pivots:
                with f.loop(0, size) as step:
                    place.at(row=step.index).store(f, tensor, numbers.get(step.index))

    def _by_lapack(self, f: KernelFunction, given: Block, matrix: Block, numbers: Block, lane: LlvmValue) -> None:
        size, element = matrix.width, matrix.vector.of(1)
        copy, integers = f.stack(size * size * element.bytes), f.stack((size + 3) * I32.bytes)
        info, length, letter = (f.offset(integers, size + n, I32) for n in range(3))

        def in_copy(row: LlvmValue, column: LlvmValue) -> LlvmValue:
            return row * size + column if self.triangle == "U" else column * size + row

        with _elements(f, size) as (row, column):
            f.store(f.load(given.pointer, element, given.offset(row, column) + lane), copy, in_copy(row, column))
        f.store(f.constant(size, I32), length)
        if self.triangle:
            f.store(f.constant(ord(self.triangle), I32), letter)
            _call_lapack(f, "potrf_", element, letter, length, copy, length, info)
        else:
            _call_lapack(f, "getrf_", element, length, length, copy, length, integers, info)
        with _elements(f, size) as (row, column):
            f.store(f.load(copy, element, in_copy(row, column)), matrix.pointer, matrix.offset(row, column) + lane)
        with f.loop(size if self.triangle else 0, size + 1) as at:
            f.store(f.load(integers, I32, at.index), numbers.pointer, numbers.offset(at.index) + lane)


def _call_lapack(f: KernelFunction, routine: str, element: Type, *pointers: LlvmValue) -> None:
    name = ("s" if element.bytes == 4 else "d") + routine
    f.declarations[name] = f"declare void @{name}({', '.join([str(PTR)] * len(pointers))})"
    f.lines.append(f"  call void @{name}({', '.join(map(str, pointers))})")


@contextlib.contextmanager
def _elements(f: KernelFunction, size: int) -> Iterator[tuple[LlvmValue, LlvmValue]]:
    with f.loop(0, size) as row, f.loop(0, size) as column:
        yield row.index, column.index


def _is_doubtful(pivot: LlvmValue, scale: LlvmValue) -> LlvmValue:
    """Whether a pivot is too small beside its terms, is out of range, or either is NaN."""
    least, limit = _LEAST_SHARE[pivot.type.element], _RANGE[pivot.type.element]
    return ~((pivot > scale * least + 1 / limit) & (pivot < limit))


def _eliminate(f: KernelFunction, a: Block, pivots: Block) -> LlvmValue:
    """Gauss's method with partial pivoting. Gives the lanes that are in doubt."""
    size = a.width
    with f.loop(0, size, carried=[f.constant(0, I1.of(a.vector.lanes))]) as step:
        k = step.index
        start = [absolute(a.get(k, k)), f.splat(f.resize(k, I32), a.vector.lanes), a.get(k, k) * 0]
        with f.loop(k + 1, size, carried=start) as search:
            (best, chosen, scale), magnitude = search.values, absolute(a.get(search.index, k))
            chosen = f.select(magnitude > best, f.resize(search.index, I32), chosen)
            search.values = [f.maximum(magnitude, best), chosen, scale + magnitude * 0]
        best, chosen, scale = search.values
        with f.loop(0, k, carried=[scale]) as above:
            above.values = [above.values[0] + absolute(a.get(above.index, k))]
        pivots.put(k, 0, chosen + 1)
        a.swap_rows(f, k, chosen, k + 1, size)
        inverse = 1 / a.get(k, k)
        with f.loop(k + 1, size) as row:
            factor = a.get(row.index, k) * inverse
            a.put(row.index, k, factor)
            with f.loop(k + 1, size) as column:
                a.put(row.index, column.index, f.fma(-factor, a.get(k, column.index), a.get(row.index, column.index)))
        step.values = [step.values[0] | _is_doubtful(best, above.values[0])]
    return step.values[0]


def _cholesky(f: KernelFunction, a: Block) -> LlvmValue:
    """A column at a time. Gives the lanes that are in doubt."""

    def remainder(row: LlvmValue, column: LlvmValue) -> LlvmValue:
        with f.loop(0, column, carried=[a.get(row, column)]) as term:
            term.values = [f.fma(-a.get(row, term.index), a.get(column, term.index), term.values[0])]
        return term.values[0]

    with f.loop(0, a.width, carried=[f.constant(0, I1.of(a.vector.lanes))]) as step:
        k = step.index
        square = remainder(k, k)
        step.values = [step.values[0] | _is_doubtful(square, absolute(a.get(k, k)))]
        a.put(k, k, root := sqrt(square))
        inverse = 1 / root
        with f.loop(k + 1, a.width) as row:
            a.put(row.index, k, remainder(row.index, k) * inverse)
    return step.values[0]
