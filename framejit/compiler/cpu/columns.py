"""Kernels whose lanes run along a parallel dim while the reduced dims are long: sums over dim 0, NCHW softmax.

A thread takes a strip of columns and goes down it a few lines at a time, so memory is read nearly in order. The running
totals of the strip live in scratch memory.
"""

from __future__ import annotations

import functools

from framejit.compiler import ops
from framejit.compiler.cpu import accumulate
from framejit.compiler.cpu.analysis import Pass, has_fixed_order, others, split_into_passes
from framejit.compiler.cpu.builder import I1, LlvmValue
from framejit.compiler.cpu.elements import load_element, store_element
from framejit.compiler.cpu.nest import (
    GRAIN,
    State,
    Stretch,
    Team,
    Widths,
    at_point,
    extent,
    pieces,
    round_up,
    sweep,
    vectors,
)
from framejit.compiler.cpu.scope import Scope
from framejit.compiler.cpu.scratch import Scratch, ScratchParts
from framejit.compiler.index import Var

_LINES_AT_ONCE = 8


class ColumnKernel:
    """If there are too few columns to go round, the threads share each strip and divide its lines."""

    def __init__(self, scope: Scope, along: Var) -> None:
        self.root, self.k, self.kernel, self.along = scope, scope.k, scope.kernel, along
        self.passes, self.last = split_into_passes(self.kernel)
        self.columns, self.lines = extent(scope, self.kernel.parallel), extent(scope, self.kernel.reduced)
        # A strip that is read several times should stay in the cache.
        self.strip = 16 * GRAIN if len(self.passes) == 1 else 2 * GRAIN
        self.widths = Widths.choose(self.k.target, along, 2 if sum(step.cost for step in self.passes) < 50 else 1)
        self.together = self.k.constant(False, I1)
        if not has_fixed_order(self.kernel) and not (self.lines < 256).constant:
            threads = self.k.threads
            self.together = (threads > 1) & (self.columns < threads * 256) & (self.lines >= threads * 128)

    def write(self) -> None:
        k, root = self.k, self.root
        scratch = Scratch(k)
        running = [value for step in self.passes for value in step.reductions + step.scans]
        self.totals = {value: scratch.add(self.strip * accumulate.total_dtype(value).itemsize) for value in running}
        self.exchange = scratch.add(self.strip * 8)
        scratch.reserve(self.columns * k.maximum(self.lines, 1))
        outer, team = others(self.kernel.parallel, [self.along]), Team.of(root, ~self.together)
        sweep(root.hoist(), outer, self.along, team, lambda line, _: pieces(line, self.strip, self._strip, []), [])

    def _strip(self, strip: Stretch, state: State) -> State:
        k, team = self.k, Team.of(self.root, self.together)
        finished: list[ops.Scalar] = []

        def last(scope: Scope, state: State) -> State:
            self._recall(finished, strip, scope).finish(self.last.stores, self.last.checks)
            return state

        for step in self.passes:
            for value in step.reductions + step.scans:
                with k.loop(0, strip.stop - strip.start, self.widths.rest) as column:
                    start = accumulate.identity(k, value, self.widths.rest, total=True)
                    store_element(start, self.totals[value].of(k.thread), accumulate.total_dtype(value), column.index)
            first, stop = team.share(self.lines)
            with k.loop(first, stop, _LINES_AT_ONCE) as top:
                lines = top.index, k.minimum(top.index + _LINES_AT_ONCE, stop)
                body = functools.partial(self._lines, step, finished, strip, lines)
                vectors(strip, self.along, self.widths, body, [])
            for reduction in step.reductions if self.together.constant != 0 else ():
                with k.when(self.together):
                    self._join(reduction, round_up(strip.stop - strip.start, self.widths.rest))
            finished += step.reductions
        if self.last.roots:
            with k.when(team.member.eq(0)):
                vectors(strip, self.along, Widths(self.widths.rest, self.widths.rest), last, [])
        return state

    def _total(self, value: ops.Scalar, strip: Stretch, scope: Scope) -> LlvmValue:
        assert scope.lanes is not None
        memory, column = self.totals[value].of(self.k.thread), scope.index(self.along) - strip.start
        return load_element(memory, accumulate.total_dtype(value), scope.lanes.width, column)

    def _recall(self, finished: list[ops.Scalar], strip: Stretch, scope: Scope) -> Scope:
        for reduction in finished:
            scope.values[reduction] = accumulate.settle(reduction, self._total(reduction, strip, scope))
        return scope.hoist()

    def _lines(
        self,
        step: Pass,
        finished: list[ops.Scalar],
        strip: Stretch,
        lines: tuple[LlvmValue, LlvmValue],
        scope: Scope,
        _: State,
    ) -> State:
        """A few lines of one vector of columns."""
        assert scope.lanes is not None
        k = self.k
        self._recall(finished, strip, scope)
        state = [accumulate.identity(k, reduction, scope.lanes.width) for reduction in step.reductions]
        with k.loop(*lines, 1, state + [self._total(scan, strip, scope) for scan in step.scans]) as line:
            line.values = accumulate.run_pass(step, at_point(scope, self.kernel.reduced, line.index), line.values)
        for value, result in zip(step.reductions + step.scans, line.values, strict=True):
            is_scan = value.op == "scan"
            total = result if is_scan else accumulate.combine(value, self._total(value, strip, scope), result)
            memory, column = self.totals[value].of(k.thread), scope.index(self.along) - strip.start
            store_element(total, memory, accumulate.total_dtype(value), column)
        return []

    def _join(self, reduction: ops.Scalar, columns: LlvmValue) -> None:
        """Give every thread the totals of all, combined in thread order."""
        k, width, dtype = self.k, self.widths.rest, accumulate.total_dtype(reduction)

        def gather(source: ScratchParts, threads: tuple[LlvmValue, LlvmValue], result: ScratchParts) -> None:
            with k.loop(0, columns, width) as column:
                with k.loop(*threads, 1, [accumulate.identity(k, reduction, width, total=True)]) as loop:
                    part = load_element(source.of(loop.index), dtype, width, column.index)
                    loop.values = [accumulate.combine(reduction, loop.values[0], part)]
                store_element(loop.values[0], result.of(k.thread), dtype, column.index)
            k.barrier()

        gather(self.totals[reduction], (k.thread, k.thread + 1), self.exchange)
        gather(self.exchange, (k.constant(0), k.threads), self.totals[reduction])
