"""3×3 convolution by Winograd's F(2×2, 3×3): 16 multiplications for a square of 4 pixels, instead of 36.

This smallest form only adds, subtracts and halves, and each pixel draws on its own patch alone, so its error is that of
a direct sum whose terms cancel. Results that are small beside that error, or not finite, are computed again directly.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from framejit.compiler.cpu.builder import I64, Int, LlvmValue, Type
from framejit.compiler.cpu.convolution.doubtful import Allowance, convolve_pixel, correlate_tap
from framejit.compiler.cpu.convolution.patches import Patches, load_spaced
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.product import Columns, Matrices, Resources, Span, finish, thin_columns
from framejit.compiler.cpu.nest import ceil_div
from framejit.compiler.cpu.templates.blocks import Matrix, Panels, Tile, carve, copy_matrix, load
from framejit.compiler.cpu.templates.routine import routine
from framejit.compiler.cpu.templates.work_sharing import Work, claims, counter_bytes
from framejit.compiler.cpu.vector_math import absolute

CHANNEL_MULTIPLE = 16
POINTS = 16
_TAPS = 9
_FILTER_UNIT, _FILTERS_CLAIMED = 8, 24
_CHANNEL_STEP = 128
_SQUARES_IN_BLOCK = 112


class Plan(NamedTuple):
    """A strip is a row of squares: two rows of an image's pixels. A block is some strips, perhaps of several images."""

    channels: Int
    filters: Int
    squares_in_strip: Int
    strips_in_image: Int
    strips: Int
    strips_in_block: Int

    @staticmethod
    def choose(f: KernelFunction, patches: Patches, filters: Int) -> Plan:
        images, down, across = (axis.outputs for axis in patches.axes)
        squares, strips_in_image = ceil_div(across, 2), ceil_div(down, 2)
        strips = images * strips_in_image
        blocks = ceil_div(strips, f.maximum(_SQUARES_IN_BLOCK // squares, 1))
        return Plan(patches.channels, filters, squares, strips_in_image, strips, ceil_div(strips, f.maximum(blocks, 1)))

    def row_length(self, tile: Tile) -> Int:
        """Room for a block's squares and for a vector that starts at the last. It is an odd number of panels."""
        panels = ceil_div(self.strips_in_block * self.squares_in_strip + tile.lanes, tile.columns)
        return (panels // 2 * 2 + 1) * tile.columns

    def point_lengths(self, tile: Tile) -> list[Int]:
        """The lengths of one point's transformed patches, filters and results. An extra row keeps them out of step."""
        row = self.row_length(tile)
        filters = _FILTERS_CLAIMED * _CHANNEL_STEP + tile.columns
        return [(self.channels + 1) * row, filters, (_FILTERS_CLAIMED + 1) * row]

    def arrays(self, f: KernelFunction, element: Type) -> list[Int]:
        tile = Tile.of(f, element)
        pixels = _FILTERS_CLAIMED * 4 * self.row_length(tile)
        return [*(POINTS * length for length in self.point_lengths(tile)), pixels, tile.lanes * _CHANNEL_STEP]


def shared_bytes(f: KernelFunction) -> LlvmValue:
    return counter_bytes(f) + I64.bytes


def try_convolve(
    f: KernelFunction, filters: Matrix, patches: Patches, plan: Plan, given: Resources, channels_last: bool
) -> LlvmValue:
    """Whether few enough results were doubtful. All threads get the same answer."""
    failed = f.offset(given.shared, counter_bytes(f))
    with f.when(f.thread.eq(0)):
        f.store(f.constant(0), failed)
    _convolve(f, filters, patches, plan, given, failed, channels_last=channels_last)
    f.barrier()
    return f.load(failed, I64).eq(0)


@routine
def _convolve(
    f: KernelFunction,
    weights: Matrix,
    patches: Patches,
    plan: Plan,
    given: Resources,
    failed: LlvmValue,
    *,
    channels_last: bool,
) -> None:
    element, tile = patches.element, Tile.of(f, patches.element)
    *starts, pixel_start, thin_start = carve(f, given.private, element, *plan.arrays(f, element))
    row = plan.row_length(tile)
    layouts = zip(starts, (row, _CHANNEL_STEP, row), plan.point_lengths(tile), strict=True)
    inputs, filters, results = (Matrices(Matrix(element, start, stride), length) for start, stride, length in layouts)
    claimed = _FILTERS_CLAIMED // _FILTER_UNIT
    work = Work(ceil_div(plan.strips, plan.strips_in_block), ceil_div(plan.filters, _FILTER_UNIT), claimed, claimed)
    with claims(f, given.shared, work) as claim:
        f.return_if(f.emit(I64, f"load atomic i64, {failed} monotonic, align 8").ne(0))
        first, top = claim.block * plan.strips_in_block, claim.start * _FILTER_UNIT
        strips = Span(first, f.minimum(plan.strips - first, plan.strips_in_block))
        rows = Span(top, f.minimum(claim.stop * _FILTER_UNIT, plan.filters) - top)
        with f.when(claim.is_new_block):
            transform_patches(f, patches, plan, strips, inputs)
        squares = strips.size * plan.squares_in_strip
        with f.loop(0, plan.channels, _CHANNEL_STEP) as step:
            depth = f.minimum(plan.channels - step.index, _CHANNEL_STEP)
            part = weights.at(top, step.index * patches.channel_step)
            _transform_filters(f, part, patches.tap_step, rows.size, depth, filters, channels_last=channels_last)
            thin = thin_columns(f, tile, squares, depth)
            wide, thin_rows = squares - thin, Matrix(element, thin_start, _CHANNEL_STEP)
            with f.loop(0, POINTS) as point:
                left, right, out = (matrices.matrix(point.index) for matrices in (filters, inputs, results))
                right = right.at(step.index)
                with f.when(thin > 0):
                    copy_matrix(f, right.at(0, wide).transposed(), thin_rows, thin, depth)
                block = Columns(Panels.over(f, right), wide, thin_rows, thin)
                block.multiply(f, left, out, rows.size, Span(step.index, depth))
        pixels = Matrix(element, pixel_start, 4 * row)
        _transform_results(f, results, weights.at(top), patches, plan, strips, rows.size, failed)
        _arrange_pixels(f, results, patches, plan, strips, rows.size, pixels)
        finish(f, given, pixels, 0, rows, pixels_of(patches, plan, strips))


def pixels_of(patches: Patches, plan: Plan, strips: Span) -> Span:
    start, stop = (_first_pixel(patches, plan, strip) for strip in (strips.start, strips.stop))
    return Span(start, stop - start)


def _first_pixel(patches: Patches, plan: Plan, strip: Int) -> Int:
    _, down, across = patches.axes
    return (strip // plan.strips_in_image * down.outputs + strip % plan.strips_in_image * 2) * across.outputs


def _both_ways(
    transform: Callable[..., list[LlvmValue]], square: Sequence[Sequence[LlvmValue]]
) -> list[list[LlvmValue]]:
    """Apply a transform to the columns of a square of vectors, and then to the rows."""
    columns = [transform(*column) for column in zip(*square, strict=True)]
    return [transform(*row) for row in zip(*columns, strict=True)]


def _store_points(f: KernelFunction, square: list[list[LlvmValue]], address: LlvmValue, stride: Int) -> None:
    for value in (value for row in square for value in row):
        f.store(value, address)
        address = f.offset(address, stride, value.type)


@routine
def transform_patches(f: KernelFunction, patches: Patches, plan: Plan, strips: Span, inputs: Matrices) -> None:
    """A vector may run past the end of its strip. What it stores there, the next one overwrites."""
    (images, down, across), vector = patches.axes, Tile.of(f, patches.element).vector
    lanes = vector.lanes
    with f.loop(0, plan.channels) as channel:
        plane = Matrix(patches.element, patches.pointer, patches.channel_stride).at(channel.index)
        start = inputs.first.at(channel.index)
        # Stale bits in the padding could be subnormal numbers, which are slow to multiply.
        zeros = [[f.constant(0, vector)] * POINTS]
        _store_points(f, zeros, start.address(0, strips.size * plan.squares_in_strip), inputs.batch_stride)
        with _strips(f, plan, strips) as (place, image, top):
            top -= down.padding
            rows = [plane.address(0, image * images.memory_stride + (top + n) * down.memory_stride) for n in range(4)]
            widths = [f.select((top + n >= 0) & (top + n < down.size), across.size, 0) for n in range(4)]
            with f.loop(0, plan.squares_in_strip, lanes) as square:
                left = square.index * 2 - across.padding
                patch = [
                    [pixels for shift in (0, 2) for pixels in load_spaced(f, row, left + shift, width, vector, 2)]
                    for row, width in zip(rows, widths, strict=True)
                ]
                f.prefetch(f.offset(rows[2], left + patches.channel_stride, vector))
                f.prefetch(f.offset(rows[3], left + patches.channel_stride, vector))
                points = _both_ways(lambda a, b, c, d: [a - c, b + c, c - b, b - d], patch)
                _store_points(f, points, start.address(0, place + square.index), inputs.batch_stride)


@contextlib.contextmanager
def _strips(f: KernelFunction, plan: Plan, strips: Span) -> Iterator[tuple[LlvmValue, LlvmValue, LlvmValue]]:
    """Loop over strips: the place of each one's first square in the block, its image, and its upper row of pixels."""
    first = [f.value(strips.start // plan.strips_in_image), f.value(strips.start % plan.strips_in_image)]
    with f.loop(0, strips.size, carried=first) as loop:
        image, strip = loop.values
        yield loop.index * plan.squares_in_strip, image, 2 * strip
        is_last = (strip + 1).eq(plan.strips_in_image)
        loop.values = [f.select(is_last, image + 1, image), f.select(is_last, 0, strip + 1)]


@routine
def _transform_filters(
    f: KernelFunction, weights: Matrix, tap_step: Int, rows: Int, depth: Int, filters: Matrices, *, channels_last: bool
) -> None:
    vector = Tile.of(f, weights.element).vector

    def transform(a: LlvmValue, b: LlvmValue, c: LlvmValue) -> list[LlvmValue]:
        ends = (a + c) * 0.5
        return [a, f.fma(b, 0.5, ends), f.fma(b, -0.5, ends), c]

    with f.loop(0, rows) as row, f.loop(0, depth, vector.lanes) as channel:
        if channels_last:
            start = weights.address(row.index, channel.index)
            taps = [load(start, weights.element, vector.lanes, tap * tap_step) for tap in range(_TAPS)]
        else:
            start = weights.address(row.index, channel.index * _TAPS)
            for line in range(0, _TAPS * vector.lanes, 16):
                f.prefetch(f.offset(start, weights.row_stride + line, weights.element), level=2)
            taps = _taps_by_channel(f, start, weights.element.of(vector.lanes))
        points = _both_ways(transform, [taps[:3], taps[3:6], taps[6:]])
        _store_points(f, points, filters.first.address(row.index, channel.index), filters.batch_stride)


def _taps_by_channel(f: KernelFunction, start: LlvmValue, vector: Type) -> list[LlvmValue]:
    """A vector of channels for each tap, from memory that holds the taps of each channel together."""
    taps: list[LlvmValue] = []
    while len(taps) < _TAPS:
        first = max(min(len(taps), _TAPS - vector.lanes), 0)
        mask = f.first_lanes(_TAPS, vector.lanes)
        rows = [load(start, vector.of(1), vector.lanes, lane * _TAPS + first, mask) for lane in range(vector.lanes)]
        taps[first:] = f.transpose(rows)
    return taps[:_TAPS]


@routine
def _transform_results(
    f: KernelFunction,
    results: Matrices,
    weights: Matrix,
    patches: Patches,
    plan: Plan,
    strips: Span,
    rows: Int,
    failed: LlvmValue,
) -> None:
    """The four pixels of each square take the place of its first four points. Vectors run across strips."""
    vector, squares = Tile.of(f, weights.element).vector, strips.size * plan.squares_in_strip
    allowance = Allowance.for_results(f, rows * 4 * squares, failed)

    def peaks(a: LlvmValue, b: LlvmValue, c: LlvmValue, d: LlvmValue) -> list[LlvmValue]:
        middle = f.maximum(b, c)
        return [f.maximum(a, middle), f.maximum(middle, d)]

    with f.loop(0, rows) as row, f.loop(0, squares, vector.lanes) as first:
        start = results.first.address(row.index, first.index)
        points = [[f.load(start, vector, (4 * y + x) * results.batch_stride) for x in range(4)] for y in range(4)]
        pixels = _both_ways(lambda a, b, c, d: [a + (b + c), (b - c) - d], points)
        bounds = _both_ways(peaks, [list(map(absolute, line)) for line in points])
        _store_points(f, pixels, start, results.batch_stride)
        with allowance.each(f, pixels, bounds, squares - first.index) as (corner, lane):
            square = first.index + lane
            strip = strips.start + square // plan.squares_in_strip
            y, x = 2 * (strip % plan.strips_in_image) + corner // 2, 2 * (square % plan.squares_in_strip) + corner % 2
            out = results.matrix(corner).address(row.index, square)
            convolve_pixel(f, weights.at(row.index), patches, strip // plan.strips_in_image, y, x, out)


@routine
def _arrange_pixels(
    f: KernelFunction, results: Matrices, patches: Patches, plan: Plan, strips: Span, rows: Int, pixels: Matrix
) -> None:
    """A vector may run past the end of its row of pixels. What it stores there, the next one overwrites."""
    (_, down, across), vector = patches.axes, Tile.of(f, pixels.element).vector
    lanes = vector.lanes
    zipped = [lane // 2 + lanes * (lane & 1) for lane in range(2 * lanes)]
    origin = _first_pixel(patches, plan, strips.start)
    with (
        f.loop(0, rows) as row,
        _strips(f, plan, strips) as (place, image, top),
        f.loop(0, f.minimum(down.outputs - top, 2)) as lower,
    ):
        source = results.matrix(2 * lower.index).at(row.index, place)
        target = pixels.at(row.index, (image * down.outputs + top + lower.index) * across.outputs - origin)
        with f.loop(0, plan.squares_in_strip, lanes) as square:
            even, odd = (f.load(source.address(0, square.index), vector, n * results.batch_stride) for n in range(2))
            for half in (0, lanes):
                f.store(f.shuffle(even, odd, zipped[half : half + lanes]), target.address(0, 2 * square.index + half))


@routine
def transform_gradients(
    f: KernelFunction, pixels: Matrix, patches: Patches, plan: Plan, strips: Span, filters: Int, out: Panels, apart: Int
) -> None:
    """The transpose of `_transform_results`. `pixels` has a row for each pixel, and `out` one for each square."""
    (_, down, across), vector = patches.axes, Tile.of(f, pixels.element).vector
    origin = _first_pixel(patches, plan, strips.start)
    with _strips(f, plan, strips) as (place, image, top), f.loop(0, plan.squares_in_strip) as square:
        corner = pixels.at((image * down.outputs + top) * across.outputs + 2 * square.index - origin)
        has = [[(top + y < down.outputs) & (2 * square.index + x < across.outputs) for x in (0, 1)] for y in (0, 1)]
        rows = [[corner.address(f.select(has[y][x], y * across.outputs + x, 0)) for x in (0, 1)] for y in (0, 1)]
        with f.loop(0, filters, vector.lanes) as column:
            four = [[f.select(has[y][x], f.load(rows[y][x], vector, column.index), 0) for x in (0, 1)] for y in (0, 1)]
            points = _both_ways(lambda a, b: [a, a + b, a - b, -b], four)
            _store_points(f, points, out.from_column(f, column.index).address(place + square.index), apart)


@routine
def transform_sums(
    f: KernelFunction,
    sums: Matrices,
    patches: Patches,
    gradients: Matrices,
    pixel_rows: Span,
    filters: Int,
    out: Matrix,
    failed: LlvmValue,
) -> None:
    """The transpose of `_transform_filters`. `out` gets a row for each channel and tap."""
    vector = Tile.of(f, out.element).vector
    allowance = Allowance.for_results(f, patches.channels * filters * _TAPS, failed)

    def transform(a: LlvmValue, b: LlvmValue, c: LlvmValue, d: LlvmValue) -> list[LlvmValue]:
        middle = (b + c) * 0.5
        return [a + middle, (b - c) * 0.5, middle + d]

    def peaks(a: LlvmValue, b: LlvmValue, c: LlvmValue, d: LlvmValue) -> list[LlvmValue]:
        middle = f.maximum(b, c) * 0.5
        return [f.maximum(a, middle), middle, f.maximum(middle, d)]

    with f.loop(0, patches.channels) as channel, f.loop(0, filters, vector.lanes) as column:
        start, target = sums.first.address(channel.index, column.index), out.at(channel.index * _TAPS, column.index)
        points = [[f.load(start, vector, (4 * y + x) * sums.batch_stride) for x in range(4)] for y in range(4)]
        taps, bounds = _both_ways(transform, points), _both_ways(peaks, [list(map(absolute, row)) for row in points])
        _store_points(f, taps, target.pointer, out.row_stride)
        with allowance.each(f, taps, bounds, filters - column.index) as (tap, lane):
            upstream = gradients._replace(first=gradients.first.at(0, column.index + lane))
            plane = patches.of_channels(f, channel.index, 1)
            correlate_tap(f, upstream, plane, pixel_rows, tap, target.address(tap, lane))
