"""Kernels whose lanes run along a reduced dim: softmax, norms, full sums, scans along the last dim."""

from __future__ import annotations

import functools

import torch

from framejit.compiler import index as indexing
from framejit.compiler import ir, ops
from framejit.compiler.cpu import accumulate
from framejit.compiler.cpu.analysis import Pass, has_fixed_order, loads, others, split_into_passes
from framejit.compiler.cpu.builder import F64, I1, LlvmValue
from framejit.compiler.cpu.column_sums import ColumnSums
from framejit.compiler.cpu.elements import load_element, store_element, stored_type
from framejit.compiler.cpu.nest import (
    CACHE_LINE,
    State,
    Stretch,
    Team,
    Widths,
    at_point,
    ceil_div,
    extent,
    pieces,
    round_up,
    sweep,
    vectors,
)
from framejit.compiler.cpu.scope import Scope
from framejit.compiler.cpu.scratch import Scratch
from framejit.compiler.index import Index, Var
from framejit.support.dtypes import HALVES

_RUN = 32  # how many terms a lane adds up before they go into the total
_BARRIER_COST = 8192  # in elements
_LONGEST_BUFFERED_ROW = 1 << 18


def _buffer_dtype(value: ops.Scalar) -> torch.dtype:
    return torch.float32 if value.dtype in HALVES else value.dtype


class RowKernel:
    """Each thread takes whole rows; if rows are few and long, all threads work on each row together."""

    def __init__(self, scope: Scope, along: Var) -> None:
        self.root, self.k, self.kernel, self.along = scope, scope.k, scope.kernel, along
        self.outer = others(self.kernel.reduced, [along])
        self.rows, self.row_size = extent(scope, self.kernel.parallel), extent(scope, self.kernel.reduced)
        fits_buffer = (self.row_size.constant or 0) <= _LONGEST_BUFFERED_ROW
        self.passes, self.last = split_into_passes(self.kernel, row_buffers=fits_buffer)
        self.together = self._should_share_rows()
        self.row_team = Team.of(scope, ~self.together)  # the threads that divide the rows
        self.prefetches = self._plan_prefetches()
        self.line_length = round_up(scope.index(along.size), self.k.target.lanes())  # in scratch memory
        length = extent(scope, self.outer) * self.line_length
        self.scratch = Scratch(self.k)
        self.buffers = {
            value: self.scratch.add(length * _buffer_dtype(value).itemsize, self.row_team.size)
            for step in self.passes
            for value in step.saves
        }
        self.exchange = self.scratch.add(F64.bytes)
        self.column_sums = ColumnSums(scope, self.scratch, length)

    def _should_share_rows(self) -> LlvmValue:
        k, rows, size = self.k, self.rows, self.row_size
        if has_fixed_order(self.kernel) or (rows >= 256).constant or (size <= _BARRIER_COST).constant:
            return k.constant(False, I1)
        return rows * (size // k.threads + _BARRIER_COST) < ceil_div(rows, k.threads) * size

    def write(self) -> None:
        k, root, sums = self.k, self.root, self.column_sums
        self.scratch.reserve((k.maximum(self.rows, 1) if sums.stores else self.rows) * k.maximum(self.row_size, 1))
        root.hoist()
        if sums.stores:
            sums.over_rows(*self.row_team.share(self.rows), self._rows)
            sweep(root, self.outer, self.along, Team.of(root), self._finish_column_sums, [])
        else:
            self._rows(*self.row_team.share(self.rows))

    def _rows(self, start: LlvmValue, stop: LlvmValue) -> None:
        k = self.k
        with k.loop(start, stop) as loop:
            row = at_point(self.root, self.kernel.parallel, loop.index)
            for step in self.passes:
                row.values.update(zip(step.reductions, self._pass(step, row), strict=True))
                row.hoist()
            with k.when(Team.of(row, self.together).member.eq(0)):
                row.finish(self.last.stores, self.last.checks)

    def _pass(self, step: Pass, row: Scope) -> list[LlvmValue]:
        """One loop over the row. Gives the results of its reductions."""
        k, count = self.k, len(step.reductions)
        registers = 1 if step.scans or step.cost > 100 else 2 if step.cost > 30 or count > 2 else 4
        widths = Widths.choose(k.target, self.along, registers, step.values)
        short = not self.outer and isinstance(self.along.size, int) and self.along.size <= _RUN * widths.main

        def narrowed(state: State) -> State:
            pairs = zip(step.reductions, state, strict=False)
            return [accumulate.fold(reduction, partial, widths.rest) for reduction, partial in pairs] + state[count:]

        def run(stretch: Stretch, state: State) -> State:
            fresh = [accumulate.identity(k, reduction, widths.main) for reduction in step.reductions]
            body = functools.partial(self._vector, step, stretch.line)
            done = vectors(stretch, self.along, widths, body, fresh + state[count:], narrowed)
            if short:
                return done
            return [*map(accumulate.combine, step.reductions, state, done), *done[count:]]

        def line(stretch: Stretch, state: State) -> State:
            cascades = not short and any(r.detail == "add" and r.dtype.is_floating_point for r in step.reductions)
            return pieces(stretch, _RUN * widths.main, run, state) if cascades else run(stretch, state)

        state = [accumulate.identity(k, reduction, widths.rest, total=not short) for reduction in step.reductions]
        state += [accumulate.identity(k, scan, total=True) for scan in step.scans]
        state = sweep(row, self.outer, self.along, Team.of(row, self.together), line, state)
        totals = [accumulate.fold(reduction, total) for reduction, total in zip(step.reductions, state, strict=False)]
        return [accumulate.settle(r, self._join(r, total)) for r, total in zip(step.reductions, totals, strict=True)]

    def _vector(self, step: Pass, line: LlvmValue, scope: Scope, state: State) -> State:
        assert scope.lanes is not None
        width = scope.lanes.width
        position = self._position(line, scope)
        for value in step.restores:
            scope.values[value] = load_element(self._buffer(value), _buffer_dtype(value), width, position)
        self._prefetch_next_row(step, scope, width)
        state = accumulate.run_pass(step, scope, state)
        for value in step.saves:
            store_element(scope.vector(value), self._buffer(value), _buffer_dtype(value), position)
        self.column_sums.add(step.stores, scope, position)
        return state

    def _position(self, line: LlvmValue, scope: Scope) -> LlvmValue:
        return line * self.line_length + scope.index(self.along)

    def _buffer(self, value: ops.Scalar) -> LlvmValue:
        return self.buffers[value].of(self.row_team.member)

    def _plan_prefetches(self) -> list[tuple[Pass, ir.Argument, Index]]:
        """Spread the next row's reads and writes over the passes, or memory would idle while the busiest one runs."""
        kernel = self.kernel
        fits_cache = (self.row_size.constant or 0) * 8 <= self.k.target.l2_bytes
        if not kernel.parallel or len(self.passes) < 2 or not fits_cache:
            return []
        streams = [(load.detail, index) for load, index in loads(kernel.values) if not load.inputs]
        streams += [(store.target, store.address) for store in kernel.stores if not ops.indirect_values(store.address)]
        planned: list[tuple[Pass, ir.Argument, Index]] = []
        for argument, index in dict.fromkeys(streams):
            next_row = indexing.stride(index, kernel.parallel[-1])
            if next_row and indexing.stride(index, self.along) == 1:
                step = max(self.passes, key=lambda step: step.cost / (1 + sum(step is plan[0] for plan in planned)))
                planned.append((step, argument, index + next_row))
        return planned

    def _prefetch_next_row(self, step: Pass, scope: Scope, width: int) -> None:
        k = self.k
        for _, argument, index in (plan for plan in self.prefetches if plan[0] is step):
            address = k.offset(scope.pointer(argument), scope.index(index), stored_type(argument.dtype))
            for offset in range(0, width * argument.dtype.itemsize, CACHE_LINE):
                k.prefetch(k.offset(address, offset), level=2)

    def _join(self, reduction: ops.Scalar, total: LlvmValue) -> LlvmValue:
        """Give every thread the total of all, combined in thread order, if they share the row."""
        k = self.k
        if self.together.constant == 0:
            return total
        dtype = accumulate.total_dtype(reduction)
        with k.when(self.together, [total]) as joined:
            store_element(total, self.exchange.of(k.thread), dtype)
            k.barrier()
            with k.loop(0, k.threads, 1, [accumulate.identity(k, reduction, total=True)]) as loop:
                part = load_element(self.exchange.of(loop.index), dtype, 1)
                loop.values = [accumulate.combine(reduction, loop.values[0], part)]
            k.barrier()
            joined.values = loop.values
        return joined.values[0]

    def _finish_column_sums(self, stretch: Stretch, state: State) -> State:
        def vector(scope: Scope, state: State) -> State:
            self.column_sums.finish(scope, self._position(stretch.line, scope))
            return state

        return vectors(stretch, self.along, Widths.choose(self.k.target, self.along, 1), vector, state)
