"""Kernels in which each lane computes its own result in registers: pointwise ones, and short reductions."""

from __future__ import annotations

import functools
from collections.abc import Sized

from framejit.compiler import ops
from framejit.compiler.cpu import accumulate
from framejit.compiler.cpu.analysis import others, split_into_passes, transposed_loads
from framejit.compiler.cpu.builder import LlvmValue
from framejit.compiler.cpu.elements import load_element
from framejit.compiler.cpu.nest import (
    GRAIN,
    State,
    Stretch,
    Team,
    Widths,
    at_point,
    ceil_div,
    extent,
    nested,
    pieces,
    sweep,
    vectors,
)
from framejit.compiler.cpu.scope import Scope
from framejit.compiler.index import Var, at_most, product

_MOST_INNER = 8
_TILE_LINES = 16
_TILE_GRAINS = 4  # along a line, for all the transposed loads together


def _tile_width(loads: Sized) -> int:
    return GRAIN * max(_TILE_GRAINS // len(loads), 1)


class Pointwise:
    def __init__(self, scope: Scope, along: Var) -> None:
        self.root, self.k, self.kernel, self.along = scope, scope.k, scope.kernel, along
        # A few short dims inside the vector dim share its cache lines, so they are no reason for further passes.
        later = self.kernel.parallel[self.kernel.parallel.index(along) + 1 :]
        self.inner = later if at_most(product(variable.size for variable in later), _MOST_INNER) else ()
        self.passes, self.last = split_into_passes(self.kernel)
        cost = sum(step.cost for step in (*self.passes, self.last))
        # Light kernels wait for memory anyway, and heavy ones have work enough to overlap.
        registers = 4 if 20 < cost < 50 else 2 if cost < 100 else 1
        self.widths = Widths.choose(self.k.target, along, registers, self.kernel.values)

    def write(self) -> None:
        kernel, root = self.kernel, self.root
        self.k.reserve(extent(root, kernel.parallel) * self.k.maximum(extent(root, kernel.reduced), 1))
        root.hoist()
        if not kernel.reduced and (transposed := transposed_loads(kernel, self.along)):
            self._tiles(*transposed)
        else:
            outer = others(kernel.parallel, [self.along, *self.inner])
            sweep(root, outer, self.along, Team.of(root), self._stretch, [])

    def _stretch(self, stretch: Stretch, state: State) -> State:
        def vector(scope: Scope, state: State) -> State:
            return nested(scope, self.inner, self._vector, state)

        return vectors(stretch, self.along, self.widths, vector, state)

    def _vector(self, scope: Scope, state: State) -> State:
        assert scope.lanes is not None
        k, width = self.k, scope.lanes.width
        for step in self.passes:
            initial = [accumulate.identity(k, reduction, width) for reduction in step.reductions]
            initial += [accumulate.identity(k, scan, width, total=True) for scan in step.scans]
            results = nested(scope.hoist(), self.kernel.reduced, functools.partial(accumulate.run_pass, step), initial)
            scope.values.update(zip(step.reductions, results, strict=False))
        scope.finish(self.last.stores, self.last.checks)
        return state

    def _tiles(self, across: Var, loads: list[ops.Scalar]) -> None:
        """Transpose the loads into small tiles first, so that both sides use whole cache lines."""
        k, root, along = self.k, self.root, self.along
        outer = others(self.kernel.parallel, [along, across])
        lines, length = root.index(across.size), root.index(along.size)
        bands = ceil_div(lines, _TILE_LINES)
        width = _tile_width(loads)
        tiles = {load: k.stack(_TILE_LINES * width * load.dtype.itemsize) for load in loads}
        with k.loop(*k.share(extent(root, outer) * bands)) as band:
            scope, top = at_point(root, outer, band.index // bands), band.index % bands * _TILE_LINES
            height = k.minimum(lines - top, _TILE_LINES)

            def tile(piece: Stretch, state: State) -> State:
                def vector(inner: Scope, state: State) -> State:
                    assert inner.lanes is not None
                    position = line.index * width + inner.index(along) - piece.start
                    for load, memory in tiles.items():
                        inner.values[load] = load_element(memory, load.dtype, inner.lanes.width, position)
                    return self._vector(inner, state)

                self._fill(piece, across, top, height, tiles)
                with k.loop(0, height) as line:
                    on_line = piece._replace(scope=scope.at({across: top + line.index}).hoist())
                    vectors(on_line, along, self.widths, vector, [])
                return state

            pieces(Stretch(scope, band.index, k.constant(0), length), width, tile, [])

    def _fill(
        self, piece: Stretch, across: Var, top: LlvmValue, height: LlvmValue, tiles: dict[ops.Scalar, LlvmValue]
    ) -> None:
        k, width = self.k, _tile_width(tiles)
        side = min(k.target.lanes(max(4, *(load.dtype.itemsize for load in tiles))), 8)
        ragged = {v: (piece.scope.index(v.size) % side).constant != 0 for v in (across, self.along)}
        with k.loop(piece.start, piece.stop, side) as left, k.loop(0, height, side) as upper:
            mask = k.first_lanes(height - upper.index, side) if ragged[across] else None
            scopes = []
            for column in (left.index + offset for offset in range(side)):
                # Past the edge, the last column stands in; those lanes are never stored.
                inside = k.minimum(column, piece.stop - 1) if ragged[self.along] else column
                scopes.append(piece.scope.at({self.along: inside}).along(across, top + upper.index, side, mask))
            for load, memory in tiles.items():
                for scope in scopes:  # the processor does not foresee what the next band will read
                    ahead = (scope.index(load.index or 0) + _TILE_LINES) * load.dtype.itemsize
                    k.prefetch(k.offset(scope.pointer(load.detail), ahead), level=2)
                for offset, vector in enumerate(k.transpose([scope.stored(load) for scope in scopes])):
                    k.store(vector, memory, (upper.index + offset) * width + left.index - piece.start)
