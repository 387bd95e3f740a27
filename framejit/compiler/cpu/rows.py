"""Kernels whose lanes run along a reduced dim: softmax, norms, full sums, scans along the last dim."""

from __future__ import annotations

import functools

import torch

from framejit.compiler import index as indexing
from framejit.compiler import ir
from framejit.compiler.cpu import accumulate
from framejit.compiler.cpu.analysis import Pass, has_fixed_order, loads, others, split_into_passes
from framejit.compiler.cpu.builder import F64, I1, Value
from framejit.compiler.cpu.elements import held_type, load_element, store_element, stored_type
from framejit.compiler.cpu.nest import (
    CACHE_LINE,
    GRAIN,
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

_RUN = 32  # how many terms a lane adds up before they go into the total
_BARRIER_COST = 8192  # in elements
_LONGEST_BUFFERED_ROW = 1 << 18


def _buffer_dtype(value: ir.Value) -> torch.dtype:
    return torch.float32 if value.dtype in ir.HALVES else value.dtype


class Rows:
    """Each thread takes whole rows; if rows are few and long, all threads work on each row together."""

    def __init__(self, scope: Scope, along: Var) -> None:
        self.root, self.k, self.kernel, self.along = scope, scope.k, scope.kernel, along
        self.outer = others(self.kernel.reduced, [along])
        self.rows, self.row_size = extent(scope, self.kernel.parallel), extent(scope, self.kernel.reduced)
        self.passes, self.last = split_into_passes(
            self.kernel, row_buffers=(self.row_size.constant or 0) <= _LONGEST_BUFFERED_ROW
        )
        self.together = self._should_share_rows()
        self.line_length = round_up(scope.index(along.size), GRAIN)  # in a row buffer
        self.buffer_length = extent(scope, self.outer) * self.line_length
        self.prefetches = self._plan_prefetches()
        self.column_sums = [store for store in self.kernel.stores if store.mode is ir.Mode.COLUMN_SUM]

    def _should_share_rows(self) -> Value:
        k, rows, size = self.k, self.rows, self.row_size
        if has_fixed_order(self.kernel) or (rows >= 256).constant or (size <= _BARRIER_COST).constant:
            return k.constant(False, I1)
        return rows * (size // k.threads + _BARRIER_COST) < ceil_div(rows, k.threads) * size

    def write(self) -> None:
        k, root = self.k, self.root
        teams = Team.of(root, ~self.together)
        scratch = Scratch(k)
        saved = [value for step in self.passes for value in step.saves]
        self.buffers = {v: scratch.add(self.buffer_length * _buffer_dtype(v).itemsize, teams.size) for v in saved}
        self.exchange = scratch.add(F64.bytes)
        self.partial_sums = [scratch.add(self.buffer_length * store.value.dtype.itemsize) for store in self.column_sums]
        self.total_sums = [scratch.add(self.buffer_length * F64.bytes) for _ in self.column_sums]
        self.row_team = teams
        scratch.reserve((k.maximum(self.rows, 1) if self.column_sums else self.rows) * k.maximum(self.row_size, 1))
        root.hoist()
        if self.column_sums:
            self._rows_with_column_sums()
        else:
            self._rows(*teams.share(self.rows))

    def _rows(self, start: Value, stop: Value) -> None:
        k = self.k
        with k.loop(start, stop) as loop:
            row = at_point(self.root, self.kernel.parallel, loop.index)
            for step in self.passes:
                row.values.update(zip(step.reductions, self._pass(step, row), strict=True))
                row.hoist()
            with k.when(Team.of(row, self.together).member.eq(0)):
                row.finish(self.last.stores, self.last.checks)

    def _pass(self, step: Pass, row: Scope) -> list[Value]:
        """One loop over the row. Gives the results of its reductions."""
        k, count = self.k, len(step.reductions)
        registers = 1 if step.scans or step.cost > 100 else 2 if step.cost > 30 or count > 2 else 4
        widths = Widths.choose(k.target, self.along, registers)
        short = not self.outer and isinstance(self.along.size, int) and self.along.size <= _RUN * widths.main

        def narrowed(state: State) -> State:
            folded = [
                accumulate.fold(r, partial, widths.rest) for r, partial in zip(step.reductions, state, strict=False)
            ]
            return folded + state[count:]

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

    def _vector(self, step: Pass, line: Value, scope: Scope, state: State) -> State:
        assert scope.lanes is not None
        k, width = self.k, scope.lanes.width
        position = line * self.line_length + scope.index(self.along)
        for value in step.restores:
            scope.values[value] = load_element(self._buffer(value), _buffer_dtype(value), width, position)
        self._prefetch_next_row(step, scope, width)
        state = accumulate.run_pass(step, scope, state)
        for value in step.saves:
            store_element(scope.vector(value), self._buffer(value), _buffer_dtype(value), position)
        for store, sums in zip(self.column_sums, self.partial_sums, strict=True):
            if store in step.stores:
                term = scope.vector(store.value)
                k.store(k.load(sums.of(k.thread), term.type, position) + term, sums.of(k.thread), position)
        return state

    def _buffer(self, value: ir.Value) -> Value:
        return self.buffers[value].of(self.row_team.member)

    def _plan_prefetches(self) -> list[tuple[Pass, ir.Argument, Index]]:
        """Spread the next row's reads and writes over the passes, or memory would idle while the busiest one runs."""
        kernel = self.kernel
        if not kernel.parallel or len(self.passes) < 2:
            return []
        streams = [(load.detail, index) for load, index in loads(kernel.values) if not load.inputs]
        streams += [(store.target, store.address) for store in kernel.stores if not ir.indirect_values(store.address)]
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

    def _join(self, reduction: ir.Value, total: Value) -> Value:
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

    def _rows_with_column_sums(self) -> None:
        """Each thread sums the columns of its own rows; then the threads divide the columns and add up those sums."""
        k, width = self.k, self.k.target.lanes()
        wide = F64.of(width)
        sums = [
            (held_type(store.value.dtype).of(width), partial.of(k.thread), total.of(k.thread))
            for store, partial, total in zip(self.column_sums, self.partial_sums, self.total_sums, strict=True)
        ]
        with k.loop(0, self.buffer_length, width) as column:
            for type, partial, total in sums:
                k.store(k.constant(0, type), partial, column.index)
                k.store(k.constant(0, wide), total, column.index)
        start, stop = k.share(self.rows)
        with k.loop(start, stop, _RUN) as run:
            self._rows(run.index, k.minimum(run.index + _RUN, stop))
            with k.loop(0, self.buffer_length, width) as column:
                for type, partial, total in sums:
                    new = k.resize(k.load(partial, type, column.index), F64)
                    k.store(k.load(total, wide, column.index) + new, total, column.index)
                    k.store(k.constant(0, type), partial, column.index)
        k.barrier()

        def line(stretch: Stretch, state: State) -> State:
            body = functools.partial(self._store_column_sums, stretch.line)
            return vectors(stretch, self.along, Widths.choose(k.target, self.along, 1), body, state)

        sweep(self.root, self.outer, self.along, Team.of(self.root), line, [])

    def _store_column_sums(self, line: Value, scope: Scope, state: State) -> State:
        assert scope.lanes is not None
        k, wide = self.k, F64.of(scope.lanes.width)
        position = line * self.line_length + scope.index(self.along)
        for store, totals in zip(self.column_sums, self.total_sums, strict=True):
            with k.loop(0, k.threads, 1, [k.constant(0, wide)]) as loop:
                loop.values = [loop.values[0] + k.load(totals.of(loop.index), wide, position)]
            scope.store(store, k.resize(loop.values[0], held_type(store.value.dtype)))
        return state
