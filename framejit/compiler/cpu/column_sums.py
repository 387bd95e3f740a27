"""Sums down the columns, gathered while a kernel goes along its rows: the weight gradients of a norm, for one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from framejit.compiler import ir
from framejit.compiler.cpu.builder import F64, LlvmValue
from framejit.compiler.cpu.elements import held_type
from framejit.compiler.cpu.scope import Scope
from framejit.compiler.cpu.scratch import Scratch

_ROWS_PER_RUN = 32


class ColumnSums:
    """Each thread sums its own rows, in runs that it adds to float64 totals. `length` is a whole number of vectors."""

    def __init__(self, scope: Scope, scratch: Scratch, length: LlvmValue) -> None:
        self._k, self._length = scope.k, length
        self.stores = [store for store in scope.kernel.stores if store.mode is ir.Mode.COLUMN_SUM]
        self._partials = {store: scratch.add(length * store.value.dtype.itemsize) for store in self.stores}
        self._totals = {store: scratch.add(length * F64.bytes) for store in self.stores}

    def add(self, stores: Sequence[ir.Store], scope: Scope, position: LlvmValue) -> None:
        """Take one vector of a row, for those of the stores that are column sums."""
        k = self._k
        for store in (store for store in stores if store in self._partials):
            term, memory = scope.vector(store.value), self._partials[store].of(k.thread)
            k.store(k.load(memory, term.type, position) + term, memory, position)

    def over_rows(self, start: LlvmValue, stop: LlvmValue, rows: Callable[[LlvmValue, LlvmValue], None]) -> None:
        """Call `rows` for each run of this thread's rows, and then wait for the other threads."""
        k = self._k
        self._end_run(first=True)
        with k.loop(start, stop, _ROWS_PER_RUN) as run:
            rows(run.index, k.minimum(run.index + _ROWS_PER_RUN, stop))
            self._end_run(first=False)
        k.barrier()

    def _end_run(self, *, first: bool) -> None:
        k, width = self._k, self._k.target.lanes()
        with k.loop(0, self._length, width) as column:
            for store in self.stores:
                type = held_type(store.value.dtype).of(width)
                partials, totals = self._partials[store].of(k.thread), self._totals[store].of(k.thread)
                total = k.constant(0, F64.of(width))
                if not first:
                    earlier = k.load(totals, total.type, column.index)
                    total = earlier + k.resize(k.load(partials, type, column.index), F64)
                k.store(total, totals, column.index)
                k.store(k.constant(0, type), partials, column.index)

    def finish(self, scope: Scope, position: LlvmValue) -> None:
        """Store one vector of each sum, adding up the threads' totals in order."""
        assert scope.lanes is not None
        k, wide = self._k, F64.of(scope.lanes.width)
        for store, totals in self._totals.items():
            with k.loop(0, k.threads, 1, [k.constant(0, wide)]) as loop:
                loop.values = [loop.values[0] + k.load(totals.of(loop.index), wide, position)]
            scope.store(store, k.resize(loop.values[0], held_type(store.value.dtype)))
