"""Finds the results that Winograd's method cannot be trusted with, and computes them directly.

A result is a sum of transformed points, and has their rounding errors. If it is far smaller than they are, it may be
noise where the direct sum is exactly zero, or have the wrong sign. An infinity among them gives NaN.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from framejit.compiler.cpu.builder import I64, Int, LlvmValue
from framejit.compiler.cpu.convolution.patches import Patches, load_spaced
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.product import Matrices, Span
from framejit.compiler.cpu.templates.blocks import Matrix, Tile, load
from framejit.compiler.cpu.templates.routine import routine
from framejit.compiler.cpu.vector_math import absolute

_LEAST_SHARE = 2.0**-11  # of the largest point. About one result in 2,500 is smaller by chance.
_RESULTS_PER_MENDED = 32  # with more to mend than this allows, the direct method is faster for all


Square = Sequence[Sequence[LlvmValue]]


def _is_doubtful(result: LlvmValue, largest_point: LlvmValue) -> LlvmValue:
    f = result.builder
    margin = f.fma(result, 0, f.fma(largest_point, -_LEAST_SHARE, absolute(result)))  # NaN unless it is finite
    return f.compare("ult", margin, 0)


class Allowance(NamedTuple):
    """How many more results may be mended one by one."""

    left: LlvmValue
    failed: LlvmValue  # is set to 1 when they run out

    @staticmethod
    def for_results(f: KernelFunction, count: Int, failed: LlvmValue) -> Allowance:
        return Allowance(f.variable(count // _RESULTS_PER_MENDED + 4), failed)

    @contextlib.contextmanager
    def each(
        self, f: KernelFunction, results: Square, largest_points: Square, lanes: Int
    ) -> Iterator[tuple[LlvmValue, LlvmValue]]:
        """Loop over the doubtful results in the first lanes: the number of each one's vector, and its lane.

        Returns from the function if there are too many.
        """
        flags = list(map(_is_doubtful, itertools.chain(*results), itertools.chain(*largest_points)))
        vector = results[0][0].type.as_integer
        stored = f.stack(len(flags) * vector.lanes * vector.bytes)
        with f.when(f.any(functools.reduce(operator.or_, flags)), rare=True):
            for number, flag in enumerate(flags):
                f.store(f.resize(flag, vector), f.offset(stored, number * vector.lanes, vector))
            with f.loop(0, len(flags)) as which:
                doubtful = f.load(stored, vector, which.index * vector.lanes)
                with (
                    f.when(f.any(doubtful.ne(0))),
                    f.loop(0, f.minimum(lanes, vector.lanes)) as lane,
                    f.when(f.extract(doubtful, lane.index).ne(0)),
                ):
                    self._spend(f)
                    yield which.index, lane.index

    def _spend(self, f: KernelFunction) -> None:
        left = f.load(self.left, I64)
        with f.when(left.eq(0)):
            f.store(f.constant(1), self.failed)
        f.return_if(left.eq(0))
        f.store(left - 1, self.left)


@routine
def convolve_pixel(
    f: KernelFunction, weights: Matrix, patches: Patches, image: Int, y: Int, x: Int, out: LlvmValue
) -> None:
    """One result of the filter that `weights` starts at."""
    (images, down, across), element = patches.axes, patches.element
    planes = Matrix(element, patches.pointer, patches.channel_stride).at(0, image * images.memory_stride)
    with f.loop(0, 3, carried=[f.constant(0, element)]) as tap_row:
        row = y + tap_row.index - down.padding
        columns = [x + tap - across.padding for tap in range(3)]
        inside = [(row >= 0) & (row < down.size) & (column >= 0) & (column < across.size) for column in columns]
        places = [f.select(has, row * down.memory_stride + at, 0) for has, at in zip(inside, columns, strict=True)]
        with f.loop(0, patches.channels, carried=[f.constant(0, element)] * 3) as channel:
            taps = weights.address(0, channel.index * patches.channel_step + 3 * tap_row.index * patches.tap_step)
            plane = planes.address(channel.index)
            channel.values = [
                f.fma(load(taps, weights.element, 1, tap * patches.tap_step), f.load(plane, element, place), total)
                for tap, place, total in zip(itertools.count(), places, channel.values)
            ]
        sums = [f.select(has, total, 0) for has, total in zip(inside, channel.values, strict=True)]
        tap_row.values = [sum(sums, tap_row.values[0])]
    f.store(tap_row.values[0], out)


@routine
def correlate_tap(
    f: KernelFunction, gradients: Matrices, patches: Patches, rows: Span, tap: Int, out: LlvmValue
) -> None:
    """The gradient of one weight over some rows of results, given its filter's gradients and its channel."""
    (images, down, across), vector = patches.axes, Tile.of(f, patches.element).vector
    plane = Matrix(patches.element, patches.pointer, down.memory_stride)
    shift = f.value(tap % 3 - across.padding)
    first = [f.value(rows.start // down.outputs), f.value(rows.start % down.outputs)]
    with f.loop(0, rows.size, carried=[*first, f.constant(0, vector)]) as loop:
        image, y, total = loop.values
        source_row = y + tap // 3 - down.padding
        width = f.select((source_row >= 0) & (source_row < down.size), across.size, 0)
        source = plane.address(source_row, image * images.memory_stride)
        upstream = gradients.matrix(image).address(y * across.outputs)
        with f.loop(0, across.outputs, vector.lanes, [f.constant(0, vector)]) as x:
            inside = f.first_lanes(across.outputs - x.index, vector.lanes)
            pixels = f.select(inside, load_spaced(f, source, x.index + shift, width, vector, 1)[0], 0)
            x.values = [f.fma(f.load(upstream, vector, x.index, inside), pixels, x.values[0])]
        is_last = (y + 1).eq(down.outputs)
        loop.values = [f.select(is_last, image + 1, image), f.select(is_last, 0, y + 1), total + x.values[0]]
    f.store(f.reduce(loop.values[2]), out)
