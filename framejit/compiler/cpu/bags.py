"""`embedding_bag` and its gradient, for sums and means. A bag is the rows of a table that a run of indices names.

Loops check the indices and the offsets. The templates clamp both, since they may run before those checks.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from framejit.compiler import ops
from framejit.compiler.cpu.builder import I1, I64, Int, LlvmLoop, LlvmValue
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.nest import CACHE_LINE
from framejit.compiler.cpu.templates.call import TemplateCall, Tensor
from framejit.compiler.index import Index, at_most, hint
from framejit.compiler.layout import Layout
from framejit.compiler.lowering.context import Context, require
from framejit.compiler.lowering.elements import equal, maximum
from framejit.compiler.lowering.indexing import lookup
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.rows import Rows
from framejit.compiler.schedule import Call, View
from framejit.support.backend_contract import UnusualData

_SUM, _MEAN = 0, 1
_MOST_REGISTERS = 8
_FEWEST_FOR_FBGEMM = 1 << 17  # elements: from here on the library that eager calls for float32 sums is as fast
_ROWS_AHEAD = 16  # to prefetch


@dataclass(frozen=True)
class _Bags:
    """Its inputs are a matrix, the indices, the offsets, and perhaps a factor for each index."""

    padding_row: int
    ends_at_last_offset: bool  # and not with the last index

    def bounds(self, f: KernelFunction, call: TemplateCall, bag: LlvmValue, count: Int) -> tuple[LlvmValue, LlvmValue]:
        _, indices, offsets, *_ = call.inputs(f)
        length = indices.sizes[0]
        start, stop = (_clamped(f, offsets, at, length) for at in (bag, f.minimum(bag + 1, offsets.sizes[0] - 1)))
        return start, stop if self.ends_at_last_offset else f.select(bag + 1 < count, stop, length)

    def counts(self, f: KernelFunction, row: LlvmValue) -> LlvmValue:
        return f.constant(True, I1) if self.padding_row < 0 else row.ne(self.padding_row)


def _clamped(f: KernelFunction, numbers: Tensor, at: Int, most: Int) -> LlvmValue:
    return f.maximum(f.minimum(f.resize(f.load(numbers.address(at), numbers.element), I64), most), 0)


def _lanes(f: KernelFunction, matrix: Tensor) -> int:
    """The number of lanes in one value, which may take several registers."""
    columns, most = matrix.sizes[1], _MOST_REGISTERS * f.target.lanes(matrix.element.bytes)
    return min(most, 1 << (columns - 1).bit_length()) if isinstance(columns, int) else most // 2


@contextlib.contextmanager
def _rows(
    f: KernelFunction, indices: Tensor, table: Tensor, bounds: tuple[Int, Int], first_column: Int, carried: Any = ()
) -> Iterator[tuple[LlvmLoop, LlvmValue]]:
    """A loop over one bag, with each index's row."""
    with f.loop(*bounds, carried=carried) as loop:
        later = _clamped(f, indices, f.minimum(loop.index + _ROWS_AHEAD, indices.sizes[0] - 1), table.sizes[0] - 1)
        for line in range(0, _lanes(f, table) * table.element.bytes, CACHE_LINE):
            f.prefetch(f.offset(table.address(later, first_column), line))
        yield loop, _clamped(f, indices, loop.index, table.sizes[0] - 1)


def _added(f: KernelFunction, total: LlvmValue, term: LlvmValue, factors: list[Tensor], at: Int) -> LlvmValue:
    return f.fma(term, f.load(factors[0].address(at), factors[0].element), total) if factors else total + term


@dataclass(frozen=True)
class BagSums(_Bags):
    """Gives each bag's sum, and perhaps its number of rows and each index's bag."""

    name: str = "embedding_bag"

    def write(self, f: KernelFunction, call: TemplateCall) -> None:
        (table, indices, _, *factors), (sums, *census) = call.inputs(f), call.outputs(f)
        (count, columns), vector = sums.sizes, table.element.of(_lanes(f, table))
        f.reserve((indices.sizes[0] + count) * columns)
        with f.loop(*f.share(count)) as bag:
            bounds = self.bounds(f, call, bag.index, count)
            for column, mask in f.vector_steps(0, columns, vector.lanes):
                with _rows(f, indices, table, bounds, column, [f.constant(0, vector)]) as (loop, row):
                    with f.when(self.counts(f, row), loop.values) as counted:
                        term = f.load(table.address(row), vector, column, mask)
                        counted.values = [_added(f, counted.values[0], term, factors, loop.index)]
                    loop.values = counted.values
                f.store(loop.values[0], sums.address(bag.index), column, mask)
            if census:
                self._count(f, call, bag.index, bounds[0], f.select(bag.index + 1 < count, bounds[1], indices.sizes[0]))

    def _count(self, f: KernelFunction, call: TemplateCall, bag: LlvmValue, start: Int, stop: Int) -> None:
        (table, indices, *_), (_, sizes, owners) = call.inputs(f), call.outputs(f)
        with f.loop(start, stop, carried=[f.constant(0)]) as member:
            f.store(bag, owners.pointer, member.index)
            is_counted = self.counts(f, _clamped(f, indices, member.index, table.sizes[0] - 1))
            member.values = [member.values[0] + f.select(is_counted, 1, 0)]
        f.store(member.values[0], sizes.pointer, bag)


@dataclass(frozen=True)
class BagGradient(_Bags):
    """Each thread owns some rows of the result and reads all the indices, so that the sums have one order."""

    name: str = "embedding_bag_backward"

    def write(self, f: KernelFunction, call: TemplateCall) -> None:
        (upstream, indices, _, *factors), (table,) = call.inputs(f), call.outputs(f)
        (count, columns), vector = upstream.sizes, table.element.of(_lanes(f, table))
        f.reserve((indices.sizes[0] + table.sizes[0]) * columns)
        first, stop = f.share(table.sizes[0])
        for at, mask in f.vector_steps(first * columns, stop * columns, vector.lanes):
            f.store(f.constant(0, vector), table.pointer, at, mask)
        with f.loop(0, count) as bag:
            bounds = self.bounds(f, call, bag.index, count)
            for column, mask in f.vector_steps(0, columns, vector.lanes):
                term = f.load(upstream.address(bag.index), vector, column, mask)
                with (
                    _rows(f, indices, table, bounds, column) as (loop, row),
                    f.when((row >= first) & (row < stop) & self.counts(f, row)),
                ):
                    total = f.load(table.address(row), vector, column, mask)
                    f.store(_added(f, total, term, factors, loop.index), table.address(row), column, mask)


def _inputs(
    cx: Context, matrix: Operand, rows: Index, indices: Operand, offsets: Operand, factors: Operand | None
) -> list[View]:
    require(matrix.rank == 2 and matrix.dtype in (torch.float32, torch.float64))
    require(indices.rank == offsets.rank == 1 and offsets.dtype == indices.dtype and at_most(1, offsets.numel))
    require(0 not in matrix.sizes + indices.sizes)
    require(factors is None or (factors.sizes, factors.dtype) == (indices.sizes, matrix.dtype))
    lookup(cx, indices, rows)
    vectors = (x for x in (indices, offsets, factors) if x is not None)
    return [cx.view(matrix, unit=[1]), *map(cx.view, vectors)]


def embedding_bag(
    cx: Context,
    table: Operand,
    indices: Operand,
    offsets: Operand,
    scale_by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    factors: Operand | None = None,
    include_last_offset: bool = False,
    padding_row: int = -1,
) -> list[Operand]:
    require(isinstance(padding_row, int) and (mode == _SUM or (mode == _MEAN and factors is None)))
    require(table.rank == 2 and (table.strides[1] == 1 or table.sizes[1] == 1))  # a copy of a table is no gain
    by_fbgemm = table.dtype == torch.float32 and padding_row < 0 and (factors is None or factors.strides[0] == 1)
    require(not by_fbgemm or mode == _MEAN or hint(indices.numel * table.sizes[1]) < _FEWEST_FOR_FBGEMM)
    inputs = _inputs(cx, table, table.sizes[0], indices, offsets, factors)
    count, length = cx.result.sizes[0], indices.numel
    require(at_most(1, count))

    def offset(at: Index) -> ops.Scalar:
        return ops.cast(offsets.load([at]), torch.int64)

    cx.check((), lambda _: equal(offset(0), 0) & (offset(offsets.numel - 1) <= ops.index(length)))
    if offsets.numel != 1:
        pairs = Rows(cx, (offsets.numel - 1,), [0])
        descents = pairs.reduce("add", ops.cast(offset(pairs.index[0]) > offset(pairs.index[0] + 1), torch.int64))
        cx.program.nodes.append(Call(_leave_to_eager_if, (cx.view(pairs.keep(descents)),), {}, None, fallible=True))
    # Only FBGEMM leaves out the indices past the last offset.
    template = BagSums(padding_row, include_last_offset and by_fbgemm)
    outputs = [(cx.result.sizes, table.dtype), ((count,), torch.int64), ((length,), torch.int64)]
    counts_rows = mode == _MEAN or cx.results[1].sizes != (0,)  # eager leaves each index's bag out for a plain sum
    sums, *census = cx.template(template, inputs, outputs if counts_rows else outputs[:1], epilogue=False)
    zero = cx.pointwise(lambda _: ops.FALSE, Layout((), (), torch.int64))
    sizes, owners = census or (zero, zero)
    require(mode == _SUM or cx.results[2].sizes == (count,))
    sums, sizes = (_divided(cx, sums, sizes), sizes) if mode == _MEAN else (sums, zero)
    return [sums, *map(cx.pointwise, (owners.load, sizes.load, sizes.load), cx.results[1:])]


def _leave_to_eager_if(descents: torch.Tensor) -> None:
    """Eager accepts offsets that are out of order, with results that depend on the dtype."""
    if descents:
        raise UnusualData("the offsets of an embedding bag are out of order")


def _divided(cx: Context, x: Operand, sizes: Operand) -> Operand:
    def element(index: tuple[Index, ...]) -> ops.Scalar:
        return x.load(index) / ops.cast(maximum(sizes.load(index[:1]), 1), x.dtype)

    return cx.pointwise(element, Layout.dense(x.sizes, x.dtype))


def embedding_bag_backward(
    cx: Context,
    upstream: Operand,
    indices: Operand,
    offsets: Operand,
    owners: Operand,
    sizes: Operand,
    greatest: Operand,
    rows: Index,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Operand | None,
    padding_row: int = -1,
) -> Operand:
    require(mode in (_SUM, _MEAN) and not (scale_by_frequency or sparse) and isinstance(padding_row, int))
    require(upstream.rank == 2 and at_most(upstream.sizes[0], offsets.numel))
    require(mode == _SUM or sizes.sizes == upstream.sizes[:1])
    inputs = _inputs(cx, _divided(cx, upstream, sizes) if mode == _MEAN else upstream, rows, indices, offsets, factors)
    outputs = [(cx.result.sizes, upstream.dtype)]
    return cx.template(BagGradient(padding_row, False), inputs, outputs, epilogue=False)[0]
